"""Copying Python's and torch's warnings into the run's log. They still go where they did."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_files: list[logging.Handler] = []  # of the runs that are open, which may end in any order
_installed = ExitStack()


@contextmanager
def copied_to(file: logging.Handler) -> Iterator[None]:
    if not _files:
        _install()
    _files.append(file)
    try:
        yield
    finally:
        _files.remove(file)
        if not _files:
            _installed.close()


class _Copier(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        for file in _files:
            with file.lock:  # type: ignore[union-attr]
                file.emit(record)


def _install() -> None:
    copier, show = _Copier(logging.WARNING), warnings.showwarning

    def show_and_copy(message: Any, category: Any, filename: str, lineno: int, *more: Any) -> None:
        text = f"{filename}:{lineno}: {category.__name__}: {message}"
        copier.handle(logging.LogRecord("py.warnings", logging.WARNING, "", 0, text, (), None))
        show(message, category, filename, lineno, *more)

    def uninstall() -> None:
        if warnings.showwarning is show_and_copy:
            warnings.showwarning = show

    warnings.showwarning = show_and_copy  # type: ignore[assignment]
    _installed.callback(uninstall)
    for name, logger in list(logging.root.manager.loggerDict.items()):
        # These have handlers of their own. Giving one to another would silence its default.
        is_torchs = name.partition(".")[0] == "torch"
        if is_torchs and isinstance(logger, logging.Logger) and not logger.propagate:
            logger.addHandler(copier)
            _installed.callback(logger.removeHandler, copier)
