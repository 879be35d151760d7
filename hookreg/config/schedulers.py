"""Validate a learning rate scheduler that is given by `_target_`, with any nested in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from torch.optim import Optimizer

from hookreg.config.components import Component, check_component, check_target
from hookreg.config.imports import locate
from hookreg.config.signatures import options_of
from hookreg.core.registry import SCHEDULES

KEY = "OPTIMIZER.lr_schedule"


def check_schedule(section: Mapping[str, Any]) -> Component | None:
    # The option `custom` can only set the default schedule's keys to null.
    spec = {k: x for k, x in section.items() if x is not None or k not in ("name", "warmup_steps")}
    if spec.get("_target_") is not None:
        spec = {name: _left_open(f"{KEY}.{name}", value) for name, value in spec.items()}
        factory = locate(f"{KEY}._target_", spec["_target_"])
        named = options_of(factory).named
        # Unless `name` is the target's own argument, it is left over from a built-in option.
        if "optimizer" in named and ("name" in named or "name" not in spec):
            is_first = next(iter(named)) == "optimizer"
            given = spec if is_first else spec | {"optimizer": None}
            checked = check_target(KEY, factory, given, positional=is_first)
            arguments = {name: x for name, x in checked.arguments.items() if name != "optimizer"}
            return replace(checked, factory=_given_optimizer(factory), arguments=arguments)
    custom = "OPTIMIZER/lr_schedule=custom"
    return check_component(KEY, spec, SCHEDULES, custom=custom, positional=int("_target_" in spec))


def _left_open(key: str, value: Any) -> Any:
    """Make each nested `_target_` that takes an optimizer partial, since none is built yet."""
    if isinstance(value, list):
        return [_left_open(f"{key}.{index}", item) for index, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    spec = {name: _left_open(f"{key}.{name}", item) for name, item in value.items()}
    is_open = "_target_" in spec and _takes_optimizer(locate(f"{key}._target_", spec["_target_"]))
    return spec | {"_partial_": True} if is_open else spec


def _takes_optimizer(factory: Callable[..., Any]) -> bool:
    return "optimizer" in options_of(factory).named


def _given_optimizer(factory: Callable[..., Any]) -> Callable[..., Any]:
    """Return a factory that takes the optimizer first, and gives it to nested schedulers too."""

    @wraps(factory, updated=())
    def build(optimizer: Optimizer, *positional: Any, **arguments: Any) -> Any:
        def complete(value: Any) -> Any:
            if isinstance(value, partial) and _takes_optimizer(value.func):
                return _given_optimizer(value.func)(optimizer, *value.args, **value.keywords)
            return list(map(complete, value)) if type(value) is list else value

        arguments = {name: complete(value) for name, value in arguments.items()}
        if next(iter(options_of(factory).named)) == "optimizer":
            return factory(optimizer, *map(complete, positional), **arguments)
        return factory(*positional, optimizer=optimizer, **arguments)

    return build
