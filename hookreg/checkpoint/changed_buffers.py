"""The buffers that are outside a state dict, and that training has changed.

Constant ones, such as masks, come with the model as it is built, and so are not saved.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hookreg._internal import torch_internals
from hookreg._internal.modules import MODULE_INTERNALS, named_modules
from hookreg.checkpoint.portable import portable
from hookreg.checkpoint.trainable_only import can_fingerprint, fingerprint
from hookreg.core.task import Task

# By module: its changed `buffers`, and the `attributes` that changed with them.
Saved = Mapping[str, Mapping[str, Any]]
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.Size)


@dataclass(frozen=True)
class _Initial:
    """A record of one buffer at the start of the run."""

    tensor: weakref.ref[Tensor] | None
    fingerprint: str | None
    record: dict[str, Any] | None  # to put it back, where the run can go back


class ChangedBuffers:
    """Saves and restores the non-persistent buffers of the model and the loss, on one rank.

    A cache often has its length in a plain attribute, so a module's changed numbers go with it.
    """

    def __init__(self, task: Task, *, keeps_initial: bool) -> None:
        """Note the initial buffers. `keeps_initial` also copies their values, for a rollback."""
        self._task = task
        self._initial: dict[tuple[str, str], _Initial] = {}
        self._attributes: dict[str, dict[str, Any]] = {}
        # A model that is passed in again has the values of the earlier run from the start.
        self._restored: set[tuple[str, str]] = set()
        for name, module in self._modules().items():
            self._attributes[name] = _attributes(module)
            for key, tensor in _buffers(module):
                record = None
                if keeps_initial:
                    value = tensor if tensor is None else _on_host(tensor)
                    record = _record(tensor, in_place=True) | {"value": value}
                reference = None if tensor is None else weakref.ref(tensor)
                self._initial[name, key] = _Initial(reference, _fingerprint(tensor), record)

    def _modules(self) -> dict[str, nn.Module]:
        roots = {"model": self._task.base_model, "loss": self._task.loss}
        return {
            f"{root_name}.{name}".rstrip("."): module
            for root_name, root in roots.items()
            if isinstance(root, nn.Module)
            for name, module in named_modules(root).items()
        }

    def _original(self, name: str, key: str) -> Tensor | None:
        initial = self._initial.get((name, key))
        return initial.tensor() if initial and initial.tensor else None

    def _changed(self, name: str, module: nn.Module) -> Iterator[tuple[str, Tensor | None]]:
        for key, tensor in _buffers(module):
            initial = None if (name, key) in self._restored else self._initial.get((name, key))
            if initial is None or initial.fingerprint != _fingerprint(tensor):
                yield key, tensor

    def capture(self) -> dict[str, Any]:
        saved = {}
        for name, module in self._modules().items():
            if buffers := {
                key: _record(tensor, in_place=tensor is self._original(name, key))
                for key, tensor in self._changed(name, module)
            }:
                before = self._attributes.get(name, {})
                changed = _attributes(module).items() - before.items()
                saved[name] = {"buffers": buffers, "attributes": dict(sorted(changed))}
        captured: dict[str, Any] = portable(saved, "A buffer")
        return captured

    def restore(self, saved: Saved | None) -> None:
        """Put back the saved buffers. `saved` is None for an older checkpoint, which has none."""
        modules = self._modules() if saved else {}
        for name, entry in (saved or {}).items():
            if (module := modules.get(name)) is not None:
                for key, record in entry["buffers"].items():
                    self._put(name, module, key, record)
                    self._restored.add((name, key))
                vars(module).update(entry["attributes"])

    def go_back_to(self, saved: Saved | None) -> None:
        """Restore `saved`, and reset the buffers that have only changed since."""
        for name, module in self._modules().items() if saved is not None else ():
            if changed := [key for key, _ in self._changed(name, module)]:
                vars(module).update(self._attributes.get(name, {}))
            for key in changed:
                initial = self._initial.get((name, key))
                if initial is not None and initial.record is not None:
                    self._put(name, module, key, initial.record)
                elif initial is None:  # it was registered during the run
                    delattr(module, key)
        self.restore(saved)

    @torch.no_grad()
    def _put(self, name: str, module: nn.Module, key: str, record: Mapping[str, Any]) -> None:
        own, value = torch_internals.buffer_dict(module), record["value"]
        if key in own and key not in torch_internals.non_persistent_buffers(module):
            return  # the state dict has it now
        # Other modules may share a tensor that was written in place, and not one that replaced it.
        tensor = self._original(name, key) if record["in_place"] else None
        if value is None:
            tensor = None
        elif tensor is not None and _can_take(tensor, value):
            tensor.copy_(value)
        else:
            tensor = value.to(self._task.device if record["on_device"] else "cpu", copy=True)
        if key not in own:
            vars(module).pop(key, None)
            module.register_buffer(key, tensor, persistent=False)
        own[key] = tensor


def _buffers(module: nn.Module) -> Iterator[tuple[str, Tensor | None]]:
    """Yield the non-persistent buffers that are None or ordinary dense tensors."""
    own = torch_internals.buffer_dict(module)
    for key in sorted(torch_internals.non_persistent_buffers(module)):
        if key in own and ((tensor := own[key]) is None or can_fingerprint(tensor)):
            yield key, own[key]


def _attributes(module: nn.Module) -> dict[str, Any]:
    own = vars(module).items()
    return {key: x for key, x in own if type(x) in _PLAIN and key not in MODULE_INTERNALS}


def _unexpanded(tensor: Tensor) -> Tensor:
    """Return the tensor without the repeats that `expand` has added."""
    return tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]


def _on_host(tensor: Tensor) -> Tensor:
    return _unexpanded(tensor).to("cpu", copy=True).expand(tensor.shape)


def _fingerprint(tensor: Tensor | None) -> str | None:
    if tensor is None:
        return None
    values = _unexpanded(tensor).resolve_conj().resolve_neg().contiguous()
    values = values.as_strided([values.numel()], [1])  # a lone element may have had any stride
    return f"{tensor.shape}{fingerprint(values) if values.numel() else ''}"


def _record(tensor: Tensor | None, *, in_place: bool) -> dict[str, Any]:
    on_device = tensor is not None and not tensor.is_cpu
    return {"value": tensor, "in_place": in_place, "on_device": on_device}


def _can_take(tensor: Tensor, value: Tensor) -> bool:
    is_writable = 0 not in tensor.stride() and not tensor.requires_grad
    return is_writable and (tensor.shape, tensor.dtype) == (value.shape, value.dtype)
