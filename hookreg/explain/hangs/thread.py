"""A thread in each process that says where it hangs, and ends a job if a rank stalls or fails.

It reads `task.sections`, where the engine notes its place, and the main thread's stack. Ranks hear
of each other through the group's key-value store, which works even when every collective is stuck.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NoReturn, Self

import torch.distributed as dist

from hookreg._internal import torch_internals
from hookreg._internal.log import as_plain_text, log
from hookreg._internal.signals import SignalWatch
from hookreg.core.collectives import GroupCollectives
from hookreg.core.sections import CHECKPOINT
from hookreg.core.task import Task
from hookreg.data.feed import BatchSource
from hookreg.distributed.flags import Failure
from hookreg.explain.hangs.local import LocalWatch
from hookreg.explain.hangs.stalls import (
    RankStatus,
    StallDetector,
    describe_ranks,
    status_of,
    with_implied_waits,
)
from hookreg.runs.folder.outcome import IncidentLog

# How long a rank may take to notice by itself that another has failed.
_GRACE_SECONDS = 10
_EXIT_SECONDS = 3
_runs = itertools.count()


class Watchdog:
    """Runs a thread that watches this process for hangs, and any other ranks for failures."""

    def __init__(self, task: Task, signals: SignalWatch, feeds: Mapping[str, BatchSource]) -> None:
        self.task = task
        self.local = LocalWatch(task, signals, feeds)
        self._store: Any = None
        if isinstance(task.dist, GroupCollectives):
            self._store = dist.PrefixStore(
                f"watchdog/{next(_runs)}", torch_internals.default_store()
            )
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._detector = StallDetector(task.rank, self.local.timeout)
        self._failure: Failure | None = None
        self._failure_seen_at = 0.0
        self._whereabouts: list[str] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hookreg-watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join(_GRACE_SECONDS)
        self.local.workers.close()

    def has_heard_of_failure(self) -> bool:
        with contextlib.suppress(dist.DistError):
            return self._store is not None and bool(self._store.check(["failure"]))
        return True

    def first_failure(self, error: BaseException) -> Failure | None:
        """Publish this rank's error, and return another rank's failure if that came first."""
        if self._store is None:
            return None
        if isinstance(error, RuntimeError) and " by peer" in str(error):
            error.add_note("Another rank has gone without a word. Was it killed, or out of memory?")
        own = Failure.of(error, self.task.rank)
        first = self._failure
        with contextlib.suppress(dist.DistError):  # the store may have gone with its node
            first = self._claim(own)
        if first is not None and first.is_stall:
            time.sleep(_GRACE_SECONDS)  # the thread ends the process
        return None if first is None or first.rank == own.rank else first

    def _claim(self, failure: Failure) -> Failure:
        text = json.dumps(asdict(failure), default=str)
        return Failure(**json.loads(self._store.compare_set("failure", "", text)))

    def _watch(self) -> None:
        interval = min(self._detector.timeout / 8, 1.0)
        for tick in itertools.count():
            if self._launcher is not None and os.getppid() != self._launcher:
                self._launcher = None
                log.warning("The launcher has gone, so this rank saves and leaves.")
                signal.raise_signal(signal.SIGTERM)
            if self._store is not None:
                with contextlib.suppress(dist.DistError):
                    self._read_failure()
                    if self._failure is None:
                        self._look_for_stall(tick)
            elif self.local.is_stalled() and self.local.is_news("stall"):
                self.local.warn_of_stall([])
            if (status := self.local.status_to_leave_with()) is not None:
                _exit_now(status)
            if self._failure is not None:
                self._follow(self._failure)
            if self._done.wait(interval):
                return

    def _read_failure(self) -> None:
        if self._failure is None and self._store.check(["failure"]):
            self._failure = Failure(**json.loads(self._store.get("failure")))
            self._failure_seen_at = time.monotonic()

    def _follow(self, failure: Failure) -> None:
        if failure.is_stall:
            log.debug("%s", failure.summary)
            # The first to leave may take the store along, or have the launcher end the others.
            with contextlib.suppress(dist.DistError):
                self._store.add("leaving", 1)
                deadline = time.monotonic() + _EXIT_SECONDS
                while (
                    self._store.add("leaving", 0) < self.task.dist.total(1)
                    and time.monotonic() < deadline
                ):
                    time.sleep(0.05)
            _exit_now(3)
        is_stuck = status_of(self.task, self.local.thread, 0, []).is_waiting
        if self.task.device.type != "cpu" and self.task.sections.place != CHECKPOINT:
            is_stuck = is_stuck or self.local.idle_seconds() > 6 * _GRACE_SECONDS
        if is_stuck and time.monotonic() - self._failure_seen_at > _GRACE_SECONDS:
            log.error("Leaving, because rank %d has failed: %s", failure.rank, failure.summary)
            _exit_now(failure.status)

    def _look_for_stall(self, tick: int) -> None:
        task, store = self.task, self._store
        is_late = self.local.idle_seconds() >= self.local.timeout / 2
        if not is_late:
            self._whereabouts = []
        own = status_of(task, self.local.thread, tick, self._whereabouts, is_late=is_late)
        if is_late and not own.is_waiting and self.local.is_news("where"):
            self._whereabouts = self.local.whereabouts()[0]
        store.set(f"rank/{task.rank}", json.dumps(asdict(own)))
        is_async = task.device.type != "cpu"
        looks = bool(self._whereabouts) and (task.rank == 0 or is_async)
        if not (self._detector.is_held_up(own) or looks):
            return
        keys = (f"rank/{rank}" for rank in task.dist.all_ranks)
        seen = [RankStatus(**json.loads(store.get(k))) if store.check([k]) else None for k in keys]
        if is_async:
            seen = with_implied_waits(seen)
            own = seen[task.rank] or own
        if not own.is_waiting:  # any rank that does will end the job
            is_everyone = all(x and x.whereabouts and not x.is_waiting for x in seen)
            should_warn = task.rank == 0 and is_everyone and self.local.is_stalled()
            if should_warn and self.local.is_news("stall"):
                self.local.warn_of_stall(describe_ranks(seen))
            return
        if (incident := self._detector.find_stall(seen)) is None:
            return
        incident = incident.placed(task)
        first = self._claim(Failure(task.rank, 3, incident.message, incident.record()))
        if first.rank == task.rank:
            with contextlib.suppress(OSError):
                if task.run_state.folder is not None:
                    IncidentLog(task).write(incident)
            with contextlib.suppress(OSError):
                print(as_plain_text(str(incident)), file=sys.stderr, flush=True)
        self._read_failure()


def _exit_now(status: int) -> NoReturn:
    """Kill the child processes and exit without unwinding, since the main thread is stuck."""
    for worker in multiprocessing.active_children():
        worker.kill()
    with contextlib.suppress(OSError):
        if os.isatty(1):
            os.write(1, b"\x1b[?25h\n")  # a progress bar has hidden the cursor
    os._exit(status)
