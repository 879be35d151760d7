"""Build a run's data splits from the config and from the data that was passed in Python."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from hookreg._internal import rng
from hookreg.checkpoint.store import saved_splits
from hookreg.components.data import augmentation, subsets
from hookreg.components.data.image_folder import ImageFolder
from hookreg.components.data.image_splits import find_splits
from hookreg.components.data.table import Table
from hookreg.components.data.text import TokenBlocks
from hookreg.config.components import Component, required
from hookreg.config.datasets import build_dataset, has_only_test_images, is_image_folder, root_of
from hookreg.config.settings import run_folder
from hookreg.config.split_specs import SplitSpec, check_set_name
from hookreg.config.trained import Trained
from hookreg.config.validation import Config
from hookreg.core.collectives import Collectives
from hookreg.core.errors import ConfigError
from hookreg.core.settings import RunConfig
from hookreg.core.splits import ROLES, Splits, data_name, named_sets
from hookreg.data import is_dataset, is_indexable
from hookreg.data.config import ValDataConfig

_NO_TEST_DATA = (
    "This run has no test or validation data. For a folder of images, add DATA.ROOT=FOLDER. For "
    "other data, add DATA=custom +DATA.TEST.DATASET._target_=my_module.Data."
)


def build_data(
    config: Config, splits: Splits, dist: Collectives, notices: list[str], trained: Trained | None
) -> None:
    """Add the config's datasets to `splits`, which holds the data that was passed in Python."""
    run, specs = config[RunConfig], config.splits
    fraction = config[ValDataConfig].FRACTION if splits.val is None else None
    has_training_data = True
    doubts: list[str] = []

    def build(name: str, dataset: Component) -> Any:
        data = build_dataset(config, dataset, name, splits.train, trained)
        notices.extend(x for x in _notices(specs[name], data) if x not in notices)
        doubts.extend(data.doubts if isinstance(data, ImageFolder) else ())
        return data

    if splits.train is None:
        source = specs["train"].dataset
        if trained is None:
            source = required(source, "DATA.TRAIN.DATASET")
        # A trained run needs training data only for DATA.VAL.FRACTION, or for a hook.
        is_optional = trained is not None and bool(specs["test"].dataset or specs["val"].dataset)
        knows_labels = trained and trained.predicts and (trained.classes or trained.columns)
        is_unread = is_optional and knows_labels and not fraction
        with suppress(ConfigError) if is_optional else nullcontext():
            if source is not None and not is_unread and not has_only_test_images(config, source):
                splits.train = build("train", source)
        has_training_data = splits.has_training_data = splits.train is not None
        if splits.test is None and run.TEST_MODEL and (test := specs["test"].dataset):
            splits.test = build("test", test)
            if splits.test is None and not (
                trained or fraction or specs["val"].dataset or splits.val
            ):
                root = root_of(config, test)
                notices.append(f"{root} has no test or val folder, so there are no test phases.")
        if splits.val is None and not specs["val"].dataset:
            splits.val = (found := _val_folder(config, notices)) and build("val", found)
    if run.TEST_MODEL:
        if splits.val is None and (val := specs["val"].dataset):
            splits.val = build("val", val)
        extra = {name: x.dataset for name, x in specs.items() if name not in ROLES}
        splits.extra = {name: build(name, x) for name, x in extra.items() if x is not None}
    if not has_training_data:  # the network still infers its sizes from splits.train
        splits.train = next(iter(splits.evaluated.values()), None)
    _check(splits, dist)
    if fraction and has_training_data:
        _hold_out(config, splits, fraction, notices, doubts)
    _refuse_doubts(config, doubts, notices, trained)
    if not run.TEST_MODEL:
        splits.val = splits.test = None
    if run.TEST_ONLY and not splits.evaluated:
        raise ConfigError(
            _NO_TEST_DATA if trained else "TEST_ONLY needs test data, and TEST_MODEL=true."
        )
    for role in ROLES:
        setattr(splits, role, _limited(getattr(splits, role), role, specs[role], dist))
    splits.extra = {name: _limited(x, name, specs[name], dist) for name, x in splits.extra.items()}


def _refuse_doubts(
    config: Config, doubts: list[str], notices: list[str], trained: Trained | None
) -> None:
    """Refuse data that seems to be misread, unless a run has already been trained on it."""
    if doubts and trained is None and not saved_splits(run_folder(config)):
        raise ConfigError("\n".join(doubts))
    notices += doubts


def _val_folder(config: Config, notices: list[str]) -> Component | None:
    """Return the val folder of an image dataset that also has a test folder, if it is used."""
    run = config[RunConfig]
    train, test = config.splits["train"].dataset, config.splits["test"].dataset
    if train is None or not is_image_folder(train) or run.TEST_ONLY or not run.TEST_MODEL:
        return None
    root = root_of(config, train)
    assert root is not None
    folders, reads_test = find_splits(root), is_image_folder(test)
    if folders.val is None or (reads_test and folders.val == folders.test):
        return None
    if test is None or not reads_test or config[ValDataConfig].FRACTION:
        advice = "DATA.VAL.FRACTION=null +DATA.VAL.DATASET.name=image_folder"
        notices.append(f"{folders.val} is not used. To validate on it, add {advice}.")
        return None
    if "test" in (saved := saved_splits(run_folder(config))) and "val" not in saved:
        notices.append(
            f"{folders.val} is not used, since this run began without it: test phases read "
            f"{folders.test}. A new run would validate on it."
        )
        return None
    notices.append(f"Validating on {folders.val}. The test data is read once, at the end.")
    arguments = test.arguments | {"root": root, "split": "val"}
    return replace(test, key="DATA.VAL.DATASET", arguments=arguments)


