"""The order of a sharded model's collectives, which all ranks must share.

On a first batch the ranks compare each collective before they run it. After that each follows the
route that they found, at no cost. A rank that leaves it, or crashes, plays the rest of the route
with zeros, so that the others reach the end of their step and can be told.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hookreg._internal.torch_internals import FsdpUnit, all_gather_flat, reduce_scatter_flat


class Collective(NamedTuple):
    """One all-gather or reduce-scatter of an FSDP unit, which a rank can also run with zeros."""

    unit: FsdpUnit
    gathers: bool  # the parameters, or else scatters their gradients
    sizes: tuple[int, int]  # of its output and its input
    dtype: torch.dtype
    group: Any

    def __str__(self) -> str:
        name = self.unit.name or "the model"
        return f"runs {name}" if self.gathers else f"has gradients for {name}"

    def play(self, device: torch.device) -> None:
        result, given = (torch.zeros(size, dtype=self.dtype, device=device) for size in self.sizes)
        if self.gathers:
            all_gather_flat(result, given, self.group)
            return
        reduce_scatter_flat(result, given, self.group)
        if (replicas := self.unit.replica_group()) is not None:
            dist.all_reduce(result, group=replicas)


@dataclass
class Walk:
    """One batch's progress along the expected collectives. With no `route`, it records them."""

    route: list[Collective] | None
    done: list[Collective]

    def is_next(self, collective: Collective | None) -> bool:
        """Return whether `collective` is next on the route. None stands for the route's end."""
        assert self.route is not None
        place = len(self.done)
        return collective == (self.route[place] if place < len(self.route) else None)

    def rest(self) -> list[Collective]:
        return (self.route or [])[len(self.done) :]
