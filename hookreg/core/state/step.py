"""One attempt at an update. It ends with the step, so nothing in it is ever reset."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hookreg.core.batch import LastBatch
from hookreg.core.incident import Incident
from hookreg.core.readings import Readings


@dataclass(slots=True)
class Snapshot:
    """The start of a step, beside the model's buffers."""

    batches: int  # done in the phase
    meters: dict[str, Any]
    random: dict[str, Any] | None  # None where the generators are the host's


@dataclass(slots=True)
class Step:
    readings: Readings
    batches: list[LastBatch] = field(default_factory=list)
    last_batch: LastBatch = field(default_factory=LastBatch)
    # Losses are divided by this before the step's weight is known. The gradients are corrected.
    expected_weight: float = 1.0
    before: Snapshot | None = None
    is_open: bool = False  # until it is committed or skipped
    accumulating: bool = False
    vetoes: int = 0  # requests to skip it, roll back or stop
    rollback: Incident | None = None
    grad_norms: dict[str, float] | None = None
    seconds: float = 0.0
    # From the other ranks, with their gradients.
    loss_over_ranks: float | None = None
    batches_by_rank: Sequence[int] = ()
    unused_here: Sequence[str] = ()

    @property
    def loss(self) -> float:
        """Over its batches so far; once the gradients are reduced, over all ranks."""
        if self.loss_over_ranks is not None:
            return self.loss_over_ranks
        total = weight = 0.0
        for batch in self.batches:
            if batch.numbers is not None and batch.weight:
                total += self.readings.arrived(batch.numbers)[0] * batch.weight
                weight += batch.weight
        return total / weight if weight else math.nan

    @property
    def weight(self) -> float:
        """On this rank."""
        return sum([batch.weight for batch in self.batches])

    def record_loss(self, loss: Tensor) -> None:
        batch = self.last_batch
        batch.loss = loss = loss.detach()
        batch.numbers = self.readings.later(
            [loss, *map(torch.as_tensor, batch.loss_parts.values())]
        )
