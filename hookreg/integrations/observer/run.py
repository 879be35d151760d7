"""One optimizer of a loop that steps it itself, with the engine that guards it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from hookreg._internal import torch_internals
from hookreg.core.errors import ConfigError, TrainingAborted
from hookreg.core.records import BatchRecord, StepRecord
from hookreg.core.task import Task
from hookreg.engine.engine import Engine
from hookreg.explain.hosted import WatchedTask
from hookreg.explain.nan.alarms import Alarms, nonfinite_gradients
from hookreg.explain.nan.wording import diagnose
from hookreg.integrations.hosting import restore_statistics, start_training
from hookreg.integrations.observer.models import Invocation, Model
from hookreg.integrations.observer.observer import Observer, Paused
from hookreg.integrations.observer.passes import BackwardPass
from hookreg.integrations.observer.recorder import Recorder

# A GradScaler that has dropped this many steps in a row has halved its scale to less than 1.
PATIENCE = 32


class ObservedRun:
    """Guards one optimizer that a training loop steps by itself.

    The host calls `before_call`, `check` ahead of each update, and `close_step` after it.
    """

    def __init__(
        self,
        engine: Engine,
        observer: Observer,
        prefixes: Mapping[Model, str],
        state: Mapping[str, Any] | None = None,
    ) -> None:
        """Start the engine. `prefixes` has each model's name inside the task's model."""
        assert isinstance(engine.task, WatchedTask)
        self.engine, self.task = engine, engine.task
        self.prefixes = dict(prefixes)
        self.scaler: Any = None
        self.optimizer_ref: object = None  # a weak reference, whose callback is the host's
        self.is_by_hand = False  # the script has no optimizer, and each backward pass is a step
        self.stop: TrainingAborted | None = None  # for the host to raise, after `check`
        self.may_have_met_nan = False  # in a step that another run has skipped
        self.step_began = time.perf_counter()
        self.recorder = Recorder(self.task, observer, prefixes)
        self._observer = observer
        self._has_snapshot = self._batch_is_open = self._commits = False
        self._drops = 0
        self._skips = self.task.config["HOOKS"]["NAN"]["ACTION"] == "skip"
        # The first passes may be over by now.
        with self.running(), ExitStack() as stack:
            for buffers in filter(None, (model.buffers for model in prefixes)):
                stack.enter_context(buffers.swapped_in())
            start_training(engine, state)
            self._alarms = Alarms(self.task.readings, self.task.base_model)
        for model in prefixes:
            model.buffers = None

    def running(self) -> _Running:
        """Return a context for hookreg's own work: unobserved, and outside inference mode."""
        return _Running(self._observer, self.engine)

    def _new_passes(self) -> list[BackwardPass]:
        own = id(self)
        found = [x for model in self.prefixes for x in model.passes if own not in x.seen_by]
        return found and sorted(dict.fromkeys(found), key=lambda x: x.invocations[0].time)

    def before_call(self) -> None:
        """Take in new backward passes before a model's call, and copy buffers for a new step.

        A pass that another optimizer has used, as a GAN's generator does, is left out.
        """
        engine, passes = self.engine, self._new_passes()
        is_ready = self._has_snapshot or engine.state.step.is_open
        if is_ready and not (passes or self.may_have_met_nan or self._batch_is_open):
            return
        self.may_have_met_nan = False
        with self.running():
            self._take([x for x in passes if not x.is_used])
            self._end_batch()
            if engine.state.step.is_open and (engine.state.step.vetoes or self._must_restore()):
                engine.buffers.restore()  # now, for an evaluation that comes before the step
            if not engine.state.step.is_open:
                if self._has_snapshot and self._skips:
                    restore_statistics(engine, self._alarms)
                engine.before_forward()
                self._has_snapshot = True
        for each in passes:
            each.seen_by.add(id(self))

    def _must_restore(self) -> bool:
        """Return whether the open step has ruined running statistics, and is to be skipped."""
        if not self._skips or self.task.readings.are_deferred:
            return False
        self._alarms.watch_statistics()
        return self._alarms.check() is not None

    def before_backward(self, each: BackwardPass) -> None:
        """Show the hooks a loss with its whole graph. The pass must be for this optimizer alone."""
        with self.running():
            self._take([x for x in self._new_passes() if not x.is_used], ahead=each)
            self.engine.parallelism.before_hosts_backward()

    def after_backward(self, each: BackwardPass) -> None:
        """Note that the calls of the latest batch have their gradients."""
        if id(self) in each.seen_by:
            self.task.last_batch.awaits_gradients = False

    def evaluate(self, invocation: Invocation) -> None:
        """Show the hooks a batch of the script's own evaluation."""
        with self.running():
            self.engine.see_evaluation(
                self.recorder.batch_of([invocation], None, is_training=False)
            )

    def end_batch(self) -> None:
        """End the latest batch. A host calls this if it knows that the step has more batches."""
        with self.running():
            self._take(self._new_passes())
            self._end_batch()

    def take_last_passes(self) -> None:
        """Check the backward passes that no step has followed, as after a GradScaler overflow."""
        with self.running():
            self._take([each for each in self._new_passes() if not each.is_used])
            self._end_batch()
            if self.engine.state.step.is_open:
                self.check_forward_passes()
                if self.engine.state.step.vetoes:
                    self.engine.buffers.restore()

    def _take(self, passes: Sequence[BackwardPass], ahead: BackwardPass | None = None) -> None:
        """Give backward passes to the engine as batches. The pass `ahead` has not run yet."""
        engine = self.engine
        if not passes:
            return
        self._end_batch()
        if engine.state.step.is_open and any(self.prefixes.keys() & x.cleared for x in passes):
            self._drop_batches()
        # A pass that has been skipped has its incident in another optimizer's run.
        losses = [None if x.is_skipped else self._unscaled_loss(x.loss) for x in passes]
        self.recorder.release_earlier_batches()
        batches = [self._batch_of(each, loss) for each, loss in zip(passes, losses, strict=True)]
        engine.add_batches(batches, 1.0)
        self.recorder.add_events()
        if any(each.is_skipped for each in passes):
            engine.control.skip_step()
        for each, batch, loss in zip(passes, batches, losses, strict=True):
            each.seen_by.add(id(self))
            self._end_batch()
            batch.awaits_gradients = each is ahead
            engine.after_forward(batch)
            node = None if loss is None else loss.grad_fn
            if (
                engine.before_backward(loss) is not loss
                or getattr(loss, "grad_fn", None) is not node
            ):
                raise ConfigError(
                    f"A hook has changed last_batch.loss_with_graph, but under {engine.host.name} "
                    "the backward pass is the loop's. Add the term in your own loss."
                )
            self._batch_is_open = True
            if each is ahead:
                self.recorder.limit_outputs(batch)

    def _batch_of(self, each: BackwardPass, loss: Tensor | None) -> BatchRecord:
        batch = self.recorder.batch_of([] if each.is_skipped else each.invocations, loss)
        batch.loss_operations, batch.has_own_backward = each.operations, True
        batch.trace = each.trace
        batch.weight = 0.0 if each.has_no_labels else 1.0
        return batch

    def _unscaled_loss(self, loss: Tensor | None) -> Tensor | None:
        if loss is None or self.scaler is None:
            return loss
        with torch.enable_grad():
            unscaled: Tensor = loss / self.scaler.scale(loss.new_ones(()))
        return unscaled

    def _drop_batches(self) -> None:
        """Drop the open step's batches, whose gradients the loop has cleared without a step.

        Other ranks may not have done the same.
        """
        engine, step = self.engine, self.engine.state.step
        self.check_forward_passes()
        self._count_drop()
        if (incident := engine.control.stop_incident()) is not None:
            raise TrainingAborted(incident)
        if step.vetoes and not engine.parallelism.is_distributed:
            self._commits = engine.before_update(is_dropped=True)
            self._close_step()  # the next has begun, so the snapshot has to serve it too
        else:
            engine.state.history.overflows += self.scaler is not None
            step.dropped_batch = step.last_batch.number
            step.batches.clear()

    def check_forward_passes(self) -> None:
        """Run the guards' checks of the batches so far, which otherwise wait for the gradients."""
        for check in self.engine.state.from_hooks.deferred_checks:
            check()

    def _end_batch(self) -> None:
        if self._batch_is_open:
            self._batch_is_open = False
            self.engine.end_batch()

    def check(
        self, loss_scale: float | None = None, on_stop: Callable[[Task], object] | None = None
    ) -> bool:
        """Run the guards on the gradients, and return False if the host must skip the update.

        `loss_scale` is a factor that the gradients are still scaled by.
        """
        engine = self.engine
        with self.running():
            self._take(self._new_passes())
            if not (engine.state.step.is_open and engine.state.step.batches):
                self._take([BackwardPass(None)])  # the loop's calls were out of sight
            passes = [each for model in self.prefixes for each in model.passes]
            self.recorder.add_events()
            _add_up_losses(engine.state.step)
            with self._unscaled(loss_scale):
                # The loop will apply the gradients of a step without labels too.
                if not engine.state.step.weight and nonfinite_gradients(self.task):
                    self.task.last_batch.weight = 1.0
                if is_overflow := loss_scale is not None and bool(nonfinite_gradients(self.task)):
                    self.check_forward_passes()
                    self._count_drop()
                self._commits = self._decide(is_overflow, on_stop)
        self._drops *= is_overflow
        is_vetoed = engine.state.step.vetoes > 0
        for model in self.prefixes:
            model.drops = 0
        for each in passes:
            each.is_used, each.is_skipped = True, each.is_skipped or is_vetoed
        return not is_vetoed

    def _decide(self, is_dropped: bool, on_stop: Callable[[Task], object] | None) -> bool:
        """Return whether the step counts. With `on_stop`, a stop only skips it, and sets `stop`."""
        engine = self.engine
        try:
            return engine.before_update(is_dropped=is_dropped)
        except TrainingAborted as stop:
            if on_stop is None or not engine.state.step.is_open:
                raise
            on_stop(self.task)
            self.stop, engine.control.abort = stop.with_traceback(None), None
            return engine.before_update(is_dropped=True)

    def _unscaled(self, scale: float | None) -> AbstractContextManager[None]:
        """Return a context in which the hooks see the gradients as the update will use them."""
        return nullcontext() if scale is None else self._divided_by(scale)

    @contextmanager
    def _divided_by(self, scale: float) -> Iterator[None]:
        """Show the hooks the gradients without a GradScaler's scale, inside the block.

        Only their norms are divided, unless a hook modifies gradients. Then the gradients
        themselves are, by a power of two.
        """
        task = self.task
        factor = 2.0 ** round(math.log2(scale)) if scale and scale < math.inf else 1
        gradients = [p.grad for _, p in task.trained_parameters if p.grad is not None]
        if factor == 1 or not (gradients and self.engine.hooks.may_modify_gradients):
            if factor != 1:
                task.run_state.step.grad_norms = {n: x / factor for n, x in task.grad_norms.items()}
            yield
            return
        torch_internals.foreach_mul_(gradients, 1 / factor)
        try:
            yield
        finally:
            torch_internals.foreach_mul_(gradients, factor)

    def _count_drop(self) -> None:
        self._drops += 1
        if self._drops == PATIENCE and self.scaler is not None:
            self.explain_drops()

    def explain_drops(self) -> None:
        if self.task.config["HOOKS"]["CHECK_NAN"] and (incident := diagnose(self.task)):
            incident.message += f"\nThe loop has dropped its last {PATIENCE} steps."
            self.task.report(incident)

    def explain_exit(self, invocation: Invocation) -> None:
        """Look for a NaN in the last call, since many scripts exit when their loss is NaN."""
        with self.running():
            self.engine.add_batches([self.recorder.batch_of([invocation], None)], 1.0)
            if incident := diagnose(self.task):
                incident.action = "stop"
                self.task.report(incident)

    def close_step(self) -> None:
        with self.running():
            self._close_step()
            if not self._has_snapshot:  # the calls are out of sight, so this is the last chance
                self.engine.before_forward()
        self._has_snapshot = False

    def _close_step(self) -> None:
        is_new, self._batch_is_open = self._batch_is_open, False
        self.recorder.add_events()
        self.recorder.probe_gradients()
        self.engine.after_update(self._commits)
        self.engine.end_batch(is_new=is_new)
        self.step_began = time.perf_counter()

    def fail(self, error: BaseException, stage: str, invocations: Sequence[Invocation]) -> None:
        """End the run after an error that arose in `stage` of this optimizer's part of the loop."""
        sections = self.task.sections
        if sections.detail is None:
            sections.enter(stage)
        with self._observer.paused():
            is_added = stage == "backward" and self.task.last_batch.awaits_gradients
            batch = self.recorder.batch_of(invocations, None) if invocations else None
            self.engine.fail(error, batch=None if is_added else batch)


class _Running(Paused):
    def __init__(self, observer: Observer, engine: Engine) -> None:
        self._observer, self._engine = observer, engine.running()

    def __enter__(self) -> None:
        super().__enter__()
        self._engine.__enter__()
        self._mode: Any = torch.inference_mode(False) if torch.is_inference_mode_enabled() else None
        if self._mode is not None:
            self._mode.__enter__()

    def __exit__(self, *error: Any) -> None:
        try:
            if self._mode is not None:
                self._mode.__exit__(*error)
            self._engine.__exit__(*error)
        finally:
            super().__exit__()


def _add_up_losses(step: StepRecord) -> None:
    """Multiply each recorded loss by the number of batches, so that their mean is their sum.

    The loop has divided each loss by that number, or means the losses to be added up.
    """
    for batch in step.batches if step.weight > 1 else ():
        step.last_batch = batch
        if batch.loss is not None:
            step.record_loss(batch.loss * step.weight)
