"""One update of two runs, side by side, and a difference between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from hookreg.explain.diff.alignment import Alignment, Pair
from hookreg.explain.diff.names import Names, owner_of
from hookreg.explain.diff.recording import Pass, Settings, Sketch, State, Update

Stage = Literal[
    "weights", "batch", "input", "output", "target", "loss", "gradient", "update", "buffer"
]
States = dict[tuple[str, str], tuple[State, State]]  # in A and in B, by their names there


@dataclass
class Difference:
    """One tensor whose bits differ between the runs."""

    stage: Stage
    names: tuple[str, str]  # of the module, the parameter or the buffer, in A and in B
    a: Sketch | None
    b: Sketch | None
    distance: float
    allowed: float
    lines: tuple[str, str] = ("", "")
    pair: Pair | None = None  # for a tensor of the forward pass
    precision: str = "exact"
    is_certain: bool = False  # a setting or a structure accounts for it, whatever its size

    @property
    def is_real(self) -> bool:
        return self.is_certain or self.distance > self.allowed


@dataclass
class UpdatePair:
    """One update of both runs, and the differences in it."""

    by_rank: tuple[list[Update], list[Update]]  # of A and of B
    names: Names
    alignment: Alignment
    differences: list[Difference] = field(default_factory=list)
    harmless: list[Difference] = field(default_factory=list)  # large, and with no effect
    scale: float | None = None  # by which A's gradients give B's, if some factor does

    @property
    def a(self) -> Update:
        return self.by_rank[0][0]

    @property
    def b(self) -> Update:
        return self.by_rank[1][0]

    @property
    def passes(self) -> list[list[list[Pass]]]:
        """The backward passes of the first run and of the second, each by rank."""
        return [[x.passes for x in side] for side in self.by_rank]

    @cached_property
    def all_passes(self) -> list[Pass]:
        return [x for side in self.passes for rank in side for x in rank]

    @cached_property
    def parameters(self) -> States:
        return _states(self.names.parameters, self.a.parameters, self.b.parameters)

    @cached_property
    def buffers(self) -> States:
        return _states(self.names.buffers, self.a.buffers, self.b.buffers)


def _states(names: Mapping[str, str], a: Mapping[str, State], b: Mapping[str, State]) -> States:
    return {(x, names[x]): (state, b[names[x]]) for x, state in a.items() if names.get(x) in b}


def differing(a: Settings | None, b: Settings | None) -> dict[str, tuple[object, object]]:
    """Return the settings that both sides have, with other values."""
    both = {key: (x, b[key]) for key, x in (a or {}).items() if b and key in b}
    return {
        key: pair
        for key, pair in both.items()
        if repr(pair[0]) != repr(pair[1]) and pair[0] != pair[1] and not key.startswith("_")
    }


def largest_by_module(sizes: Mapping[tuple[str, str], float]) -> dict[tuple[str, str], float]:
    """Return for each tensor the largest size among those of its module."""
    largest: dict[str, float] = {}
    for (name, _), size in sizes.items():
        largest[owner_of(name)] = max(size, largest.get(owner_of(name), 0.0))
    return {key: largest[owner_of(key[0])] for key in sizes}
