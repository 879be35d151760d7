"""From a config to a task and its hooks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hookreg.components import optimizers
from hookreg.components.data import sizes
from hookreg.components.schedules import Constant
from hookreg.components.self_supervised.encoder import Encoder
from hookreg.components.self_supervised.method import ViewLoss
from hookreg.config import self_supervised
from hookreg.config.components import Component, check_target, required
from hookreg.config.data import build_data, inherited_meters
from hookreg.config.imports import locate
from hookreg.config.notices import can_sync_bn, has_decay, inactive_keys
from hookreg.config.schema import MachineConfig, ModelConfig, SyncBnConfig
from hookreg.config.settings import choose_device, read_settings
from hookreg.config.validation import Config, check_meter_name, validate
from hookreg.core import rng
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook
from hookreg.core.modules import unwrap
from hookreg.core.ordering import order_hooks
from hookreg.core.protocols import Meter
from hookreg.core.settings import RunConfig
from hookreg.core.state.optimization import LrFactor, OptimizerConfig
from hookreg.core.task import Task
from hookreg.engine.data import is_dataset
from hookreg.engine.parallel.group import join


def default_hook_generator(cfg: DictConfig) -> list[Hook]:
    """New instances of the hooks that `cfg` turns on, in firing order."""
    return build_hooks(validate(cfg))


def build_hooks(config: Config) -> list[Hook]:
    return order_hooks([entry.build() for entry in config.hooks if entry.enabled])


def build_task(
    cfg: DictConfig,
    *,
    model: nn.Module | None = None,
    loss: Callable[..., Any] | None = None,
    train_data: Any = None,
    test_data: Any = None,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    meters: Mapping[str, Meter] | None = None,
    task_class: type[Task] | None = None,
) -> Task:
    """What is not given comes from `cfg`, but no default is mixed into a part that is given."""
    arguments = locals().items()
    given = {name for name, value in arguments if value is not None}
    for name, data in (("a training loader", train_data), ("a test loader", test_data)):
        if data is not None and not is_dataset(data):
            given.add(name)
    check_given(model, loss, optimizer, scheduler)

    config = validate(cfg, loss_is_given=loss is not None)
    has_views = loss is None and self_supervised.is_self_supervised(config)
    if has_views and optimizer is not None:
        raise ConfigError(
            "This loss puts a head on your model, which your optimizer would lack. Choose one "
            "with the group OPTIMIZER."
        )
    untrained = model is None and required(config.net, "MODEL.NET").built_in
    settings = read_settings(config, untrained=untrained)
    seed = config[RunConfig].SEED_VALUE
    device = choose_device(config[MachineConfig].DEVICE, model)
    task_class = _task_class(task_class, config[RunConfig].TASK)
    hooks = build_hooks(config)
    dist = join(device)

    with rng.preserved():
        rng.seed_host(rng.derive_seed(seed, "data"))
        train_data, test_data, notices = build_data(config, train_data, test_data)
        from_data = {} if model is not None else _sizes(config, train_data, has_views)
    if model is None:
        rng.seed_all(seed)
        model = required(config.net, "MODEL.NET").build(**from_data)
        if dist.rank:  # or all would drop out the same units
            rng.seed_all(rng.derive_seed(seed, dist.rank))
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model must be an nn.Module, and this is a {type(model).__name__}.")
    built: dict[str, Any] = {"given": sorted(given), "sizes": from_data}
    if meters is None:
        unfit = self_supervised.label_meters(config) if has_views else ()
        chosen = {} if loss is not None else config.meters
        meters = {name: meter.build() for name, meter in chosen.items() if name not in unfit}
    if loss is None:
        loss = _loss(config, task_class)
    if has_views:
        assert isinstance(loss, ViewLoss)
        model = self_supervised.with_head(config, model, loss, train_data, seed)
        task_class = self_supervised.view_task(config, task_class)
        built["features"] = model.head.projection[0].in_features
    if config[SyncBnConfig].CONVERT_BN_TO_SYNC_BN and can_sync_bn(device):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model.to(device)
    if has_views and isinstance(loss, ViewLoss) and isinstance(model, Encoder):
        loss.attach(model)
    for part in (loss, *_checked_meters(meters)):
        if isinstance(part, nn.Module):
            part.to(device)

    lr_factor = None
    if optimizer is None:
        optimizer = _optimizer(config, [m for m in (model, loss) if isinstance(m, nn.Module)])
        scheduler, lr_factor = _schedule(config.schedule, optimizer)
    notices += inherited_meters(config, given, meters)
    if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode == "max":
        raise ConfigError(
            "ReduceLROnPlateau is stepped with the loss, so with mode='max' it would cut the rate "
            "of a run that improves. Give it mode='min', or step it from a hook on your own metric."
        )
    notices += inactive_keys(config, given, device, has_test_data=test_data is not None)
    return task_class(
        model=_compiled(model, config[ModelConfig].COMPILE),
        base_model=unwrap(model),
        loss=loss,
        optimizer=optimizer,
        scheduler=scheduler,
        lr_factor=lr_factor,
        meters=meters,
        train_data=train_data,
        test_data=test_data,
        device=device,
        settings=settings,
        config=config.tree,
        hooks=hooks,
        dist=dist,
        built=built,
        notices=[*config.notices, *notices],
    )


def check_given(model: object, loss: object, optimizer: object, scheduler: object) -> None:
    parts = {"model": model, "loss": loss, "optimizer": optimizer, "scheduler": scheduler}
    for name, part in parts.items():
        if isinstance(part, type):
            raise ConfigError(f"{name} is the class {part.__name__}. Pass an instance of it.")
    if optimizer is not None and model is None:
        raise ConfigError("build_task was given an optimizer, so it needs that optimizer's model.")
    scheduled = getattr(scheduler, "optimizer", optimizer)
    if scheduler is not None and (optimizer is None or scheduled is not optimizer):
        raise ConfigError("A scheduler was given, so it needs that one's optimizer.")


def _task_class(given: type[Task] | None, path: str | None) -> type[Task]:
    task_class = given or (Task if path is None else locate("TASK", path))
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise ConfigError(f"TASK: {task_class!r} is not a subclass of hookreg.Task.")
    return task_class


def _sizes(config: Config, data: Any, has_views: bool) -> dict[str, Any]:
    net = required(config.net, "MODEL.NET")
    measures = {"input_shape": sizes.input_shape, "num_classes": sizes.num_classes}
    if has_views:  # the classifier is dropped, and the labels may mean nothing
        measures["num_classes"] = lambda data: 1
    return {name: measure(data) for name, measure in measures.items() if net.wants(name)}


def _loss(config: Config, task_class: type[Task]) -> Any:
    if config.loss is None and task_class.compute_loss is not Task.compute_loss:
        return None
    return required(config.loss, "LOSS").build()


def _checked_meters(meters: Mapping[str, Meter]) -> list[Meter]:
    if not hasattr(meters, "items"):
        raise ConfigError("meters is a mapping from the name to log to the meter.")
    for name, meter in meters.items():
        check_meter_name(name)
        if not all(hasattr(meter, method) for method in ("update", "compute", "reset")):
            raise ConfigError(f"The meter {name} needs update(output, target), compute and reset.")
    return list(meters.values())


def _optimizer(config: Config, modules: list[nn.Module]) -> Optimizer:
    component = required(config.optimizer, "OPTIMIZER")
    groups = optimizers.parameter_groups(
        modules,
        regularize_bn=config[OptimizerConfig].regularize_bn or not has_decay(config),
        regularize_bias=config[OptimizerConfig].regularize_bias or not has_decay(config),
    )
    fuse = component.wants("fused") and all(map(optimizers.can_fuse, modules))
    optimizer: Optimizer = component.build(groups, **({"fused": True} if fuse else {}))
    return optimizer


def _schedule(component: Component | None, optimizer: Optimizer) -> tuple[Any, LrFactor | None]:
    """A torch scheduler or a factor on the learning rate, or neither."""
    if component is None:
        return None, None
    if not component.built_in:
        return component.build(optimizer), None
    factor = component.build()
    if factor == Constant():  # leaves the rate to any hook that sets it
        return None, None
    for group in optimizer.param_groups:
        group["initial_lr"] = group["lr"]
    return None, factor


def _compiled(model: nn.Module, setting: bool | dict[str, Any]) -> Any:
    if setting is False:
        return model
    options = {} if setting is True else setting
    return check_target("MODEL.COMPILE", torch.compile, options, positional=1).build(model)
