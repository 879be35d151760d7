"""Validate and build components: `{name: ..., arguments}` or `{_target_: ..., arguments}`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hydra.errors import InstantiationException

from hookreg.config.imports import locate
from hookreg.config.nested_names import nested_name, refuse_nested_names
from hookreg.config.signatures import REQUIRED, Options, options_of
from hookreg.config.values import check_options, convert
from hookreg.config.versions import instantiate
from hookreg.core.errors import ConfigError, suggest
from hookreg.core.registry import REGISTRIES, Components

_HYDRA_KEYS = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")


@dataclass(frozen=True)
class Component:
    """A component is a class or function that the config names, with its validated arguments."""

    key: str
    factory: Callable[..., Any]
    arguments: dict[str, Any]
    named: bool  # chosen by a registered name, and not by _target_
    is_function: bool = False  # `factory` is the component itself, such as a loss function

    @property
    def built_in(self) -> bool:
        return self.named and any(self.factory in registry.built_in for registry in REGISTRIES)

    def takes(self, name: str) -> bool:
        return _takes(self.factory, name)

    def wants(self, name: str) -> bool:
        """Return whether a registered factory takes this argument and the config omits it."""
        options = options_of(self.factory).named
        return self.named and name in options and self.arguments.get(name) is None

    def needs(self, name: str) -> bool:
        return self.wants(name) and options_of(self.factory).named[name].default is REQUIRED

    def build(self, *positional: Any, **supplied: Any) -> Any:
        with _blaming(self.key, self.factory), self.blaming_nested_names():
            arguments = dict(self.arguments)
            if arguments.pop("_recursive_", True):
                arguments = {name: self._instantiated(x) for name, x in arguments.items()}
            positional = (*positional, *arguments.pop("_args_", ()))
            if self.is_function:
                return partial(self.factory, **arguments) if arguments else self.factory
            return self.factory(*positional, **(arguments | supplied))

    def nested_name(self) -> str | None:
        found = (nested_name(f"{self.key}.{name}", x) for name, x in self.arguments.items())
        return next(filter(None, found), None)

    @contextmanager
    def blaming_nested_names(self) -> Iterator[None]:
        """Explain an error in the block by a nested `{name: ...}` argument, if there is one."""
        try:
            yield
        except (AttributeError, KeyError, TypeError) as error:
            if problem := self.nested_name():
                raise ConfigError(f"{self.key} failed with {error!r:.200}.\n{problem}") from error
            raise

    def _instantiated(self, value: Any) -> Any:
        targets = []
        for target, path in _targets(value, self.key):
            found = locate(path, target)
            targets += [target, f"{found.__module__}.{getattr(found, '__qualname__', target)}"]
        return instantiate(value, targets) if targets else value


@contextmanager
def _blaming(key: str, factory: Callable[..., Any]) -> Iterator[None]:
    """Turn a constructor's error about a bad value or a missing file into a ConfigError."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error if isinstance(error, InstantiationException) else error
        # Other errors in user code need a traceback. An error from torch means a bad argument.
        is_torch = getattr(factory, "__module__", "").partition(".")[0] == "torch"
        if is_torch or isinstance(error, ValueError | OSError | InstantiationException):
            raise ConfigError(f"{key}: {cause}") from error
        raise


def check_component(
    key: str,
    spec: Mapping[str, Any],
    choices: Components,
    *,
    custom: str,
    positional: int = 0,
    optional: Collection[str] = (),
    neighbours: Iterable[str] = (),
    called_with: Collection[int] = (),
) -> Component | None:
    """Validate `spec` against its factory's signature. Return None if `spec` is empty.

    `custom` is the override that empties the section, for error messages. hookreg supplies the
    first `positional` arguments, and a registered factory's `optional` ones where the config does
    not. If the number of arguments that a function still lacks is in `called_with`, the function
    is the component itself, and not its factory.
    """
    arguments = dict(spec)
    name, target = arguments.get("name"), arguments.pop("_target_", None)
    if target is not None:
        factory = locate(f"{key}._target_", target)
        # `name` may be the target's own argument, unless it is left over from a built-in option.
        if name is not None and (str(name) in choices.reserved or not _takes(factory, "name")):
            raise ConfigError(
                f"{key} has both name={name} and _target_, because Hydra merges mappings. "
                f"Start from an empty one: {custom} +{key}._target_={target}"
            )
        if name is None:
            arguments.pop("name", None)
        if (lacking := _lacking(factory, arguments)) in called_with:
            checked = check_target(key, factory, arguments, positional=lacking)
            return replace(checked, is_function=True)
        return check_target(key, factory, arguments, positional=positional, neighbours=neighbours)
    if name is None:
        if arguments.keys() - {"name"}:
            raise ConfigError(f"{key} needs a name or a _target_. It has {', '.join(arguments)}.")
        return None
    if not isinstance(name, str) or name not in choices:
        raise ConfigError(f"{key}.name: there is no {name}. {suggest(str(name), choices)}")
    del arguments["name"]
    factory = choices[name]
    options = options_of(factory)
    is_function = (lacking := _lacking(factory, arguments)) in called_with
    supplied = list(options.named)[: lacking if is_function else positional]
    given = dict.fromkeys((optional & options.named.keys()) - {*supplied}) | arguments
    unknown = set() if options.takes_any else arguments.keys() - options.named.keys()
    for other, rival in choices.items():
        is_option = rival in choices.built_in and factory in choices.built_in
        if unknown and is_option and arguments.keys() <= options_of(rival).named.keys():
            raise ConfigError(
                f"{key}.{min(unknown)} is not a valid key: it belongs to {other}, and the name is "
                f"{name}. To change all the keys with it, use {custom.replace('custom', name)}."
            )
    check_options(key, given, options, supplied=supplied, neighbours=[f"{key}.name", *neighbours])
    arguments = {n: x for n, x in arguments.items() if x is not None or n not in optional}
    converted = convert_arguments if factory in choices.built_in else _foreign_arguments
    return Component(key, factory, converted(key, arguments, options), True, is_function)


