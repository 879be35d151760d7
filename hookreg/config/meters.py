"""Validate a task's meters, and choose the splits on which each is computed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hookreg.components.data import digits
from hookreg.components.data.subsets import whole
from hookreg.components.data.table import Table
from hookreg.components.table_meter import TableMeter
from hookreg.config.components import Component
from hookreg.config.validation import Config, check_meter_name
from hookreg.core.errors import ConfigError, suggest
from hookreg.core.protocols import Meter
from hookreg.core.splits import ROLES, Splits
from hookreg.core.task import Traits

INHERITED = (
    "The meter top1, an accuracy, comes from the default DATA=digits and may not fit your task. "
    "Pass meters= to build_task, or set METERS.top1=null."
)


def check_meters(meters: Mapping[str, Meter]) -> None:
    if not hasattr(meters, "items"):
        raise ConfigError("meters is a mapping from the name to log to the meter.")
    for name, meter in meters.items():
        check_meter_name(name)
        if not all(hasattr(meter, method) for method in ("update", "compute", "reset")):
            raise ConfigError(f"The meter {name} needs update(output, target), compute and reset.")


def build_meter(meter: Component, data: Any) -> Any:
    """Build a meter. Give a multi-label one the number of labels, if the data is a table."""
    is_open = meter.arguments.get("task") == "multilabel" and "num_labels" not in meter.arguments
    if not (is_open and isinstance(table := whole(data), Table)):
        return meter.build()
    count = len(table.columns.targets)
    return meter.build(num_labels=count) if count > 1 else meter.build(task="binary")


def for_table(meters: Mapping[str, Meter], data: Any) -> Mapping[str, Meter]:
    """Wrap the meters of a regression or multi-label table, so that they see the file's targets."""
    if not isinstance(table := whole(data), Table) or table.columns.kind == "classification":
        return meters
    # R2 has no unit, and torchmetrics takes any squared error below 1e-4 for a perfect fit.
    return {
        name: meter if type(meter).__name__ == "R2Score" else TableMeter(meter, table.columns)
        for name, meter in meters.items()
    }


def is_top1_inherited(config: Config, given: Collection[str]) -> bool:
    """Return whether DATA=digits left its top1 meter in a custom task that may not classify."""
    has_own_task = "task_class" in given or config.tree["TASK"] is not None
    return has_own_task and "model" in given and has_digits_top1(config, given)


def has_digits_top1(config: Config, given: Collection[str]) -> bool:
    """Return whether the default data's meter is left over, although other data is given."""
    dataset = config.splits["train"].dataset
    return (
        "train_data" in given
        and "meters" not in given
        and dataset is not None
        and dataset.factory is digits
        and config.tree["METERS"].get("top1") == {"name": "accuracy", "topk": 1}
    )


def meter_splits(
    configured: Mapping[str, list[str]], meters: Mapping[str, Meter], splits: Splits, traits: Traits
) -> dict[str, Sequence[str]]:
    """Return the splits of each meter that is not computed on all of them.

    The config decides first, then the meter's `splits` attribute, then the task's default.
    """
    valid = {*ROLES, *splits.by_name}
    chosen: dict[str, Sequence[str]] = {}
    for name, meter in meters.items():
        for split in set(configured.get(name, ())) - valid:
            raise ConfigError(f"METERS.{name}.splits: there is no {split}. {suggest(split, valid)}")
        own = getattr(meter, "splits", None)
        names_splits = isinstance(own, list | tuple) and own and all(x in list(valid) for x in own)
        wanted = configured.get(name, own if names_splits else traits.meter_splits)
        if wanted is not None:
            chosen[name] = wanted
    return chosen
