"""Telling a broken tensor from one that holds infinity on purpose."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from hookreg.core import torch_internals


class Health(enum.Enum):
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
    """Whether `real_values` would give it as it is. This is quicker to ask."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype in _PLAIN_TYPES and tensor.numel() > 0


def real_values(tensor: Tensor) -> Tensor | None:
    """The tensor's values as dense real numbers, or None if it cannot hold a NaN."""
    if torch.nn.parameter.is_lazy(tensor) or not (
        tensor.is_floating_point() or tensor.is_complex()
    ):
        return None
    if tensor.is_meta or torch_internals.is_zero_tensor(tensor):
        return None
    values = tensor.detach()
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
    """The rows with a NaN or plus infinity, or else those with minus infinity."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return []
    states = [health(row) for row in tensor]
    worst = Health.BROKEN if Health.BROKEN in states else Health.MASKED
    return [index for index, state in enumerate(states) if state is worst]


def largest_rows(tensor: Tensor) -> list[int]:
    """The rows that come within a factor of 100 of the largest magnitude."""
    sizes = [largest_magnitude([row]) or 0.0 for row in tensor]
    least = max(sizes) / 100
    return [index for index, size in enumerate(sizes) if size >= least]


def largest_magnitude(tensors: Iterable[Tensor]) -> float | None:
    all_values = (values for values in map(real_values, tensors) if values is not None)
    return max((values.abs().max().item() for values in all_values), default=None)
