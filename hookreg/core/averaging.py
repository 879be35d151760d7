"""A copy of a model that follows it slowly: the one update behind EMA and the momentum networks."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from hookreg.core import torch_internals

Model = TypeVar("Model", bound=nn.Module)


def frozen_copy(model: Model) -> Model:
    # Some layers, such as those under the old weight_norm, cache a tensor that deepcopy refuses.
    cached = (value for module in model.modules() for value in vars(module).values())
    detached = {id(x): x.detach().clone() for x in cached if isinstance(x, Tensor) and x.grad_fn}
    twin = copy.deepcopy(model, detached)
    for parameter in twin.parameters():
        parameter.requires_grad, parameter.grad = False, None
    return twin


@torch.no_grad()
def update_average(averages: Iterable[Tensor], sources: Iterable[Tensor], momentum: float) -> None:
    """average <- momentum * average + (1 - momentum) * source. Integers are copied."""
    averaged, targets = [], []
    for average, source in zip(averages, sources, strict=True):
        if momentum and (average.is_floating_point() or average.is_complex()):
            averaged.append(average)
            targets.append(source.to(average))
        else:
            average.copy_(source)
    if averaged:
        torch_internals.foreach_lerp_(averaged, targets, 1 - momentum)
