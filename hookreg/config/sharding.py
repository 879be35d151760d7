"""Shard a model with torch's `fully_shard`, and refuse what cannot work on shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from hookreg._internal import optimizer_list, shards, torch_internals
from hookreg._internal.modules import unwrap
from hookreg._internal.trees import map_tensors, tensors_in
from hookreg.components.scaled_adam import ScaledAdam
from hookreg.config.schema import FsdpConfig
from hookreg.core.errors import ConfigError, some
from hookreg.distributed.group import device_mesh

_NEED_WHOLE_TENSORS = ("Muon", "Adafactor", "LBFGS", "SparseAdam", ScaledAdam.__name__)


def shard(
    model: nn.Module,
    units: list[nn.Module],
    config: FsdpConfig,
    device: torch.device,
    fill: Callable[[nn.Parameter], object] | None,
) -> None:
    """Apply `fully_shard` to each of `units`, and then to the model.

    `fill` initialises a parameter just before it is sharded. Without `fill`, rank 0's values are
    broadcast.
    """
    from torch.distributed import fsdp

    if not hasattr(fsdp.FSDPModule, "reset_iter_state"):
        raise ConfigError(f"FSDP needs torch 2.13, and this is {torch.__version__}.")
    if unwrap(model) is not model:
        raise ConfigError("FSDP: the model is compiled or wrapped in DDP. Pass the plain module.")
    if lazy := [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]:
        raise ConfigError(f"FSDP cannot shard lazy layers, which have no shape yet: {some(lazy)}.")
    if sparse := [name for name, x in model.named_modules() if getattr(x, "sparse", None) is True]:
        raise ConfigError(f"FSDP cannot shard sparse gradients. Give {some(sparse)} sparse=False.")
    if fill is None and any(parameter.is_meta for parameter in model.parameters()):
        raise ConfigError(
            "FSDP: the model is on the meta device, so it has no weights to shard. Build it on the "
            "CPU. Or call fully_shard and to_empty yourself, initialise it, and pass it in."
        )
    mesh = device_mesh(device, is_hybrid=config.strategy != "full", shard_size=config.shard_size)
    scalars = {p for p in model.parameters() if not p.ndim}
    for unit in [*reversed(units), model]:  # the inner ones first
        for parameter in (p for p in unit.parameters() if not shards.is_shard(p)):
            if fill is not None:
                fill(parameter)
            parameter.data = parameter.data.to(device).contiguous()
            if fill is None:
                dist.broadcast(parameter.data, 0)
        unit.register_forward_hook(torch.compiler.disable(_without_views))
        fsdp.fully_shard(unit, mesh=mesh, ignored_params=scalars)


def _without_views(_module: nn.Module, _inputs: object, output: Any) -> Any:
    """Clone the views in a module's output, as a forward hook.

    An in-place write to a view would drop FSDP's backward hook, and with it the gradients.
    """

    def is_view(tensor: Tensor) -> bool:
        return tensor.requires_grad and torch_internals.view_base(tensor) is not tensor

    if any(map(is_view, tensors_in(output))):
        return map_tensors(lambda tensor: tensor.clone() if is_view(tensor) else tensor, output)
    return None


def check_sharded(model: nn.Module, optimizer: Optimizer, *, trainable_only: bool) -> None:
    """Refuse a sharded model or its optimizer if hookreg cannot train them, whoever sharded it."""
    if not hasattr(model, "reset_iter_state"):
        raise ConfigError(
            "The model has sharded parts. Call fully_shard on the model itself too, last. That "
            f"needs torch 2.13 here, and this is {torch.__version__}."
        )
    for unit in torch_internals.FsdpUnit.all_of(model):
        unit.reshard()
    named = dict(model.named_parameters())
    if odd := [n for n, p in named.items() if shards.is_shard(p) and not shards.is_by_rows(p)]:
        raise ConfigError(
            f"Only FSDP's own sharding by rows is supported, and not that of {some(odd)}."
        )
    if trainable_only:
        raise ConfigError("CHECKPOINT.TRAINABLE_ONLY does not work on a sharded model.")
    optimized = optimizer_list.parameters_of(optimizer)
    sharded = {p for p in named.values() if shards.is_shard(p)}
    if optimized - set(named.values()) and not optimized & sharded:
        raise ConfigError(BUILT_TOO_EARLY)
    if isinstance(optimizer, optimizer_list.OptimizerList) and optimizer.count_shared():
        raise ConfigError("The optimizers of a sharded model cannot share parameters.")
    for each in optimizer_list.members(optimizer):
        name = type(each).__name__
        if name in _NEED_WHOLE_TENSORS:
            raise ConfigError(
                f"{name} needs whole tensors, and cannot work on shards. Use AdamW or SGD."
            )
        if name == "SGD" and any(group.get("fused") for group in each.param_groups):
            raise ConfigError("torch's fused SGD cannot work on shards. Give it fused=False.")


BUILT_TOO_EARLY = (
    "The optimizer was built before the model was sharded, so it holds the old parameters and "
    "would train nothing. Build it after fully_shard, or choose one with the group OPTIMIZER."
)
