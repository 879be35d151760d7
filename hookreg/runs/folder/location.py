"""Lock the run folder against other processes, and follow the folder if it is moved."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from hookreg._internal.jsonl import read_json
from hookreg._internal.locks import FileLock
from hookreg._internal.log import log
from hookreg.core.errors import ConfigError

FORK_FILE = "fork.json"


class RunFolder:
    """Creates and locks a run's folder, and notices if it is moved, deleted or replaced.

    It knows the folder by its inode, because another run may take over the path.
    """

    def __init__(self, path: Path | None, *, claim: bool, on_loss: Callable[[str], None]) -> None:
        """Create the folder, and lock it if `claim` is true, as it is on one rank.

        `on_loss` is called with a reason if the folder is later deleted or taken by another run.
        """
        self.lost: str | None = None  # the error message, if the run had to leave its folder
        self.is_unguarded = False  # true if the folder's file system has no locks
        self._claims, self._on_loss = claim, on_loss
        self._held, self._moving = ExitStack(), threading.Lock()
        self._identity: dict[str, os.stat_result] = {}  # the inodes of the folder and its .lock
        self._descriptor = -1  # the folder's file descriptor
        try:
            self._take((path or new_default_folder(Path())).absolute())
        except BlockingIOError:
            raise ConfigError(
                f"Another process is using the run folder {path}. Wait for it to end, or choose "
                "another CHECKPOINT.DIR."
            ) from None
        except OSError as error:
            raise ConfigError(f"CHECKPOINT.DIR: the run folder cannot be made: {error}") from error

    def _take(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        if self._claims:
            lock = FileLock(path / ".lock")
            self.is_unguarded = not lock.is_supported
            self._held.callback(lock.release)
        self._path, self._identity = path, {}
        # Windows cannot open a folder, and cannot move one that has an open file.
        for name in ("", ".lock")[: 1 + self._claims] if os.name == "posix" else ():
            descriptor = os.open(path / name, os.O_RDONLY)  # kept open, so the inode is not reused
            self._held.callback(os.close, descriptor)
            self._identity[name] = os.fstat(descriptor)
            self._descriptor = self._descriptor if name else descriptor

    def close(self) -> None:
        if not self._is_at(self._path, *self._identity):
            self._follow_move()
        self._identity = {}
        self._held.close()

    @property
    def path(self) -> Path:
        with self._moving:
            # Every logged step reads this, so use one stat: of .lock if held, or else the folder.
            if not self._is_at(self._path, *list(self._identity)[-1:]):
                self._relocate()
            return self._path

    def _is_at(self, path: Path, *names: str) -> bool:
        try:
            found = (os.stat(f"{path}/{name}") for name in names)  # noqa: PTH116
            return all(map(os.path.samestat, found, map(self._identity.__getitem__, names)))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _follow_move(self) -> bool:
        now = Path(f"/proc/self/fd/{self._descriptor}").resolve()  # only Linux can tell
        if has_moved := self._is_at(now, *self._identity):
            self._path = now
        return has_moved

    def _relocate(self) -> None:
        was = self._path
        if self._follow_move():
            log.warning("The run folder %s has moved. The run continues in %s.", was, self._path)
            return
        if self._is_at(was, "") and not (was / ".lock").exists():  # only the lock is gone
            with suppress(BlockingIOError):
                self._take(was)
                return
        rescue = was.with_name(f"{was.name}.rescued")
        self._take(_new_folder(rescue) if self._claims else rescue)
        self.lost = (
            f"The run folder {was} was deleted, or taken by another run. This run has stopped, and "
            f"what it still had is in {self._path}. To continue, give that as CHECKPOINT.DIR."
        )
        self._on_loss("its folder is gone")


def fork_of(folder: Path) -> dict[str, Any]:
    """Return where `hookreg resume --into` forked this run from, or {} for any other run."""
    content = read_json(folder / FORK_FILE)
    return content if isinstance(content, dict) else {}


def new_default_folder(parent: Path) -> Path:
    return _new_folder(parent / "outputs" / f"{datetime.now():%Y-%m-%d_%H-%M-%S}")


def _new_folder(wanted: Path) -> Path:
    wanted.parent.mkdir(parents=True, exist_ok=True)
    folder, attempts = wanted, count(2)
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        folder = wanted.with_name(f"{wanted.name}_{next(attempts)}")
