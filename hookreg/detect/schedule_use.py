"""Checks the learning rates that the updates really had, and how a script steps its scheduler."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise

import torch

from hookreg._internal import schedulers
from hookreg._internal.lines import short
from hookreg.core.history import Update
from hookreg.core.incident import Topic, define_kind
from hookreg.core.registry import register_hook
from hookreg.core.script import OptimizerRecord
from hookreg.core.task import Task
from hookreg.detect.detector import Detector, Fault, finding, findings

KIND = "schedule_use"
MIN_UPDATES = 32
MAX_TOTAL = 50_000  # samples of an evaluation
GONE = 2e-3  # of the highest rate

define_kind(
    KIND,
    Topic.LEARNING,
    "The learning rate is always zero, its warm-up never ends or restarts with each epoch, or the "
    "scheduler is never stepped or is given the wrong thing",
    "Step the scheduler of the optimizer that trains, in the unit that it counts in",
    why="The run trains at another rate than its schedule describes, often at nearly none",
    example="scheduler = StepLR(optimizer, 10)\n...\nscheduler.step(val_loss)",
    is_cause=True,
)


@register_hook("schedule_use")
class ScheduleUse(Detector):
    """Warns, when a run ends, of a learning rate that has not followed a sensible schedule."""

    config_switch = True
    before = ("not_learning",)
    first_look = math.inf

    def on_end(self, task: Task) -> None:
        history, script = task.run_state.history, task.run_state.script
        points = [x for x in history.points if not math.isnan(x.rate)]
        is_named = any(kind in ("dead_schedule", "schedule_length") for kind, _ in findings(task))
        if history.updates < MIN_UPDATES or not points or is_named:
            return
        ids = {id(p) for _, p in task.trained_parameters}
        records = [x for x in script.optimizers if x.parameter_ids & ids]
        own = next((x for x in reversed(records) if x.steps), None)
        faults = [*_of_scheduler(task, own, records, points)] if own else []
        for what, line, fix in (faults or [*_of_rates(points, history.turns)])[:1]:
            self.warn(task, "", finding(KIND, what, line, fix))
        if not self.reported and (since := _gone_since(task, points)) is not None:
            name, line = (own and own.scheduler) or ("The schedule", None)
            what = (
                f"the learning rate has been next to nothing since iteration {since} of "
                f"{task.iteration}. {name} has taken it from {max(x.rate for x in points):.3g} to "
                f"{points[-1].rate:.3g}"
            ) + (f", in {own.scheduler_steps} steps." if own and own.scheduler_steps else ".")
            fix = "If the scheduler counts in epochs, step it after each epoch, and not each batch."
            line = (own and own.scheduler_line) or line
            self.warn(task, "", finding("dead_schedule", what, line, fix))


def _gone_since(task: Task, points: list[Update]) -> int | None:
    """Return the iteration from which the rate was nearly zero, if that is in the first half."""
    observed = task.run_state.optimization.observed_schedulers
    if any(map(schedulers.plateau_of, [*schedulers.members(task.scheduler), *observed])):
        return None
    limit = GONE * max(x.rate for x in points)
    alive = max((n for n, x in enumerate(points) if x.rate >= limit), default=len(points))
    return points[alive + 1].iteration if alive + 1 < 0.4 * len(points) else None


def _of_rates(points: list[Update], turns: list[list[Update]]) -> Iterator[Fault]:
    if not any(x.rate for x in points):
        yield "the learning rate is 0 in every update.", None, "Check the rate and its schedule."
    # A cycle comes down step by step, and a warm restart jumps up.
    drops = [(a, b) for before, a, b in turns if before.rate < a.rate and b.rate < a.rate / 2]
    if len(drops) >= 2 and math.isclose(drops[0][1].rate, drops[1][1].rate, rel_tol=0.1):
        a, b = drops[0]
        what = (
            f"the learning rate's warm-up restarts with each epoch: {len(drops)} times it climbs "
            f"to {a.rate:.3g}, and falls back to {b.rate:.3g}."
        )
        yield what, None, "Give the schedule the step of the whole run, and not that of the epoch."


def _of_scheduler(
    task: Task, own: OptimizerRecord, records: list[OptimizerRecord], points: list[Update]
) -> Iterator[Fault]:
    rates, epochs = [x.rate for x in points], points[-1].epoch - points[0].epoch + 1
    groups = task.optimizer.param_groups
    full = max(float(x.get("max_lr", x.get("initial_lr", 0))) for x in groups)
    is_constant, is_low = len(set(rates)) == 1, rates[-1] < full / 4
    for other in records:
        if other.scheduler and other.scheduler_steps and not other.steps and is_constant:
            what = (
                f"the {other.scheduler[0]} belongs to the optimizer{short(other.line)}, and another"
                f"{short(own.line)} makes the updates, so the rate stays at {rates[0]:.3g}."
            )
            yield what, other.scheduler[1], "Build the scheduler from the optimizer that trains."
    if own.scheduler is None:
        return
    (name, built), given = own.scheduler, list(own.scheduler_arguments)
    if not own.scheduler_steps and is_constant and (epochs > 1 or is_low):
        what = f"{name} is never stepped, so the learning rate stays at {rates[0]:.3g}."
        yield what, built, "Call scheduler.step() after optimizer.step()."
    elif (
        2 <= own.scheduler_steps <= own.steps / 4
        and is_low
        and rates == sorted(rates)
        and not is_constant
    ):
        what = (
            f"the warm-up never ends: {name} was stepped {own.scheduler_steps} times in "
            f"{own.steps} updates, and the learning rate has reached {rates[-1]:.3g} of {full:.3g}."
        )
        yield what, own.scheduler_line, "It counts updates, so step it after each one."
    elif (times := round(own.scheduler_steps / own.steps)) > 1 and _ends_early(rates):
        what = (
            f"the {name} scheduler is stepped {times} times for each update, so the learning rate "
            f"reaches {min(rates[rates.index(max(rates)) :]):.2g} early, and ends at "
            f"{rates[-1]:.3g}."
        )
        fix = (
            "Step it once for each update. Accelerate steps a prepared scheduler once for each "
            "process, so multiply its lengths by num_processes."
        )
        yield what, own.scheduler_line, fix
    elif epochs >= 3 and is_low and rates == sorted(rates) and rates[-1] > rates[-len(rates) // 4]:
        what = (
            f"the warm-up never ends: after {epochs} epochs, {name} has brought the learning rate "
            f"to {rates[-1]:.3g} of {full:.3g}."
        )
        fix = f"Size the schedule by the run's updates, of which there were {own.steps}."
        yield what, built, fix
    elif len(given) >= 3 and own.scheduler_mode is None and any(b < a for a, b in pairwise(given)):
        what = (
            f"{name}.step is given a metric, such as {given[-1]:.3g}, which it takes for the epoch."
        )
        yield what, own.scheduler_line, "Only ReduceLROnPlateau takes one. Call step() without it."
    elif own.scheduler_mode == "min" and rates[-1] < rates[0] and _is_rising_accuracy(given):
        what = (
            f"ReduceLROnPlateau has mode='min', and is given an accuracy that went from "
            f"{given[0]:.3g} to {given[-1]:.3g}. It has taken every value for a setback, and "
            f"cut the learning rate to {rates[-1]:.3g}."
        )
        yield what, own.scheduler_line, "Use mode='max'."


def _ends_early(rates: list[float]) -> bool:
    """Return whether the rate is next to nothing within the first two thirds of the run."""
    if not (early := rates[: 2 * len(rates) // 3]):
        return False
    peak = early.index(max(early[: len(early) // 2 + 1]))
    return min(early[peak:]) < 0.01 * max(rates)


def _is_rising_accuracy(values: list[float]) -> bool:
    """Return whether all values exceed the first and, unlike losses, are shares of one total."""
    if len(set(values)) < 4 or not 0 <= values[0] < min(values[1:]) <= max(values) <= 100:
        return False
    shares = torch.tensor(values, dtype=torch.float64) / (100 if max(values) > 1 else 1)
    counts = torch.arange(1, MAX_TOTAL + 1)[:, None] * shares
    is_whole = ((counts - counts.round()).abs() <= 2e-7 * counts).all(1)
    return bool(is_whole.any())
