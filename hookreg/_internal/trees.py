"""Walking, copying and moving the nested containers that batches and outputs come in."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from types import MemberDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from hookreg._internal import devices
from hookreg._internal.torch_internals import tree_map

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def named_tensors(value: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor inside `value` with its access path, such as `['logits'][0]`."""
    if isinstance(value, Tensor):
        yield path, value
    else:
        for name, member in named_members(value):
            yield from named_tensors(member, path + name)


def tensors_in(value: object) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [x for _, x in named_tensors(value)]


def own_copy(sample: Any) -> Any:
    """Return a shallow copy, so that batch.pop("labels") leaves the labels for a second run."""
    is_keyed = type(sample) is not list and (isinstance(sample, Mapping) or is_record(sample))
    return map_members(lambda member: member, sample) if is_keyed else sample


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return a copy of every container in `value`, with `function` of each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    return map_members(lambda member: map_tensors(function, member), value)


def pin(tensor: Tensor) -> Tensor:
    """Pin a dense CPU tensor, since only a copy from pinned memory does not block the host."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    can_pin = tensor.is_cpu and is_dense and 0 not in tensor.stride()
    return tensor.pin_memory() if can_pin else tensor


def to_device(batch: Any, device: torch.device) -> Any:
    # A copy to the host that did not block could be read before it has arrived.
    is_queued = devices.has_streams(device)

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return (pin(value) if is_queued else value).to(device, non_blocking=is_queued)
        if isinstance(value, PackedSequence):  # it knows that its `batch_sizes` stay on the CPU
            return value.to(device)  # type: ignore[arg-type]  # its overloads leave out a device
        # A tokenizer's batch has a `to`, but that one would wait for the device.
        if isinstance(value, UserDict | tuple) or not callable(getattr(type(value), "to", None)):
            return map_members(move, value)
        return map_tensors(lambda tensor: tensor, value).to(device)  # which may work in place

    return move(batch)


def is_record(value: object) -> bool:
    """Return whether the value is an instance of a dataclass."""
    return is_dataclass(value) and not isinstance(value, type)


def named_members(value: Any) -> list[tuple[str, Any]]:
    """Return what a container holds, each with its accessor, such as `[0]` or `.labels`."""
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", None)
        return [(f".{names[i]}" if names else f"[{i}]", item) for i, item in enumerate(value)]
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if is_record(value):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in fields(value)]
    return []


def map_members(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of a container, of the same type, that holds `function` of each member.

    The container itself is never changed. A value that is no container is returned as it is.
    """
    if (kind := type(value)) is list or kind is tuple:
        return kind([function(item) for item in value])
    if kind is dict:
        return {key: function(item) for key, item in value.items()}
    if kind in _SCALARS:
        return value
    if isinstance(value, list):
        twin = copy.copy(value)
        twin[:] = map(function, value)
        return twin
    if isinstance(value, tuple):
        return _tuple_like(value, [function(item) for item in value])
    if isinstance(value, Mapping):
        return _mapping_like(value, function)
    if is_record(value):
        return _object_like(value, function)
    return _registered_like(value, function)


def _tuple_like(value: Any, items: list[Any]) -> Any:
    try:
        twin = tuple.__new__(type(value), items)  # a subclass's constructor may take anything
    except TypeError:  # a type written in C, such as the result of torch.max
        return type(value)(items)
    getattr(twin, "__dict__", {}).update(getattr(value, "__dict__", {}))
    return twin


def _mapping_like(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of a mapping, of the same type if possible, with `function` of each value.

    A custom mapping keeps its items in attributes, which a shallow copy would share with it.
    """
    old = dict(value.items())
    distinct = {id(item): item for item in old.values()}
    results = {identity: function(item) for identity, item in distinct.items()}
    new = {key: results[id(item)] for key, item in old.items()}
    changed = [key for key in old if new[key] is not old[key]]

    def replaced(member: Any) -> Any:
        return results[id(member)] if id(member) in results else map_members(replaced, member)

    with suppress(TypeError, AttributeError, RecursionError):
        if isinstance(value, dict | UserDict):
            twin = copy.copy(value)
            for key in changed:
                twin[key] = new[key]
                if key in getattr(twin, "__dict__", ()):  # its keys are attributes too
                    vars(twin)[key] = new[key]
            return twin
        twin = _object_like(value, replaced)
        if all(twin[key] is new[key] for key in changed):
            return twin
    with suppress(Exception):  # it is read-only, or makes its items on demand
        twin = type(value)(new)
        if twin.keys() == new.keys() and all(twin[key] is new[key] for key in changed):
            return twin
    return new


def _object_like(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of an object, with `function` of each attribute.

    The attributes are set directly, because the class may be frozen or have slots.
    """
    twin = object.__new__(kind := type(value))
    if kind.__dictoffset__:
        vars(twin).update((name, function(member)) for name, member in vars(value).items())
    for slot in (member for base in kind.__mro__ for member in vars(base).values()):
        if isinstance(slot, MemberDescriptorType) and hasattr(value, slot.__name__):
            slot.__set__(twin, function(slot.__get__(value)))
    return twin


def _registered_like(value: Any, function: Callable[[Any], Any]) -> Any:
    """Map a type that is registered with torch's pytree. It is rebuilt only if a member changes."""
    changes = []

    def changed(member: Any) -> Any:
        result = member if member is value else function(member)
        changes.append(result is not member)
        return result

    twin = tree_map(changed, value, is_leaf=lambda member: member is not value)
    return twin if any(changes) else value
