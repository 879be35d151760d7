"""Keeps an exponential moving average of the model, and measures it beside the live one."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import nn

from hookreg._internal import rng
from hookreg._internal.buffers import BufferSnapshot
from hookreg._internal.losses import split_loss
from hookreg._internal.shards import is_sharded
from hookreg._internal.trees import map_tensors, to_device
from hookreg.checkpoint.weights import plain_state_dict
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook, Stage, Switch
from hookreg.core.registry import register_hook
from hookreg.core.splits import ROLES
from hookreg.core.task import Task
from hookreg.data.rereading import SampleBeforeForward
from hookreg.data.scratch import Scratch, scratch_of_task
from hookreg.explain.rewind import restoring_attributes
from hookreg.hooks.averaged_model import AveragedModel, is_narrow
from hookreg.hooks.mean_loss import MeanLoss
from hookreg.hooks.sharded_average import ShardedAverage

Share = Annotated[float, Field(ge=0, le=1)]
METERS_KEY = "HOOKS.EMA_MODEL.ENABLE_EMA_METERS"


@register_hook("ema")
class Ema(Hook):
    """Keeps an exponential moving average of the model's weights, and can evaluate it.

    Config:
        HOOKS.EMA_MODEL.ENABLE_EMA_METERS: Keep a moving average of the weights, and evaluate it.
        HOOKS.EMA_MODEL.SAVE_EMA_MODEL: Keep and save an exponential moving average of the weights.
        decay: The share of the old average that each update keeps.
        every: Update the average once in this many updates.
        warmup: The share of the run in which the average is a plain copy of the model.
        device: Where the average is kept: `gpu` for the run's device, or `cpu`.
    """

    stage = Stage.REPORT  # after any hook that changes the weights in `on_update`
    optional_events = ("on_phase_start", "on_phase_end")
    reads_checkpoints = False
    follows_one_loss = True
    config_switch = (
        Switch(METERS_KEY, default=False),
        Switch("HOOKS.EMA_MODEL.SAVE_EMA_MODEL", default=False),
    )
    config_keys: ClassVar[Mapping[str, str]] = {
        "decay": "HOOKS.EMA_MODEL.DECAY",
        "every": "HOOKS.EMA_MODEL.UPDATE_ITER",
        "warmup": "HOOKS.EMA_MODEL.WARMUP",
        "device": "HOOKS.EMA_MODEL.EMA_DEVICE",
        "meters": METERS_KEY,
    }

    def __init__(
        self,
        decay: Share = 0.9999,
        every: PositiveInt = 1,
        warmup: Share = 0.05,
        device: Literal["gpu", "cpu"] = "gpu",
        meters: bool = False,
    ) -> None:
        self.decay = decay
        self.every = every
        self.warmup = warmup
        self.on_host = device == "cpu"
        self.has_meters = meters
        self.model: nn.Module | None = None
        self._average: AveragedModel | None = None
        self._sharded: ShardedAverage | None = None
        self._meters: dict[str, Any] = {}
        self._losses: list[MeanLoss] = []
        self._scratch: Scratch | None = None  # while the average's loss is measured
        self._restored: dict[str, Any] = {}

    @property
    def checkpoint_entry(self) -> str:  # type: ignore[override]
        return f"{self.name}_model"

    def on_start(self, task: Task) -> None:
        self._device = rng.CPU if self.on_host else task.device
        if is_sharded(task.base_model):
            if self.on_host and task.device != rng.CPU:
                raise ConfigError("HOOKS.EMA_MODEL.EMA_DEVICE: a sharded average stays on the GPU.")
            self._sharded = ShardedAverage(task.base_model)
        else:
            self._average = AveragedModel(task.base_model, self._device)
            self.model = self._average.model
        if self._restored:
            self.load_state_dict(self._restored)
        self._meters = copy.deepcopy(task.meters) if self.has_meters else {}
        self._losses = self._add_losses(task) if self.has_meters else []
        if self._meters or self._losses:
            self._sample = SampleBeforeForward(task, lambda: self._measures(task))
        for name, meter in self._meters.items():
            task.hook_meters[f"{name}_{self.name}"] = meter, self._splits_of(task, name)
        if task.ema_model is None:
            task.ema_model, task.ema_meters = self.model, self._meters

    def _add_losses(self, task: Task) -> list[MeanLoss]:
        """Add meters for the averaged model's loss in evaluation, and for what follows from it."""
        traits = task.task_traits
        if "host" in task.built or self._device != task.device or not traits.evaluates_loss:
            return []
        losses = {name: MeanLoss(x) for name, x in {"loss": float, **traits.from_loss}.items()}
        for name, meter in losses.items():
            task.hook_meters.setdefault(f"{name}_{self.name}", (meter, ("val", "test")))
        return list(losses.values())

    def _measures(self, task: Task) -> bool:
        if task.train and self._sharded is not None:
            return False
        return bool(self._meters_in_phase(task) or self._scratch)

    def _splits_of(self, task: Task, meter: str) -> Sequence[str] | None:
        """Return the splits on which this meter measures the averaged model.

        A sharded average skips training, as it cannot replace the weights before a backward pass.
        """
        splits = task.run_state.splits.meters.get(meter)
        return [x for x in splits or ROLES if x != "train"] if self._sharded else splits

    def _meters_in_phase(self, task: Task) -> dict[str, Any]:
        return {n: x for n, x in self._meters.items() if n in task.run_state.phase.own_meters}

    def _follow(self) -> None:
        if self._average is not None:
            self._average.follow()

    # Follow the model at each event where another hook may have changed it.
    def on_phase_start(self, task: Task) -> None:
        self._follow()
        # A task may collect things in `compute_loss`, and those must be the live model's alone.
        self._scratch = scratch_of_task(task) if self._losses and not task.train else None

    def on_step(self, task: Task) -> None:
        self._follow()

    def on_phase_end(self, task: Task) -> None:
        self._follow()

    def on_loss_and_meter(self, task: Task) -> None:
        self._follow()  # a lazy layer now has its first values
        batch = task.last_batch
        counts = not (batch.is_filler or task.services.step_is_vetoed())
        # All ranks have to run a sharded model.
        if not (self._measures(task) and (counts or self._sharded is not None)):
            return
        sample, loss = self._sample.take(), None
        if self._device != task.device:
            sample = to_device(sample, self._device)
        if self._average is not None and self._average.is_widened:
            sample = map_tensors(lambda x: x.float() if is_narrow(x) else x, sample)
        with (
            nullcontext() if self._scratch is None else _leaving_no_trace(task, self._scratch),
            self._swapped_in(task),
            torch.no_grad(),
            rng.preserved(task.device),
            task.autocast(),
        ):
            output = task.forward(sample)
            if self._scratch and (result := task.compute_loss(output, sample)) is not None:
                loss = split_loss(result)[0]
        if self._device != task.device:
            output = to_device(output, task.device)
        if counts and (meters := self._meters_in_phase(task)):
            task.update_meters(meters, output, batch.target)
        if counts and batch.weight and loss is not None:
            for meter in self._losses:
                meter.update(loss, batch.weight)
                meter.is_summed = task.run_state.step.is_summed

    @contextmanager
    def _swapped_in(self, task: Task) -> Iterator[None]:
        """Make the task run the averaged model inside the block."""
        with ExitStack() as undo:
            if self._sharded is not None:
                undo.enter_context(self._sharded.swapped_in())
            elif self._average is not None:
                undo.callback(setattr, task, "model", task.model)
                undo.callback(setattr, task, "base_model", task.base_model)
                task.model = task.base_model = self._average.model
                if (buffers := self._average.buffers).change_in_eval_mode:
                    buffers.take()
                    undo.callback(buffers.restore)
            yield

    def on_update(self, task: Task) -> None:
        if task.updates % self.every == 0 and (average := self._sharded or self._average):
            done = task.updates / task.max_iteration if task.max_iteration else task.where
            decay = 0.0 if done < self.warmup else self.decay
            average.update(decay)

    def state_dict(self) -> dict[str, Any]:
        self._follow()
        if self._sharded is not None:
            return self._sharded.state_dict()
        return self._restored if self.model is None else plain_state_dict(self.model)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        average = self._sharded or self._average
        self._restored = state if average is None else {}
        if average is not None:
            average.load(state)


@contextmanager
def _leaving_no_trace(task: Task, scratch: Scratch) -> Iterator[None]:
    """Undo what the block does to the task's own attributes, to its loss and to its log."""
    modules = task.loss.modules() if isinstance(task.loss, nn.Module) else ()
    buffers, logged = BufferSnapshot(task.loss), dict(task.logged)
    buffers.take()
    with scratch.swapped_in(), buffers.swapped_in(), restoring_attributes(modules):
        yield
    task.logged = logged
