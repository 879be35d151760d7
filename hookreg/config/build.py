"""Build a task and its hooks from a config."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn
from torch.optim import Optimizer

from hookreg._internal import rng
from hookreg._internal.criteria import criterion_of, ignored_label
from hookreg._internal.modules import unwrap
from hookreg._internal.shards import is_sharded
from hookreg.checkpoint.store import CheckpointConfig
from hookreg.components.data import sizes
from hookreg.components.meters import Accuracy
from hookreg.components.self_supervised.encoder import Encoder
from hookreg.components.self_supervised.method import ViewLoss
from hookreg.components.tasks import CausalLm, Detection, OwnLoss
from hookreg.config import self_supervised
from hookreg.config.batching import build_batching
from hookreg.config.components import Component, check_target, required
from hookreg.config.data import build_data
from hookreg.config.deferred_init import DeferredInit
from hookreg.config.device import choose_device, has_ddp, move
from hookreg.config.imports import locate
from hookreg.config.meters import (
    INHERITED,
    build_meter,
    check_meters,
    for_table,
    has_digits_top1,
    is_top1_inherited,
    meter_splits,
)
from hookreg.config.notices import can_sync_bn, inactive_keys
from hookreg.config.optimization import as_one, build_optimization
from hookreg.config.schema import FsdpConfig, ModelConfig, SyncBnConfig
from hookreg.config.settings import read_settings
from hookreg.config.sharding import BUILT_TOO_EARLY, check_sharded, shard
from hookreg.config.trained import Trained
from hookreg.config.units import checkpoint_activations, find_units
from hookreg.config.validation import Config, validate
from hookreg.core.errors import ConfigError, suggest
from hookreg.core.hook import Hook
from hookreg.core.ordering import order_hooks
from hookreg.core.protocols import Meter
from hookreg.core.registry import TASKS
from hookreg.core.settings import OptimizerConfig, RunConfig
from hookreg.core.splits import ROLES, Splits, named_sets
from hookreg.core.task import Task
from hookreg.data import is_dataset
from hookreg.distributed.group import is_distributed, join
from hookreg.engine.state import RunState
from hookreg.engine.state.optimization import Optimization


def default_hook_generator(cfg: DictConfig) -> list[Hook]:
    """Return new instances of the hooks that `cfg` turns on, in firing order."""
    return build_hooks(validate(cfg))


def build_hooks(config: Config) -> list[Hook]:
    return order_hooks([entry.build() for entry in config.hooks if entry.enabled])


def build_task(
    cfg: DictConfig,
    *,
    model: nn.Module | None = None,
    loss: Callable[..., Any] | None = None,
    train_data: Any = None,
    val_data: Any = None,
    test_data: Any = None,
    optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer] | None = None,
    scheduler: Any = None,
    meters: Mapping[str, Meter] | None = None,
    task_class: type[Task] | str | None = None,
) -> Task:
    """Build a task from the given parts, and take the missing parts from `cfg`.

    No default from the config is mixed into a part that is given.
    """
    splits = Splits(train_data, val_data, test_data)
    parts = {"model": model, "loss": loss, "optimizer": optimizer, "scheduler": scheduler}
    return assemble(cfg, splits, **parts, meters=meters, task_class=task_class)


def assemble(
    cfg: DictConfig,
    splits: Splits,
    *,
    model: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
    meters: Mapping[str, Meter] | None = None,
    task_class: type[Task] | str | None = None,
    trained: Trained | None = None,
) -> Task:
    """Do the work of `build_task`. With `trained`, rebuild a saved run's task for evaluation."""
    arguments = locals() | {f"{role}_data": getattr(splits, role) for role in ROLES}
    given = {name for name, value in arguments.items() if value is not None}
    given -= {"cfg", "splits", "trained"}
    for role, name in zip(ROLES, ("training", "validation", "test"), strict=True):
        sets = named_sets(getattr(splits, role), role).values()
        if sets and not any(map(is_dataset, sets)):
            given.add(f"a {name} loader")
    check_given(model, loss, optimizer)

    config = validate(cfg, loss_is_given=loss is not None)
    own_optimizer, scheduler = as_one(optimizer, scheduler, config.turns)
    has_views = loss is None and self_supervised.is_self_supervised(config)
    if has_views and optimizer is not None:
        raise ConfigError(
            "This loss puts a head on your model, which your optimizer would lack. Choose one "
            "with the group OPTIMIZER."
        )
    untrained = model is None and required(config.net, "MODEL.NET").built_in
    settings = read_settings(config, untrained=untrained)
    seed = config[RunConfig].SEED_VALUE
    device = choose_device(config, model)
    if isinstance(task_class, str):  # so that the run folder knows it
        config.tree["TASK"] = config.record.config["TASK"] = task_class
        task_class = None
        given.remove("task_class")
    task_class = _task_class(task_class, config.tree["TASK"])
    hooks = build_hooks(config)
    dist = join(device)

    notices: list[str] = []
    with rng.preserved():
        rng.seed_host(rng.derive_seed(seed, "data"))
        build_data(config, splits, dist, notices, trained)
        from_data = {}
        if model is None:
            from_data = _sizes(config, splits.train, loss, has_views, trained)
        splits.batching = build_batching(
            config, splits.train, task_class.task_traits.collate, device
        )
    shards_it = config[FsdpConfig].strategy != "none" and dist.is_distributed
    shards_it = shards_it and not (
        isinstance(model, nn.Module) and (is_sharded(model) or has_ddp(model))
    )
    if shards_it and (has_views or own_optimizer is not None):
        raise ConfigError(
            "FSDP: the self-supervised losses copy the model, which cannot be sharded."
            if has_views
            else BUILT_TOO_EARLY
        )
    deferred = DeferredInit() if shards_it and untrained else None
    if model is None:
        rng.seed_all(seed)
        with deferred or nullcontext():
            model = required(config.net, "MODEL.NET").build(**from_data)
        if dist.rank:  # or all would drop out the same units
            rng.seed_all(rng.derive_seed(seed, dist.rank))
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model must be an nn.Module, and this is a {type(model).__name__}.")
    if issubclass(task_class, OwnLoss):
        sizes.check_vocabulary(unwrap(model), splits)
    built: dict[str, Any] = {"given": sorted(given), "sizes": from_data}
    if meters is None:
        chosen = {} if loss is not None else _meters(config, given, task_class, has_views, notices)
        meters = {name: build_meter(meter, splits.train) for name, meter in chosen.items()}
    check_meters(meters)
    configured = {} if "meters" in given else config.meter_splits
    splits.meters = meter_splits(configured, meters, splits, task_class.task_traits)
    meters = for_table(meters, splits.train)
    if loss is None:
        loss = _loss(config, task_class)
    for meter in meters.values():
        if isinstance(meter, Accuracy):
            meter.ignore_index = ignored_label(loss)
    if has_views:
        assert isinstance(loss, ViewLoss)
        model = self_supervised.with_head(config, model, loss, splits.train, seed)
        task_class = self_supervised.view_task(config, task_class)
        built["features"] = model.head.projection[0].in_features
    if config[SyncBnConfig].CONVERT_BN_TO_SYNC_BN and can_sync_bn(device):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    _place(config, model, device, shards_it, deferred, notices)
    if has_views and isinstance(loss, ViewLoss) and isinstance(model, Encoder):
        loss.attach(model)
    for part in (loss, *meters.values()):
        if isinstance(part, nn.Module):
            part.to(device)

    if own_optimizer is None:
        optimization = build_optimization(config, model, loss)
    else:
        optimization = Optimization(config[OptimizerConfig], own_optimizer, scheduler)
    if is_sharded(model):
        trainable_only = config[CheckpointConfig].TRAINABLE_ONLY
        check_sharded(unwrap(model), optimization.optimizer, trainable_only=trainable_only)
    notices += inactive_keys(config, given, device, splits, optimization, task_class)
    return task_class(
        model=_compiled(model, config[ModelConfig].COMPILE),
        base_model=unwrap(model),
        loss=loss,
        run_state=RunState.new(unwrap(model), optimization, splits, device),
        meters=meters,
        device=device,
        settings=settings,
        config=config.tree,
        hooks=hooks,
        dist=dist,
        built=built,
        notices=[*config.notices, *notices],
    )


