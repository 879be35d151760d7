"""Writes what each layer holds in memory, for each step of the profiling window."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hookreg._internal import devices
from hookreg._internal.files import write_file
from hookreg._internal.storage import storage_address
from hookreg._internal.trees import tensors_in
from hookreg.core.hook import Switch
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.explain.rerun import fresh_sample, run_forward
from hookreg.hooks.layer_watch import can_watch_layers, watching_layers
from hookreg.hooks.profiling_window import WINDOW_KEYS, WindowHook


@register_hook("layer_memory")
class LayerMemory(WindowHook):
    """Writes each layer's memory use to a JSON file, for each step of the profiling window.

    Config:
        PROFILING.MEMORY_PROFILING.TRACK_BY_LAYER_MEMORY: Record each layer's memory over that
            window.
        start: The iteration at which the warm-up starts.
        warmup: Steps of warm-up, which are not recorded.
        steps: Steps to record.
        ranks: The ranks that record.
        folder: Where to write, relative to the run folder; by default `profile`.
        stop_after: End the run after the window.
    """

    writes = ("memory_rank_*_iteration_*.json",)
    config_switch = Switch("PROFILING.MEMORY_PROFILING.TRACK_BY_LAYER_MEMORY", default=False)
    config_keys: ClassVar[Mapping[str, str]] = WINDOW_KEYS

    def on_backward(self, task: Task) -> None:
        """Measure the layers in a second forward pass, once the step's activations are freed."""
        if not self.is_active or task.iteration not in self.window:
            return
        if not can_watch_layers(task, "memory by layer"):
            task.services.pause(self)
            return
        ledger = _Ledger(task)
        with (
            watching_layers(task, "memory by layer", before=ledger.enter, after=ledger.leave),
            torch.autograd.graph.saved_tensors_hooks(ledger.keep, lambda tensor: tensor),
        ):
            run_forward(task, fresh_sample(task, task.last_batch))
            path = self.folder(task) / f"memory_rank_{task.rank}_iteration_{task.iteration}.json"
            write_file(path, json.dumps(ledger.layers, indent=1))


class _Ledger:
    """Records each module's parameter, output and saved-for-backward bytes in a forward pass.

    A storage that is saved for backward counts once, for the innermost module that saves it.
    """

    def __init__(self, task: Task) -> None:
        self.device = task.device
        self.layers: list[dict[str, Any]] = []
        self._open: list[dict[str, Any]] = []
        self._storages = {storage_address(p): p.detach() for p in task.base_model.parameters()}

    def enter(self, name: str, module: nn.Module, _inputs: Any) -> None:
        own = sum(parameter.nbytes for parameter in module.parameters(recurse=False))
        layer = {"module": name, "type": type(module).__name__, "parameter_bytes": own}
        self._open.append(layer | {"saved_for_backward_bytes": 0})
        self.layers.append(self._open[-1])

    def keep(self, tensor: Tensor) -> Tensor:
        kept = tensor.detach()
        address = storage_address(kept) if self._open else 0
        if address and address not in self._storages:
            self._storages[address] = kept  # held, so that its address stays its own
            self._open[-1]["saved_for_backward_bytes"] += kept.untyped_storage().nbytes()
        return kept

    def leave(self, _name: str, _module: nn.Module, output: Any) -> None:
        layer = self._open.pop()
        layer["output_bytes"] = sum(x.numel() * x.element_size() for x in tensors_in(output))
        if (allocated := devices.memory_allocated(self.device)) is not None:
            layer["allocated_after_bytes"] = allocated
