"""Validate a whole composed config before anything is built from it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

import hookreg.components.built_in  # noqa: F401 (it registers them)
import hookreg.hooks  # noqa: F401
from hookreg._internal import devices
from hookreg._internal.keys import leaves, nest, sections
from hookreg.components.data.sizes import MEASURES
from hookreg.components.param_groups import KEY as GROUPS_KEY
from hookreg.components.param_groups import GroupConfig
from hookreg.config.alternation import Turn, check_turns
from hookreg.config.components import Component, check_component
from hookreg.config.empty_files import empty_file_notices
from hookreg.config.hints import names_in, unknown_key
from hookreg.config.hook_entries import HookEntry, check_entries
from hookreg.config.imports import import_entry, load_entry_points, locate
from hookreg.config.interpolations import check_interpolations
from hookreg.config.recording import masked_notices, record_of, remember_secrets
from hookreg.config.schedulers import check_schedule
from hookreg.config.schema import OPEN_SECTIONS, MachineConfig, Section, read_section, schema
from hookreg.config.signatures import Option, options_of
from hookreg.config.split_specs import SplitSpec, check_splits
from hookreg.config.values import convert
from hookreg.core.config_record import ConfigRecord
from hookreg.core.errors import ConfigError
from hookreg.core.records import POSITION_FIELDS
from hookreg.core.registry import LOSSES, METERS, MODELS, OPTIMIZERS
from hookreg.distributed.group import DistributedConfig, is_distributed


@dataclass(frozen=True)
class Config:
    """This is a validated config. Index it with a section's dataclass to get that section.

    `values` maps each fixed key's full name to its value. A component is None if its section is
    empty.
    """

    tree: dict[str, Any]
    values: dict[str, Any]
    net: Component | None
    splits: dict[str, SplitSpec]
    loss: Component | None
    optimizer: Component | None
    turns: dict[str, Turn]
    groups: dict[str, GroupConfig]
    schedule: Component | None
    meters: dict[str, Component]
    meter_splits: dict[str, list[str]]
    hooks: list[HookEntry]
    notices: list[str]
    record: ConfigRecord

    def __getitem__(self, section: type[Section]) -> Section:
        return read_section(self.values, section)


def validate(
    cfg: DictConfig, *, loss_is_given: bool = False, device: torch.device | None = None
) -> Config:
    tree = _resolve(cfg)
    remember_secrets(cfg, tree)
    for entry in convert("IMPORTS", tree.get("IMPORTS", []), list[str]):
        import_entry(entry)
    notices = [*empty_file_notices(cfg), *masked_notices(tree), *load_entry_points()]
    keys = schema()
    values, extras = _check_fixed_keys(tree, keys)
    plain = {key: _as_written(value) for key, value in values.items()}
    tree = nest(plain)
    for section, entries in extras.items():
        tree[section] = entries | tree.get(section, {})
    meters, meter_splits = _check_meters(extras["METERS"])
    return Config(
        tree=tree,
        values=values,
        net=check_component(
            "MODEL.NET",
            values["MODEL.NET"],
            MODELS,
            custom="MODEL=custom",
            optional=MEASURES.keys(),
        ),
        splits=check_splits(values),
        loss=_check_loss(values["LOSS"]),
        optimizer=_check_optimizer(keys, "OPTIMIZER", extras["OPTIMIZER"]),
        turns=check_turns(
            values["OPTIMIZER.alternate"], extras["OPTIMIZER"], partial(_check_optimizer, keys)
        ),
        groups={
            name: convert(f"{GROUPS_KEY}.{name}", group, GroupConfig)
            for name, group in values[GROUPS_KEY].items()
            if group is not None
        },
        schedule=check_schedule(values["OPTIMIZER.lr_schedule"]),
        meters=meters,
        meter_splits=meter_splits,
        hooks=check_entries(
            extras["HOOKS"],
            values | {"LOSS.name": None if loss_is_given else values["LOSS"].get("name")},
            is_distributed=is_distributed() or read_section(values, DistributedConfig).ranks > 1,
            has_gpu=_has_gpu(str(device or read_section(values, MachineConfig).DEVICE)),
        ),
        notices=notices,
        record=record_of(cfg, tree),
    )


def _has_gpu(device: str) -> bool:
    """Return whether `device` is a CUDA device, since hooks that need a GPU call torch.cuda."""
    return (devices.accelerator() if device == "auto" else device.partition(":")[0]) == "cuda"


def _resolve(cfg: DictConfig) -> dict[str, Any]:
    if not isinstance(cfg, DictConfig):
        raise ConfigError(f"cfg comes from hookreg.compose or Hydra, and this is a {type(cfg)}.")
    try:
        own = OmegaConf.masked_copy(cfg, [str(key) for key in cfg if key != "hydra"])
        check_interpolations(OmegaConf.to_container(own))
        tree = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} is required. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    assert isinstance(tree, dict)
    return {str(key): value for key, value in tree.items()}


def _check_fixed_keys(
    tree: Mapping[str, Any], keys: Mapping[str, Option]
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return each fixed key's validated value, and the other entries of the OPEN_SECTIONS."""
    values = {name: copy.deepcopy(key.default) for name, key in keys.items()}
    extras: dict[str, dict[str, Any]] = {section: {} for section in OPEN_SECTIONS}
    branches = sections(keys) | extras.keys()

    def visit(section: str, node: Mapping[str, Any]) -> None:
        for name, value in node.items():
            path = f"{section}.{name}" if section else name
            if "." in str(name):
                raise ConfigError(f"{path}: in a file, nest the parts of a key instead of dotting.")
            if path == "OPTIMIZER.lr_schedule" and isinstance(value, str):
                raise ConfigError(f"{path} is a group. Choose with OPTIMIZER/lr_schedule={value}.")
            if path in keys:
                values[path] = convert(path, value, keys[path].annotation)
            elif path in branches and isinstance(value, Mapping):
                visit(path, value)
            elif path in branches:
                inside = ", ".join(key for key in keys if key.startswith(f"{path}."))
                raise ConfigError(f"{path} is a section, not the value {value!r}. It has {inside}.")
            elif section in extras and name not in keys and name not in branches:
                extras[section][str(name)] = value
            else:
                raise ConfigError(_misplaced(path, value, tree, keys))

    visit("", tree)
    return values, extras


