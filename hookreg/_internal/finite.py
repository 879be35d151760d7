"""Telling a broken tensor from one that holds infinity on purpose."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hookreg._internal import shards, torch_internals


class Health(enum.Enum):
    """Whether a tensor is finite, has minus infinity as a mask does, or has NaN or +inf."""

    FINITE = enum.auto()
    MASKED = enum.auto()  # minus infinity, and otherwise finite
    BROKEN = enum.auto()  # NaN or plus infinity


def health(tensor: Tensor) -> Health:
    values = real_values(tensor)
    if values is None:
        return Health.FINITE
    # Unlike a sum, the extremes cannot overflow, and both carry a NaN.
    lowest, highest = (extreme.item() for extreme in torch.aminmax(values))
    if math.isnan(highest) or highest == math.inf:
        return Health.BROKEN
    return Health.MASKED if lowest == -math.inf else Health.FINITE


_PLAIN_TYPES = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})


def is_plain(tensor: Tensor) -> bool:
    """Quickly tell whether a tensor is dense, non-empty floats, and so needs no `real_values`."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype in _PLAIN_TYPES and tensor.numel() > 0


def real_values(tensor: Tensor) -> Tensor | None:
    """Return the tensor's values as dense real numbers, or None if it cannot hold a NaN."""
    if is_lazy(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    if tensor.is_meta or torch_internals.is_zero_tensor(tensor):
        return None
    values = shards.local(tensor).detach()
    is_gathered = type(tensor) is torch.nn.Parameter and tensor in shards.SHARD_OF
    if is_gathered and not values.untyped_storage().nbytes():
        return None  # FSDP has freed it
    if values.is_sparse:
        values = values.coalesce().values()
    elif values.is_nested or values.layout != torch.strided:
        values = values.values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    elif values.element_size() == 1:  # float8 has few kernels
        values = values.float()
    return values if values.numel() else None


def bad_rows(tensor: Tensor) -> list[int]:
    """Return the indices of the rows with NaN or +inf, or if there are none, of those with -inf."""
    lowest, highest = _row_extremes(tensor)
    is_broken = ~(highest < math.inf)
    return _chosen(is_broken if is_broken.any() else lowest == -math.inf)


def largest_rows(tensor: Tensor) -> list[int]:
    """Return the indices of the rows that come within a factor of 100 of the largest magnitude."""
    lowest, highest = _row_extremes(tensor)
    sizes = torch.maximum(-lowest, highest)
    return _chosen(sizes >= sizes.max() / 100) if len(sizes) else []


def _row_extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's min and max. Both are empty if the tensor is sparse or can hold no NaN."""
    is_sparse = tensor.layout != torch.strided and not tensor.is_nested
    if is_sparse or (values := real_values(tensor)) is None:
        return torch.empty(0), torch.empty(0)
    if not tensor.is_nested:
        lowest, highest = values.reshape(len(values), -1).aminmax(dim=1)
        return lowest, highest
    rows = (real_values(row) for row in tensor.detach().unbind())
    extremes = [values.new_zeros(2) if x is None else torch.stack(x.aminmax()) for x in rows]
    lowest, highest = torch.stack(extremes, 1)
    return lowest, highest


def _chosen(mask: Tensor) -> list[int]:
    return mask.nonzero().flatten().tolist()


def largest_magnitude(tensors: Iterable[Tensor]) -> float | None:
    all_values = (values for values in map(real_values, tensors) if values is not None)
    return max((values.abs().max().item() for values in all_values), default=None)
