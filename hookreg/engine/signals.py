"""Turning the signals that tell a job to end into a request to save."""

from __future__ import annotations

import ctypes
import signal
import sys
import threading
from typing import Any, Self

# A closed terminal, a limit on CPU time, and schedulers' warnings.
_OTHER_ENDINGS = ("SIGHUP", "SIGXCPU", "SIGUSR1", "SIGUSR2")


def ending_signals() -> list[signal.Signals]:
    """Of the other ones, only those that would kill the process: `nohup` still holds."""
    others = (getattr(signal, name) for name in _OTHER_ENDINGS if hasattr(signal, name))
    # signal.getsignal does not know of a handler from C, such as faulthandler's.
    unhandled = [number for number in others if not ctypes.pythonapi.PyOS_getsig(number)]
    return [signal.SIGINT, signal.SIGTERM, *unhandled]


class Interrupted(KeyboardInterrupt, SystemExit):
    """Ctrl-C, after saving. A script that does not catch it ends quietly, with 130."""

    def __repr__(self) -> str:
        return f"SystemExit({self.code})"  # as for any other signal, in logs and in outcome.json


def exit_for(number: int) -> BaseException:
    if number != signal.SIGINT:
        return SystemExit(128 + number)
    # At a prompt, any SystemExit would end the interpreter.
    error = KeyboardInterrupt(130) if hasattr(sys, "ps1") else Interrupted(130)
    error.code = 130  # type: ignore[attr-defined]
    return error


class SignalWatch:
    """Notes the first signal for the loop's next safe point. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._replaced: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in ending_signals():
                self._install(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _install(self, number: int, handler: Any) -> None:
        self._replaced[number] = signal.signal(number, handler)

    def _note(self, number: int, _frame: object) -> None:
        if self.received is None:
            self.received = signal.Signals(number)
            # Schedulers signal the loader's workers too, and torch answers a worker's death by
            # raising wherever the main thread is, even inside the optimizer's step.
            if hasattr(signal, "SIGCHLD"):
                self._install(signal.SIGCHLD, signal.SIG_DFL)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