def _check(splits: Splits, dist: Collectives) -> None:
    taken = {"train"}
    for role, sets in (("val", splits.val), ("test", splits.test), ("extra", splits.extra)):
        if isinstance(sets, Mapping) and not sets and role != "extra":
            raise ConfigError(f"{role}_data is an empty dict. Leave it out, or name a set in it.")
        for name in named_sets(sets, role) if sets is not splits.extra else sets:
            other = {"val": "test", "test": "val"}.get(role)
            check_set_name(f"{role}_data", name, taken=taken | {other})
            taken.add(name)
    for split, data in splits.by_name.items():
        name = data_name(split)
        if not (is_dataset(data) or isinstance(data, Iterable)):
            raise ConfigError(f"The {name} must be a Dataset or a loader, not {data!r:.80}.")
        if isinstance(data, tuple) and all(isinstance(part, torch.Tensor) for part in data):
            raise ConfigError(f"The {name} is a tuple of tensors. Pass TensorDataset(*tensors).")
        if is_indexable(data) and not (isinstance(data, Sized) and len(data)):
            raise ConfigError(f"The {name} is empty, or has no __len__.")
        # In a distributed run, one rank's dataset may be empty.
        if isinstance(data, DataLoader) and not dist.is_distributed and _is_empty(data.dataset):
            raise ConfigError(f"The {name} is empty.")


def _is_empty(dataset: Any) -> bool:
    return is_indexable(dataset) and isinstance(dataset, Sized) and not len(dataset)


def _hold_out(
    config: Config, splits: Splits, fraction: float, notices: list[str], doubts: list[str]
) -> None:
    if not is_indexable(splits.train):
        raise ConfigError(
            "DATA.VAL.FRACTION needs a training Dataset that has a length, and this is a "
            f"{type(splits.train).__name__}. Give DATA.VAL.DATASET or val_data instead."
        )
    seed = rng.derive_seed(config[RunConfig].SEED_VALUE, "val")
    splits.train, held = subsets.hold_out(splits.train, fraction, seed)
    if config[RunConfig].TEST_MODEL:
        for_evaluation = _test_transforms(config, splits)
        splits.val = augmentation.without_augmentation(held, for_evaluation)
        if not for_evaluation and (scales := augmentation.changed_scale(held, splits.val)):
            doubts.append(
                f"DATA.VAL.FRACTION: without the transform's random steps, the held-out inputs are "
                f"on another scale ({scales}). If one of those steps also normalises, make that a "
                "step of its own, give the test dataset a transform, or give DATA.VAL.DATASET."
            )
        if augmentation.is_random(splits.val):
            notices.append(
                "DATA.VAL.FRACTION: the dataset is random in a way that cannot be turned off, so "
                "the held-out samples may still be augmented. To avoid that, give DATA.VAL.DATASET."
            )


def _test_transforms(config: Config, splits: Splits) -> dict[str, Any]:
    if sets := named_sets(splits.test, "test"):
        return augmentation.transforms_of(next(iter(sets.values())))
    test = config.splits["test"].dataset
    if test is None or not is_image_folder(test) or test.arguments.get("transform") is None:
        return {}
    # Without a test folder there is no test dataset, so build its transform alone.
    return dict(
        replace(test, factory=dict, arguments={"transform": test.arguments["transform"]}).build()
    )


def _limited(data: Any, name: str, spec: SplitSpec, dist: Collectives) -> Any:
    if spec.limit <= 0 or data is None:
        return data
    if name in ("val", "test") and (sets := named_sets(data, name)).get(name) is not data:
        return {key: _limited(each, "", spec, dist) for key, each in sets.items()}
    return subsets.limited(data, spec.limit, dist) if is_dataset(data) else data


def _notices(spec: SplitSpec, data: Any) -> Iterator[str]:
    if isinstance(data, ImageFolder | Table | TokenBlocks):
        yield from data.notices
    elif data is not None and not is_dataset(data):
        keys = [f"{spec.key}.BATCHSIZE_PER_REPLICA", "DATA.NUM_DATALOADER_WORKERS"]
        keys += ["DATA.TRAIN.DROP_LAST"] * (spec.key == "DATA.TRAIN")
        given = {
            "DATA_LIMIT": spec.limit > 0,
            "COLLATE_FUNCTION": spec.collate,
            "SAMPLER": spec.sampler,
        }
        keys += [f"{spec.key}.{name}" for name, is_set in given.items() if is_set]
        yield (
            f"{', '.join(keys)}: no effect on {spec.key}.DATASET, because it gives a loader "
            f"({type(data).__name__}), which makes its own batches."
        )
