"""A meter for a loss that a hook computes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import Tensor


class MeanLoss:
    """A function, such as the perplexity, of the mean of the batches' losses by weight."""

    higher_is_better = False

    def __init__(self, function: Callable[[float], float]) -> None:
        self.function = function
        self.reset()

    def reset(self) -> None:
        self.total: Tensor | float = 0.0
        self.weight, self.is_summed = 0.0, False

    def update(self, loss: Tensor, weight: float) -> None:
        self.total, self.weight = self.total + loss.float() * weight, self.weight + weight

    def merge_state(self, others: Sequence[MeanLoss]) -> None:
        for other in others:
            self.total, self.weight = self.total + other.total, self.weight + other.weight
            self.is_summed |= other.is_summed

    def compute(self) -> float:
        if not self.weight:
            return math.nan
        return self.function(float(self.total) / (1 if self.is_summed else self.weight))
