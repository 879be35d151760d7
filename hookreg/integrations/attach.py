"""hookreg's guards in a training loop of your own."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Self

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hookreg._internal.log import log
from hookreg._internal.losses import checked_weight, split_loss
from hookreg._internal.modules import unwrap
from hookreg._internal.optimizer_list import parameters_of
from hookreg.config.config_file import save_config
from hookreg.core.errors import ConfigError, TrainingAborted, crash_notes
from hookreg.core.hook import Hook
from hookreg.core.records import BatchRecord
from hookreg.core.settings import AmpConfig, HooksConfig, OptimizerConfig
from hookreg.core.task import Task
from hookreg.engine.engine import Engine
from hookreg.explain.nan.alarms import Alarms
from hookreg.integrations import accelerate
from hookreg.integrations.hosted_task import as_config, hosted_task
from hookreg.integrations.hosting import (
    StopRequested,
    check_updates,
    ends_script,
    report_untrained,
    restore_statistics,
    start_training,
    train_on,
)
from hookreg.integrations.hosts import ATTACH
from hookreg.integrations.hub import leave_out_of_uploads
from hookreg.integrations.observer.listener import Listener
from hookreg.integrations.observer.models import Invocation, Model
from hookreg.integrations.observer.observer import Observer
from hookreg.integrations.observer.recorder import Recorder
from hookreg.integrations.weighing import Weigher

# A loop that evaluates without no_grad calls the model any number of times between two steps.
MAX_CALLS = 16
_attached: list[Attachment] = []
_AS_IT_IS = nullcontext()
_NEVER_STEPPED = (
    "run.step was never called. A loop that steps the optimizer itself, as a Trainer does, "
    "goes unguarded"
)


def attach(
    model: nn.Module,
    optimizer: Optimizer,
    overrides: Sequence[str] | DictConfig = (),
    *,
    scheduler: Any = None,
    hooks: Iterable[Hook] = (),
    state: Mapping[str, Any] | None = None,
) -> Attachment:
    """Guard a model in your own training loop, and return the `Attachment`.

    Its `step` replaces `zero_grad`, `backward`, `optimizer.step` and `scheduler.step`. `state` is
    what its `state_dict` gave in an earlier run. Nothing is restored without it.
    """
    accelerate.check_optimizer(optimizer)
    cfg = as_config(overrides)
    task, plan = hosted_task(ATTACH, cfg, model, optimizer, scheduler=scheduler, hooks=hooks)
    # A notebook's cell that is run again.
    for earlier in [run for run in _attached if run.task.base_model is unwrap(model)]:
        if parameters_of(earlier.task.optimizer) & parameters_of(optimizer):
            earlier.close()
    return Attachment(Engine(task, plan, save_config, ATTACH), state)


class Attachment:
    """A model and an optimizer under hookreg's guards, as `attach` returns them."""

    def __init__(self, engine: Engine, state: Mapping[str, Any] | None) -> None:
        self._engine = engine
        self.task: Task = engine.task
        self.skipped = False
        self._is_in_block = False
        self._has_snapshot = self._has_run = False
        self._held: dict[nn.Parameter, Tensor | None] | None = None
        replicas = (m for m in self.task.model.modules() if isinstance(m, DistributedDataParallel))
        self._ddp = next(replicas, None)
        self._step_size = self.task.settings[OptimizerConfig].accumulate_steps
        self._weigher = Weigher(self.task, "pass weight= to run.step")
        with engine.running():
            start_training(engine, state)
        leave_out_of_uploads(self.task.checkpoint_folder.parent)
        self._alarms = Alarms(self.task.readings, self.task.base_model)
        self._calls = _Calls(engine, self._before_call)
        _attached.append(self)

    def __enter__(self) -> Self:
        self._is_in_block = True
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if error is None or isinstance(error, StopRequested):
            self.close()
            return error is not None and error.args == (self,)
        try:
            if self._engine.is_open:
                self._fail(error)
        finally:
            self._detach()
        return False

    def _fail(self, error: BaseException) -> None:
        """End the run after an error in the loop. That was no update, so the state is intact."""
        section = self.task.sections.current
        is_anothers = crash_notes(error) or (
            section != "forward" and any(x.task.sections.current == "forward" for x in _attached)
        )
        if is_anothers or isinstance(error, TrainingAborted | KeyboardInterrupt):
            self._restore_statistics()
            self._engine.fail(error, save=True)
            return
        latest = self._calls.observer.latest if section in ("forward", "loss") else None
        with self._calls.taken():
            batch = None if latest is None else self._calls.recorder.batch_of([latest], None)
            self._engine.fail(error, batch=batch)

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Run the block under autocast, and under DDP's `no_sync` until a step's last batch."""
        with self.task.autocast(), ExitStack() as stack:
            if self._ddp is not None and not self._ends_step():
                stack.enter_context(self._ddp.no_sync())
            yield

    def step(self, loss: Tensor | Mapping[str, Any], weight: float | Tensor | None = None) -> bool:
        """Run the backward pass, the guards and the update. Return True if the optimizer stepped.

        `weight` is how many things the loss is the mean of; by default, what torch's loss divides
        by, or else the batch's samples.
        """
        engine = self._engine
        if not engine.is_open:
            raise RuntimeError("This run has ended. Attach again to train on.")
        try:
            with self._calls.taken() as calls, engine.running():
                updated = self._step(loss, weight, calls)
        except BaseException:
            self._detach()
            raise
        if engine.control.stop_reason is not None:
            self.close()
            if self._is_in_block:
                raise StopRequested(self)
        return updated

    @property
    def stop_reason(self) -> str | None:
        return self._engine.control.stop_reason

    def state_dict(self) -> dict[str, Any]:
        """Return the counters and the hooks' state, such as the loss scale and the EMA model."""
        return self._engine.state_dict()

    def close(self) -> None:
        """End the run, as leaving the `with` block does. Leftover batches make a short step."""
        engine = self._engine
        try:
            if engine.is_open:
                self._calls.observer.end_batch()
                with self._calls.taken() as calls, engine.running():
                    if engine.state.step.is_open:
                        self._end_short_step()
                    else:
                        self._restore_statistics()
                    if self.task.batches:
                        engine.end_phase(can_save=False)
                    # A resumed run may have nothing left to do.
                    if not self._has_run and (calls or not self.task.iteration):
                        report_untrained(self.task, _NEVER_STEPPED)
                    check_updates(self.task)
                    engine.finish()
        finally:
            self._detach()

    def _before_call(self) -> None:
        if not self._engine.state.step.is_open:
            self._restore_statistics()
            self._engine.before_forward()
            self._has_snapshot = True

    def _restore_statistics(self) -> None:
        if self._has_snapshot:
            restore_statistics(self._engine, self._alarms)

    def _ends_step(self) -> bool:
        so_far = len(self.task.step_batches) if self._engine.state.step.is_open else 0
        return so_far + 1 >= self._step_size

    def _step(self, result: Any, weight: float | Tensor | None, calls: list[Invocation]) -> bool:
        engine, task = self._engine, self.task
        loss, parts = split_loss(result)
        if not loss.requires_grad:
            raise ConfigError("step takes the loss with its graph: not detached or under no_grad.")
        batch = self._calls.batch_for(result if isinstance(result, Tensor) else loss, calls)
        if weight is None:
            weight = self._weigher.weigh(batch, loss, self._step_size)
        batch.weight, batch.loss_parts = checked_weight(weight), parts
        is_cast = self._has_run or not calls or calls[-1].call.autocast
        if not is_cast and task.settings[AmpConfig].autocast_dtype:
            log.warning("Notice: AMP.dtype casts only what runs inside `with run.forward():`.")
        self._has_run = True
        if loss.is_cpu or self._ddp is not None:  # where guards look before the backward pass
            self._trace_if_broken(loss, batch)
        ends_step = self._ends_step()
        if held_back := ends_step and accelerate.holding_back():
            accelerate.check_count(held_back, self._step_size)
        if self._held is not None:
            self._take_back_gradients()
        kind = task.device.type
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else _AS_IT_IS:
            train_on(self._calls.recorder, engine, batch, loss, self._step_size)
            if held_back:  # then the backward pass was under DDP's no_sync
                engine.parallelism.all_reduce_gradients()
            updated = ends_step and (self._end_step() if held_back else engine.update())
            self.skipped = ends_step and not updated
            engine.end_batch()
        if not ends_step:
            self._hold_gradients()
        elif self._has_snapshot:
            self._has_snapshot = False
        else:  # the loop goes around the model's __call__, so this is the last chance
            engine.before_forward()
        return updated

    def _end_step(self) -> bool:
        if (held_back := accelerate.holding_back()) is None:
            return self._engine.update()
        with accelerate.stepping(held_back):
            return self._engine.update()

    def _trace_if_broken(self, loss: Tensor, batch: BatchRecord) -> None:
        """Record the output gradients of a NaN loss, since the guards will veto its backward."""
        # Under a static graph, DDP reduces in the first pass that reaches it, whatever that is for.
        is_possible = batch.weight and not (self._ddp is not None and self._ddp.static_graph)
        if is_possible and not math.isfinite(loss.item()):
            trained = [p for _, p in self.task.trained_parameters if p.requires_grad]
            with suppress(RuntimeError), self.task.services.step_rewound():
                torch.autograd.grad(loss, trained, retain_graph=True, allow_unused=True)

    def _hold_gradients(self) -> None:
        """Set the gradients aside until the next batch, safe from another model's backward."""
        if len(_attached) > 1:
            self._held = {
                parameter: parameter.grad for _, parameter in self.task.trained_parameters
            }
            for parameter, gradient in self._held.items():
                parameter.grad = None
                if gradient is not None and self._ddp is not None:  # it may be DDP's own memory
                    self._held[parameter] = gradient.clone()

    def _take_back_gradients(self) -> None:
        for parameter, gradient in (self._held or {}).items():
            parameter.grad = gradient
        self._held = None

    def _end_short_step(self) -> None:
        self._take_back_gradients()
        self._engine.parallelism.all_reduce_gradients()
        self.skipped = not self._end_step()
        self._engine.end_batch(is_new=False)

    def _detach(self) -> None:
        self._calls.observer.stop()
        if self in _attached:
            _attached.remove(self)


