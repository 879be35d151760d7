"""Meters by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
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
        self.correct: Tensor | int = 0
        self.count: Tensor | int = 0

    def update(self, output: Tensor, target: Tensor) -> None:
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            raise _misfit(output, target)
        if len(shape := output.shape) < 2 or shape[1] < 2:
            raise _misfit(output, target)
        if len(shape) > 2 or target.shape != shape[:1]:
            output, target = _lined_up(output, target)
        if self.topk > 1:
            top = output.topk(min(self.topk, output.shape[1]), 1).indices
            correct, count = (top == target.unsqueeze(1)).sum(), (target >= 0).sum()
        elif output.is_cpu and output.dtype is torch.float32 and target.dtype is torch.int64:
            # On a small batch NumPy takes a quarter of the time.
            scores, labels = output.numpy(force=True), target.numpy(force=True)
            self.correct = self.correct + int(np.count_nonzero(scores.argmax(1) == labels))
            self.count = self.count + int(np.count_nonzero(labels >= 0))
            return
        else:
            correct, count = (output.argmax(1) == target).sum(), (target >= 0).sum()
        # Not in place: the sums move to the output's device, and earlier states stay as they were.
        self.correct, self.count = self.correct + correct, self.count + count

    def compute(self) -> float:
        return int(self.correct) / int(self.count) if self.count else float("nan")

    def merge_state(self, others: Sequence[Accuracy]) -> None:
        for other in others:
            self.correct, self.count = self.correct + other.correct, self.count + other.count

    def state_dict(self) -> dict[str, Any]:
        return {"correct": self.correct, "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.correct, self.count = state["correct"], state["count"]


def _lined_up(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """With the classes along dimension 1 of the output, and a class number for each target."""
    if target.shape == output.shape and target.is_floating_point():
        target = target.argmax(1)  # class probabilities, as mixup gives
    if target.shape == output.shape[:1] + output.shape[2:]:
        return output, target
    if target.shape != output.shape[:-1] or target.is_floating_point():
        raise _misfit(output, target)
    return output.movedim(-1, 1), target  # as a sequence model gives them


def _misfit(output: object, target: object) -> ConfigError:
    got = [list(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in (output, target)]
    return ConfigError(
        "The accuracy meter needs scores [batch, 2 or more classes] and labels [batch], but got "
        f"{got[0]} and {got[1]}. Turn it off with METERS.top1=null, or pass meters= to build_task."
    )
