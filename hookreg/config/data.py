"""The training and test data that a config names."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hookreg.components.data.digits import digits
from hookreg.components.data.image_folder import ImageFolder, image_folder, images_for_testing
from hookreg.components.data.image_splits import find_splits
from hookreg.config.components import Component, required
from hookreg.config.validation import Config
from hookreg.core.errors import ConfigError
from hookreg.core.settings import RunConfig
from hookreg.engine.data import is_dataset, is_indexable
from hookreg.engine.data.config import DataConfig


def build_data(config: Config, train: Any, test: Any) -> tuple[Any, Any, list[str]]:
    notices: list[str] = []
    wants_test = config[RunConfig].TEST_MODEL
    if train is None:
        source = required(config.train_data, "DATA.TRAIN.DATASET")
        has_training_data = not _has_only_test_images(config, source)
        if has_training_data:
            train = _dataset(config, source, "train")
            notices += _notices("TRAIN", train)
        if test is None and wants_test and config.test_data is not None:
            test = _test_data(config, config.test_data, train)
            notices += _notices("TEST", test)
            if test is None:
                root = _root(config, config.test_data)
                notices.append(f"{root} has no test or val folder, so there are no test phases.")
        if not has_training_data:  # the network still takes its sizes from it
            train = test
    test = test if wants_test else None
    if test is None and config[RunConfig].TEST_ONLY:
        raise ConfigError("TEST_ONLY needs test data, and TEST_MODEL=true.")
    for name, data in (("training", train), ("test", test)):
        if data is not None and not (is_dataset(data) or isinstance(data, Iterable)):
            raise ConfigError(f"The {name} data must be a Dataset or a loader, not {data!r:.80}.")
        if isinstance(data, tuple) and all(isinstance(part, torch.Tensor) for part in data):
            raise ConfigError(
                f"The {name} data is a tuple of tensors. Pass TensorDataset(*tensors)."
            )
        if is_indexable(data) and not (isinstance(data, Sized) and len(data)):
            raise ConfigError(f"The {name} data is empty, or has no __len__.")
    return train, test, notices


def _dataset(config: Config, dataset: Component, split: str) -> Any:
    if not dataset.built_in:
        data = dataset.build()
        if dataset.nested_name() and is_indexable(data):
            with dataset.blaming_nested_names():
                data[0]
        return data
    if not dataset.wants("root"):
        return dataset.build(split)
    return dataset.build(split, root=_required_root(config, dataset))


def _root(config: Config, dataset: Component) -> Path | None:
    root: Path | None = dataset.arguments.get("root") or config[DataConfig].ROOT
    return root


def _required_root(config: Config, dataset: Component) -> Path:
    if (root := _root(config, dataset)) is None:
        raise ConfigError("DATA.ROOT is required for this data. Add DATA.ROOT=FOLDER.")
    return root


def _is_image_folder(dataset: Component | None) -> bool:
    return dataset is not None and dataset.built_in and dataset.factory is image_folder


def _has_only_test_images(config: Config, train: Component) -> bool:
    if not (config[RunConfig].TEST_ONLY and _is_image_folder(train)):
        return False
    root = _root(config, train)
    return root is None or find_splits(root).train is None


def _test_data(config: Config, dataset: Component, train: Any) -> Any:
    if not _is_image_folder(dataset):
        return _dataset(config, dataset, "test")
    root = _required_root(config, dataset)
    # A root with no splits is all for testing, unless it may be what is trained on.
    if isinstance(train, ImageFolder):
        is_elsewhere = train.folder.resolve() != root.resolve()
    else:
        is_elsewhere = not dataset.wants("root") and root != config[DataConfig].ROOT
    is_asked_for = config[RunConfig].TEST_ONLY and (train is None or not dataset.wants("root"))
    images = replace(dataset, factory=images_for_testing).build(
        train, root=root, may_be_all=is_elsewhere or is_asked_for
    )
    if images is None and config[RunConfig].TEST_ONLY:
        raise ConfigError(
            f"TEST_ONLY needs test data, and {root} has no test or val folder. To test on a folder "
            "of classes, add +DATA.TEST.DATASET.root=FOLDER."
        )
    return images


def _notices(split: str, data: Any) -> Iterator[str]:
    if isinstance(data, ImageFolder):
        yield from data.notices
    elif data is not None and not is_dataset(data):
        keys = [f"DATA.{split}.BATCHSIZE_PER_REPLICA", "DATA.NUM_DATALOADER_WORKERS"]
        keys += ["DATA.TRAIN.DROP_LAST"] if split == "TRAIN" else []
        yield (
            f"{', '.join(keys)}: no effect on DATA.{split}.DATASET, because it gives a loader "
            f"({type(data).__name__}), which makes its own batches."
        )


def inherited_meters(config: Config, given: Collection[str], built: Collection[str]) -> list[str]:
    """A notice if the default data's meter is left over in a task that may not classify at all."""
    has_own_task = "task_class" in given or config[RunConfig].TASK is not None
    is_all_given = has_own_task and "model" in given and "train_data" in given
    is_default_data = config.train_data is not None and config.train_data.factory is digits
    is_default_meter = config.tree["METERS"].get("top1") == {"name": "accuracy", "topk": 1}
    is_inherited = (
        is_default_data and is_default_meter and "meters" not in given and "top1" in built
    )
    notice = (
        "The meter top1, an accuracy, comes from the default DATA=digits and may not fit your "
        "task. Pass meters= to build_task, or set METERS.top1=null."
    )
    return [notice] if is_all_given and is_inherited else []
