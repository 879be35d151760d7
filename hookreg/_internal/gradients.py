"""The one place where gradients are measured."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from hookreg._internal import shards, torch_internals
from hookreg._internal.deferred_scalars import DeferredScalars


def measure_gradients(
    parameters: Iterable[tuple[str, nn.Parameter]],
    readings: DeferredScalars,
    *,
    of_own_shards: bool = False,
) -> dict[str, float]:
    """Return the 2-norm of each existing gradient by name, in one pass and one host sync."""
    gradients = {name: grad for name, p in parameters if (grad := p.grad) is not None}
    if of_own_shards:
        gradients = {name: shards.local(grad) for name, grad in gradients.items()}
    measured = dict(zip(gradients, readings.now(norms([*gradients.values()])), strict=True))
    if not math.isfinite(sum(measured.values())):
        for name, norm in measured.items():
            if norm == math.inf:
                measured[name] = _norm_without_overflow(dense_values(gradients[name]))
    return measured


def _norm_without_overflow(tensor: Tensor) -> float:
    """Return the 2-norm, computed so that it is infinite only if an element is."""
    if shards.is_shard(tensor):
        squares = shards.local(tensor).double().square().sum()
        return math.sqrt(shards.sum_over_shards(squares, tensor).item())
    largest = tensor.abs().max().item()
    if largest == math.inf:
        return largest
    return float(largest * torch.linalg.vector_norm((tensor / largest).abs().float()).item())


def dense_values(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not tensors:
        return []
    if shards.has_shards(tensors):
        return _norms_over_shards(tensors)
    return torch_internals.foreach_norm([dense_values(x) if x.is_sparse else x for x in tensors])


def _norms_over_shards(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return each tensor's 2-norm over all shards, in one all-reduce that all ranks must join."""
    own = list(norms(shards.locals_of(tensors)))
    places = [place for place, tensor in enumerate(tensors) if shards.is_shard(tensor)]
    squares = torch.stack([own[place] for place in places]).double().square()
    totals = shards.sum_over_shards(squares, tensors[places[0]]).sqrt()
    for place, total in zip(places, totals.unbind(), strict=True):
        own[place] = total
    return own
