"""Meters by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from hookreg.core.errors import ConfigError
from hookreg.core.registry import register_meter


@register_meter("accuracy")
class Accuracy:
    """The share of samples whose class is among the `topk` highest scores.

    A negative label, such as -100, marks a sample to leave out.
    """

    higher_is_better = True

    def __init__(self, topk: PositiveInt = 1) -> None:
        self.topk = topk
        self.reset()

    def reset(self) -> None:
        self.correct = self.count = torch.zeros((), dtype=torch.int64)

    def update(self, output: Tensor, target: Tensor) -> None:
        if not (isinstance(output, Tensor) and isinstance(target, Tensor) and output.ndim > 1):
            raise _misfit(output, target)
        if output.shape[1] < 2:
            raise _misfit(output, target)
        if target.shape == output.shape and target.is_floating_point():
            target = target.argmax(1)  # class probabilities, as mixup gives
        if target.shape != output.shape[:1] + output.shape[2:]:
            if target.shape != output.shape[:-1] or target.is_floating_point():
                raise _misfit(output, target)
            output = output.movedim(-1, 1)  # as a sequence model gives them
        if self.topk == 1:
            hits = output.argmax(1) == target
        else:
            hits = output.topk(min(self.topk, output.shape[1]), 1).indices == target.unsqueeze(1)
        # Not in place: the sum moves to the output's device, and earlier states stay as they were.
        self.correct = self.correct + hits.sum()
        self.count = self.count + (target >= 0).sum()

    def compute(self) -> float:
        return self.correct.item() / self.count.item() if self.count else float("nan")

    def merge_state(self, others: Sequence[Accuracy]) -> None:
        for other in others:
            self.correct, self.count = self.correct + other.correct, self.count + other.count

    def state_dict(self) -> dict[str, Any]:
        return {"correct": self.correct, "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.correct, self.count = state["correct"], state["count"]


def _misfit(output: object, target: object) -> ConfigError:
    got = [list(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in (output, target)]
    return ConfigError(
        "The accuracy meter needs scores [batch, 2 or more classes] and labels [batch], but got "
        f"{got[0]} and {got[1]}. Turn it off with METERS.top1=null, or pass meters= to build_task."
    )
