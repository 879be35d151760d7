"""Following one metric from phase to phase, to know when it improves."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

from hookreg._internal import schedulers
from hookreg.core.errors import ConfigError, suggest
from hookreg.core.hook import handles
from hookreg.core.protocols import Meter
from hookreg.core.registry import REGISTERED
from hookreg.core.splits import data_name
from hookreg.core.task import Task

Mode = Literal["auto", "min", "max"]


def meters_of(task: Task, split: str) -> tuple[dict[str, Meter], dict[str, Meter]]:
    """Return the meters that measure the split: the task's own, and the hooks'."""
    splits = task.run_state.splits
    own = {n: x for n, x in task.meters.items() if splits.covers(splits.meters.get(n), split)}
    of_hooks = {n: x for n, (x, where) in task.hook_meters.items() if splits.covers(where, split)}
    return own, of_hooks


def known_metrics(task: Task) -> dict[str, str | None]:
    """Map each metric of the deciding split to its better direction: min, max or None.

    A meter's name also stands for the entries of its result, as `loss` does for its terms.
    """
    splits, traits = task.run_state.splits, task.task_traits
    known: dict[str, str | None] = {}
    if traits.evaluates_loss or splits.deciding == "train":
        known = dict.fromkeys(["loss", *traits.from_loss], "min")
    own, of_hooks = meters_of(task, splits.deciding)
    for name, meter in (own | of_hooks).items():
        higher = getattr(meter, "higher_is_better", None)
        known[name] = None if higher is None else "max" if higher else "min"
    return known


def _no_such_metric(task: Task, metric: str, key: str) -> str:
    deciding = data_name(task.run_state.splits.deciding)
    hint = suggest(metric, known_metrics(task))
    return f"{key}: there is no metric {metric} on the {deciding}. {hint}"


def metric_value(metrics: Mapping[str, Any], metric: str, split: str, key: str) -> float:
    """Return a number from a phase's metrics, or raise a ConfigError that names the config key."""
    numbers = {name: x for name, x in metrics.items() if isinstance(x, int | float)}
    if metric not in numbers:
        raise ConfigError(
            f"{key}: the {split} phase gave no number called {metric}. {suggest(metric, numbers)}"
        )
    return numbers[metric]


def check_scheduler_metric(task: Task) -> None:
    metric, key = task.run_state.optimization.config.scheduler_metric, "OPTIMIZER.scheduler_metric"
    for plateau in schedulers.plateaus(task.scheduler):
        known = known_metrics(task)
        if (name := metric if metric in known else metric.partition(".")[0]) not in known:
            raise ConfigError(_no_such_metric(task, metric, key))
        if (mode := known[name]) not in (None, plateau.mode) and name == metric:
            raise ConfigError(
                f"ReduceLROnPlateau follows {metric}, so with mode='{plateau.mode}' it would cut "
                f"the learning rate of a run that improves. Give it mode='{mode}', or set {key}."
            )


def comparable_since(task: Task, metric: str) -> int:
    """Return the iteration of the last resume that changed the metric or its data, or -1."""
    names = "*", metric.partition(".")[0].removesuffix("_ema")
    return max(task.run_state.redefined.get(name, -1) for name in names)


class Monitor:
    """Tracks the best value of one metric on the deciding split, such as the validation data."""

    def __init__(self, metric: str, mode: Mode, *, metric_key: str, mode_key: str) -> None:
        self.metric = metric
        self.mode: str = mode
        self.best: float | None = None
        self._basis: dict[str, Any] = {}  # what `best` was measured by
        self._metric_key = metric_key
        self._mode_key = mode_key

    def start(self, task: Task) -> None:
        """Resolve the mode `auto` to min or max, and refuse a misspelt metric before training."""
        if task.settings.test_only:
            return
        known, set_mode = known_metrics(task), f"set {self._mode_key} to min or max"
        name = self.metric if self.metric in known else self.metric.partition(".")[0]
        if name not in known and (self.mode == "auto" or not _may_be_logged(task, self.metric)):
            problem = _no_such_metric(task, self.metric, self._metric_key)
            raise ConfigError(problem + f" If a hook logs it, {set_mode}." * (self.mode == "auto"))
        if self.mode == "auto":
            if (mode := known[name]) is None:
                raise ConfigError(f"The meter {name} has no higher_is_better, so {set_mode}.")
            self.mode = mode

    def watches(self, task: Task) -> bool:
        state = task.run_state
        return state.progress.split == state.splits.deciding and not task.settings.test_only

    def improved(self, task: Task, min_delta: float = 0.0) -> bool:
        """Return whether the ended phase has the best value so far. NaN and infinity never do."""
        self.forget_if_redefined(task)
        # Ranks must decide alike, and a hook may have logged the value on rank 0 alone.
        metrics = task.dist.gather_objects(task.metrics)[0]
        value = metric_value(metrics, self.metric, task.split, self._metric_key)
        sign = 1 if self.mode == "max" else -1
        if math.isfinite(value) and (self.best is None or sign * (value - self.best) > min_delta):
            self.best = value
            return True
        return False

    def forget_if_redefined(self, task: Task) -> bool:
        """Reset `best` if the metric, its mode or its data has changed. Return True if so."""
        basis = {"metric": self.metric, "mode": self.mode}
        was, self._basis = self._basis, basis | {"since": comparable_since(task, self.metric)}
        if is_redefined := bool(was) and not ({"since": -1} | was).items() <= self._basis.items():
            self.best = None
        return is_redefined

    def state_dict(self) -> dict[str, Any]:
        return self._basis | {"best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
        self._basis = {key: state[key] for key in ("metric", "mode", "since") if key in state}


def _may_be_logged(task: Task, metric: str) -> bool:
    """Return whether the engine, loss scaling or any rank's user hook may log the metric."""
    users = (hook for hook in task.services.hooks() if type(hook) not in REGISTERED.built_in)
    is_logged = any(task.dist.gather_objects(any(handles(x, "on_phase_end") for x in users)))
    return is_logged or metric in ("samples", "loss_scale", "overflows", *task.position)
