"""Optimizers by name, and which parameters they decay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import nn
from torch.optim import Optimizer

from hookreg.components.scaled_adam import ScaledAdam
from hookreg.core import torch_internals
from hookreg.core.direct_sgd import start_momentum_at_zero

Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Decay = Annotated[float, Field(ge=0, lt=1)]
ParameterGroups = list[dict[str, Any]]

_NORM_LAYERS = (torch_internals.NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def sgd(
    params: ParameterGroups,
    lr: Rate,
    momentum: Rate = 0.9,
    weight_decay: Rate = 1e-4,
    nesterov: bool = False,
    fused: bool | None = None,
) -> Optimizer:
    optimizer = torch.optim.SGD(
        params, lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov, fused=fused
    )
    if fused and momentum:
        optimizer.register_step_pre_hook(start_momentum_at_zero)
    return optimizer


def adamw(
    params: ParameterGroups,
    lr: Rate,
    betas: tuple[Decay, Decay] = (0.9, 0.999),
    eps: Rate = 1e-8,
    weight_decay: Rate = 0.01,
    fused: bool | None = None,
) -> Optimizer:
    return torch.optim.AdamW(params, lr, betas, eps, weight_decay, fused=fused)


def can_fuse(model: nn.Module) -> bool:
    """Whether torch's fused kernels apply: dense floating-point tensors, on a device with them."""
    return not any(getattr(module, "sparse", None) is True for module in model.modules()) and all(
        not nn.parameter.is_lazy(parameter)
        and parameter.dtype in (torch.float32, torch.float64)
        and parameter.device.type in ("cpu", "cuda")
        and parameter.is_contiguous()
        for parameter in model.parameters()
    )


def parameter_groups(
    modules: Sequence[nn.Module], *, regularize_bn: bool, regularize_bias: bool
) -> ParameterGroups:
    """One group, and a second without weight decay if any parameter is exempt."""
    everything = nn.ModuleList(modules)
    exempt = {
        parameter
        for module in everything.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if (not regularize_bn and _is_norm_layer(module))
        or (not regularize_bias and "bias" in name.split("_"))
    }
    groups: ParameterGroups = [
        {"params": [p for p in everything.parameters() if p not in exempt]},
        {"params": [p for p in everything.parameters() if p in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _is_norm_layer(module: nn.Module) -> bool:
    # Model libraries write their own, such as LlamaRMSNorm, with no common base.
    return isinstance(module, _NORM_LAYERS) or type(module).__name__.endswith("Norm")


OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "sgd": sgd,
    "adamw": adamw,
    "scaled_adam": ScaledAdam,
}
