"""Collect the type and default of every fixed key, from config dataclasses and registered hooks."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import PositiveInt

from hookreg._internal.keys import nest
from hookreg.checkpoint.store import CheckpointConfig
from hookreg.components.self_supervised.encoder import HeadShape
from hookreg.components.self_supervised.views import RandomViews
from hookreg.config.signatures import Option, options_of
from hookreg.core.errors import ConfigError
from hookreg.core.hook import switches_of
from hookreg.core.registry import REGISTERED
from hookreg.core.settings import AmpConfig, HooksConfig, OptimizerConfig, RunConfig
from hookreg.data.config import DataConfig, TestDataConfig, TrainDataConfig, ValDataConfig
from hookreg.distributed.ddp import DdpConfig
from hookreg.distributed.group import DistributedConfig

Section = TypeVar("Section")


@dataclass(frozen=True)
class MachineConfig:
    """
    Config:
        DEVICE: `auto`, `cpu`, `cuda`, `cuda:1`, `mps` and so on. `auto` takes the device that your
            model is on, or else the accelerator.
    """

    DEVICE: str = "auto"


@dataclass(frozen=True)
class ModelConfig:
    """
    Config:
        NET: The network.
        COMPILE: Use `torch.compile`. May be a mapping of its arguments, such as `{mode:
            max-autotune}`.
        ACTIVATION_CHECKPOINTING: Recompute the units of `FSDP.wrap` in the backward pass, sharded
            or not.
    """

    NET: dict[str, Any] = field(default_factory=dict)
    COMPILE: bool | dict[str, Any] = False
    ACTIVATION_CHECKPOINTING: bool = False


@dataclass(frozen=True)
class FsdpConfig:
    """
    Config:
        strategy: How to shard the model: `none`, `full` or `hybrid`.
        wrap: Class names or module globs that become units; by default the repeated blocks.
        shard_size: Ranks in a shard group under `hybrid`; by default those of one machine.
    """

    strategy: Literal["none", "full", "hybrid"] = "none"
    wrap: list[str] = field(default_factory=list)
    shard_size: PositiveInt | None = None


@dataclass(frozen=True)
class SyncBnConfig:
    """
    Config:
        CONVERT_BN_TO_SYNC_BN: Convert BatchNorm to SyncBatchNorm, with several GPUs.
    """

    CONVERT_BN_TO_SYNC_BN: bool = False


@dataclass(frozen=True)
class SweepConfig:
    """
    Config:
        METRIC: What a sweeper optimises, and a sweep is ranked by.
        MODE: `min` or `max`. `auto` takes the sweeper's direction, or else the metric's own.
    """

    METRIC: str | None = None
    MODE: Literal["auto", "min", "max"] = "auto"


# Each config dataclass, and the prefix of its fields' keys.
SECTIONS: dict[type, str] = {
    RunConfig: "",
    MachineConfig: "MACHINE.",
    ModelConfig: "MODEL.",
    HeadShape: "MODEL.HEAD.",
    SyncBnConfig: "MODEL.SYNC_BN_CONFIG.",
    DataConfig: "DATA.",
    TrainDataConfig: "DATA.TRAIN.",
    RandomViews: "DATA.TRAIN.VIEWS.",
    ValDataConfig: "DATA.VAL.",
    TestDataConfig: "DATA.TEST.",
    OptimizerConfig: "OPTIMIZER.",
    AmpConfig: "AMP.",
    HooksConfig: "HOOKS.",
    DdpConfig: "DDP.",
    FsdpConfig: "FSDP.",
    DistributedConfig: "DISTRIBUTED.",
    SweepConfig: "SWEEP.",
    CheckpointConfig: "CHECKPOINT.",
}

# Beside their fixed keys, these hold the optimizer's arguments, the hooks and the meters.
OPEN_SECTIONS = ("OPTIMIZER", "HOOKS", "METERS")


def schema() -> dict[str, Option]:
    """Return the type and default of each fixed key, by its full name."""
    keys: dict[str, Option] = {}
    for section in SECTIONS:
        keys |= _keys_of(section, key_names(section))
    for _, hook_class in sorted(REGISTERED.items()):
        for switch in switches_of(hook_class):
            if switch.default is not None:
                keys[switch.key] = Option(bool, switch.default)
        keys |= _keys_of(hook_class, hook_class.config_keys)
    return keys


def read_section(values: Mapping[str, Any], section: type[Section]) -> Section:
    """Build a section's dataclass from `values`, which maps full keys to validated values."""
    try:
        return section(**{name: values[key] for name, key in key_names(section).items()})
    except ValueError as error:
        raise ConfigError(f"{SECTIONS[section].rstrip('.')}: {error}") from None


def key_names(section: type) -> dict[str, str]:
    return {name: SECTIONS[section] + name for name in options_of(section).named}


def _keys_of(factory: type, names: Mapping[str, str]) -> dict[str, Option]:
    """Return the type and default of each key in `names`, which maps arguments to config keys."""
    fields = dataclasses.fields(factory) if dataclasses.is_dataclass(factory) else ()
    made = {x.name: x.default_factory() for x in fields if callable(x.default_factory)}
    keys = {}
    for argument, key in names.items():
        option = options_of(factory).named[argument]
        default = made.get(argument, option.default)
        default = list(default) if isinstance(default, tuple) else default
        keys[key] = Option(option.annotation, default)
    return keys


def default_tree() -> dict[str, Any]:
    return nest({name: key.default for name, key in schema().items()})
