"""Stepping a fused SGD by its kernel alone. On a small model, torch's way there takes longer."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.optim import SGD, Optimizer

from hookreg.core import torch_internals


def start_momentum_at_zero(optimizer: Optimizer, *_: object) -> None:
    """Fused SGD fails on a parameter whose first gradient comes later than the others'."""
    if len(optimizer.state) == sum(len(group["params"]) for group in optimizer.param_groups):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and parameter not in optimizer.state:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def stepper(optimizer: Optimizer) -> Callable[[], object]:
    """`optimizer.step`, to the bit. It holds until the parameters change their type or device."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if type(optimizer) is not SGD or len({(p.device, p.dtype) for p in parameters}) > 1:
        return lambda: optimizer.step()
    return lambda: _step_directly(optimizer) or optimizer.step()


def _is_watched(optimizer: Optimizer) -> bool:
    """Whether anyone expects to hear of the step: a hook, or a scheduler, which wraps it."""
    hooks = torch_internals.step_hooks(optimizer)
    return "step" in vars(optimizer) or len(hooks) > (start_momentum_at_zero in hooks)


def _step_directly(optimizer: Optimizer) -> bool:
    """False, with nothing done, for any step but the plainest."""
    if _is_watched(optimizer):
        return False
    work, state = [], optimizer.state
    for group in optimizer.param_groups:
        parameters, gradients, momenta = group["params"], [], []
        if not (group["fused"] and group["momentum"] and type(group["lr"]) is float and parameters):
            return False
        for parameter in parameters:
            gradient, own = parameter.grad, state.get(parameter)
            if gradient is None or not own:
                return False
            gradients.append(gradient)
            momenta.append(own["momentum_buffer"])
        work.append((group, gradients, momenta))
    with torch.set_grad_enabled(False):
        for group, gradients, momenta in work:
            torch_internals.fused_sgd_(
                group["params"],
                gradients,
                momenta,
                weight_decay=group["weight_decay"],
                momentum=group["momentum"],
                lr=group["lr"],
                dampening=group["dampening"],
                nesterov=group["nesterov"],
                maximize=group["maximize"],
                is_first_step=False,
            )
    return True
