"""Counts the model's parameters, and its FLOPs and activations for one sample."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from hookreg._internal.files import write_file
from hookreg._internal.log import log
from hookreg._internal.trees import tensors_in
from hookreg.core.hook import Hook, Stage, Switch
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.explain.rerun import fresh_sample, run_forward
from hookreg.hooks.layer_watch import can_watch_layers, watching_layers


@register_hook("model_complexity")
class ModelComplexity(Hook):
    """Writes the model's parameter count, and FLOPs and activations per sample, to a JSON file.

    Config:
        HOOKS.MODEL_COMPLEXITY.COMPUTE_COMPLEXITY: Count parameters, FLOPs and activations.
        input_shape: The shape of one sample, to use in place of a real batch.
    """

    stage = Stage.REPORT
    primary_only = True
    output_files = ("complexity.json",)
    config_switch = Switch("HOOKS.MODEL_COMPLEXITY.COMPUTE_COMPLEXITY", default=False)
    config_keys: ClassVar[Mapping[str, str]] = {"input_shape": "HOOKS.MODEL_COMPLEXITY.INPUT_SHAPE"}

    def __init__(self, input_shape: Sequence[PositiveInt] | None = None) -> None:
        self.input_shape = input_shape
        self._is_done = False

    def on_forward(self, task: Task) -> None:
        if self._is_done:
            return
        self._is_done = True
        parameters = list(task.base_model.parameters())
        counts = {
            "parameters": sum(p.numel() for p in parameters),
            "trainable_parameters": sum(p.numel() for p in parameters if p.requires_grad),
            **(self._per_sample(task) if can_watch_layers(task, "FLOPs") else {}),
        }
        path = task.checkpoint_folder / "complexity.json"
        if not (task.settings.test_only and path.exists()):  # the run's own counts stay
            write_file(path, json.dumps(counts, indent=1))
        listed = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())
        log.info("The model has %s.", listed)

    def _per_sample(self, task: Task) -> dict[str, int]:
        activations: list[int] = []

        def count(_name: str, module: nn.Module, output: Any) -> None:
            if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                activations.extend(tensor.numel() for tensor in tensors_in(output)[:1])

        with (
            watching_layers(task, "the model's FLOPs", after=count),
            torch.no_grad(),
            _countable_kernels(),
            FlopCounterMode(display=False) as flops,
        ):
            for module in task.base_model.modules():
                module.training = False  # for this pass only
            samples = self._run(task)
            return {
                "flops_per_sample": round(flops.get_total_flops() / samples),
                "activations_per_sample": round(sum(activations) / samples),
            }
        return {}

    def _run(self, task: Task) -> int:
        if self.input_shape is None:
            run_forward(task, fresh_sample(task, task.last_batch))
            return task.last_batch.size or 1
        like = next(task.base_model.parameters())
        task.base_model(like.new_zeros(1, *self.input_shape))
        return 1


@contextmanager
def _countable_kernels() -> Iterator[None]:
    """Turn off fused attention and RNN kernels, which `FlopCounterMode` cannot see inside."""
    backends = torch.backends
    was = backends.mha.get_fastpath_enabled(), backends.mkldnn.enabled, backends.cudnn.enabled
    backends.mha.set_fastpath_enabled(False)
    backends.mkldnn.enabled = backends.cudnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        backends.mha.set_fastpath_enabled(was[0])
        backends.mkldnn.enabled, backends.cudnn.enabled = was[1:]