class _Calls(Listener):
    """Records the calls of an attached model since its last step."""

    def __init__(self, engine: Engine, before_first: Callable[[], None]) -> None:
        """Observe the model. `before_first` runs before a call if none awaits a backward pass."""
        self._engine, self._before_first, task = engine, before_first, engine.task
        self._pending: deque[Invocation] = deque(maxlen=MAX_CALLS)
        self.observer = Observer(self, task.settings[HooksConfig].EVIDENCE_MB)
        model = self.observer.add_model(task.base_model, "")
        self.recorder = Recorder(task, self.observer, {model: ""})
        self.observer.start()

    def before_call(self, model: Model) -> None:
        # A call that another model's backward pass has reached, as in a GAN, is not waiting.
        is_waiting = any(x.call.training and not x.is_reached for x in self._pending)
        if not is_waiting and (torch.is_grad_enabled() or model.root.training):
            with self.observer.paused():
                self._before_first()
        if torch.is_grad_enabled():
            self._engine.task.sections.enter("forward")

    def after_call(self, invocation: Invocation, output: Any) -> None:
        if torch.is_grad_enabled() and output is not None:  # which it is after an error
            for earlier in self._pending:
                earlier.call.output = None
            self._pending.append(invocation)
            self._engine.task.sections.enter("loss")

    def on_evaluation(self, invocation: Invocation) -> None:
        with self.observer.paused(), self._engine.running():
            self._engine.see_evaluation(
                self.recorder.batch_of([invocation], None, is_training=False)
            )

    def on_scheduler(self, scheduler: Any) -> None:
        self.recorder.note_scheduler(scheduler)

    def on_error(self, error: Exception) -> None:
        if ends_script(error):
            raise error
        super().on_error(error)

    @contextmanager
    def taken(self) -> Iterator[list[Invocation]]:
        """Yield the recorded calls, record none inside the block, and clear them afterwards."""
        self.observer.loss_code.stop()
        try:
            with self.observer.paused():
                yield list(self._pending)
        finally:
            self._pending.clear()
            self.observer.loaders.after_update()

    def batch_for(self, loss: Tensor, calls: list[Invocation]) -> BatchRecord:
        """Return the batch record for a loss and the calls that it depends on."""
        if len(calls) > 1:
            calls = self.observer.reached_by(loss, calls) or calls
        for call in (invocation.call for invocation in calls):
            call.gradients = [None] * len(call.gradients)  # another model's pass may have been here
        batch = self.recorder.batch_of(calls, loss)
        batch.loss_operations, batch.trace = self.observer.end_loss(loss, calls)
        return batch
