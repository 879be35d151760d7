"""Watching a process that descends from `hookreg watch`, from now until it exits."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Iterable
from contextlib import chdir
from functools import partial
from typing import Any, NoReturn

from hookreg._internal import rng
from hookreg.core.errors import TrainingAborted
from hookreg.integrations.hosted_task import observer_config
from hookreg.integrations.hosting import at_process_end
from hookreg.integrations.hosts import WATCH
from hookreg.integrations.watching.folders import CommandFolder
from hookreg.integrations.watching.watch import ACTIVE, Watcher


class Stopped(SystemExit):
    """Ends the process for hookreg. No launcher takes it for an error and prints it again."""


class ProcessWatcher(Watcher):
    """A watcher that ends with its process, and stops the script with an exit status."""

    _exit: BaseException | None = None

    def stopping(self, reason: BaseException) -> BaseException:
        self._exit = reason
        if isinstance(reason, TrainingAborted):
            self.folder.note_stop()
            if multiprocessing.current_process().daemon:  # a Pool would lose the task on an exit
                return RuntimeError(f"hookreg has stopped this worker. {reason}")
        return Stopped(3 if isinstance(reason, TrainingAborted) else 0)

    def on_update(self) -> None:
        self._exit = None  # the script has caught the stop, and has gone on

    def note_exit(self, status: object) -> None:
        """Remember a call of `sys.exit`, with the error that the script was handling."""
        if not isinstance(error := sys.exception(), Stopped):
            self._exit = SystemExit(status)
            self._exit.__context__ = error

    def end_with_process(self, pid: int) -> None:
        """End the runs as the process has ended, unless this is a fork of the watched process."""
        if os.getpid() == pid and self in ACTIVE:
            ACTIVE.remove(self)
            # The interpreter has printed an uncaught error, which ends like an exit for it.
            if (uncaught := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
                self._exit = SystemExit(1)
                self._exit.__context__ = uncaught
            self.end(self._exit)


def watch_process(settings: dict[str, Any], loads: Iterable[tuple[Any, ...]]) -> None:
    """Begin to watch, with the command's settings and the state dicts that were loaded so far."""
    if ACTIVE:
        return
    with rng.preserved(), chdir(settings["cwd"]):  # from where the overrides' paths count
        cfg = observer_config(settings["overrides"], WATCH, ())
    watcher = ProcessWatcher(cfg, CommandFolder.of(settings), opens_debugger=settings["pdb"])
    ACTIVE.append(watcher)
    watcher.script.note_early_loads(loads)
    at_process_end(partial(watcher.end_with_process, os.getpid()))
    sys.exit = _NotingExit(watcher)


class _NotingExit:
    """Stands for `sys.exit`. Like that, and unlike a function, it does not bind as a method."""

    __module__, __name__ = "sys", "exit"

    def __init__(self, watcher: ProcessWatcher) -> None:
        self._watcher, self._exit = watcher, sys.exit

    def __call__(self, status: Any = None, /) -> NoReturn:
        self._watcher.note_exit(status)
        self._exit(status)

    def __reduce__(self) -> str:
        return "exit"
