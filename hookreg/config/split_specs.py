"""Validate the config section of each data split."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hookreg.components.data import CsvFile, image_folder, text
from hookreg.config.components import Component, check_component
from hookreg.config.imports import locate
from hookreg.config.schema import read_section
from hookreg.config.signatures import options_of
from hookreg.config.values import convert
from hookreg.core.errors import ConfigError
from hookreg.core.registry import COLLATE_FUNCTIONS, DATASETS, SAMPLERS, Components
from hookreg.core.splits import ROLES
from hookreg.data.config import ComponentSpec, TestDataConfig, TrainDataConfig, ValDataConfig


@dataclass(frozen=True)
class SplitSpec:
    key: str
    dataset: Component | None
    batch_size: int | None
    limit: int
    collate: Component | None
    sampler: Component | None = None
    transform: Component | None = None


def check_splits(values: Mapping[str, Any]) -> dict[str, SplitSpec]:
    """Return the validated spec of train, val, test and each extra set, by the split's name."""
    training, val = read_section(values, TrainDataConfig), read_section(values, ValDataConfig)
    train = replace(
        _check_split("DATA.TRAIN", training),
        sampler=_check_sampler("DATA.TRAIN.SAMPLER", _as_mapping(training.SAMPLER)),
        transform=_check_transform("DATA.TRAIN.BATCH_TRANSFORM", training.BATCH_TRANSFORM),
    )
    test = _check_split("DATA.TEST", read_section(values, TestDataConfig))
    if val.FRACTION is not None and val.DATASET:
        raise ConfigError("DATA.VAL has both a DATASET and a FRACTION. Set one of them to null.")
    specs = {"val": _check_split("DATA.VAL", val), "test": test}
    for name, section in values["DATA.EXTRA"].items():
        key = f"DATA.EXTRA.{name}"
        check_set_name(key, name, taken=ROLES)
        if section is not None:
            specs[name] = _check_split(key, convert(key, section, TestDataConfig))
            if specs[name].dataset is None:
                raise ConfigError(f"{key} needs a DATASET. Add +{key}.DATASET._target_=...")
    return {"train": train} | {name: _like(train, test, spec) for name, spec in specs.items()}


def check_set_name(key: str, name: str, *, taken: Any) -> None:
    if name in taken:
        raise ConfigError(f"{key}: another split is called {name}. Choose another name.")
    if not re.fullmatch(r"[^\x00-\x1f]{1,100}", name):
        raise ConfigError(
            f"{key}: a set's name is 1 to 100 printable characters, not {name!r:.120}."
        )


def _check_split(key: str, section: TrainDataConfig | TestDataConfig) -> SplitSpec:
    is_new = key not in ("DATA.TRAIN", "DATA.TEST")
    dataset = check_component(
        f"{key}.DATASET",
        section.DATASET or {},
        DATASETS,
        custom=f"{key}.DATASET=null" if is_new else "DATA=custom",
        optional={"root", "split"},
    )
    collate = check_collate(f"{key}.COLLATE_FUNCTION", section.COLLATE_FUNCTION)
    return SplitSpec(key, dataset, section.BATCHSIZE_PER_REPLICA, section.DATA_LIMIT, collate)


def _like(train: SplitSpec, test: SplitSpec, spec: SplitSpec) -> SplitSpec:
    """Fill in an evaluation split's batch size and built-in dataset arguments.

    The batch size comes from `test`. The arguments come from `test`, or else from `train`.
    """
    dataset = spec.dataset
    inherits = dataset is not None and (spec is not test or dataset.factory in (text, CsvFile))
    if dataset is not None and dataset.built_in and inherits:
        inherited: dict[str, Any] = {}
        for source, own in ((train, ("root", "split", "transform")), (test, ("root", "split"))):
            if source.dataset is not None and source.dataset.factory is dataset.factory:
                inherited |= {n: x for n, x in source.dataset.arguments.items() if n not in own}
        dataset = replace(dataset, arguments=inherited | dataset.arguments)
    elif dataset and train.dataset and dataset.factory is train.dataset.factory is image_folder:
        scale = {n: x for n, x in train.dataset.arguments.items() if n == "max_value"}
        dataset = replace(dataset, arguments=scale | dataset.arguments)
    return replace(spec, dataset=dataset, batch_size=spec.batch_size or test.batch_size)


def _as_mapping(spec: ComponentSpec) -> dict[str, Any]:
    if isinstance(spec, str):
        return {"_target_" if "." in spec else "name": spec}
    return spec or {}


def check_collate(key: str, spec: ComponentSpec) -> Component | None:
    mapping = _as_mapping(spec)
    return check_component(key, mapping, COLLATE_FUNCTIONS, custom=f"{key}=null", called_with=[1])


def _check_sampler(key: str, spec: dict[str, Any]) -> Component | None:
    target = spec.get("_target_")
    positional = int(target is None or takes_dataset(locate(f"{key}._target_", target), spec))
    return check_component(key, spec, SAMPLERS, custom=f"{key}=null", positional=positional)


def takes_dataset(sampler: Any, arguments: Mapping[str, Any]) -> bool:
    """Return whether the dataset should be passed as the sampler's first argument.

    The config may give that argument instead, as it does WeightedRandomSampler's weights.
    """
    first = next(iter(options_of(sampler).named), None)
    return first is not None and not arguments.keys() & {first, "_args_"}


def _check_transform(key: str, spec: ComponentSpec) -> Component | None:
    mapping = _as_mapping(spec)
    if mapping and "_target_" not in mapping:
        raise ConfigError(f"{key} needs a _target_, such as torchvision.transforms.v2.MixUp.")
    none = Components("batch transform")
    return check_component(key, mapping, none, custom=f"{key}=null", called_with=[1, 2])
