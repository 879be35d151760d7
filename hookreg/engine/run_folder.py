"""The run folder: choosing it, keeping other processes out, and logging to it."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from hookreg.core.errors import ConfigError
from hookreg.core.log import as_plain_text, log
from hookreg.core.task import Task
from hookreg.engine.parallel.base import Parallelism

# Several runs may be open in one process. A log takes what is said while its run is this one.
_speaker: ContextVar[Task | None] = ContextVar("speaker", default=None)
_in_use: set[Path] = set()


@contextmanager
def opened(requested: Path | None, task: Task, parallelism: Parallelism) -> Iterator[Path]:
    """Rank 0 claims the folder, and tells the others."""
    owns_run, chosen = task.settings.host.owns_run, requested
    if not owns_run and requested is not None and requested.resolve() in _in_use:
        subfolders = (requested / str(number) for number in count(2))
        chosen = next(folder for folder in subfolders if folder.resolve() not in _in_use)
    with ExitStack() as stack:
        claimed = stack.enter_context(_claim(chosen)) if parallelism.is_primary else None
        folder = parallelism.broadcast(claimed)
        if folder is None or not folder.is_dir():
            raise ConfigError(f"Rank {task.rank} cannot see {folder}. All nodes must share it.")
        _in_use.add(folder.resolve())
        stack.callback(_in_use.discard, folder.resolve())
        stack.enter_context(_logging_to(folder, task))
        with logging_for(None if owns_run else task):
            log.info("Run folder: %s", folder)
            if chosen != requested:
                log.warning(
                    "Another attached model has %s, so this one writes to %s.", requested, chosen
                )
            if parallelism.is_distributed:
                log.info("This is rank %d of %d, on %s.", task.rank, task.world_size, task.device)
            for notice in task.notices:
                log.warning("Notice: %s", notice)
        yield folder


@contextmanager
def logging_for(task: Task | None) -> Iterator[None]:
    token = _speaker.set(task)
    try:
        yield
    finally:
        _speaker.reset(token)


@contextmanager
def _claim(requested: Path | None) -> Iterator[Path]:
    """Create the folder and hold its lock, which the system frees even after a kill."""
    try:
        folder = (requested or _new_folder()).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
        lock.acquire(blocking=False)
    except Timeout:
        raise ConfigError(
            f"Another process is using the run folder {requested}. Wait for it to end, or choose "
            "another CHECKPOINT.DIR."
        ) from None
    except OSError as error:
        raise ConfigError(f"CHECKPOINT.DIR: the run folder cannot be made: {error}") from error
    try:
        yield folder
    finally:
        lock.release()


def _new_folder() -> Path:
    stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    attempts = count(2)
    folder = Path("outputs", stamp)
    folder.parent.mkdir(exist_ok=True)
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        folder = folder.with_name(f"{stamp}_{next(attempts)}")


class _PlainText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return as_plain_text(super().format(record))


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar replaces the streams while it is drawn.
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        # A closed pipe or terminal must not cost the run.
        with suppress(OSError):
            line = self.format(record).encode(encoding, "backslashreplace").decode(encoding)
            print(line, file=stream, flush=True)


_settings_before: list[tuple[int, bool, bool]] = []


@contextmanager
def _logging_to(folder: Path, task: Task) -> Iterator[None]:
    """Only rank 0 speaks on the terminal, and under another's loop only to warn."""
    rank, owns_run = task.rank, task.settings.host.owns_run
    path = folder / (f"log.rank{rank}.txt" if rank else "log.txt")
    file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(_PlainText("%(asctime)s %(levelname)s %(message)s"))
    terminal = _Terminal(logging.INFO if owns_run else logging.WARNING)
    terminal.setFormatter(_PlainText())
    # A user's logging config may have switched off the loggers that existed before it. A stack,
    # so that of several runs, whichever ends last puts back what the first has found.
    _settings_before.append((log.level, log.propagate, log.disabled))
    log.setLevel(logging.DEBUG)
    log.propagate = log.disabled = False
    for handler in (file, terminal) if rank == 0 else (file,):
        handler.addFilter(lambda _: _speaker.get() is (None if owns_run else task))
        log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(terminal)
        log.removeHandler(file)
        level, log.propagate, log.disabled = _settings_before.pop()
        log.setLevel(level)
        with suppress(OSError):
            file.close()
