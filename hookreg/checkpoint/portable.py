"""State that `torch.load(weights_only=True)` opens anywhere: no GPU, no hookreg, no user's code."""

from __future__ import annotations

import copy
import math
from collections import Counter, OrderedDict
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from hookreg._internal import shards
from hookreg._internal.storage import is_dense, storage_address
from hookreg._internal.trees import tensors_in
from hookreg.core.errors import ConfigError

_ATOMS = {type(None), bool, int, float, complex, str, torch.Size, torch.dtype, torch.device}


_copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def is_own_copy(tensor: Tensor) -> bool:
    """Return whether a tensor is a copy that `portable` made, which training cannot change."""
    return _copies.get(id(tensor)) is tensor


def portable(state: Any, owner: str) -> Any:
    """Return `state` with its tensors on the CPU, in types that `weights_only=True` can load.

    Any other value raises a ConfigError that says where it is in `owner`'s state.
    """
    on_cpu: dict[object, Tensor] = {}
    oversized = _oversized_storages(state)

    def convert(value: Any, path: str) -> Any:
        kind = type(value)
        if kind in _ATOMS or (kind is bytes and value):
            return value
        if isinstance(value, np.generic):
            return convert(value.item(), path)
        if isinstance(value, Tensor):
            if torch.nn.parameter.is_lazy(value):
                return torch.empty(0)
            if shards.is_shard(value):
                return shards.with_local(value, convert(shards.local(value), path))
            is_cut_out = is_dense(value) and value.is_cpu and storage_address(value) in oversized
            has_strides = value.layout is torch.strided and not value.is_nested
            if (value.is_cpu and not is_cut_out) or not has_strides:
                return value.detach().cpu()
            # Tied weights stay one tensor.
            if (view := _view(value)) not in on_cpu:
                on_cpu[view] = value.detach().to("cpu", copy=True)
                _copies[id(on_cpu[view])] = on_cpu[view]
            return on_cpu[view]
        if kind in (list, tuple, set):
            return kind(convert(item, f"{path}[{index}]") for index, item in enumerate(value))
        if kind in (dict, OrderedDict, Counter):
            result = copy.copy(value)  # keeps a state dict's _metadata
            result.clear()
            for key, item in value.items():
                result[convert(key, f"{path}.keys()")] = convert(item, f"{path}[{key!r}]")
            return result
        raise ConfigError(
            f"{owner} cannot be saved: state{path} is a {kind.__module__}.{kind.__qualname__}. "
            "Use tensors, numbers, text, and lists, tuples and dicts of them."
        )

    return convert(state, "")


def _oversized_storages(state: Any) -> set[int]:
    """Return the addresses of storages far larger than the state's views of them.

    torch.save would write them whole, so those views are copied. Other views are not, because a
    copy has other strides, which can change the last bits of a product.
    """
    spare: dict[int, int] = {}
    for tensor in {_view(x): x for x in tensors_in(state) if is_dense(x) and x.is_cpu}.values():
        sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        address, used = storage_address(tensor), math.prod(sizes) * tensor.element_size()
        spare[address] = spare.get(address, tensor.untyped_storage().nbytes()) - 2 * used
    return {address for address, left in spare.items() if left > 1 << 16}


def _view(tensor: Tensor) -> object:
    place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
    return *place, tensor.dtype, tensor.is_conj(), tensor.is_neg()
