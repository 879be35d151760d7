"""Optimizers by name."""

from __future__ import annotations

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import nn
from torch.optim import Optimizer

from hookreg._internal.optimizer_list import OptimizerList
from hookreg._internal.shards import is_shard
from hookreg.components.param_groups import ParameterGroups
from hookreg.components.scaled_adam import ScaledAdam
from hookreg.core.registry import register_optimizer

Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Decay = Annotated[float, Field(ge=0, lt=1)]

_WEIGHTED_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@register_optimizer("sgd")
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
        optimizer.register_step_pre_hook(_start_momentum_at_zero)
    return optimizer


@register_optimizer("adamw")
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
    """Return whether fused optimizer kernels apply: dense float parameters, on a CPU or CUDA."""
    if len(set(map(is_shard, model.parameters()))) > 1:
        return False
    return not any(getattr(module, "sparse", None) is True for module in model.modules()) and all(
        not nn.parameter.is_lazy(parameter)
        and parameter.dtype in (torch.float32, torch.float64)
        and parameter.device.type in ("cpu", "cuda")
        and parameter.is_contiguous()
        for parameter in model.parameters()
    )


register_optimizer("scaled_adam")(ScaledAdam)


@register_optimizer("muon")
def muon(
    params: ParameterGroups,
    model: nn.Module,
    lr: Rate,
    weight_decay: Rate = 0.01,
    momentum: Decay = 0.95,
    nesterov: bool = True,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "match_rms_adamw",
    adamw_lr: Rate | None = None,
    betas: tuple[Decay, Decay] = (0.9, 0.95),
) -> Optimizer:
    """Build an optimizer that uses torch's Muon for hidden matrices, and AdamW for the rest."""
    if not hasattr(torch.optim, "Muon"):
        raise ValueError(f"muon needs torch 2.9, and this is {torch.__version__}. Choose adamw.")
    hidden = _hidden_matrices(model)

    def groups(*, of_muon: bool) -> ParameterGroups:
        split = [
            x | {"params": [p for p in x["params"] if (p in hidden) == of_muon]} for x in params
        ]
        return [group for group in split if group["params"]]

    if not (matrices := groups(of_muon=True)):
        raise ValueError(
            "muon is for hidden weight matrices, and this model has none. Choose adamw."
        )
    optimizers: list[Optimizer] = [
        torch.optim.Muon(matrices, lr, weight_decay, momentum, nesterov, adjust_lr_fn=adjust_lr_fn)
    ]
    if rest := groups(of_muon=False):
        rate = lr if adamw_lr is None else adamw_lr
        optimizers.append(
            adamw(rest, rate, betas, weight_decay=weight_decay, fused=can_fuse(model))
        )
    return OptimizerList(optimizers)


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the model's 2-D weights, except those of the embeddings and the output layer.

    The output layer is the one from `get_output_embeddings`, or else the last linear or conv layer.
    """
    matrices = [
        (module, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if "weight" in name and parameter.ndim == 2 and min(parameter.shape) > 1
    ]
    embeddings = {p for module, p in matrices if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    output = getattr(model, "get_output_embeddings", lambda: None)()
    if output is None:
        layers = (x for x in reversed(list(model.modules())) if isinstance(x, _WEIGHTED_LAYERS))
        output = next(layers, nn.Identity())
    return {parameter for _, parameter in matrices} - embeddings - set(output.parameters())


def _start_momentum_at_zero(optimizer: Optimizer, *_: object) -> None:
    """Create zero momentum buffers for the parameters that have just got their first gradient.

    Fused SGD otherwise fails on a parameter whose first gradient comes later than the others'.
    """
    if len(optimizer.state) == sum([len(group["params"]) for group in optimizer.param_groups]):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and parameter not in optimizer.state:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
