"""Opening a run's folder on all ranks, and logging to it and to the terminal."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from hookreg._internal.log import Terminal, as_plain_text, log
from hookreg.core.task import Task
from hookreg.distributed.base import Parallelism
from hookreg.distributed.shared_folder import share_folder
from hookreg.engine import foreign_warnings
from hookreg.engine.host import Host
from hookreg.runs.folder.location import RunFolder

# Several runs may be open in one process. A message goes to the log of the task that is set here.
speaker: ContextVar[Task | None] = ContextVar("speaker", default=None)
_in_use: list[RunFolder] = []


@contextmanager
def opened(
    requested: Path | None,
    task: Task,
    parallelism: Parallelism,
    host: Host,
    on_loss: Callable[[str], None],
) -> Iterator[tuple[RunFolder, LogFile]]:
    """Open the run folder and its log. Rank 0 claims the folder, and tells the others."""
    chosen = host.choose_folder(requested, {folder.path.resolve() for folder in _in_use})
    with ExitStack() as stack:
        if parallelism.is_primary:
            folder = stack.enter_context(closing(RunFolder(chosen, claim=True, on_loss=on_loss)))
            path = share_folder(folder.path, parallelism)
        else:
            path = share_folder(None, parallelism)
            folder = stack.enter_context(closing(RunFolder(path, claim=False, on_loss=on_loss)))
        file = LogFile(path / (f"log.rank{task.rank}.txt" if task.rank else "log.txt"))
        terminal_level = host.terminal_level if parallelism.is_primary else None
        stack.enter_context(_logging_to(file, host.log_owner(task), terminal_level))
        _in_use.append(folder)
        stack.callback(_in_use.remove, folder)
        with logging_for(host.log_owner(task)):
            log.info("Run folder: %s", path)
            if folder.is_unguarded:
                log.warning(
                    "Notice: this file system has no locks. Start no second run on %s.", path
                )
            if chosen != requested:
                log.warning(
                    "Another attached model has %s, so this one uses %s.", requested, chosen
                )
            if parallelism.is_distributed:
                log.info("This is rank %d of %d, on %s.", *task.dist.place, task.device)
            for notice in task.notices:
                log.warning("Notice: %s", notice)
        yield folder, file


@contextmanager
def logging_for(task: Task | None) -> Iterator[None]:
    token = speaker.set(task)
    try:
        yield
    finally:
        speaker.reset(token)


class _PlainText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return as_plain_text(super().format(record))


class LogFile(logging.FileHandler):
    """A log file that holds its lines back until `begin`, so a refused launch writes nothing."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace", delay=True)
        self._held: list[logging.LogRecord] | None = []

    def begin(self) -> None:
        held, self._held = self._held, None
        for record in held or ():
            self.emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """Drop a line that a full disk has no room for, without logging's traceback."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def emit(self, record: logging.LogRecord) -> None:
        if self._held is None:
            super().emit(record)
        else:
            self._held.append(record)
            if record.levelno >= logging.ERROR:  # the watchdog may end the process next
                self.begin()


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar replaces the streams while it is drawn.
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        line = self.format(record).encode(encoding, "backslashreplace").decode(encoding)
        print(line, file=Terminal(stream), flush=True)


_settings_before: list[tuple[int, bool, bool]] = []


@contextmanager
def _logging_to(file: LogFile, owner: Task | None, terminal_level: int | None) -> Iterator[None]:
    """Send the owner's messages to a file, and from `terminal_level` up to the terminal."""
    file.setFormatter(_PlainText("%(asctime)s %(levelname)s %(message)s"))
    terminal = _TerminalHandler(terminal_level or logging.NOTSET)
    terminal.setFormatter(_PlainText())
    # A user's logging config may have switched off the loggers that existed before it. A stack,
    # so that of several runs, whichever ends last puts back what the first has found.
    _settings_before.append((log.level, log.propagate, log.disabled))
    log.setLevel(logging.DEBUG)
    log.propagate = log.disabled = False
    for handler in (file, terminal) if terminal_level else (file,):
        handler.addFilter(lambda _: speaker.get() is owner)
        log.addHandler(handler)
    try:
        with foreign_warnings.copied_to(file):
            yield
    finally:
        log.removeHandler(terminal)
        log.removeHandler(file)
        level, log.propagate, log.disabled = _settings_before.pop()
        log.setLevel(level)
        with suppress(OSError):
            file.close()
