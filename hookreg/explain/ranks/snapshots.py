"""Taking checksums of a rank's weights and gradients around a few of its updates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar
from zlib import crc32

import torch
from torch import Tensor

from hookreg._internal.shards import is_shard, local
from hookreg._internal.storage import is_dense
from hookreg.core.history import can_sample
from hookreg.explain.ranks.records import MAX_PARAMETERS, MAX_SNAPSHOTS

_ENTRIES = 1024  # of one tensor, in a checksum
_FIRST = 3  # updates, whose checksums are kept for good
Taken = TypeVar("Taken")


def checksums(tensors: Iterable[Tensor | None]) -> list[int]:
    """Return a checksum of some entries of each tensor, or 0 where there is no ordinary one."""
    samples = samples_of(tensors)
    if not (present := [x for x in samples if x is not None]):
        return [0] * len(samples)
    joined = torch.cat([x.to(present[0].device) for x in present]).cpu()  # in one wait
    parts = iter(joined.split([len(x) for x in present]))
    return [0 if x is None else crc32(next(parts).numpy().data) for x in samples]


def joint_checksum(tensors: Iterable[Tensor | None]) -> int:
    """Return one checksum for all the tensors, from some entries of each."""
    return crc32(repr(checksums(tensors)).encode())


def samples_of(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    """Return a copy of some entries of each tensor, on its device, for `checksums` later."""
    return [None if x is None else _sample(local(x)) for x in tensors]


def _sample(tensor: Tensor) -> Tensor | None:
    if not is_dense(tensor) or tensor.is_complex() or tensor.is_meta:
        return None
    return tensor.detach().flatten()[:: tensor.numel() // _ENTRIES | 1].to(torch.float32, copy=True)


def spread_over(parameters: Sequence[Tensor]) -> list[int]:
    """Return the places of a few parameters that train, from all depths of the model."""
    trained = [n for n, p in enumerate(parameters) if can_follow(p)]
    return trained[:: -(-2 * len(trained) // MAX_PARAMETERS) or 1]


def can_follow(parameter: Tensor) -> bool:
    """Return whether a parameter trains, and has values on this rank for a checksum."""
    return parameter.requires_grad and (is_shard(parameter) or can_sample(parameter))


def is_due(update: int) -> bool:
    """Return whether to take checksums at an update, counted from 1. They get ever rarer."""
    return update <= _FIRST or update % min(1 << update.bit_length() - 3, 1024) == 0


def kept_with(earlier: Sequence[Taken], snapshot: Taken) -> list[Taken]:
    """Add one update's checksums to the earlier ones, and keep the first few and the latest."""
    kept = [*earlier, snapshot]
    return kept[:_FIRST] + kept[_FIRST:][_FIRST - MAX_SNAPSHOTS :]
