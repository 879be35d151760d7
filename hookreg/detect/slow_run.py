"""Warns once of each thing that slows a run down, with its cost and the remedy."""

from __future__ import annotations

import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

from hookreg._internal import torch_internals
from hookreg.core.hook import Hook, Stage
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.core.timeline import DATA
from hookreg.detect.detector import finding, is_named
from hookreg.detect.growth import CENSUSES, Trend
from hookreg.detect.wasted_time import find_waste
from hookreg.explain.memory.census import Census, take_census
from hookreg.explain.memory.footprint import duration_text
from hookreg.explain.ranks.pace import find_slow_rank
from hookreg.explain.ranks.records import Step

MIN_STEPS = 20
MAX_STEPS = 500
_LEAST_GAP = 4  # steps between two censuses of the memory
_SLOW_STEP = 0.02  # seconds. No step that compiles is quicker

# A step's seconds, those of them before its first batch was there, and each rank's own.
Timing = tuple[float, float, Sequence[tuple[float, float, float]]]

_NOTICEABLE_WAIT = 0.01  # seconds a step. Below that it is a tiny model, and not slow data
_NOTICEABLE_TOTAL = 1.0
_RECOMPILES = 6  # a short last batch and a few other shapes are to be expected

define_kind(
    "input_bound",
    Topic.SPEED,
    "Most of a step is spent waiting for data",
    "Add workers, or make samples cheaper to read",
    why="The model waits while the data is read",
    example="DataLoader(large_images, num_workers=0)",
)
define_kind(
    "recompiles",
    Topic.SPEED,
    "`torch.compile` keeps recompiling",
    "Keep changing numbers in tensors, and pad shapes or use `dynamic=True`",
    why="Each compilation takes seconds, and after a few torch gives up",
    example="compiled(x, step=step)",
)
define_kind(
    "anomaly_mode",
    Topic.SPEED,
    "`set_detect_anomaly(True)` was left on",
    "Remove it",
    why="Each step takes several times as long",
    example="torch.autograd.set_detect_anomaly(True)",
)
define_kind(
    "straggler",
    Topic.RANKS,
    "One rank is much slower than the others",
    "Look at its batches, its data and its device",
    why="All ranks wait for it in each step",
    example="if rank == 0:\n    save_image(batch, path)",
)


