"""Logs a step's gradient norm, speed and time left, for every hook that writes or shows them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import ClassVar

from pydantic import PositiveInt

from hookreg.core.hook import Hook, Stage
from hookreg.core.records import StepRecord
from hookreg.core.registry import register_hook
from hookreg.core.task import Task


@register_hook("step_stats")
class StepStats(Hook):
    """Logs the gradient norm, speed, ETA and loss terms, for other hooks to write or show.

    Config:
        every: Log every n iterations.
        rolling_steps: If positive, also give speed and ETA over the last n iterations.
    """

    stage = Stage.REPORT
    before = ("progress",)
    primary_only = True
    config_switch = True
    config_keys: ClassVar[Mapping[str, str]] = {
        "every": "LOG_FREQUENCY",
        "rolling_steps": "HOOKS.PERF_STATS.ROLLING_BTIME_FREQ",
    }

    def __init__(self, every: PositiveInt = 10, rolling_steps: int = -1) -> None:
        self.every = every
        self._recent: deque[float] = deque(maxlen=max(rolling_steps, 0))
        self._other_turns: dict[object, StepRecord] = {}
        self._steps = 0
        self._seconds = 0.0

    def on_backward(self, task: Task) -> None:
        # A hook that clips has logged the norm from before it did.
        is_due = (task.iteration + 1) % self.every == 0 and "grad_norm" not in task.logged
        if is_due and task.grad_norms:
            task.log(grad_norm=math.hypot(*task.grad_norms.values()))

    def on_step(self, task: Task) -> None:
        if not task.train or task.accumulating:
            return
        self._steps += 1
        for turn in task.run_state.step.other_turns:  # which may have no turn in a logged step
            self._other_turns[tuple(turn.last_batch.loss_parts)] = turn
        self._seconds += task.step_seconds
        self._recent.append(task.step_seconds)
        if task.iteration % self.every == 0:
            self._log(task)

    def _log(self, task: Task) -> None:
        steps_left = None if task.max_iteration is None else task.max_iteration - task.iteration
        seconds = self._seconds / self._steps
        eta = None if steps_left is None else max(steps_left, 0) * seconds
        samples = sum(batch.size or 0 for batch in task.step_batches)
        task.log(step_seconds=seconds, eta_seconds=eta)
        if self._recent and len(self._recent) == self._recent.maxlen:
            seconds = sum(self._recent) / len(self._recent)
            eta = None if steps_left is None else max(steps_left, 0) * seconds
            task.log(rolling_step_seconds=seconds, rolling_eta_seconds=eta)
        task.log(samples_per_second=task.dist.total(samples) / seconds)
        for step in (task.run_state.step, *self._other_turns.values()):
            task.log(**_loss_parts(step))
        self._other_turns.clear()
        traits, rates = task.task_traits, task.run_state.optimization.group_lrs
        more = {f"lr.{name}": rate for name, rate in rates.items()}
        more |= {name: function(task.step_loss) for name, function in traits.from_loss.items()}
        if unit := traits.weight_unit:
            weight = task.dist.total(task.run_state.step.weight)
            more[f"{unit}_per_second"] = weight / seconds
        task.log(**{name: value for name, value in more.items() if name not in task.logged})


def _loss_parts(step: StepRecord) -> dict[str, float]:
    batches = [batch for batch in step.batches if batch.weight]
    total_weight = step.divisor(sum(batch.weight for batch in batches))
    parts: dict[str, float] = {}
    for batch in batches:
        values = step.readings.arrived(batch.numbers or [])[1:]
        for name, value in zip(batch.loss_parts, values, strict=True):
            parts[name] = parts.get(name, 0.0) + value * batch.weight / total_weight
    return parts
