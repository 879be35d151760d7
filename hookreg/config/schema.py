"""Every fixed key with its type and default: the loop's here, and the hooks' from the registry."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from hookreg.components.self_supervised.encoder import HeadShape
from hookreg.components.self_supervised.views import RandomViews
from hookreg.config.signatures import options_of
from hookreg.core.hook import switches_of
from hookreg.core.keys import nest
from hookreg.core.registry import REGISTERED


@dataclass(frozen=True)
class Key:
    annotation: Any
    default: Any


def _keys_of(factory: type, names: Mapping[str, str]) -> dict[str, Key]:
    """A key for each of the constructor's arguments in `names`."""
    keys = {}
    for argument, key in names.items():
        option = options_of(factory).named[argument]
        default = list(option.default) if isinstance(option.default, tuple) else option.default
        keys[key] = Key(option.annotation, default)
    return keys


def _fields(section: str, factory: type) -> dict[str, Key]:
    return _keys_of(factory, {name: f"{section}.{name}" for name in options_of(factory).named})


# A mapping whose keys are checked against the component that it names.
_COMPONENT = Key(dict[str, Any], {})

_LOOP_KEYS = {
    "IMPORTS": Key(list[str], []),
    "USER": Key(dict[Any, Any] | None, {}),
    "TASK": Key(str | None, None),
    "SEED_VALUE": Key(Annotated[int, Field(ge=0, lt=2**32)], 0),
    "MACHINE.DEVICE": Key(str, "auto"),
    "MODEL.NET": _COMPONENT,
    **_fields("MODEL.HEAD", HeadShape),
    "MODEL.COMPILE": Key(bool | dict[str, Any], False),
    "MODEL.SYNC_BN_CONFIG.CONVERT_BN_TO_SYNC_BN": Key(bool, False),
    "DATA.ROOT": Key(Path | None, None),
    "DATA.NUM_DATALOADER_WORKERS": Key(NonNegativeInt, 0),
    "DATA.TRAIN.DATASET": _COMPONENT,
    "DATA.TRAIN.BATCHSIZE_PER_REPLICA": Key(PositiveInt, 32),
    "DATA.TRAIN.DROP_LAST": Key(bool, False),
    **_fields("DATA.TRAIN.VIEWS", RandomViews),
    "DATA.TEST.DATASET": Key(dict[str, Any] | None, {}),
    "DATA.TEST.BATCHSIZE_PER_REPLICA": Key(PositiveInt | None, None),
    "LOSS": _COMPONENT,
    "OPTIMIZER.num_epochs": Key(PositiveInt, 20),
    "OPTIMIZER.max_iterations": Key(PositiveInt | None, None),
    "OPTIMIZER.accumulate_steps": Key(PositiveInt, 1),
    "OPTIMIZER.regularize_bn": Key(bool, True),
    "OPTIMIZER.regularize_bias": Key(bool, True),
    # Here and not in a default option, which would overrule a schedule in an optimizer's file.
    "OPTIMIZER.lr_schedule": Key(dict[str, Any], {"name": "constant", "warmup_steps": 0}),
    "AMP.dtype": Key(Literal["fp32", "bf16", "fp16"], "fp32"),
    "DDP.uneven_inputs": Key(Literal["continue", "stop", "error"], "continue"),
    "DDP.find_unused_parameters": Key(bool, False),
    "DDP.stall_timeout": Key(PositiveFloat, 600),
    "DISTRIBUTED.NUM_PROC_PER_NODE": Key(PositiveInt, 1),
    "DISTRIBUTED.NUM_NODES": Key(PositiveInt, 1),
    "DISTRIBUTED.RENDEZVOUS": Key(str | None, None),
    "TEST_MODEL": Key(bool, True),
    "TEST_ONLY": Key(bool, False),
    "TEST_EVERY_NUM_EPOCH": Key(PositiveInt, 1),
    "TEST_EVERY_NUM_ITERS": Key(PositiveInt | None, None),
    "SWEEP.METRIC": Key(str | None, None),
    "CHECKPOINT.DIR": Key(Path | None, None),
    "CHECKPOINT.INIT_FROM": Key(Path | None, None),
    "CHECKPOINT.KEEP_LAST": Key(PositiveInt | None, 3),
}

# Beside their fixed keys, these hold the optimizer's arguments, the hooks and the meters.
OPEN_SECTIONS = ("OPTIMIZER", "HOOKS", "METERS")


def schema() -> dict[str, Key]:
    keys = dict(_LOOP_KEYS)
    for _, hook_class in sorted(REGISTERED.items()):
        for switch in switches_of(hook_class):
            if switch.default is not None:
                keys[switch.key] = Key(bool, switch.default)
        keys |= _keys_of(hook_class, hook_class.config_keys)
    return keys


def default_tree() -> dict[str, Any]:
    return nest({name: key.default for name, key in schema().items()})
