"""Writes scalars, histograms and incidents for TensorBoard, all against the iteration."""

from __future__ import annotations

import importlib.util
import textwrap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from hookreg._internal.finite import real_values
from hookreg._internal.log import as_plain_text
from hookreg._internal.media import Media
from hookreg._internal.shards import is_shard, local
from hookreg._internal.trees import tensors_in
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Switch
from hookreg.core.incident import Incident
from hookreg.core.registry import register_hook
from hookreg.core.splits import ROLES
from hookreg.core.task import Task
from hookreg.data.rereading import SampleBeforeForward
from hookreg.explain.rerun import fresh_sample, run_forward
from hookreg.hooks.layer_watch import can_watch_layers, is_leaf, watching_layers
from hookreg.hooks.trackers import Tracker

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_SECTION = "HOOKS.TENSORBOARD_SETUP"
# VISSL's tags for what the loop logs, each with the factor to its unit.
_TAGS = {
    "loss": ("Training/Loss", 1.0),
    "lr": ("Training/Learning_rate", 1.0),
    "step_seconds": ("Speed/Batch_processing_time_ms", 1000.0),
    "samples_per_second": ("Speed/Samples_per_second", 1.0),
    "eta_seconds": ("Speed/ETA_hours", 1 / 3600),
}


@register_hook("tensorboard")
class TensorBoard(Tracker):
    """Writes scalars, histograms, media and incidents to TensorBoard event files.

    Config:
        HOOKS.TENSORBOARD_SETUP.USE_TENSORBOARD: Write to `tb_logs` in the run folder.
        flush_minutes: Minutes between flushes. It also flushes after each phase and incident.
        parameters: Histograms of the parameters.
        gradients: Histograms of their gradients.
        histograms_every: If positive, write histograms this often, and not only after each train
            phase.
        activations_every: If positive, give TensorBoard each layer's activations every n
            iterations.
    """

    reads_checkpoints = False
    optional_events = ("on_phase_start", "on_phase_end")
    output_files = ("tb_logs",)
    _has_activations = True
    config_switch = Switch(f"{_SECTION}.USE_TENSORBOARD", default=False)
    config_keys: ClassVar[Mapping[str, str]] = {
        "flush_minutes": f"{_SECTION}.FLUSH_EVERY_N_MIN",
        "parameters": f"{_SECTION}.LOG_PARAMS",
        "gradients": f"{_SECTION}.LOG_PARAMS_GRADIENTS",
        "histograms_every": f"{_SECTION}.LOG_PARAMS_EVERY_N_ITERS",
        "activations_every": "MONITORING.MONITOR_ACTIVATION_STATISTICS",
    }

    def __init__(
        self,
        flush_minutes: PositiveFloat = 5,
        parameters: bool = True,
        gradients: bool = True,
        histograms_every: int = 310,
        activations_every: NonNegativeInt = 0,
    ) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise ConfigError(f"{_SECTION}.USE_TENSORBOARD needs it: pip install tensorboard")
        self.flush_minutes = flush_minutes
        self.parameters = parameters
        self.gradients = gradients
        self.histograms_every = histograms_every
        self.activations_every = activations_every
        self._writer: SummaryWriter | None = None
        self._rollbacks = self._histograms_at = -1
        self._cause_of_rollback: Incident | None = None
        self._sample: SampleBeforeForward | None = None
        self._subrun = f"test_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"

    def _open(self, task: Task) -> SummaryWriter:
        """Return the SummaryWriter, opening a new one after a rollback or a move of the folder.

        `purge_step` hides the later steps that an earlier launch or a rolled-back run wrote.
        """
        # A later evaluation is a run of its own, or it would pass for this run's result.
        folder = str(task.checkpoint_folder / "tb_logs" / (self._subrun * task.settings.test_only))
        if self._writer is not None and self._writer.log_dir != folder:  # it has been moved
            with suppress(OSError):
                self._close()
            self._writer = None
        if self._writer is None or task.rollbacks != self._rollbacks:
            from torch.utils.tensorboard import SummaryWriter

            self._close()
            self._rollbacks = task.rollbacks
            self._writer = SummaryWriter(
                folder,
                purge_step=None if task.settings.test_only else task.iteration + 1,
                flush_secs=60 * self.flush_minutes,
            )
            if cause := self._cause_of_rollback:  # which is among what is now hidden
                self._cause_of_rollback = None
                self._writer.add_text(
                    f"Incidents/{cause.kind}", _as_block(str(cause)), task.iteration + 1
                )
        return self._writer

    def on_start(self, task: Task) -> None:
        if self.activations_every and task.train_data is not None:
            self._sample = SampleBeforeForward(task, partial(self._wants_activations, task))

    def _wants_activations(self, task: Task) -> bool:
        every = self.activations_every
        return bool(task.train and every and (task.iteration + 1) % every == 0)

    def on_phase_start(self, task: Task) -> None:
        self._open(task)
        if task.train and task.iteration == 0:
            self._histograms(task, gradients=False)

    def on_backward(self, task: Task) -> None:
        if self._wants_activations(task):
            self._activations(task)

    def write_scalars(self, task: Task, split: str | None, numbers: Mapping[str, float]) -> None:
        section = f"{split.title() if split in ROLES else split}_phase" if split else "Training"
        special = {} if split else _TAGS
        for name, value in numbers.items():
            tag, factor = special.get(name, (f"{section}/{name}", 1.0))
            self._open(task).add_scalar(tag, value * factor, task.iteration)
        if not split and task.device.type == "cuda":
            self._gpu_memory(task)

    def on_step(self, task: Task) -> None:
        is_due = self.histograms_every > 0 and task.iteration % self.histograms_every == 0
        if is_due and task.train and not task.accumulating:
            self._histograms(task, gradients=self.gradients)

    def on_phase_end(self, task: Task) -> None:
        if task.train:
            self._histograms(task, gradients=self.gradients)
        self._open(task).flush()

    def write_media(self, task: Task, media: Media) -> None:
        writer, tag = self._open(task), _printable(media.name)
        if media.text is not None:
            writer.add_text(tag, _as_block(media.text), task.iteration)
        else:
            writer.add_image(tag, media.pixels, task.iteration, dataformats="HWC")

    def on_incident(self, task: Task, incident: Incident) -> None:
        writer, text = self._open(task), _as_block(str(incident))
        writer.add_text(f"Incidents/{incident.kind}", text, task.iteration + task.train)
        if incident.action == "rollback":
            self._cause_of_rollback = incident
        writer.flush()

    def _histograms(self, task: Task, *, gradients: bool) -> None:
        if self._histograms_at == task.iteration:
            return
        self._histograms_at = task.iteration
        for name, parameter in task.trained_parameters:
            if is_shard(parameter) and local(parameter).shape != parameter.shape:
                continue  # the other ranks have the rest of it
            wanted = {"Parameters": parameter if self.parameters else None}
            wanted["Gradients"] = parameter.grad if gradients else None  # type: ignore[assignment]
            for kind, tensor in wanted.items():
                if tensor is not None and len(values := _finite([tensor])):
                    self._open(task).add_histogram(f"{kind}/{name}", values, task.iteration)

    def _activations(self, task: Task) -> None:
        writer, step = self._open(task), task.iteration + 1

        def write(name: str, module: nn.Module, output: Any) -> None:
            if is_leaf(module) and len(values := _finite(tensors_in(output))):
                writer.add_scalar(f"activations/{name}/mean", values.mean(), step)
                writer.add_scalar(f"activations/{name}/spread", values.std(correction=0), step)

        self._has_activations = self._has_activations and can_watch_layers(task, "activations")
        if self._has_activations:
            batch = task.last_batch
            if self._sample is not None:
                batch = replace(batch, sample=self._sample.take())
            with watching_layers(task, "the activations", after=write), torch.no_grad():
                run_forward(task, fresh_sample(task, batch))

    def _gpu_memory(self, task: Task) -> None:
        readings = {
            "Peak_GPU_Memory_allocated": torch.cuda.max_memory_allocated,
            "Peak_GPU_Memory_reserved": torch.cuda.max_memory_reserved,
            "Current_GPU_Memory_reserved": torch.cuda.memory_reserved,
        }
        for name, read in readings.items():
            mebibytes = read(task.device) / 2**20
            self._open(task).add_scalar(f"Memory/{name}_MiB", mebibytes, task.iteration)

    def on_end(self, task: Task) -> None:
        self._close()

    def on_exception(self, task: Task, error: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None


def _finite(tensors: Iterable[Tensor]) -> Tensor:
    parts = [values.flatten().float() for values in map(real_values, tensors) if values is not None]
    values = torch.cat(parts) if parts else torch.empty(0)
    return values[values.isfinite()]


def _as_block(text: str) -> str:
    """Indent the text, so that TensorBoard shows it verbatim and not as Markdown."""
    return textwrap.indent(_printable(text), "    ", lambda _: True)


def _printable(text: str) -> str:
    return as_plain_text(text).encode(errors="backslashreplace").decode()
