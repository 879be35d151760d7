"""Saves by phase, by iteration, on a new best, and at the end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from hookreg.core.hook import Hook, Stage
from hookreg.core.monitor import Mode, Monitor
from hookreg.core.registry import register_hook
from hookreg.core.task import Task


@register_hook("checkpoint")
class Checkpoint(Hook):
    """A hook that comes after it finds the file. With none, a large one may be written later.

    Config:
        every_phases: Save after train phases 0, n, 2n, ...; 0 for never.
        every_iterations: If positive, also save every n iterations.
        best_metric: Also keep the best checkpoint by this metric, as `best.pt`.
        best_mode: `min` or `max`. `auto` minimises a loss, and asks a meter's `higher_is_better`.
    """

    stage = Stage.SAVE
    reads_checkpoints = False
    optional_events = ("on_phase_end",)
    config_switch = True
    config_keys: ClassVar[Mapping[str, str]] = {
        "every_phases": "CHECKPOINT.CHECKPOINT_FREQUENCY",
        "every_iterations": "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY",
        "best_metric": "CHECKPOINT.BEST_METRIC",
        "best_mode": "CHECKPOINT.BEST_MODE",
    }

    def __init__(
        self,
        every_phases: int = 1,
        every_iterations: int = -1,
        best_metric: str | None = None,
        best_mode: Mode = "auto",
    ) -> None:
        self.every_phases = every_phases
        self.every_iterations = every_iterations
        self.needs_runner = best_metric is not None
        self.monitor = None
        if best_metric is not None:
            keys = self.config_keys
            self.monitor = Monitor(
                best_metric, best_mode, metric_key=keys["best_metric"], mode_key=keys["best_mode"]
            )

    def on_start(self, task: Task) -> None:
        task.services.save_when_finished()
        if self.monitor is not None:
            self.monitor.start(task)

    def on_step(self, task: Task) -> None:
        if self.every_iterations <= 0 or not task.train:
            task.services.pause(self)
        elif not task.accumulating and task.iteration % self.every_iterations == 0:
            task.services.write_checkpoint()

    def on_phase_end(self, task: Task) -> None:
        if self.monitor is not None and self.monitor.watches(task) and self.monitor.improved(task):
            task.services.write_checkpoint(best=True)
        elif task.train and _is_due(task.train_phase_idx, self.every_phases):
            task.services.write_checkpoint()

    def state_dict(self) -> dict[str, Any]:
        return {} if self.monitor is None else self.monitor.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.monitor is not None:
            self.monitor.load_state_dict(state)


def _is_due(counter: int, every: int) -> bool:
    return every > 0 and counter % every == 0
