"""Waits for the GPU around each top-level block, so that the host cannot run far ahead of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from hookreg._internal.trees import tensors_in
from hookreg.core.hook import Hook, Stage, Switch
from hookreg.core.registry import register_hook
from hookreg.core.task import Task


@register_hook("cuda_synchronize")
class CudaSynchronize(Hook):
    """Synchronizes the GPU around each top-level block of the model, in forward and backward.

    Config:
        MODEL.FSDP_CONFIG.FORCE_SYNC_CUDA: Wait for the GPU around each top-level block.
    """

    stage = Stage.SAVE  # after any hook that copies the model, and would copy these with it
    needs_gpu = True
    config_switch = Switch("MODEL.FSDP_CONFIG.FORCE_SYNC_CUDA", default=False)

    def __init__(self) -> None:
        self._handles = ExitStack()

    def on_start(self, task: Task) -> None:
        def wait(*_: object) -> None:
            self.synchronize(task.device)

        def wait_now_and_in_backward(_module: nn.Module, _inputs: Any, output: Any) -> None:
            wait()
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(wait)

        for block in _blocks(task.base_model):
            self._handles.enter_context(block.register_forward_pre_hook(wait))
            self._handles.enter_context(block.register_forward_hook(wait_now_and_in_backward))

    def synchronize(self, device: torch.device) -> None:
        torch.get_device_module(device).synchronize(device)

    def on_end(self, task: Task) -> None:
        self._handles.close()

    def on_exception(self, task: Task, error: BaseException) -> None:
        self._handles.close()


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the model's children, with a container such as Sequential replaced by its children."""
    for child in list(model.children()) or [model]:
        is_container = isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        yield from child.children() if is_container else [child]
