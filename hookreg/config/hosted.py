"""A task around a model and an optimizer that the user's own loop, or Lightning, drives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from omegaconf import DictConfig
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hookreg.config.build import build_hooks, check_given
from hookreg.config.composition import compose
from hookreg.config.hook_entries import with_passed
from hookreg.config.notices import inactive_keys
from hookreg.config.optimization import as_one
from hookreg.config.settings import read_settings
from hookreg.config.sharding import check_sharded
from hookreg.config.validation import validate
from hookreg.core.collectives import Collectives
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook
from hookreg.core.modules import unwrap
from hookreg.core.schedulers import plateaus
from hookreg.core.shards import is_sharded
from hookreg.core.splits import Splits
from hookreg.core.state.optimization import Optimization, OptimizerConfig
from hookreg.core.task import Task
from hookreg.diagnose.hosted import HostedTask
from hookreg.engine.checkpoints.store import CheckpointConfig
from hookreg.engine.parallel.group import default_collectives, world_size


def as_config(overrides: Sequence[str] | DictConfig) -> DictConfig:
    return overrides if isinstance(overrides, DictConfig) else compose(overrides)


def hosted_task(
    task_class: type[HostedTask],
    cfg: DictConfig,
    model: nn.Module,
    optimizer: Optimizer,
    *,
    scheduler: Any = None,
    hooks: Iterable[Hook] = (),
) -> tuple[Task, list[Hook]]:
    """Nothing is built, moved or seeded."""
    host = task_class.host.name
    check_given(model, None, optimizer)
    optimizer, scheduler = as_one(optimizer, scheduler)
    if not (isinstance(model, nn.Module) and isinstance(optimizer, Optimizer)):
        raise ConfigError(f"{host} takes an nn.Module, and then its torch optimizer.")
    if plateaus(scheduler):
        raise ConfigError("ReduceLROnPlateau follows a metric of yours. Step it in your loop.")
    is_replicated = any(isinstance(part, DistributedDataParallel) for part in model.modules())
    if world_size() > 1 and not (is_replicated or is_sharded(model)):
        raise ConfigError(
            "In a job of several ranks, give the DistributedDataParallel wrapper, or a model that "
            "fully_shard has sharded."
        )
    device = next(model.parameters(), optimizer.param_groups[0]["params"][0]).device
    config = validate(cfg, device=device)
    if is_sharded(model):
        check_sharded(
            unwrap(model), optimizer, trainable_only=config[CheckpointConfig].TRAINABLE_ONLY
        )
    configured = build_hooks(config)
    settings = OptimizerConfig()  # its keys are the loop's business
    given = ["model", "loss", "optimizer", "train_data", "a training loader"]
    optimization = Optimization(settings, optimizer, scheduler, switches_modes=False)
    task = task_class(
        model=model,
        base_model=unwrap(model),
        loss=_in_the_hosts_hands,
        optimization=optimization,
        meters={},
        splits=Splits(),
        device=device,
        settings=read_settings(config, untrained=False, host=task_class.host),
        config=config.tree,
        hooks=configured,
        dist=default_collectives(device, None) if world_size() > 1 else Collectives(),
        built={"given": ["model"], "sizes": {}, "host": host},
        notices=[
            *config.notices,
            *inactive_keys(config, given, device, Splits(), optimization, task_class, host),
        ],
    )
    task.run_state.progress.max_iteration = config[OptimizerConfig].max_iterations
    return task, with_passed(configured, hooks, config.tree["HOOKS"])


def _in_the_hosts_hands(*_: object) -> None:
    raise ConfigError("task.loss cannot be called here, because the loop computes the loss itself.")
