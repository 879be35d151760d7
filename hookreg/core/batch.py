"""Batches, whatever their structure."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from hookreg.core import devices
from hookreg.core.errors import ConfigError
from hookreg.core.torch_internals import tree_map

# Where the samples lie: along the first dimension, along the second, or as the items of a list.
Layout = Literal["rows", "columns", "items"]


class Size(NamedTuple):
    samples: int
    layout: Layout


@dataclass(slots=True)
class LastBatch:
    """What the loop knows of the batch in hand. The fields fill in as the step goes on."""

    sample: Any = None
    target: Any = None
    weight: float = 0.0
    is_filler: bool = False  # run only to keep other ranks company
    indices: Sequence[int] | None = None
    random: dict[str, Any] = field(default_factory=dict)  # torch's state before the forward pass
    model_output: Any = None
    loss: Tensor | None = None
    loss_with_graph: Tensor | None = None  # during `on_loss_and_meter` only
    loss_parts: dict[str, Tensor] = field(default_factory=dict)
    on_host: Any = None  # the sample as it was read, which outlives a fault of the device
    arriving: Callable[[], Any] | None = None  # gives its copy on the device, once that has begun
    unreadable: Mapping[int, str] = field(
        default_factory=dict
    )  # samples left out, with their errors
    numbers: list[float] | None = None  # the loss and its parts, from `Task.readings`
    # From `BatchSizer`.
    size: int | None = None
    layout: Layout = "rows"
    other_size: Size | None = None  # one that fits as well, until the model has run


def named_tensors(value: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor inside `value`, with the way to it, such as `['logits'][0]`."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, list | tuple):
        names = getattr(value, "_fields", None)
        for index, item in enumerate(value):
            yield from named_tensors(
                item, f"{path}.{names[index]}" if names else f"{path}[{index}]"
            )
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, f"{path}[{key!r}]")
    elif is_dataclass(value):
        for member in fields(value):
            yield from named_tensors(getattr(value, member.name), f"{path}.{member.name}")


def tensors_in(value: object) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [x for _, x in named_tensors(value)]


def batch_part(batch: Any, key: Literal["input", "target"]) -> Any:
    if isinstance(batch, (list, tuple)):
        if len(batch) == 2:
            return batch[key == "target"]
        found = f"{len(batch)} items"
    elif isinstance(batch, Mapping):
        if key in batch:
            return batch[key]
        found = f"the keys {list(batch)}"
    else:
        found = f"a {type(batch).__name__}"
    raise ConfigError(
        f"A batch is (input, target) or {{'input': ..., 'target': ...}}, but the data gave {found}."
        " For other batches, override Task.forward and Task.compute_loss."
    )


def own_copy(sample: Any) -> Any:
    """For one run of the model, because batch.pop("labels") must not take them from a second."""
    is_mapping = type(sample) is not list and isinstance(sample, (dict, UserDict))
    return copy.copy(sample) if is_mapping else sample


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of every container in `value`, of its own type, with `function` of each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        make = getattr(value, "_make", type(value))  # a namedtuple's
        return make(items)
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = map_tensors(function, item)
        return result
    if is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for member in fields(value):
            object.__setattr__(
                twin, member.name, map_tensors(function, getattr(value, member.name))
            )
        return twin
    return value


def pin(tensor: Tensor) -> Tensor:
    """A copy to a GPU is free of the host only from such memory."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return (
        tensor.pin_memory() if tensor.is_cpu and is_dense and 0 not in tensor.stride() else tensor
    )


def to_device(batch: Any, device: torch.device) -> Any:
    # A copy to the host that did not block could be read before it has arrived.
    is_queued = devices.has_streams(device)

    def move(leaf: Any) -> Any:
        if isinstance(leaf, UserDict):  # a tokenizer's batch, whose own `to` moves it in place
            return map_tensors(move, leaf)
        if not isinstance(leaf, Tensor):
            return leaf.to(device) if hasattr(leaf, "to") else leaf
        return (pin(leaf) if is_queued else leaf).to(device, non_blocking=is_queued)

    # A PackedSequence knows that its `batch_sizes` stay on the CPU.
    return tree_map(move, batch, is_leaf=lambda value: isinstance(value, PackedSequence))
