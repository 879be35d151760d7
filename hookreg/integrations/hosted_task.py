"""A task around a model and an optimizer that the user's own loop, or Lightning, drives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn
from torch.optim import Optimizer

from hookreg._internal import rng
from hookreg._internal.modules import all_parameters, unwrap
from hookreg._internal.optimizer_list import closure_error
from hookreg._internal.schedulers import plateaus
from hookreg._internal.shards import is_sharded
from hookreg.checkpoint.store import CheckpointConfig
from hookreg.config.build import build_hooks, check_given
from hookreg.config.composition import compose
from hookreg.config.device import has_ddp
from hookreg.config.hook_entries import with_passed
from hookreg.config.notices import inactive_keys
from hookreg.config.optimization import as_one
from hookreg.config.schema import schema
from hookreg.config.settings import read_settings
from hookreg.config.sharding import check_sharded
from hookreg.config.validation import Config, validate
from hookreg.core.collectives import Collectives
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook
from hookreg.core.settings import AmpConfig, OptimizerConfig, RunConfig
from hookreg.core.splits import Splits
from hookreg.distributed.group import default_collectives, is_distributed
from hookreg.engine.state import RunState
from hookreg.explain.hosted import HOSTED_TASKS, HostedTask
from hookreg.hooks.reporting.metrics import with_log_lines
from hookreg.integrations.hosts import ScriptHost


def as_config(overrides: Sequence[str] | DictConfig) -> DictConfig:
    return overrides if isinstance(overrides, DictConfig) else compose(overrides)


def observer_config(
    overrides: Sequence[str] | DictConfig, host: ScriptHost, hooks: Iterable[Hook]
) -> DictConfig:
    """Return the config for a loop that steps its own optimizer. Refuse what it cannot do."""
    if not isinstance(overrides, DictConfig | str):
        # Looking for a GPU would fix CUDA_VISIBLE_DEVICES before a script has set it.
        overrides = ["MACHINE.DEVICE=cpu", *overrides]
    cfg = as_config(overrides).copy()
    OmegaConf.set_struct(cfg, False)
    cfg.MACHINE.DEVICE = "auto"
    leave_checkpoints_to_host(cfg)
    config = validate(cfg, device=rng.CPU)
    if config[AmpConfig].autocast_dtype or config[OptimizerConfig].accumulate_steps > 1:
        raise ConfigError(
            f"Under {host.name}, your loop controls precision and accumulation. Remove AMP and "
            "OPTIMIZER.accumulate_steps."
        )
    for hook in with_passed(build_hooks(config), hooks, config.tree["HOOKS"]):
        host.check_hook(hook)
    return cfg


def leave_checkpoints_to_host(cfg: DictConfig) -> None:
    """Turn hookreg's checkpoints off, unless the config asks for them."""
    by_time = cfg.CHECKPOINT.EVERY_MINUTES not in (
        None,
        schema()["CHECKPOINT.EVERY_MINUTES"].default,
    )
    cfg.HOOKS.setdefault("checkpoint", cfg.CHECKPOINT.CHECKPOINT_ITER_FREQUENCY > 0 or by_time)


def hosted_task(
    host: ScriptHost,
    cfg: DictConfig,
    model: nn.Module,
    optimizer: Optimizer,
    *,
    scheduler: Any = None,
    hooks: Iterable[Hook] = (),
    ranks: Collectives | None = None,
) -> tuple[HostedTask, list[Hook]]:
    """Return a task and its hooks for a loop's own model and optimizer, which stay as they are.

    By default, `ranks` are all of the job's.
    """
    task_class = HOSTED_TASKS[host.name]
    check_given(model, None, optimizer)
    optimizer, scheduler = as_one(optimizer, scheduler)
    if not (isinstance(model, nn.Module) and isinstance(optimizer, Optimizer)):
        raise ConfigError(f"{host.name} takes an nn.Module, and then its torch optimizer.")
    if plateaus(scheduler):
        raise ConfigError("ReduceLROnPlateau follows a metric of yours. Step it in your loop.")
    if ranks is None and is_distributed() and not (has_ddp(model) or is_sharded(model)):
        raise ConfigError(
            "In a job of several ranks, give the DistributedDataParallel wrapper, or a model that "
            "fully_shard has sharded."
        )
    optimized = (parameter for group in optimizer.param_groups for parameter in group["params"])
    device = next(chain(all_parameters(model), optimized), torch.empty(0)).device
    if ranks is None:
        ranks = default_collectives(device, None) if is_distributed() else Collectives()
    config = validate(cfg, device=device)
    if is_sharded(model):
        check_sharded(
            unwrap(model), optimizer, trainable_only=config[CheckpointConfig].TRAINABLE_ONLY
        )
    configured = build_hooks(config)
    settings = OptimizerConfig()  # its keys are the loop's business
    given = ["model", "loss", "optimizer", "train_data", "a training loader"]
    optimization = host.optimization(settings, optimizer, scheduler, switches_modes=False)
    if optimization.needs_closure:
        raise closure_error(optimizer)
    read = read_settings(config, untrained=False)
    trains = {**read.sections, RunConfig: replace(read[RunConfig], TEST_ONLY=False)}
    unread = _keys_of_the_loop(config, host), f"under {host.name} your loop controls that"
    task = task_class(
        model=model,
        base_model=unwrap(model),
        loss=_in_the_hosts_hands,
        run_state=RunState.new(unwrap(model), optimization, Splits(), device),
        meters={},
        device=device,
        settings=replace(read, sections=trains),
        config=config.tree,
        hooks=configured,
        dist=ranks,
        built={"given": ["model"], "sizes": {}, "host": host.name},
        notices=[
            *config.notices,
            *inactive_keys(config, given, device, Splits(), optimization, task_class, [unread]),
        ],
    )
    task.run_state.progress.max_iteration = config[OptimizerConfig].max_iterations
    return task, with_log_lines(with_passed(configured, hooks, config.tree["HOOKS"]))


def _keys_of_the_loop(config: Config, host: ScriptHost) -> list[str]:
    """Return the config keys and sections that have no effect in a loop that is not hookreg's."""
    ours = (
        "accumulate_steps",
        "max_iterations",
        "detect_anomalous_params",
        "show_dominant_parameters",
    )
    return [
        *(f"OPTIMIZER.{name}" for name in config.tree["OPTIMIZER"] if name not in ours),
        *("DATA", "LOSS", "METERS", "TASK", "SEED_VALUE", "MACHINE", "DISTRIBUTED", "FSDP"),
        *("MODEL.NET", "MODEL.HEAD", "MODEL.COMPILE", "MODEL.SYNC_BN_CONFIG"),
        "MODEL.ACTIVATION_CHECKPOINTING",
        *("TEST_ONLY", "TEST_MODEL", "TEST_EVERY_NUM_EPOCH", "TEST_EVERY_NUM_ITERS"),
        *("DDP.uneven_inputs", "DDP.skew_threshold", "DDP.find_unused_parameters"),
        *("CHECKPOINT.INIT_FROM", "CHECKPOINT.MIRROR", *host.ignored_keys),
    ]


def _in_the_hosts_hands(*_: object) -> None:
    raise ConfigError("task.loss cannot be called here, because the loop computes the loss itself.")