def _place(
    config: Config,
    model: nn.Module,
    device: torch.device,
    shards_it: bool,
    deferred: DeferredInit | None,
    notices: list[str],
) -> None:
    """Move the model to its device or shard it, after applying any activation checkpointing."""
    fsdp, recomputes = config[FsdpConfig], config[ModelConfig].ACTIVATION_CHECKPOINTING
    units = find_units(unwrap(model), fsdp.wrap) if shards_it or recomputes else []
    if (shards_it or recomputes) and not units:
        notices.append(
            "The model has no repeated blocks, so it is one unit. Name some in FSDP.wrap."
        )
    for unit in units if recomputes else ():
        checkpoint_activations(unit)
    if shards_it:
        if deferred is None:
            notices.append("Each rank has built the whole model, before keeping its own shard.")
        shard(model, units, fsdp, device, None if deferred is None else deferred.fill)
    elif fsdp.strategy != "none" and is_distributed():
        notices.append("FSDP.strategy: no effect, because the model is already sharded or in DDP.")
    if not is_sharded(model):
        move(model, device)


def check_given(model: object, loss: object, optimizer: object) -> None:
    for name, part in (("model", model), ("loss", loss), ("optimizer", optimizer)):
        if isinstance(part, type):
            raise ConfigError(f"{name} is the class {part.__name__}. Pass an instance of it.")
    if optimizer is not None and model is None:
        raise ConfigError("build_task was given an optimizer, so it needs that optimizer's model.")


