"""Following one metric from phase to phase, to know when it improves."""

from __future__ import annotations

import math
from typing import Any, Literal

from hookreg.core.errors import ConfigError, suggest
from hookreg.core.task import Task

Mode = Literal["auto", "min", "max"]


class Monitor:
    """Reads test phases, or train phases in a run that has no others."""

    def __init__(self, metric: str, mode: Mode, *, metric_key: str, mode_key: str) -> None:
        self.metric = metric
        self.mode = mode
        self.best: float | None = None
        self._metric_key = metric_key
        self._mode_key = mode_key

    def start(self, task: Task) -> None:
        """Choose the direction, which also finds a misspelt name before training."""
        if self.mode != "auto":
            return
        set_mode = f"set {self._mode_key} to min or max"
        meters = task.meters | {name: meter for name, (meter, _) in task.hook_meters.items()}
        if self.metric.partition(".")[0] == "loss":
            self.mode = "min"
        elif self.metric not in meters:
            raise ConfigError(
                f"{self._metric_key}: there is no metric {self.metric}. "
                f"{suggest(self.metric, ['loss', *meters])} If a hook logs it, {set_mode}."
            )
        elif (higher := getattr(meters[self.metric], "higher_is_better", None)) is not None:
            self.mode = "max" if higher else "min"
        else:
            raise ConfigError(f"The meter {self.metric} has no higher_is_better, so {set_mode}.")

    def watches(self, task: Task) -> bool:
        return task.train == (task.test_data is None)

    def improved(self, task: Task, min_delta: float = 0.0) -> bool:
        """Whether the phase that just ended is the best so far. NaN and infinity never are."""
        # Ranks must decide alike, and a hook may have logged the value on rank 0 alone.
        metrics = task.dist.gather_objects(task.metrics)[0]
        numbers = {key: x for key, x in metrics.items() if isinstance(x, int | float)}
        if self.metric not in numbers:
            raise ConfigError(
                f"{self._metric_key}: the {task.phase} phase gave no number called {self.metric}. "
                f"{suggest(self.metric, numbers)}"
            )
        value = numbers[self.metric]
        sign = 1 if self.mode == "max" else -1
        if math.isfinite(value) and (self.best is None or sign * (value - self.best) > min_delta):
            self.best = value
            return True
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The best of another metric says nothing about this one.
        self.best = state["best"] if state.get("metric") == self.metric else None
