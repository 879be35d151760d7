"""Writing a file so that a crash leaves either the old one or the new."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from hookreg.core.errors import some
from hookreg.core.log import log


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    # The new name is durable only once the folder is.
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def supersede(path: Path) -> Path:
    """Rename it to *.superseded, and never over another."""
    names = (f"{path.name}{f'.{number}' if number > 1 else ''}.superseded" for number in count(1))
    return path.replace(next(aside for aside in map(path.with_name, names) if not aside.exists()))


def set_aside(paths: Iterable[Path]) -> None:
    """Files that this run has not written, and would write over or be mistaken for."""
    if kept := [supersede(path) for path in paths]:
        names = some((path.name for path in kept), limit=12)
        log.warning(
            "Notice: files from before this run are kept in %s as %s.", kept[0].parent, names
        )
