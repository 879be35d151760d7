"""Warns of a loss that has no minimum, as when a log-likelihood is not negated."""

from __future__ import annotations

import math
from itertools import pairwise
from statistics import median

from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.detect.detector import Detector, finding, has_cause
from hookreg.detect.traces import is_trained_on, loss_calls

MIN_UPDATES = 32


@register_hook("runaway_loss")
class RunawayLoss(Detector):
    """Warns, when a run ends, of a loss that has begun below zero and has fallen without end."""

    config_switch = True
    before = ("not_learning",)
    _is_ascent = False
    first_look = math.inf

    def see_trace(self, task: Task, batch: BatchRecord) -> None:
        # One of torch's losses is negated on purpose, as to make a model forget.
        self._is_ascent |= is_trained_on(batch) and bool(loss_calls(batch))

    def on_end(self, task: Task) -> None:
        history, script = task.run_state.history, task.run_state.script
        # An actor's loss follows its critic, and a generator's its discriminator.
        if len(losses := history.losses()) < MIN_UPDATES or len(script.models) > 1:
            return
        levels = [-x for x in _quarters(losses)]
        norms = _quarters([x.grad_norm for x in history.points])
        # The likelihood of a density may fall below zero too, but ever more slowly.
        gains = [b - a for a, b in pairwise(levels)]
        is_endless = min(gains) > 0 and gains[-1] > 0.7 * gains[0] and norms[-1] >= norms[0]
        is_far = losses[0] < 0 and max(losses) < 0 and levels[-1] > 10 * max(-losses[0], 1)
        if is_endless and is_far and not (self._is_ascent or has_cause(task)):
            what = (
                f"the loss is negative from the start, and falls without bound: from "
                f"{losses[0]:.3g} to {losses[-1]:.3g}. So it has no minimum, or the wrong sign."
            )
            line = next((x.line for x in task.run_state.step.events if x.name == "backward"), None)
            fix = "An optimizer minimises. If this is a log-likelihood or a score, negate it."
            self.warn(task, "", finding("loss_wiring", what, line, fix))


def _quarters(values: list[float]) -> list[float]:
    """Return the median of each quarter of the values."""
    return [median(values[n * len(values) // 4 : (n + 1) * len(values) // 4]) for n in range(4)]
