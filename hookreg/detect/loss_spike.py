"""Notices a loss far above its recent range, and can skip it or go back to before it."""

from __future__ import annotations

import math
from collections import deque
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from hookreg.core.hook import Hook, Stage
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.registry import register_hook
from hookreg.core.task import Task

MIN_HISTORY = 10

define_kind(
    "loss_spike",
    Topic.LEARNING,
    "The loss jumped far above its recent range. Off unless `+HOOKS.loss_spike=true`",
    "Look at the step's samples. The hook can skip the step or roll back",
    why="One such step can undo hours of training",
    example='batch["target"][0] = 1e6',
)


@register_hook("loss_spike")
class LossSpike(Hook):
    """Detects a spike in the loss, and warns, skips the step, rolls back or stops the run.

    A spike exceeds the highest of the last `window` losses by `threshold` times their range.
    """

    stage = Stage.CHECK
    follows_one_loss = True
    after = ("check_nan", "loss_scale")

    def __init__(
        self,
        action: Literal["warn", "skip", "rollback", "stop"] = "warn",
        threshold: PositiveFloat = 3.0,
        window: Annotated[int, Field(ge=MIN_HISTORY)] = 100,
        max_skips: NonNegativeInt = 10,
        max_rollbacks: NonNegativeInt = 3,
        lookback: NonNegativeInt = 2,
    ) -> None:
        self.action = action
        self.needs_runner = action == "rollback"
        self.threshold = threshold
        self.max_skips = max_skips
        self.max_rollbacks = max_rollbacks
        self.lookback = lookback
        self.recent: deque[float] = deque(maxlen=window)
        self.first: float | None = None
        self.spikes_in_a_row = 0

    def on_start(self, task: Task) -> None:
        if self.action == "rollback" and task.phase_idx < 0:
            task.save_checkpoint()  # somewhere to go back to

    def on_backward(self, task: Task) -> None:
        loss = task.step_loss
        if not math.isfinite(loss):
            return
        if len(self.recent) >= MIN_HISTORY and loss > self._limit():
            self.spikes_in_a_row += 1
            incident = self._incident(task, loss)
            task.report(incident)
            # One spike must not hide the next. Ten in a row that were let pass are the new level.
            if incident.action != "warn" or self.spikes_in_a_row < MIN_HISTORY:
                return
            self.recent.clear()
        self.first = loss if self.first is None else self.first
        self.recent.append(loss)
        self.spikes_in_a_row = 0

    def _limit(self) -> float:
        lowest, highest = min(self.recent), max(self.recent)
        # As a loss nears zero so does its range, and any hard batch would count as a spike.
        least_range = min(0.1 * abs(self.first or 0.0), 20 * abs(highest))
        return highest + self.threshold * max(highest - lowest, least_range)

    def _incident(self, task: Task, loss: float) -> Incident:
        lowest, highest = min(self.recent), max(self.recent)
        incident = Incident(
            "loss_spike",
            f"the loss is {loss:.4g}, after {len(self.recent)} steps between {lowest:.4g} and "
            f"{highest:.4g}.",
            self.action,
            samples=[index for batch in task.step_batches for index in batch.indices or ()] or None,
            details={"loss": loss, "recent_range": [lowest, highest]},
        )
        if self.action == "skip" and self.spikes_in_a_row > self.max_skips:
            incident.action = "stop"
            incident.message += f"\nThe {self.max_skips} steps before it were skipped too."
        elif self.action == "rollback" and task.rollbacks >= self.max_rollbacks:
            incident.action = "stop"
            incident.message += f"\nThe run has been rolled back {task.rollbacks} times already."
        elif self.action == "rollback":
            # A spike often shows only after the update that caused it.
            incident.details["first_bad_iteration"] = max(task.iteration - self.lookback, 0)
        return incident

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self.recent), "first": self.first, "spikes": self.spikes_in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent = deque(state["recent"], maxlen=self.recent.maxlen)
        self.first, self.spikes_in_a_row = state["first"], state["spikes"]