def _lacking(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> int:
    """Count a function's required parameters that `arguments` does not fill."""
    if isinstance(factory, type) or arguments.keys() & {"_partial_", "_args_"}:
        return 0
    options = options_of(factory).named.items()
    return sum(option.default is REQUIRED and name not in arguments for name, option in options)


def check_target(
    key: str,
    factory: Callable[..., Any],
    spec: Mapping[str, Any],
    *,
    positional: int = 0,
    neighbours: Iterable[str] = (),
) -> Component:
    # Where hookreg supplies arguments, as to an optimizer, the target is partial in any case.
    if spec.get("_partial_") and not positional:
        factory = partial(partial, factory)
    options = options_of(factory)
    arguments = {name: value for name, value in spec.items() if name not in _HYDRA_KEYS}
    supplied = list(options.named)[: positional + len(spec.get("_args_", ()))]
    if key == "LOSS" and inspect.isfunction(factory) and "target" in options.named:
        raise ConfigError("LOSS._target_ is the loss itself. Add +LOSS._partial_=true.")
    check_options(key, arguments, options, supplied=supplied, neighbours=neighbours)
    arguments |= {name: spec[name] for name in ("_args_", "_recursive_") if name in spec}
    refuse_nested_names(key, factory, arguments)
    arguments = _foreign_arguments(key, arguments, options)
    return Component(key, factory, arguments, named=False)


def convert_arguments(key: str, arguments: Mapping[str, Any], options: Options) -> dict[str, Any]:
    converted = dict(arguments)
    for name, value in arguments.items():
        if any(_targets(value, key)):
            converted[name] = _with_checked_targets(f"{key}.{name}", value)
        elif name in options.named:
            converted[name] = convert(f"{key}.{name}", value, options.named[name].annotation)
    return converted


def _foreign_arguments(key: str, spec: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """Validate only the string arguments, since third-party annotations are often too narrow."""
    return {
        name: convert(f"{key}.{name}", value, options.named[name].annotation)
        if isinstance(value, str) and name in options.named
        else _with_checked_targets(f"{key}.{name}", value)
        for name, value in spec.items()
    }


def _with_checked_targets(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_with_checked_targets(f"{key}.{index}", item) for index, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    options = Options({}, takes_any=True)
    if "_target_" in value:
        factory = locate(f"{key}._target_", value["_target_"])
        refuse_nested_names(key, factory, value)
        options = options_of(factory)
        given = {name: item for name, item in value.items() if name not in _HYDRA_KEYS}
        is_open = value.get("_partial_") or "_args_" in value
        check_options(key, dict.fromkeys(options.named) | given if is_open else given, options)
    return _foreign_arguments(key, value, options)


def _targets(value: Any, path: str) -> Iterator[tuple[Any, str]]:
    """Yield each `_target_` in `value`, with the key of the mapping that has it."""
    if isinstance(value, Mapping):
        if "_target_" in value:
            yield value["_target_"], path
        for name, item in value.items():
            yield from _targets(item, f"{path}.{name}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _targets(item, f"{path}.{index}")


def _takes(factory: Callable[..., Any], name: str) -> bool:
    options = options_of(factory)
    return options.takes_any or name in options.named


def required(component: Component | None, key: str) -> Component:
    if component is None:
        raise ConfigError(f"{key} is empty. Add +{key}._target_=..., or pass it to build_task.")
    return component