def _misplaced(path: str, value: Any, tree: Mapping[str, Any], keys: Mapping[str, Option]) -> str:
    written, _ = next(leaves(value, path))
    present = {key for key, _ in leaves(tree) if not f"{key}.".startswith(f"{path}.")}
    # A single word may be a group, as in optimizer=adamw.
    groups = {*tree.keys() - {path}, "experiment"} if written == path else set()
    message = unknown_key(written, (present | keys.keys() | groups) - {written})
    section, _, name = path.rpartition(".")
    if section and any(f"{key}.".startswith(f"{name}.") for key in keys):
        return (
            f"{message}\nA file of the group {section} fills that section. To write keys from the "
            "top, start the file with '# @package _global_'."
        )
    if path == "experiment":
        return f"{message}\nAn experiment's first line must be '# @package _global_', with no BOM."
    if not section:
        return f"{message}\nKeys of your own go under USER."
    return f"{message}\n{section} has {', '.join(names_in(section, keys))}."


def _as_written(value: Any) -> Any:
    """Turn a validated value back into the types that YAML has."""
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _as_written(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_written(item) for item in value]
    return value if type(value) in (type(None), bool, int, float, str) else str(value)


def _check_optimizer(
    keys: Mapping[str, Option], key: str, spec: Mapping[str, Any]
) -> Component | None:
    custom = "OPTIMIZER=custom"
    return check_component(
        key, spec, OPTIMIZERS, custom=custom, positional=1, optional={"model"}, neighbours=keys
    )


def _check_loss(section: Mapping[str, Any]) -> Component | None:
    """Validate the LOSS section. A named loss has its options under its name, as in VISSL."""
    name = section.get("name")
    if section.get("_target_") is not None or str(name) not in LOSSES:
        return check_component("LOSS", section, LOSSES, custom="LOSS=custom")
    if LOSSES[str(name)] not in LOSSES.built_in:
        # Drop the default loss's leftover options. A user's loss may have options beside `name`.
        own = {key: x for key, x in section.items() if key not in (*LOSSES, "_target_")}
        own |= convert(f"LOSS.{name}", section.get(str(name), {}), dict[str, Any])
        return check_component("LOSS", own, LOSSES, custom="LOSS=custom", called_with=[2])
    for other in sorted(section.keys() - {"name", "_target_", *LOSSES}):
        written, _ = next(leaves(section[other], f"LOSS.{other}"))
        valid = (f"LOSS.{name}.{option}" for option in options_of(LOSSES[str(name)]).named)
        raise ConfigError(unknown_key(written, ["LOSS.name", *valid]))
    options = convert(f"LOSS.{name}", section.get(str(name), {}), dict[str, Any])
    return check_component(f"LOSS.{name}", options | {"name": name}, LOSSES, custom="LOSS=custom")


def _check_meters(section: Mapping[str, Any]) -> tuple[dict[str, Component], dict[str, list[str]]]:
    """Return the validated meters, and the splits of each meter that the config restricts."""
    meters: dict[str, Component] = {}
    splits: dict[str, list[str]] = {}
    for name, entry in section.items():
        key = f"METERS.{name}"
        check_meter_name(name)
        if isinstance(entry, bool) and entry:
            raise ConfigError(unknown_key(key, (k for k in schema() if k.startswith("METERS."))))
        spec = convert(key, entry or {}, dict[str, Any])
        if "splits" in spec and not _takes_splits(key, spec):
            wanted = convert(f"{key}.splits", spec.pop("splits"), list[str] | None)
            splits |= {} if wanted is None else {name: wanted}
        if meter := check_component(key, spec, METERS, custom=f"'~{key}'"):
            meters[name] = meter
    return meters, splits


def _takes_splits(key: str, spec: Mapping[str, Any]) -> bool:
    """Return whether the meter's constructor has its own `splits` argument."""
    target = spec.get("_target_")
    factory = locate(f"{key}._target_", target) if target else METERS.get(str(spec.get("name")))
    return factory is not None and "splits" in options_of(factory).named


def check_meter_name(name: str) -> None:
    if name in (*POSITION_FIELDS, "samples", "loss"):
        raise ConfigError(f"METERS.{name}: every metrics line has {name}. Choose another name.")
