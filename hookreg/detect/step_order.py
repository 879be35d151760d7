"""Follows one gradient through a script's calls of zero_grad, backward, clipping and step."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from typing import NamedTuple

from hookreg._internal.lines import short
from hookreg.core.incident import Topic, define_kind
from hookreg.core.records import PROBED_STEPS
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.detect.detector import Detector, Found, finding

KIND = "step_order"
REPEATS = 3  # steps that must show a fault, since a script may skip or repeat one on purpose

define_kind(
    KIND,
    Topic.LEARNING,
    "A script's gradients are never cleared, are cleared before they are used, or are clipped or "
    "applied at the wrong moment",
    "Keep to the order `zero_grad`, `backward`, `unscale_`, clipping, `step`",
    why="The update then uses another gradient than that of its batches",
    example="loss.backward()\noptimizer.step()\nclip_grad_norm_(model.parameters(), 1.0)",
    is_cause=True,
)


class Call(NamedTuple):
    """An event, with the norm of one of the optimizer's gradients before and after it."""

    name: str
    line: str | None
    before: float
    after: float

    @property
    def adds(self) -> bool:
        """Whether it is a backward pass that has reached this optimizer's parameters."""
        return self.name == "backward" and self.after != self.before


@register_hook("step_order")
class StepOrder(Detector):
    """Warns of gradients that a script clears, clips or applies in the wrong order."""

    config_switch = True
    needs = ("events",)

    def on_start(self, task: Task) -> None:
        self._seen = Counter[str]()
        self._applied = 0.0  # the gradient's norm at the update before

    def next_look(self, task: Task) -> float:
        return task.iteration if task.run_state.history.updates <= PROBED_STEPS else math.inf

    def on_update(self, task: Task) -> None:
        calls = []
        for event in task.run_state.step.events:
            if norms := [task.readings.arrived(x)[0] for x in event.norms]:
                calls.append(Call(event.name, event.line, norms[0], norms[-1]))
        if not calls or calls[-1].name != "step":
            return
        applied, self._applied = self._applied, calls[-1].before
        if not all(math.isfinite(call.after) for call in calls):  # a scaler has overflowed
            return
        faults = (*_carried(task, calls, applied), *_discarded(task, calls), *_clipped(calls))
        for key, incident in dict((*faults, *_scaled(calls))).items():
            self._seen[key] += 1
            if self._seen[key] == REPEATS:
                self.warn(task, key, incident)


def _carried(task: Task, calls: list[Call], applied: float) -> Found:
    """Yield the fault of a backward pass that adds to gradients which are not this step's."""
    if not (passes := [call for call in calls if call.adds]):
        return
    if passes[0].before == applied != 0 and all(x.after for x in calls[calls.index(passes[0]) :]):
        what = "the gradients are never cleared, so each update uses the sum of all earlier ones."
        fix = "Call optimizer.zero_grad() once for each step, before this backward pass."
        yield "carried", finding(KIND, what, passes[0].line, fix)
        return
    # As in a GAN, where the generator's loss also reaches the discriminator.
    last, earlier = passes[-1], calls[: calls.index(passes[-1])]
    others = [n for n, call in enumerate(earlier) if call.name == "step"]
    source = next((x for x in reversed(earlier[: max(others, default=0)]) if x.adds), None)
    # An encoder that several heads share is meant to add up their losses.
    script = task.run_state.script
    is_meant = script.is_shared_pass or not script.is_adversarial
    if source is None or source.line == last.line or is_meant:
        return
    if last.before and all(call.after for call in earlier[earlier.index(source) :]):
        what = (
            f"the gradients are not cleared after the backward pass{short(source.line)}, which "
            "was for another optimizer, so that loss leaks into this update."
        )
        fix = "Call this optimizer's zero_grad() right before its own backward pass."
        yield "leaked", finding(KIND, what, last.line, fix)


def _discarded(task: Task, calls: list[Call]) -> Found:
    """Yield the fault of backward passes whose gradients are cleared before any step."""
    passes = [n for n, call in enumerate(calls) if call.adds]
    if not passes or not calls[passes[-1]].after:
        return
    last, ending = calls[passes[-1]], calls[passes[-1] + 1 :]
    if not ending[-1].before:
        norms = task.run_state.step.grad_norms
        if not norms or any(norms.values()):  # unknown, or only a part is frozen
            return
        line = next((x.line for x in ending if x.name == "zero_grad" and x.before), last.line)
        what = "the gradients are cleared between backward and step, so the update uses none."
        yield "cleared", finding(KIND, what, line, "Clear them before backward, or after step.")
        return
    # A script that keeps each pass's gradient elsewhere, as DP-SGD does, writes its own one back.
    if ending[0].before != last.after or calls[-1].before != [last, *ending][-2].after:
        return
    lost, line = 0, None
    for start, end in itertools.pairwise(passes):
        between = calls[start + 1 : end]
        is_used = any(x.name in ("step", "scaler_update") for x in between)
        if calls[start].line == last.line and not (calls[end].before or is_used):
            lost += 1
            line = next((x.line for x in between if x.name == "zero_grad"), last.line)
    # SAM and adversarial training go through one batch several times.
    if lost and _has_new_batches(task, lost):
        what = (
            f"the gradients of {lost} backward pass{'es' * (lost > 1)}{short(last.line)} are "
            "cleared before any step uses them, so each update has only the last batch's."
        )
        fix = (
            "Call step after each backward pass or, to accumulate, call zero_grad only after step."
        )
        yield "discarded", finding(KIND, what, line, fix)


def _has_new_batches(task: Task, lost: int) -> bool:
    batch = task.last_batch
    if batch.number is None:
        return lost > 1
    return batch.number >= lost and task.run_state.step.dropped_batch != batch.number


def _clipped(calls: list[Call]) -> Found:
    """Yield the fault of clipping that changes no update."""
    if not (passes := [n for n, call in enumerate(calls) if call.adds]):
        return
    if any(call.name == "clip" for call in calls[passes[-1] :]):
        return
    start = passes[0]
    # Beside another optimizer, a clipping that finds no gradient here may be that one's.
    is_alone = all(call.name != "step" for call in calls[:-1])
    for call in (x for x in calls[:start] if x.name == "clip"):
        if call.after != call.before and not calls[start].before:
            what = "the gradients are clipped after the step has used them, which has no effect."
        elif is_alone and not call.before:
            what = "the gradients are clipped before backward has computed any, to no effect."
        else:
            continue
        yield "clipped", finding(KIND, what, call.line, "Clip between backward and step.")


def _scaled(calls: list[Call]) -> Found:
    """Yield the fault of gradients that are clipped or applied with a GradScaler's factor."""
    names = [call.name for call in calls]
    if "unscale" in names:
        unscale = calls[place := len(names) - 1 - names[::-1].index("unscale")]
        since = max((n for n, call in enumerate(calls[:place]) if call.adds), default=0)
        for call in (x for x in calls[since:place] if x.name == "clip" and x.after < x.before):
            if unscale.after < unscale.before:
                what = (
                    "the gradients are clipped while they are still scaled, so after unscaling "
                    f"they are {unscale.before / (unscale.after or math.nan):,.0f} times too small."
                )
                fix = "Call scaler.unscale_(optimizer) first."
                yield "scaled", finding(KIND, what, call.line, fix)
    elif "scale" in names and "scaler_update" not in names and names.count("step") == 1:
        what = "the loss is scaled by a GradScaler, and the optimizer gets the scaled gradients."
        fix = "Call scaler.step(optimizer) and scaler.update() in place of optimizer.step()."
        yield "unscaled", finding(KIND, what, calls[-1].line, fix)
