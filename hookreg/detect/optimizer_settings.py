"""Checks that an optimizer's settings can work, and that a script does not keep rebuilding it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from hookreg.core.errors import some
from hookreg.core.incident import Topic, define_kind
from hookreg.core.registry import register_hook
from hookreg.core.script import ScriptRecord
from hookreg.core.task import Task
from hookreg.detect.detector import Detector, Found, finding

KIND = "optimizer_settings"
REBUILDS = 8  # in a row, each for a single step

define_kind(
    KIND,
    Topic.LEARNING,
    "The optimizer's `eps` rounds to zero, its momentum or decay cannot settle, or it is built "
    "anew for each step",
    "The message names the setting",
    why="The updates divide by zero, grow without bound, or lose their momentum",
    example="torch.optim.Adam(model.half().parameters())  # eps=1e-8 is 0 in float16",
    is_cause=True,
)


@register_hook("optimizer_settings")
class OptimizerSettings(Detector):
    """Warns of an optimizer whose settings cannot work, or that is built anew for each step."""

    config_switch = True
    _has_looked = False

    def next_look(self, task: Task) -> float:
        return math.inf if self._has_looked else task.iteration

    def on_update(self, task: Task) -> None:
        has_looked, self._has_looked = self._has_looked, True
        if has_looked or not type(task.optimizer).__module__.startswith("torch.optim"):
            return
        name, own = type(task.optimizer).__name__, {id(p) for _, p in task.trained_parameters}
        built = [x for x in task.run_state.script.optimizers if x.parameter_ids & own]
        for group in task.optimizer.param_groups:
            for key, what, fix in _faults(task, group):
                line = built[-1].line if built else None
                self.warn_of_script(task, key, finding(KIND, f"{name} {what}.", line, fix))

    def on_end(self, task: Task) -> None:
        for place, incident in rebuilt_optimizers(task.run_state.script):
            self.warn_of_script(task, place, incident)


def rebuilt_optimizers(script: ScriptRecord) -> Found:
    """Yield the fault of many optimizers with momentum that have each made one step."""
    once = (x for x in script.optimizers if x.steps == 1 and x.has_state)
    for (line, _), count in Counter((x.line, x.parameter_ids) for x in once).most_common(1):
        if count >= REBUILDS:
            what = "a new optimizer is built for each step, so its momentum starts anew each time."
            yield "rebuilt", finding(KIND, what, line, "Build it once.")


def _faults(task: Task, group: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    numbers = {key: x for key, x in group.items() if isinstance(x, int | float)}
    members = set(group["params"])
    halves = [
        n
        for n, p in task.trained_parameters
        if p in members and p.dtype is torch.float16 and p.grad is not None
    ]
    is_adaptive = "betas" in group or "alpha" in group or "lr_decay" in group
    is_at_risk = halves and is_adaptive and not group.get("fused")
    if is_at_risk and not torch.tensor(numbers.get("eps", 1.0)).half():
        yield (
            "eps",
            f"has eps={group['eps']:g}, which is 0 in float16, the type of {some(halves, 3)}. A "
            "small gradient then makes its update divide by zero",
            "Keep the weights in float32 and use autocast, or set eps=1e-4.",
        )
    if numbers.get("momentum", 0) >= 1:
        what = f"has momentum={group['momentum']:g}, so no gradient is ever forgotten"
        yield "momentum", what, "Use a value below 1, such as 0.9."
    if (shrink := numbers.get("lr", 0) * numbers.get("weight_decay", 0)) >= 0.5:
        what = f"has lr x weight_decay = {shrink:.3g}, so each update wipes the weights out"
        yield "weight_decay", what, "Lower weight_decay."