def _task_class(given: type[Task] | None, name: str | None) -> type[Task]:
    task_class: Any = given or Task
    if given is None and name is not None:
        if "." not in name and name not in TASKS:
            raise ConfigError(
                f"TASK: there is no {name}. {suggest(name, TASKS)} A class of yours goes by its "
                "import path."
            )
        task_class = TASKS.get(name) or locate("TASK", name)
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise ConfigError(f"TASK: {task_class!r} is not a subclass of hookreg.Task.")
    return task_class


def _sizes(
    config: Config, data: Any, loss: object, has_views: bool, trained: Trained | None
) -> dict[str, Any]:
    net, found = required(config.net, "MODEL.NET"), dict[str, Any]()
    for name in filter(net.wants, sizes.MEASURES):
        if trained is not None and name in trained.sizes:
            found[name] = trained.sizes[name]
            continue
        try:
            if name != "num_classes":
                found[name] = sizes.MEASURES[name](data)
            elif has_views and net.built_in:  # the classifier is dropped, and so are the labels
                found[name] = 1
            else:
                found[name] = sizes.num_classes(data, _preview(config) if loss is None else loss)
        except ConfigError:
            if net.needs(name):
                raise
    return found


def _preview(config: Config) -> object:
    """Return the configured loss if it is torch's, or else a stand-in that has its options.

    Another loss is built only once, after the model, because it may be large or draw numbers.
    """
    if config.loss is None:
        return None
    factory = config.loss.factory
    code = getattr(factory, "forward", factory)
    if config.loss.is_function or getattr(code, "__module__", "").startswith("torch.nn."):
        with rng.preserved():
            return config.loss.build()
    return SimpleNamespace(ignore_index=config.loss.arguments.get("ignore_index"))


def _meters(
    config: Config,
    given: Collection[str],
    task_class: type[Task],
    has_views: bool,
    notices: list[str],
) -> dict[str, Component]:
    unfit = self_supervised.label_meters(config) if has_views else []
    if is_top1_inherited(config, given) and "top1" not in unfit:
        if issubclass(task_class, CausalLm | Detection):
            unfit.append("top1")
        else:
            notices.append(INHERITED)
    elif has_digits_top1(config, given) and task_class.compute_loss is Task.compute_loss:
        criterion = criterion_of(_preview(config))
        if criterion is not None and not criterion.picks_class:
            unfit.append("top1")
    return {name: meter for name, meter in config.meters.items() if name not in unfit}


def _loss(config: Config, task_class: type[Task]) -> Any:
    if config.loss is None and task_class.compute_loss is not Task.compute_loss:
        return None
    return required(config.loss, "LOSS").build()


def _compiled(model: nn.Module, setting: bool | dict[str, Any]) -> Any:
    if setting is False:
        return model
    options = {} if setting is True else setting
    return check_target("MODEL.COMPILE", torch.compile, options, positional=1).build(model)
