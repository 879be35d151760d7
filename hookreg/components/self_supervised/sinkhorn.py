"""Sinkhorn-Knopp over the rows of all ranks."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from hookreg.core.collectives import Collectives


@torch.no_grad()
def sinkhorn(
    scores: Tensor, epsilon: float, rounds: int, ranks: Collectives, *, counts: bool = True
) -> Tensor:
    """Soft assignments [..., samples, prototypes] that use all prototypes about equally.

    Each round evens out the prototypes' masses and then the samples'. The first is done in logs,
    after which no mass can be small enough to vanish. A rank that does not count only listens.
    """

    def over_ranks(mass: Tensor) -> Tensor:
        own = mass.sum(-2, keepdim=True)
        return ranks.all_reduce(own if counts else torch.zeros_like(own))

    logits = scores / epsilon
    highest = logits.amax(-2, keepdim=True)
    logits -= ranks.all_reduce(highest if counts else torch.full_like(highest, -math.inf), "max")
    mass = (logits - over_ranks(logits.exp()).log()).softmax(-1)
    for _ in range(rounds - 1):
        mass /= over_ranks(mass)
        mass /= mass.sum(-1, keepdim=True)
    return mass
