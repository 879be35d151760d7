"""Build the optimizer and its learning rate schedule, or wrap those that were passed in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from hookreg._internal import optimizer_list, schedulers
from hookreg._internal.optimizer_list import Alternating, OptimizerList, needs_closure
from hookreg._internal.schedulers import SchedulerList
from hookreg._internal.shards import is_sharded
from hookreg.components import optimizers
from hookreg.components.param_groups import KEY, Grouping, ParameterGroups
from hookreg.components.schedules import Constant
from hookreg.config.alternation import KEY as ALTERNATE
from hookreg.config.alternation import Turn
from hookreg.config.components import Component, required
from hookreg.config.notices import has_decay
from hookreg.config.signatures import options_of
from hookreg.config.validation import Config
from hookreg.core.errors import ConfigError, some, suggest
from hookreg.core.settings import OptimizerConfig
from hookreg.engine.state.optimization import LrFactor, Optimization


def as_one(
    optimizer: Any, scheduler: Any = None, turns: Mapping[str, Turn] | None = None
) -> tuple[Any, Any]:
    """Return one optimizer and one scheduler. Each argument may be one object, several or None.

    Optimizers in a mapping alternate, which takes the config's `turns`.
    """
    own, scheduling = _listed("optimizer", optimizer), _listed("scheduler", scheduler)
    if optimizer is not None and not own:
        raise ConfigError(f"optimizer is an empty {type(optimizer).__name__}.")
    known = [x for each in own for x in (each, *optimizer_list.members(each))]
    if any(getattr(each, "optimizer", known and known[0]) not in known for each in scheduling):
        raise ConfigError("A scheduler was given, so it needs that one's optimizer.")
    is_several = len(own) > 1 or isinstance(optimizer, Mapping)
    if is_several and (with_closure := next(filter(needs_closure, own), None)):
        name = type(with_closure).__name__
        raise ConfigError(f"{name} runs the loss again, and cannot share it with other optimizers.")
    scheduler = SchedulerList(scheduling) if len(scheduling) > 1 else next(iter(scheduling), None)
    if isinstance(optimizer, Mapping):
        return _alternating(optimizer, turns), scheduler
    if own and turns:
        raise ConfigError(f"{ALTERNATE} is set, so give the optimizers by name, in a dict.")
    if is_several and (shared := OptimizerList(own).count_shared()):
        raise ConfigError(
            f"{shared} parameters are in more than one of the optimizers, and would be stepped "
            "twice. Give optimizers that take turns, as a GAN's, by name, in a dict."
        )
    return OptimizerList(own) if is_several else next(iter(own), None), scheduler


def _listed(name: str, given: Any) -> list[Any]:
    given = list(given.values()) if isinstance(given, Mapping) else given
    parts = given if isinstance(given, list | tuple) else [given]
    for part in (part for part in parts if isinstance(part, type)):
        raise ConfigError(f"{name} is the class {part.__name__}. Pass an instance of it.")
    return [part for part in parts if part is not None]


def _alternating(named: Mapping[str, Any], turns: Mapping[str, Turn] | None) -> Alternating:
    if turns is None:
        raise ConfigError("In a loop of your own, optimizers that take turns are attached apart.")
    for name in sorted(turns.keys() - named.keys()):
        raise ConfigError(f"{ALTERNATE}.{name}: there is no such optimizer. {suggest(name, named)}")
    optimizers = {str(name): _checked(each) for name, each in named.items()}
    return Alternating(optimizers, {name: turn.every for name, turn in turns.items()})


def build_optimization(config: Config, model: nn.Module, loss: object) -> Optimization:
    settings = config[OptimizerConfig]
    grouping = Grouping(model, loss, config.groups)
    frozen_norms = grouping.freeze()
    if config.turns:
        optimizer = _from_turns(config, grouping, model, loss)
    elif settings.pass_model:
        optimizer = _from_model(config, required(config.optimizer, "OPTIMIZER"), model)
    else:
        component = required(config.optimizer, "OPTIMIZER")
        optimizer = _from_groups(config, component, _groups(config, grouping), model, loss)
    scales = [x.get("lr_scale", 1) if settings.pass_model else 1 for x in optimizer.param_groups]
    factors = [
        getattr(config.groups.get(x.get("name", "")), "lr_factor", 1)
        for x in optimizer.param_groups
    ]
    schedule = _with_rates_by_group(config.schedule, scales if settings.pass_model else factors)
    scheduler, lr_factor = _schedule(schedule, optimizer, scales)
    return Optimization(settings, optimizer, scheduler, lr_factor, frozen_norms)


def _from_turns(config: Config, grouping: Grouping, model: nn.Module, loss: object) -> Optimizer:
    if config[OptimizerConfig].pass_model:
        raise ConfigError(f"{ALTERNATE} shares the parameters out, so it excludes pass_model.")
    named, taken = {}, set()
    for name, turn in config.turns.items():
        key = f"{ALTERNATE}.{name}"
        if not turn.match:
            raise ConfigError(f"{key}.match is required: patterns such as ['{name}.*'].")
        own = grouping.matching(key, turn.match)
        groups = [
            group | {"params": members}
            for group in _groups(config, grouping)
            if (members := [p for p in group["params"] if p in own])
        ]
        named[name] = _from_groups(config, required(turn.optimizer, key), groups, model, loss)
        taken |= own
    if left := grouping.trainable_outside(taken):
        raise ConfigError(
            f"{ALTERNATE}: no optimizer matches {some(left)}. Match them, or freeze them in {KEY}."
        )
    return cast(Optimizer, as_one(named, None, config.turns)[0])


def _groups(config: Config, grouping: Grouping) -> ParameterGroups:
    settings = config[OptimizerConfig]
    return grouping.for_optimizer(
        regularize_bn=settings.regularize_bn or not has_decay(config),
        regularize_bias=settings.regularize_bias or not has_decay(config),
    )


def _from_model(config: Config, component: Component, model: nn.Module) -> Optimizer:
    factory = component.factory
    is_torch_class = isinstance(factory, type) and factory.__module__.startswith("torch.")
    if component.built_in or is_torch_class:
        raise ConfigError(
            "OPTIMIZER.pass_model is for a factory that takes the model, such as "
            "timm.optim.create_optimizer_v2. This optimizer takes parameters."
        )
    for name in (name for name, group in config.groups.items() if not group.frozen):
        raise ConfigError(
            f"{KEY}.{name}: with OPTIMIZER.pass_model the factory makes the groups, so a group can "
            "only be frozen."
        )
    return _checked(component.build(model))


def _from_groups(
    config: Config, component: Component, groups: ParameterGroups, model: nn.Module, loss: object
) -> Optimizer:
    wanted_groups = {x["name"]: config.groups[x["name"]] for x in groups if "name" in x}
    if next(iter(options_of(component.factory).named), None) == "model" and component.named:
        raise ConfigError("This optimizer takes the model first. Add OPTIMIZER.pass_model=true.")
    supplied: dict[str, Any] = {"model": model} if component.wants("model") else {}
    modules = [part for part in (model, loss) if isinstance(part, nn.Module)]
    has_kernel = not (component.factory is optimizers.sgd and is_sharded(model))
    may_fuse = component.built_in and component.wants("fused") and has_kernel
    if may_fuse and optimizers.can_fuse(nn.ModuleList(modules)):
        supplied["fused"] = True
    optimizer = _checked(component.build(groups, **supplied))
    for name, wanted in wanted_groups.items():
        if wanted.weight_decay is not None and "weight_decay" not in optimizer.defaults:
            raise ConfigError(f"{KEY}.{name}.weight_decay: this optimizer has no weight decay.")
        own = [group for group in optimizer.param_groups if group.get("name") == name]
        if wanted.lr_factor != 1 and not (own and all(x.get("lr") is not None for x in own)):
            raise ConfigError(f"{KEY}.{name}.lr_factor: this optimizer has no rate for the group.")
        for group in own if wanted.lr_factor != 1 else ():
            group["lr"] = group["lr"] * wanted.lr_factor
    return optimizer


def _checked(built: Any) -> Optimizer:
    optimizer, _ = as_one(built)
    if not hasattr(optimizer, "param_groups"):
        raise ConfigError(f"OPTIMIZER has to give an optimizer, not {built!r:.80}.")
    return cast(Optimizer, optimizer)


def _with_rates_by_group(component: Component | None, factors: list[float]) -> Component | None:
    """Scale a torch scheduler's `base_lr` and `max_lr` by each parameter group's factor.

    OneCycleLR and CyclicLR set the rates themselves, and would give all groups the same one.
    """
    if component is None or component.named or set(factors) == {1}:
        return component
    rates = {
        name: [rate * factor for factor in factors]
        for name, rate in component.arguments.items()
        if name in ("base_lr", "max_lr") and isinstance(rate, int | float)
    }
    is_torchs = component.factory.__module__.startswith("torch.")
    return replace(component, arguments=component.arguments | rates) if is_torchs else component


def _schedule(
    component: Component | None, optimizer: Optimizer, scales: list[float]
) -> tuple[Any, LrFactor | None]:
    """Build the schedule as `(scheduler, lr_factor)`, of which at most one is not None.

    `scales` has the `lr_scale` of each parameter group.
    """
    unscaled = [dict(group) for group in optimizer.param_groups]
    for group, scale in zip(optimizer.param_groups, scales, strict=True):
        if scale != 1:
            group["lr"] = group["lr"] * scale
    if component is None:
        return None, None
    if not component.named:
        scheduler = _scheduler(component, optimizer)
        if set(scales) != {1} and any(map(schedulers.is_timms, schedulers.members(scheduler))):
            for group, was in zip(optimizer.param_groups, unscaled, strict=True):
                group.clear()  # timm's schedulers apply lr_scale themselves
                group.update(was)
            scheduler = _scheduler(component, optimizer)
        return scheduler, None
    factor = component.build()
    if factor == Constant():  # leaves the rate to any hook that sets it
        return None, None
    for group in optimizer.param_groups:
        group["initial_lr"] = group["lr"]
    return None, factor


def _scheduler(component: Component, optimizer: Optimizer) -> Any:
    built = component.build(optimizer)
    if isinstance(built, tuple) and isinstance(built[-1], int):  # timm also returns the epochs
        built = built[0]
    return SchedulerList(built) if isinstance(built, list | tuple) else built
