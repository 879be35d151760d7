"""Running the user's data code in a forked process, where it may hang or die at no cost."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

PATIENCE = 10.0  # seconds for one item

T = TypeVar("T")


class ChildDied(Exception):
    """Raised when the forked child process dies before it has sent all its items."""


class ChildStuck(Exception):
    """Raised when the forked child process sends no item in time."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def in_a_child(
    make: Callable[[], Iterable[T]], deadline: float, patience: float = PATIENCE
) -> Generator[T]:
    """Yield the items of `make()`, run in a forked process, up to any exception there.

    Closing the generator kills that process.
    """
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
        with suppress(ProcessLookupError, PermissionError):  # it may not have made its group yet
            os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _serve(make: Callable[[], Iterable[T]], writer: Connection, deadline: float) -> NoReturn:
    try:
        try:
            os.setpgid(0, 0)  # so that a loader's workers end with it
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # ends it if its parent is gone
            signal.alarm(int(deadline - time.monotonic()) + 2)
            faulthandler.disable()
            torch.set_num_threads(1)  # the parent's pool of threads is not here
            _reopen_files()
            for item in make():
                # Not `send`, whose tensors would need this process to stay alive.
                writer.send_bytes(pickle.dumps(item))
        except Exception:
            pass
        writer.send_bytes(b"")
    finally:
        os._exit(0)


def _reopen_files() -> None:
    """Give this process its own position in each file that is open for reading. Only Linux can.

    A fork shares those positions, so reading here would move them in the parent too.
    """
    import fcntl  # Windows lacks it

    for link in list(Path("/proc/self/fd").glob("*")):
        with suppress(OSError):
            shared = int(link.name)
            flags = fcntl.fcntl(shared, fcntl.F_GETFL)
            if link.is_file() and flags & os.O_ACCMODE == os.O_RDONLY:
                position = os.lseek(shared, 0, os.SEEK_CUR)
                own = os.open(link, flags)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, shared, os.get_inheritable(shared))
                os.close(own)
