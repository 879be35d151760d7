"""Running the user's data code in a forked process, where it may hang or die at no cost."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import time
from collections.abc import Callable, Generator, Iterable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn, TypeVar

import torch

PATIENCE = 10.0  # seconds for one item

T = TypeVar("T")


class ChildDied(Exception):
    pass


class ChildStuck(Exception):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def in_a_child(
    make: Callable[[], Iterable[T]], deadline: float, patience: float = PATIENCE
) -> Generator[T]:
    """The items of `make()`, up to any exception there. Closing it ends the child."""
    if not hasattr(os, "fork") or time.monotonic() >= deadline:
        return
    reader, writer = Pipe(duplex=False)
    if not (pid := os.fork()):
        _serve(make, writer, deadline)
    try:
        writer.close()
        while reader.poll(seconds := max(min(patience, deadline - time.monotonic()), 0)):
            try:
                message = reader.recv_bytes()
            except (EOFError, OSError):
                raise ChildDied from None
            if not message:
                return
            yield pickle.loads(message)
        raise ChildStuck(seconds)
    finally:
        reader.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _serve(make: Callable[[], Iterable[T]], writer: Connection, deadline: float) -> NoReturn:
    try:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # ends it if its parent is gone
            signal.alarm(int(deadline - time.monotonic()) + 2)
            faulthandler.disable()
            torch.set_num_threads(1)  # the parent's pool of threads is not here
            for item in make():
                # Not `send`, whose tensors would need this process to stay alive.
                writer.send_bytes(pickle.dumps(item))
        except Exception:
            pass
        writer.send_bytes(b"")
    finally:
        os._exit(0)
