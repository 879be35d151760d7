"""What is known of where a script's memory goes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Growth(NamedTuple):
    """Describes memory use that has risen steadily over the latest steps."""

    where: str  # such as "the process's memory"
    bytes_a_step: float
    keeper: str | None  # the variable or the attribute that has grown with it
    line: str | None  # that adds to the keeper, as file:number
    steps_left: float | None  # until the memory is full, at that rate
    seconds_a_step: float


@dataclass
class MemoryRecord:
    """The sizes in bytes that the summary and the note on running out of memory share."""

    activations: int | None = None  # that the first pass has saved for backward
    # Weights, gradients and state, by the id of the optimizer's first parameter.
    by_optimizer: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    growth: list[Growth] = field(default_factory=list)
