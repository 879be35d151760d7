"""The summary's line on the updates: their number, their learning rates and their gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import median

from hookreg._internal.optimizer_list import class_names
from hookreg.core.task import Task
from hookreg.detect.summary.wording import owner, percent
from hookreg.runs.folder.summary import Line


def update_line(task: Task, began: int, iteration: int) -> Iterator[Line]:
    """Yield the line on this launch's updates, which were made from iteration `began` on."""
    history, stand_in = task.run_state.history, task.run_state.optimization.stands_in_for
    if not history.updates:
        return
    name = stand_in or class_names(task.optimizer)
    # A script's closure is followed call by call.
    is_closure = name == "LBFGS" and task.last_batch.has_own_backward
    text = f"{history.updates:,}{' evaluations' * is_closure} by {name}"
    if began and stand_in is None:
        text += f" since iteration {began:,}"
    skipped = max(iteration - began - history.updates - history.unlabelled, 0) + history.overflows
    text += f", and {history.unlabelled:,} with no label" * bool(history.unlabelled)
    parts = [text + f", {skipped:,} skipped" * bool(skipped)]
    if stand_in is None:
        parts += [_rates(task), _gradients(task), _movement(task)]
    text = owner(task) + "; ".join(filter(None, parts))
    yield {"topic": "Updates", "text": text, "updates": history.updates, "skipped": skipped}


def _rates(task: Task) -> str:
    history, groups = task.run_state.history, task.optimizer.param_groups
    rates = [x.rate for x in (*history.points, history.recent[-1]) if not math.isnan(x.rate)]
    if not rates:
        return ""
    first, peak, last = rates[0], history.peak_rate, rates[-1]
    differ = len({x["lr"] for x in groups if isinstance(x.get("lr"), int | float)}) > 1
    text = f"{'highest ' * differ}learning rate {first:.3g}"
    text += f", up to {peak:.3g}" * (peak > first)
    if (lowest := min(rates[rates.index(max(rates)) :])) < 0.9 * last:
        text += f", down to {lowest:.3g}"
    text += f", then {last:.3g}" * (last < peak or lowest < 0.9 * last)
    decay = max((float(x.get("weight_decay") or 0) for x in groups), default=0)
    return text + (f", weight decay {decay:.3g}" if decay else "")


def _gradients(task: Task) -> str:
    points = task.run_state.history.points
    clips = [(task.readings.arrived(x.clip[0])[0], x.clip[1]) for x in points if x.clip]
    if clips := [(norm, limit) for norm, limit in clips if math.isfinite(norm)]:
        share = sum(norm > limit for norm, limit in clips) / len(clips)
        middle = median(norm for norm, _ in clips)
        return f"{percent(share)} clipped to {clips[-1][1]:g}, from a median norm of {middle:.3g}"
    norms = [x.grad_norm for x in points if math.isfinite(x.grad_norm)]
    return f"median gradient norm {median(norms):.3g}" if norms else ""


def _movement(task: Task) -> str:
    if (share := task.run_state.history.movement(task.trained_parameters)) is None:
        return ""
    return f"the weights moved by {'about ' * (share >= 0.0005)}{percent(share)}" if share else ""
