"""The run folder: choosing it, keeping other processes out, and logging to it."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from hookreg.core.errors import ConfigError
from hookreg.core.log import as_plain_text, log
from hookreg.engine.ranks.job import Job


@contextmanager
def claim(requested: Path | None) -> Iterator[Path]:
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


@contextmanager
def shared(requested: Path | None, job: Job) -> Iterator[Path]:
    """Rank 0 claims it, and tells the others."""
    with claim(requested) if job.is_primary else nullcontext() as claimed:
        folder = job.value_of(0, claimed)
        if folder is None or not folder.is_dir():
            raise ConfigError(f"Rank {job.rank} cannot see {folder}. All nodes must share it.")
        yield folder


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
def logging_to(
    folder: Path,
    rank: int,
    terminal_level: int = logging.INFO,
    is_ours: Callable[[logging.LogRecord], bool] = bool,
) -> Iterator[None]:
    """Only rank 0 speaks on the terminal."""
    path = folder / (f"log.rank{rank}.txt" if rank else "log.txt")
    file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(_PlainText("%(asctime)s %(levelname)s %(message)s"))
    terminal = _Terminal(terminal_level)
    terminal.setFormatter(_PlainText())
    # A user's logging config may have switched off the loggers that existed before it. A stack,
    # so that of several runs, whichever ends last puts back what the first has found.
    _settings_before.append((log.level, log.propagate, log.disabled))
    log.setLevel(logging.DEBUG)
    log.propagate = log.disabled = False
    for handler in (file, terminal) if rank == 0 else (file,):
        handler.addFilter(is_ours)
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
