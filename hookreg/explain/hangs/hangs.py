"""Where a process that makes no progress is spending its time."""

from __future__ import annotations

import faulthandler
import linecache
import multiprocessing
import os
import re
import signal
import tempfile
import time
import traceback
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from hookreg._internal.lines import stack_of, users_calls
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.data.datasets import describe_sample, sample_in
from hookreg.data.feed import BatchSource
from hookreg.explain.ranks.whereabouts import Frames

# Compiling is slow by nature, and a debugger waits on purpose.
_EXCUSED = (
    *(str(Path(torch.__file__).parent / x) for x in ("_dynamo/convert_frame", "_inductor/compile")),
    str(Path(os.__file__).with_name("bdb.py")),
)
STILL_WAITING = "Still waiting. If this delay is expected, raise DDP.stall_timeout."
_MAX_WORKERS = 8
_HOST_READ = re.compile(r"(^|\.)(item|tolist|cpu|numpy)\(\)$|^[\w.]*synchronize\([^()]*\)$")

define_kind(
    "stall",
    Topic.CRASH,
    "The run has made no progress for `DDP.stall_timeout` seconds",
    "Look at the stack and the sample that it gives, or raise the timeout",
    why="The run holds its machines and does nothing",
    example="if rank == 0:\n    dist.all_reduce(total)",
)


def frames_of(thread: int) -> Frames:
    """Return a thread's frames with their line numbers, outermost first."""
    return stack_of(thread)[::-1]


def format_stack(frames: Frames) -> list[str]:
    calls = traceback.StackSummary.extract(iter(frames[-40:]))
    return [f"{x.filename}:{x.lineno} in {x.name}: {x.line}" for x in calls]


def is_excused(frames: Frames) -> bool:
    return any(frame.f_code.co_filename.startswith(_EXCUSED) for frame, _ in frames)


def is_reading_device(frames: Frames) -> bool:
    """Return whether the stack is in a call such as `.item()`, where NCCL makes a rank wait."""
    return any(_HOST_READ.search(_running_code(frame)) for frame, _ in frames[-3:])


def _running_code(frame: FrameType) -> str:
    """Return the source of the expression that the frame is evaluating."""
    first, last, start, end = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    if first is None or last is None or start is None or end is None:
        return ""
    lines = [
        linecache.getline(frame.f_code.co_filename, n).encode() for n in range(first, last + 1)
    ]
    lines[-1] = lines[-1][:end]
    return b"".join(lines)[start:].decode(errors="replace")


def describe_reading(feed: BatchSource | None, frames: Frames) -> dict[int, str]:
    """Return a sentence about each sample that is being read, by dataset index."""
    if feed is not None and (busy := feed.readers.busy()):
        who = {pid: f"Worker {number} (pid {pid})" for number, pid in enumerate(feed.readers.pids)}
        who[os.getpid()] = "The main process"
        return {
            index: f"{who[pid]} is reading sample {describe_sample(feed.data, index)}."
            for pid, index in busy.items()
        }
    if found := sample_in(frame for frame, _ in frames):
        return {found[1]: f"The main process is reading sample {describe_sample(*found)}."}
    return {}


class WorkerStacks:
    """Collects the stacks of forked DataLoader workers, of any loader.

    Workers inherit a handler that writes their stacks to one file. Its signal is SIGURG, which any
    other process ignores.
    """

    def __init__(self, *, can_use_signal: bool) -> None:
        self._file = tempfile.TemporaryFile("a+b") if can_use_signal else None  # noqa: SIM115
        if self._file is not None:
            faulthandler.register(signal.SIGURG, self._file)

    def close(self) -> None:
        if self._file is not None:
            faulthandler.unregister(signal.SIGURG)
            self._file.close()

    def collect(self) -> Mapping[int, list[str]]:
        """Return the stacks of the busy workers by process id, outermost call first."""
        stacks = {}
        for child in multiprocessing.active_children()[:_MAX_WORKERS] if self._file else ():
            assert self._file is not None and child.pid is not None
            start = os.fstat(self._file.fileno()).st_size
            os.kill(child.pid, signal.SIGURG)
            time.sleep(0.05)
            text = os.pread(self._file.fileno(), 1 << 16, start).decode(errors="replace")
            for thread in text.split("\n\n"):
                calls = re.findall(r'File "(.*)", line (\d+) in (.*)', thread)[::-1]
                if any(file.endswith("_utils/fetch.py") for file, _, _ in calls):
                    stacks[child.pid] = [f"{file}:{line} in {name}" for file, line, name in calls]
        return stacks


def whereabouts(
    frames: Frames, place: str, loading: WorkerStacks | None, feed: BatchSource | None
) -> tuple[list[str], dict[str, Any]]:
    """Return lines that say where the process is stuck, and the incident's fields for that.

    `loading` is given only if the process is waiting for a loader.
    """
    reading = describe_reading(feed, frames) if loading else {}
    lines, stack = list(reading.values())[:4], format_stack(frames)
    workers = loading.collect() if loading else {}
    for pid, calls in list(workers.items())[:2]:
        lines += [f"The worker with pid {pid} is at:", *(f"  {x}" for x in users_calls(calls))]
    if not workers:
        lines += ["Its innermost calls:", *(f"  {call}" for call in users_calls(stack))]
    details = {"places": [place], "stacks": [stack], "worker_stacks": workers}
    return lines, {"samples": list(reading) or None, "details": details}


def stall_incident(
    timeout: float, place: str, lines: list[str], fields: dict[str, Any]
) -> Incident:
    headline = f"no progress for {timeout:g} s (DDP.stall_timeout), in {place}."
    return Incident("stall", "\n".join([headline, *lines]), **fields)
