"""The engine. A training loop (its host) calls it, and it fires the hooks and advances the state.

start
  begin_phase
    before_forward
      add_batches, after_forward, before_backward, [before_update, after_update], end_batch
  end_phase, safe_point
finish, or fail

A host that leaves the work to hookreg calls `backward`, and `update` for the pair in brackets.
Where optimizers alternate, it runs the batches and `update` again for as long as `next_turn` says.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence

from torch import Tensor

from hookreg._internal.files import on_failed_write
from hookreg._internal.rng import RandomState, set_state
from hookreg.core.errors import ConfigError
from hookreg.core.incident import Incident
from hookreg.core.records import BatchRecord, Event, StepRecord
from hookreg.core.sections import OTHER
from hookreg.engine import logs
from hookreg.engine.lifecycle import Lifecycle


class Rollback(Exception):
    """Raised out of a step when a hook asks for a rollback. The host calls `Engine.roll_back`."""

    def __init__(self, incident: Incident) -> None:
        self.incident = incident


class Engine(Lifecycle):
    """Runs one task's hooks, and owns the order of all that happens to its state in a step."""

    def running(self) -> _Running:
        """Return a context that logs to this run, and ends the run on any error.

        It is for a host that shares the process with other code.
        """
        return _Running(self)

    def fail(
        self, error: BaseException, *, batch: BatchRecord | None = None, save: bool = False
    ) -> None:
        """End the run after an error, and undo any open step.

        `batch` is one that the host was running, and has not yet added to the step. `save` says
        that the error is not this run's, and has left its state intact.
        """
        if not self.is_open:
            return
        with logs.logging_for(self.host.log_owner(self.task)):
            try:
                if batch is not None:
                    step = self.state.step if self.state.step.is_open else self._open_step([], None)
                    step.batches.append(batch)
                    step.last_batch = batch
                if isinstance(error, ConfigError) and not self.is_accepted:
                    if self._has_started:
                        self.hooks.fire_exception(error, savers=False)
                    return
                self._log.begin()
                if self._has_started:
                    self.failures.handle(error, self.undo_step, save=save)
            finally:
                self._close(failed=True)

    def before_forward(self) -> None:
        """Copy the model's buffers, before it sees a step's first batch, in case of a skip."""
        if self._structure.has_changed():
            self._survey_model()
        if self.progress.train:
            self.parallelism.wrap_model()
            self.buffers.take()
        elif self.buffers.change_in_eval_mode:
            self.buffers.take()

    def add_batches(
        self, batches: Sequence[BatchRecord], weight: float, random: RandomState | None = None
    ) -> None:
        """Add batches to the open step, or open a step with them.

        `weight` is the total weight of the step's batches, or a guess at it. `random` is the RNG
        state from before they were fetched, to go back to if the run ends here.
        """
        if self.state.step.is_open:
            self.state.step.batches += batches
            return
        step, progress = self._open_step(list(batches), random), self.progress
        if progress.train:
            if self.optimization.has_new_groups():
                self.task.list_parameters()
                self.parallelism.wrap_model()
            self.optimization.begin_step(progress, step.events)
            step.expected_weight = self.parallelism.expected_weight(weight)
        if self._turns is not None:
            self._turns.begin_step(step)

    def next_turn(self) -> bool:
        """Open the record of the next optimizer's turn. Return False if the step is over."""
        if self._turns is None or (step := self._turns.next_turn()) is None:
            return False
        self.state.step = step
        if self.progress.train:
            step.expected_weight = self.parallelism.expected_weight(step.weight)
            self.buffers.take()
        return True

    def _open_step(self, batches: list[BatchRecord], random: RandomState | None) -> StepRecord:
        state, previous = self.state, self.state.step
        if self.progress.iteration >= self.hooks.next_change:
            self.hooks.apply_pauses(self.progress.iteration)
        state.step = step = StepRecord(previous.readings, batches)
        step.is_open = True
        step.before = self.progress.batches, state.phase.meter_states(), random
        last = previous.last_batch
        step.previous = last.size, last.on_host, previous.seconds
        self.checkpointer.can_save = False
        return step

    def after_forward(self, batch: BatchRecord) -> None:
        """Fire `on_forward` for one of the step's batches, which has its model's output."""
        self.state.step.last_batch = batch
        self.fire("on_forward")
        self.state.sections.enter("loss")

    def before_backward(self, loss: Tensor | None, divided_by: int = 1) -> Tensor | None:
        """Record the loss, and return the one to train on, which a hook may have changed."""
        task, step, sections = self.task, self.state.step, self.state.sections
        batch, mean = step.last_batch, loss
        if loss is not None:
            mean = loss if divided_by == 1 else loss * divided_by
            step.record_loss(mean)
        meters = self.state.phase.own_meters
        if meters and step.is_leading and not (batch.is_filler or step.vetoes):
            sections.enter("meters")
            task.update_meters(meters, batch.model_output, batch.target)
        sections.enter(OTHER)
        if not self.progress.train:
            self.parallelism.end_test_batch()
        recorded, parts = batch.loss, len(batch.loss_parts)
        if (changed := self._offer_loss(batch, mean)) is not None:
            loss = changed if divided_by == 1 else changed / divided_by
            batch.loss = changed if batch.loss is recorded else batch.loss
        if self._turns is not None and batch.loss is not None:
            batch.loss_parts[f"loss.{task.optimizer_name}"] = batch.loss.detach()
        is_replaced = batch.loss is not recorded or len(batch.loss_parts) != parts
        if (is_replaced or self.hooks.may_modify_loss) and batch.loss is not None:
            step.record_loss(batch.loss)  # a hook may have changed what is to be logged
        if changed is not None:
            self.fire("see_changed_loss")
        return loss

    def _offer_loss(self, batch: BatchRecord, loss: Tensor | None) -> Tensor | None:
        """Fire `on_loss_and_meter`, and return the loss if a hook has changed or replaced it."""
        batch.loss_with_graph, node = loss, None if loss is None else loss.grad_fn
        try:
            if batch.trace is not None and not batch.is_filler:
                self.hooks.fire("see_trace", batch)
            self.fire("on_loss_and_meter")
            result, terms = batch.loss_with_graph, batch.added_losses
        finally:
            batch.loss_with_graph = batch.added_losses = None
        if terms and isinstance(result, Tensor):
            if clashes := terms.keys() & batch.loss_parts.keys():
                raise ConfigError(
                    f"The loss has a term {min(clashes)}. Give add_loss another name."
                )
            batch.loss_parts = batch.loss_parts | {name: x.detach() for name, x in terms.items()}
            result = sum(terms.values(), result)
        if result is loss and (loss is None or loss.grad_fn is node):
            return None
        if not isinstance(result, Tensor) or result.numel() != 1:
            raise ConfigError(f"last_batch.loss_with_graph must be one number, not {result!r:.80}.")
        return result

    def backward(self, loss: Tensor, divided_by: int = 1) -> None:
        """Run the backward pass of a batch's mean loss, which the host has divided by a count."""
        step = self.state.step
        self.state.sections.enter("backward")
        if weight := step.last_batch.weight:
            loss = self.optimization.scale(loss, weight * divided_by, step.expected_weight)
        step.events.append(Event("backward"))
        step.data_seconds += self.state.script.timeline.take_data_seconds()  # for the other ranks
        self.parallelism.backward(loss, step)
        step.grad_norms = None

    def update(
        self,
        *,
        evaluate: Callable[[BatchRecord], Tensor] | None = None,
        prepare: Callable[[], object] | None = None,
    ) -> bool:
        """Step the optimizer or skip the step, and return whether the step counts.

        `evaluate` gives a batch's loss again, for an optimizer that needs a closure. `prepare` is
        the host's own work on gradients that have passed the guards.
        """
        step = self.state.step
        if (commits := self.before_update()) and self.progress.train:
            if prepare is not None:
                prepare()
            step.events.append(Event("step"))
            self.optimization.step(evaluate and self._closure(step, evaluate))
        elif not (commits or step.vetoes):  # it had no weight
            self._undo(step)
        self.after_update(commits)
        return commits

    def before_update(self, *, is_dropped: bool = False) -> bool:
        """Let the guards see the gradients, and return whether the step counts.

        `is_dropped` says that the host will not use the gradients, as after an overflow.
        """
        step, train = self.state.step, self.progress.train
        has_gradients = train and self._check_gradients(step, is_dropped)
        self.control.raise_if_aborted()
        commits = not step.vetoes and (has_gradients or not train)
        step.is_open = False
        if step.rollback is not None:
            step.accumulating = False
            raise Rollback(step.rollback)
        if commits and train:
            step.is_updating = True
            self.optimization.read_rates()
            if not self.state.history.updates:
                self.state.history.note_weights(self.optimization.parameters)
            if self._turns is not None:
                self._turns.before_update()
            self.state.sections.enter("optimizer")
        elif step.vetoes:
            self._undo(step)
        elif self.buffers.change_in_eval_mode and not train:  # a test must teach the model nothing
            self.buffers.restore()
        return commits

    def after_update(self, commits: bool) -> None:
        """Close the step: fire `on_update`, step the schedulers, and advance the counters."""
        state, step, train = self.state, self.state.step, self.progress.train
        if commits and step.turns_left:
            if step.is_updating:
                self.hooks.fire("on_update")
            return
        whole = self._turns.whole_step() if self._turns is not None and commits else step
        if step.is_updating:
            groups = [] if self.optimization.stands_in_for else self.task.optimizer.param_groups
            state.history.add(whole, self.progress.iteration, groups)
            self.hooks.fire("on_update")
            self.optimization.after_update(self.progress, whole.events)
        elif train and not (step.vetoes or step.weight):
            state.history.unlabelled += 1
        if self._turns is not None:
            self._turns.end_step()
            state.step = step = whole
        if commits:
            state.phase.add(step)
        state.sections.enter(OTHER)
        self.progress.end_step(updated=step.is_updating)
        step.is_updating = False
        step.seconds = time.perf_counter() - self._step_began
        if train:
            step.data_seconds += state.script.timeline.take_data_seconds()
            state.script.timeline.end_step()
        # In a test phase the ranks are at different batches.
        self.checkpointer.can_save = train or not self.parallelism.is_distributed

    def _check_gradients(self, step: StepRecord, is_dropped: bool) -> bool:
        """Reduce the gradients and fire `on_backward`. Return False if none are to be applied."""
        weight, flags, incidents = self.parallelism.reduce(step)
        if flags:
            self.control.apply_flags(flags)
        if incidents and not step.vetoes:
            self.control.accept([incident.placed(self.task) for incident in incidents])
        if is_dropped or not weight:
            return False
        for parameter in self.optimization.idle:
            parameter.grad = None
        if not step.vetoes:
            self.optimization.unscale(step.expected_weight / weight)
            self.state.sections.enter(OTHER)
            self.hooks.fire_backward(
                self.control.is_vetoed_after, self.parallelism.is_model_sharded
            )
        return True

    def _closure(
        self, step: StepRecord, evaluate: Callable[[BatchRecord], Tensor]
    ) -> Callable[[], float]:
        known = [step.loss]  # the first value that is asked for is the one that the hooks have seen

        def closure() -> float:
            if known:
                return known.pop()
            self.optimization.zero_grad()
            last_batch, mean, divisor = step.last_batch, 0.0, step.divisor(step.weight)
            for batch in (batch for batch in step.batches if batch.weight):
                loss = evaluate(again := copy.copy(batch))
                loss = loss if (changed := self._offer_loss(again, loss)) is None else changed
                self.backward(loss)
                mean += loss.item() * batch.weight / divisor
            self.optimization.unscale(step.expected_weight / divisor)
            step.last_batch = last_batch
            self.hooks.fire_backward(lambda _: False)
            self.state.sections.enter("optimizer")
            return mean

        return closure

    def end_batch(self, *, is_new: bool = True) -> None:
        """Count a batch, and fire `on_step`.

        `is_new` is False for a batch that was counted already, and now ends its step.
        """
        step = self.state.step
        self.progress.batches += is_new
        if step.is_open:
            self.state.sections.enter(OTHER)
        step.accumulating = step.is_open
        if is_new and not step.last_batch.is_filler:
            self.hooks.show_batch(step.last_batch)
        self.fire("on_step")
        if step.accumulating:
            step.last_batch.model_output = None  # or a step would hold all its outputs at once
            self.state.sections.enter("data")
            return
        self.state.logged.clear()
        if self.checkpointer.can_save:
            self.safe_point(sync=self.control.must_sync_after_step())
        self._await_step()

    def see_evaluation(self, batch: BatchRecord) -> None:
        """Show the hooks a batch of the host's own evaluation."""
        if batch.trace is not None:
            self.hooks.fire("see_trace", batch)
        self.hooks.show_batch(batch)

    def undo_step(self) -> bool:
        """Undo the open step as far as possible. Return False if no step is open."""
        step = self.state.step
        if not step.is_open:
            return False
        step.is_open = step.accumulating = False
        self.parallelism.abandon_step()
        self._undo(step)
        self.progress.batches, _, random = step.before
        if random is not None:
            set_state(random, self.task.device)
        return True

    def _undo(self, step: StepRecord) -> None:
        self.state.phase.load_meter_states(step.before[1])
        if self.progress.train:
            self.buffers.restore()
            self.optimization.zero_grad()
        elif self.buffers.change_in_eval_mode:
            self.buffers.restore()
        if self._turns is not None:
            self._turns.undo()


class _Running:
    """The context manager that `Engine.running` returns.

    It is a class because a host enters it at every step, and a generator takes three times as long.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __enter__(self) -> None:
        self._token = logs.speaker.set(self._engine.task)
        self._writes = on_failed_write.set(self._engine.note_failed_write)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is not None:
                self._engine.fail(error)
        finally:
            on_failed_write.reset(self._writes)
            logs.speaker.reset(self._token)
