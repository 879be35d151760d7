"""Hook classes by name."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TypeVar

from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook, check_hook

HookClass = TypeVar("HookClass", bound=type[Hook])

_hooks: dict[str, type[Hook]] = {}
REGISTERED: Mapping[str, type[Hook]] = MappingProxyType(_hooks)
# Built-in hooks that a user's may be older than. They give up their name for hookreg_<name>.
YIELDING: set[type[Hook]] = set()


def register_hook(name: str) -> Callable[[HookClass], HookClass]:
    """Class decorator that lets the config turn a hook on as `HOOKS.<name>`."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
        raise ConfigError(
            f'register_hook takes a name that can be a config key, as in @register_hook("my_hook"),'
            f" not {name!r}."
        )

    def register(hook_class: HookClass) -> HookClass:
        if not (isinstance(hook_class, type) and issubclass(hook_class, Hook)):
            raise ConfigError(f"The hook {name} must be a subclass of hookreg.Hook.")
        check_hook(hook_class)
        first = _hooks.get(name, hook_class)
        if first in YIELDING and first is not hook_class:
            _hooks[f"hookreg_{name}"], first = first, hook_class
        # The same origin is a notebook cell run again, or a reloaded module.
        if _origin(first) != _origin(hook_class):
            raise ConfigError(
                f"Two hooks are registered as {name}: {_origin(first)} and {_origin(hook_class)}."
            )
        hook_class.name = name
        _hooks[name] = hook_class
        return hook_class

    return register


def _origin(hook_class: type[Hook]) -> str:
    path = f"{hook_class.__module__}.{hook_class.__qualname__}"
    file = getattr(sys.modules.get(hook_class.__module__), "__file__", None)
    return f"{path} ({file})" if file else path
