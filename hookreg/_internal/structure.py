"""Noticing that a model has gained or lost a layer, a parameter or a buffer.

Walking the model at every step would cost too much. So it is walked only after torch's registration
hooks have fired, as they do for pruning, parametrizing and quantizing.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.parameter import is_lazy

from hookreg._internal import torch_internals

_registrations = 0


def _count(_module: nn.Module, _name: str, value: object) -> None:
    global _registrations
    if value is not None and not torch.compiler.is_compiling():
        _registrations += 1


def _count_buffer(module: nn.Module, name: str, value: Tensor | None) -> None:
    # A forward pass may bind a new tensor to the same name each time.
    if not torch.compiler.is_compiling() and torch_internals.buffer_dict(module).get(name) is None:
        _count(module, name, value)


_watchers = 0
_hooks = ExitStack()


@contextmanager
def watching_registrations() -> Iterator[None]:
    """Count registrations of modules, parameters and buffers inside the block, which spans a run.

    Outside the block, a `Structure` notices only lazy layers.
    """
    global _watchers
    if not _watchers:
        _hooks.enter_context(torch_module.register_module_module_registration_hook(_count))
        _hooks.enter_context(torch_module.register_module_parameter_registration_hook(_count))
        _hooks.enter_context(torch_module.register_module_buffer_registration_hook(_count_buffer))
    _watchers += 1
    try:
        yield
    finally:
        _watchers -= 1
        if not _watchers:
            _hooks.close()


class Structure:
    """A record of models' layers, parameters and buffers, which can tell when they change."""

    def __init__(self, *roots: object) -> None:
        self._roots = [root for root in roots if isinstance(root, nn.Module)]
        self._survey()

    def _survey(self) -> None:
        self._seen = _registrations
        modules = [module for root in self._roots for module in root.modules()]
        parameters = [named for root in self._roots for named in root.named_parameters()]
        buffers = [named for root in self._roots for named in root.named_buffers()]
        self._lazy = [tensor for _, tensor in parameters + buffers if is_lazy(tensor)]
        self._alive = modules, parameters  # so that no other object takes one of their ids
        self._outline = (
            list(map(id, modules)),
            [(name, id(parameter)) for name, parameter in parameters],
            [name for name, _ in buffers],
            len(self._lazy),
        )

    def has_changed(self) -> bool:
        """Return whether the structure or a lazy layer's shape changed since the last call."""
        if self._seen == _registrations and (not self._lazy or all(map(is_lazy, self._lazy))):
            return False
        before = self._outline
        self._survey()
        return self._outline != before