@register_hook("slow_run")
class SlowRun(Hook):
    """Warns of slow data, recompiles, anomaly mode, a slow rank, other waste or growing memory.

    A step only adds its times to a window. The checks run when the window is full, and the window
    lengthens as the run goes on.
    """

    stage = Stage.REPORT
    before = ("summary", "warning_summary")
    primary_only = only_reads = True
    config_switch = True

    def __init__(self) -> None:
        self.reported: set[str] = set()

    def on_start(self, task: Task) -> None:
        self._window = Window()
        self._steps: list[Timing] = []
        self._size = MIN_STEPS
        self._censuses: deque[Census] = deque(maxlen=CENSUSES)
        self._seconds: list[float] = []  # of the steps since the last census
        self._gap = _LEAST_GAP

    def on_step(self, task: Task) -> None:
        state = task.run_state
        step = state.step
        if step.accumulating:
            return
        # The step that meets torch's limit compiles nothing, and so may be quick.
        if step.seconds > _SLOW_STEP or self._window.recompiles.seconds:
            self._window.recompiles.look(step.seconds if state.progress.train else None)
        if state.progress.train:
            self._steps.append((step.seconds, step.data_seconds, step.work_by_rank))
            self._seconds.append(step.seconds)
            if len(self._seconds) >= self._gap:
                self._take_census(task)
            if len(self._steps) >= self._size:
                self._check(task)

    def on_end(self, task: Task) -> None:
        self._look_for_growth(task, is_last=True)
        self._report(task, "wasted_time", lambda: _wasted_time(task, self._window))

    def _take_census(self, task: Task) -> None:
        self._censuses.append(take_census(task, median(self._seconds)))
        steps = self._window.steps_seen + len(self._steps)
        self._seconds, self._gap = [], min(max(steps // 3, _LEAST_GAP), MAX_STEPS)
        self._look_for_growth(task, is_last=False)

    def _look_for_growth(self, task: Task, *, is_last: bool) -> None:
        if len(self._censuses) == CENSUSES:
            trend = Trend(task, self._censuses, is_last=is_last)
            if not is_last:  # by then the script may have freed its dataset
                task.run_state.script.memory.growth = trend.growths()
            self._report(task, "growth", trend.incident)

    def _report(self, task: Task, kind: str, check: Callable[[], Incident | None]) -> None:
        """Run a check, unless the run of any of the script's optimizers has reported its kind."""
        shared = task.run_state.script.reported
        if kind not in self.reported and (self.name, kind) not in shared and (incident := check()):
            self.reported.add(kind)
            shared.add((self.name, kind))
            if not is_named(task, incident):
                task.report(incident)

    def _check(self, task: Task) -> None:
        self._window.advance(self._steps)
        self._steps = []
        self._size = min(max(self._window.steps_seen // 8, MIN_STEPS), MAX_STEPS)
        for kind, check in CHECKS.items():
            self._report(task, kind, partial(check, task, self._window))

    def state_dict(self) -> dict[str, Any]:
        return {"reported": sorted(self.reported)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reported.update(state["reported"])  # so that a rollback repeats no warning


class Recompiles:
    """Records the duration of each train step in which torch.compile recompiled a function."""

    def __init__(self) -> None:
        self._counts = {code: len(x) for code, x in torch_internals.recompile_reasons().items()}
        self.seconds: dict[object, list[float]] = {}

    def look(self, seconds: float | None) -> None:
        for code, reasons in torch_internals.recompile_reasons().items():
            if len(reasons) > self._counts.get(code, 0) and seconds is not None:
                self.seconds.setdefault(code, []).append(seconds)
            self._counts[code] = len(reasons)


class Window:
    """Holds the latest steps' timings and the recompiles for the checks."""

    def __init__(self) -> None:
        self.recompiles = Recompiles()
        self.steps: Sequence[Timing] = ()
        self.steps_seen = 0

    def advance(self, steps: Sequence[Timing]) -> None:
        self.steps, self.steps_seen = steps, self.steps_seen + len(steps)
        self.seconds = median(step[0] for step in steps)


def _input_bound(task: Task, window: Window) -> Incident | None:
    wait = median(step[1] for step in window.steps)
    if not _is_noticeable(wait, window) or wait < 0.75 * window.seconds:
        return None
    loader = task.last_batch.loader
    lines = task.run_state.script.timeline.sampler.costly_lines(DATA)
    remedy = f"Raise {loader.workers_option} (now {loader.workers})" if loader else "Add workers"
    what = (
        f"{min(wait / window.seconds, 1):.0%} of a step is spent waiting for data: "
        f"{duration_text(wait)} of {duration_text(window.seconds)}."
    )
    fix = f"{remedy}, or make samples cheaper to read, by decoding and resizing ahead of time."
    incident = finding("input_bound", what, lines[0].line if lines else None, fix)
    incident.details |= {"data_seconds": wait, "step_seconds": window.seconds}
    return incident


def _recompiles(task: Task, window: Window) -> Incident | None:
    for code, seconds in window.recompiles.seconds.items():
        if len(seconds) >= _RECOMPILES and (reasons := torch_internals.recompile_reasons()[code]):
            reason = re.sub(r"^\d+/\d+: ", "", str(reasons[-1])).splitlines()[0].partition("  #")[0]
            return Incident(
                "recompiles",
                f"torch.compile has recompiled {getattr(code, 'co_qualname', code)} in "
                f"{len(seconds)} steps, which took {sum(seconds):.1f} s. A usual one takes "
                f"{duration_text(window.seconds)}, and at its limit it stops compiling that "
                f"function.\nThe last reason: {reason.strip():.300}\nKeep a number that changes in "
                "a tensor. Pad shapes that change, or compile with dynamic=True.",
                details={"steps": len(seconds), "seconds": sum(seconds)},
            )
    return None


def _anomaly_mode(task: Task, window: Window) -> Incident | None:
    if not torch.is_anomaly_enabled():
        return None
    with torch.autograd.set_detect_anomaly(False):
        usual = _seconds_for_an_operation()
    return Incident(
        "anomaly_mode",
        f"autograd's anomaly mode is on. It records a stack for every operation, which here takes "
        f"{1e6 * _seconds_for_an_operation():.0f} us instead of {1e6 * usual:.0f}, in a step of "
        f"{duration_text(window.seconds)}.\nRemove torch.autograd.set_detect_anomaly(True). "
        "hookreg traces a NaN to its operation without it.",
    )


@torch.enable_grad()
def _seconds_for_an_operation(count: int = 50) -> float:
    value, start = torch.ones(1, requires_grad=True, device="cpu"), time.perf_counter()
    for _ in range(count):
        value = value + 1
    value.backward()
    return (time.perf_counter() - start) / count


def _straggler(task: Task, window: Window) -> Incident | None:
    steps = [
        [Step(elements=size, seconds=busy, data_seconds=data) for size, busy, data in work]
        for _, _, work in window.steps[-MIN_STEPS:]
        if len(work) > 1
    ]
    found = len(steps) >= 0.8 * MIN_STEPS and find_slow_rank(range(len(steps[0])), steps)
    if not found:
        return None
    wait = found.details["seconds"] - found.details["others_seconds"]
    return found if _is_noticeable(wait / 2, window) else None


def _wasted_time(task: Task, window: Window) -> Incident | None:
    return find_waste(task.run_state.script.timeline, task.last_batch.epoch)


def _is_noticeable(wait: float, window: Window) -> bool:
    return wait >= _NOTICEABLE_WAIT and wait * window.steps_seen >= _NOTICEABLE_TOTAL


CHECKS: dict[str, Callable[[Task, Window], Incident | None]] = {
    "input_bound": _input_bound,
    "recompiles": _recompiles,
    "anomaly_mode": _anomaly_mode,
    "straggler": _straggler,
    "wasted_time": _wasted_time,
}
