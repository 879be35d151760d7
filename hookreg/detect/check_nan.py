"""Notices a NaN or an infinity before any weight changes, and says where it came from."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt

from hookreg._internal.buffers import tracking_norms
from hookreg._internal.finite import Health, health
from hookreg._internal.graphs import graph_nodes, operation
from hookreg._internal.log import log
from hookreg.checkpoint.finite_state import FiniteStateCheck
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook, Stage, Switch
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.explain.dump import replay_command, write_dump
from hookreg.explain.nan.alarms import Alarms, check_gradients
from hookreg.explain.nan.wording import diagnose, with_rows_of_output

_NUMERICAL_COMPLAINT = re.compile(
    r"\bnans?\b|\binfs?\b|finite|invalid values|between 0 and 1", re.I
)

define_kind(
    "nonfinite_input",
    Topic.NAN,
    "A batch holds a NaN or an infinity",
    "Fix or drop the samples. Meanwhile, set `HOOKS.NAN.ACTION=skip`",
    why="One such value makes the loss and every gradient NaN",
    example="x = (x - x.mean(0)) / x.std(0)  # with a constant column",
)
define_kind(
    "nonfinite_output",
    Topic.NAN,
    "A module turned finite inputs into a NaN or an infinity",
    "If the inputs were large, lower the learning rate, clip, or use bf16. If not, guard the "
    "`log`, `sqrt` or division",
    why="All that follows from it is NaN too",
    example="weights = scores.exp() / scores.exp().sum()",
)
define_kind(
    "nonfinite_loss",
    Topic.NAN,
    "The model's output is finite, and the loss is not",
    "Look at the targets of those samples, and for a class that a mask rules out",
    why="Its gradients would make the weights NaN",
    example="loss = -(target * probabilities.log()).sum()",
)
define_kind(
    "nonfinite_gradient",
    Topic.NAN,
    "The loss is finite, and a gradient is not",
    "Add an epsilon to the `sqrt` or norm. Mask before the operation, not after it",
    why="The next update would make the weights NaN",
    example="distance = (a - b).square().sum(1).sqrt()  # where a equals b",
)
define_kind(
    "nonfinite_state",
    Topic.NAN,
    "A weight, a running statistic or the optimizer's state is not finite",
    "For a statistic, normalise the input. Otherwise resume with a lower learning rate or a "
    "larger `eps`",
    why="The model cannot recover, and a checkpoint of it is of no use",
    example="torch.optim.Adam(model.parameters(), eps=0)",
)


@register_hook("check_nan")
class CheckNan(Hook):
    """Stops the run or skips the step on a NaN or an infinity, and reports where it arose.

    Config:
        HOOKS.CHECK_NAN: Catch NaN and infinity before any weight changes, and explain them.
        action: What to do about a NaN: `stop` the run, or `skip` the step.
        max_skips: After this many skips in a row, the next bad step stops the run.
        max_dumps: Incident folders for skipped steps. A step that stops or crashes the run gets
            one too, unless this is 0.
        check_weights: Also check the weights and the optimizer's state after each update.
    """

    stage = Stage.CHECK
    reads_checkpoints = False
    optional_events = ("on_phase_start", "on_forward")
    config_switch = Switch("HOOKS.CHECK_NAN", default=True)
    config_keys: ClassVar[Mapping[str, str]] = {
        "action": "HOOKS.NAN.ACTION",
        "max_skips": "HOOKS.NAN.MAX_SKIPS",
        "max_dumps": "HOOKS.NAN.MAX_DUMPS",
        "check_weights": "HOOKS.NAN.CHECK_WEIGHTS",
    }

    def __init__(
        self,
        action: Literal["stop", "skip"] = "stop",
        max_skips: NonNegativeInt = 10,
        max_dumps: NonNegativeInt = 3,
        check_weights: bool = False,
    ) -> None:
        self.action = action
        self.max_skips = max_skips
        self.max_dumps = max_dumps
        self.check_weights = check_weights
        self.skips_in_a_row = {"train": 0, "test": 0}
        self._finite_state: FiniteStateCheck | None = None
        self._alarmed = self._counted = False
        self._mentioned: set[str] = set()

    def on_start(self, task: Task) -> None:
        self._finite_state = FiniteStateCheck(task) if self.check_weights else None
        # On a GPU, a NaN makes BCELoss hit a device assert, which leaves CUDA unusable.
        self._loss_may_assert: bool | None = None
        self._alarms = Alarms(task.readings)
        self._is_sharded = task.services.is_model_sharded()
        task.run_state.from_hooks.deferred_checks.append(lambda: self._check(task))

    def _check(self, task: Task) -> None:
        if alarm := self._alarms.check():
            # A script drops this step by itself. A skip still puts the running statistics back.
            is_dropped = task.last_batch.has_own_backward and self.action != "skip"
            (self._mention if is_dropped else self._sound)(task, alarm)

    def on_phase_start(self, task: Task) -> None:
        self._alarms = Alarms(task.readings, task.base_model, task.loss)
        self._alarmed = self._counted = False
        self.skips_in_a_row["test"] = 0

    def on_forward(self, task: Task) -> None:
        # With no weight, the output may hold a loss that is the mean of nothing.
        # Where a script runs the backward pass, the loss and the gradients show if it does harm.
        batch = task.last_batch
        if batch.weight and not batch.has_own_backward:
            self._alarms.watch_output(batch.model_output)
        if self._is_sharded or batch.has_own_backward:
            return
        # If the check costs no device sync, run it before the loss can raise on a NaN.
        may_assert = batch.loss is None and self._loss_may_assert is not False
        if not task.readings.are_deferred or may_assert:
            self._check(task)

    def on_loss_and_meter(self, task: Task) -> None:
        batch = task.last_batch
        if batch.weight and batch.numbers is not None:
            self._alarms.watch_loss(batch.numbers)
        if not batch.is_filler:
            self._alarms.watch_statistics()
        if batch.has_own_backward:  # only its update shows whether the script deals with a NaN
            return
        if self._is_sharded:
            if not task.train:
                self._check_with_other_ranks(task)
        elif not (task.readings.are_deferred and task.train):  # else it waits for `on_backward`
            self._check(task)
        elif self._loss_may_assert is None and batch.loss_with_graph is not None:
            operations = set(map(operation, graph_nodes(batch.loss_with_graph)))
            self._loss_may_assert = "BinaryCrossEntropy" in operations if operations else None

    def see_changed_loss(self, task: Task) -> None:
        batch = task.last_batch
        if batch.weight and batch.numbers is not None:
            self._alarms.watch_loss(batch.numbers, batch.loss_parts)
        if not (self._is_sharded or (task.readings.are_deferred and task.train)):
            self._check(task)

    def on_backward(self, task: Task) -> None:
        if task.last_batch.has_own_backward:
            bad_gradients, alarm = check_gradients(task), self._alarms.check()
            if bad_gradients:
                self._sound(task, alarm or bad_gradients)
            elif alarm:
                self._mention(task, alarm, is_trained_on=alarm.kind == "nonfinite_loss")
            return
        if self._is_sharded or (task.readings.are_deferred and task.dist.is_distributed):
            self._check_with_other_ranks(task)
            return
        # Check the gradients first, because their device sync also fetches the other values.
        bad_gradients = check_gradients(task)
        # Under a loss scale, gradients overflow by design.
        if alarm := self._alarms.check() or (bad_gradients if task.loss_scale is None else None):
            self._sound(task, alarm)

    def _check_with_other_ranks(self, task: Task) -> None:
        """Check all ranks for non-finite values with one all-reduce, in the same device sync."""
        of_all = task.readings.later([task.dist.all_reduce(self._alarms.pending_sum())])
        bad_gradients = check_gradients(task) if task.train else None
        bad_gradients = bad_gradients if task.loss_scale is None else None
        if not bad_gradients and math.isfinite(task.readings.arrived(of_all)[0]):
            return
        alarm = self._alarms.check()
        is_known_where = any(task.dist.gather_objects(alarm is not None))
        alarm = alarm if is_known_where else bad_gradients
        if self._is_sharded:
            for work in (self._explain_and_report, self._report):
                if task.services.take_turns(partial(work, task, alarm) if alarm else None):
                    break
        elif alarm:
            self._sound(task, alarm)
        # A test batch is skipped only where it is bad.
        if alarm or (is_known_where and task.train):
            task.services.skip_step()

    def on_incident(self, task: Task, incident: Incident) -> None:
        """Count skipped steps here, because every rank gets this event, whichever rank skipped."""
        is_ours = incident.action == "skip" and incident.kind.startswith("nonfinite_")
        if is_ours and incident.phase == "train" and not self._counted:
            self._counted = True
            self.skips_in_a_row["train"] += 1

    def on_update(self, task: Task) -> None:
        self.skips_in_a_row["train"] = 0
        if self._finite_state is not None and (incident := self._finite_state.check()):
            task.report(incident)

    def on_step(self, task: Task) -> None:
        if not task.accumulating:
            if not task.train and not self._alarmed:
                self.skips_in_a_row["test"] = 0
            self._alarms.clear()
            self._alarmed = self._counted = False

    def on_exception(self, task: Task, error: BaseException) -> None:
        """Report the NaN behind an exception, since some code raises on one. The error is kept."""
        is_numerical = _NUMERICAL_COMPLAINT.search(str(error))
        is_news = is_numerical and task.services.step_is_open() and not self._alarmed
        if is_news and (incident := diagnose(task)) is not None:
            task.report(self._with_dump(task, replace(incident, action="stop")))

    def _mention(self, task: Task, alarm: Incident, *, is_trained_on: bool = False) -> None:
        """Warn once of a NaN that reaches no weight. If the script drops it, only log a notice."""
        is_training = any(call.training for call in task.last_batch.calls or ())
        if self._mentioned & {alarm.kind, "ruined"} or not is_training:
            return
        self._mentioned.add(alarm.kind)
        headline = (diagnose(task, alarm) or alarm).placed(task)
        if headline.details.get("before_step"):  # an echo of an earlier step's fault
            return
        norms = tracking_norms([task.base_model])
        if any(health(layer.running_var) is Health.BROKEN for layer in norms):  # type: ignore[arg-type]
            self._mentioned.add("ruined")  # every later alarm would be an echo of it
            headline.message += (
                "\nThe weights are sound, but it has ruined a norm layer's running statistics. "
                "HOOKS.NAN.ACTION=skip puts those back."
            )
            task.report(headline)
        elif is_trained_on:
            headline.message += "\nThe gradients are finite, so the script goes on."
            task.report(headline)
        else:
            log.warning(
                "Notice: a NaN at %s reaches no weight: %s", headline.place, headline.message
            )

    def _sound(self, task: Task, alarm: Incident) -> None:
        if self._alarmed or (not task.run_state.can_stop and "warned" in self._mentioned):
            return
        if not self._explain_and_report(task, alarm):
            self._report(task, with_rows_of_output(task, alarm))

    def _explain_and_report(self, task: Task, alarm: Incident) -> bool:
        incident = diagnose(task, alarm)
        return incident is not None and self._report(task, incident)

    def _report(self, task: Task, incident: Incident) -> bool:
        self._alarmed = True
        advice = self._decide(task, incident)
        incident.message += f"\n{task.run_state.rerun.what_is_unchanged}"
        incident = self._with_dump(task, incident)
        incident.message += advice
        task.report(incident)
        return True

    def _decide(self, task: Task, incident: Incident) -> str:
        """Set the incident's action to stop or skip, and return advice to add to its message."""
        if not task.run_state.can_stop:
            self._mentioned.add("warned")  # every later step is bad too
            return ""
        incident.action = "stop"
        if incident.details.get("before_step"):  # no other batch would fare better
            return "\nThe last update or a hook broke it. HOOKS.NAN.CHECK_WEIGHTS=true says when."
        if self.action == "stop":
            return "\nCarry on:  add HOOKS.NAN.ACTION=skip"
        if self.skips_in_a_row[task.phase] >= self.max_skips:
            return f"\nThe {self.max_skips} steps before it were skipped too (HOOKS.NAN.MAX_SKIPS)."
        self.skips_in_a_row["test"] += not task.train
        incident.action = "skip"
        return ""

    def _with_dump(self, task: Task, incident: Incident) -> Incident:
        dumps = task.checkpoint_folder / "incidents"
        step = task.run_state.progress.step_name
        rank = task.dist.file_suffix
        folder = dumps / f"{step}-{incident.kind}{rank}"
        is_unexplained = incident.details.get("unexplained") and not incident.details.get("error")
        if rank and is_unexplained:  # an echo of another rank's fault, perhaps
            return incident
        # The incident that ends a run is the one that its owner needs most.
        # A script may catch a stop again and again.
        is_full = len(list(dumps.glob("[0-9]*"))) >= self.max_dumps + (incident.action == "stop")
        if is_full or not self.max_dumps:
            return incident
        placed = incident.placed(task)
        try:
            with task.services.step_rewound():
                write_dump(task, placed, folder)
        except (OSError, RuntimeError, ConfigError) as error:
            log.warning("The step could not be kept in %s: %s", folder, error)
            return incident
        placed.path = f"incidents/{folder.name}"
        placed.message += f"\nReplay:    {replay_command(task, folder)}"
        return placed

    def state_dict(self) -> dict[str, Any]:
        return dict(self.skips_in_a_row)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skips_in_a_row = dict(state)
