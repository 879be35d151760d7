"""Stepping a fused SGD by its kernel alone. On a small model, torch's way there takes longer.

torch cannot fuse SGD on a sharded model at all. The kernel works on each rank's own rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from hookreg.core import shards, torch_internals


def start_momentum_at_zero(optimizer: Optimizer, *_: object) -> None:
    """Fused SGD fails on a parameter whose first gradient comes later than the others'."""
    if len(optimizer.state) == sum(len(group["params"]) for group in optimizer.param_groups):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and parameter not in optimizer.state:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def stepper(optimizer: Optimizer) -> Callable[[], object]:
    """`optimizer.step`, fused. It holds until the parameters change their type or device."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if type(optimizer) is not SGD or len({(p.device, p.dtype) for p in parameters}) > 1:
        return lambda: optimizer.step()
    is_sharded = shards.has_shards(parameters)
    return lambda: _step_directly(optimizer, is_sharded) or optimizer.step()


def _is_watched(optimizer: Optimizer) -> bool:
    """Whether anyone expects to hear of the step: a hook, or a scheduler, which wraps it."""
    hooks = torch_internals.step_hooks(optimizer)
    return "step" in vars(optimizer) or len(hooks) > (start_momentum_at_zero in hooks)


def _step_directly(optimizer: Optimizer, is_sharded: bool) -> bool:
    """False, with nothing done, for any step but the plainest."""
    if _is_watched(optimizer):
        return False
    work: list[tuple[dict[str, Any], Sequence[list[Tensor]]]] = []
    # By id, because a tensor's hash is computed in Python.
    state = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))
    for group in optimizer.param_groups:
        parameters, gradients, momenta = group["params"], [], []
        is_fused = group["fused"] or (is_sharded and group["fused"] is None)
        if not (is_fused and group["momentum"] and type(group["lr"]) is float and parameters):
            return False
        for parameter in parameters:
            gradient, own = parameter.grad, state.get(id(parameter))
            if gradient is None or not own:
                return False
            gradients.append(gradient)
            momenta.append(own["momentum_buffer"])
        lists = parameters, gradients, momenta
        work.append((group, list(map(shards.locals_of, lists)) if is_sharded else lists))
    was_enabled = torch_internals.swap_grad_mode(False)
    try:
        for group, tensors in work:
            torch_internals.fused_sgd_(
                *tensors,
                weight_decay=group["weight_decay"],
                momentum=group["momentum"],
                lr=group["lr"],
                dampening=group["dampening"],
                nesterov=group["nesterov"],
                maximize=group["maximize"],
                is_first_step=False,
            )
    finally:
        torch_internals.swap_grad_mode(was_enabled)
    return True
