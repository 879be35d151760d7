"""Build one dataset that the config names."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from hookreg.components.data import CsvFile, text
from hookreg.components.data.image_folder import (
    ImageFolder,
    TrainedImages,
    image_folder,
    images_for_testing,
    images_to_predict,
)
from hookreg.components.data.image_splits import find_splits
from hookreg.components.data.subsets import whole
from hookreg.config.components import Component
from hookreg.config.signatures import options_of
from hookreg.config.tables import build_table
from hookreg.config.trained import Trained
from hookreg.config.validation import Config
from hookreg.config.values import convert
from hookreg.core.errors import ConfigError
from hookreg.core.settings import RunConfig
from hookreg.data import is_indexable
from hookreg.data.config import DataConfig, ValDataConfig


def build_dataset(
    config: Config, dataset: Component, role: str, train: Any, trained: Trained | None
) -> Any:
    """Build the dataset for `role`. Return None for an image folder that has no test split.

    An image folder for evaluation takes its class labels from the training dataset `train`.
    """
    if is_image_folder(dataset) and dataset.arguments.get("split", role) != "train":
        train = known = whole(train)
        if trained and trained.classes and is_image_folder(config.splits["train"].dataset):
            whites = getattr(train, "whites", None) if trained.whites is None else trained.whites
            known = TrainedImages(trained.classes, whites)
        if trained is not None and trained.predicts and role == "test":
            return _images_to_predict(config, dataset, known)
        return _images(config, dataset, role, train, known, trained)
    supplied: dict[str, Any] = {}
    if dataset.wants("split"):
        supplied["split"] = _split(dataset, role)
    if dataset.needs("root") or (dataset.wants("root") and config[DataConfig].ROOT):
        supplied["root"] = _required_root(config, dataset)
    data = dataset.build(**supplied)
    if isinstance(data, CsvFile):
        return build_table(config, data, role, train, trained)
    if not dataset.built_in and dataset.nested_name() and is_indexable(data):
        with dataset.blaming_nested_names():
            data[0]
    return data


def _split(dataset: Component, role: str) -> str:
    split = role if role in ("train", "val") else "test"
    try:
        convert("split", split, options_of(dataset.factory).named["split"].annotation)
    except ConfigError:
        advice = " Or hold out some training data with DATA.VAL.FRACTION." * (role == "val")
        raise ConfigError(
            f"{dataset.key} has no split called {split}. Choose one with +{dataset.key}.split=..."
            + advice
        ) from None
    return split


def root_of(config: Config, dataset: Component) -> Path | None:
    root: Path | None = dataset.arguments.get("root") or config[DataConfig].ROOT
    return root


def _required_root(config: Config, dataset: Component) -> Path:
    if (root := root_of(config, dataset)) is None:
        kind = "FILE" if dataset.factory in (text, CsvFile) else "FOLDER"
        raise ConfigError(f"DATA.ROOT is required for this data. Add DATA.ROOT={kind}.")
    return root


def is_image_folder(dataset: Component | None) -> bool:
    return dataset is not None and dataset.named and dataset.factory is image_folder


def has_only_test_images(config: Config, train: Component) -> bool:
    if not (config[RunConfig].TEST_ONLY and is_image_folder(train)):
        return False
    root = root_of(config, train)
    return root is None or find_splits(root).train is None


def _images(
    config: Config, dataset: Component, role: str, train: Any, known: Any, trained: Trained | None
) -> Any:
    """Build an evaluation split with the class labels and pixel scale of the dataset `known`."""
    root = _required_root(config, dataset)
    # A root with no split folders is all test data, unless it may be the training data.
    if isinstance(train, ImageFolder):
        is_elsewhere = train.folder.resolve() != root.resolve()
    else:
        is_elsewhere = not dataset.wants("root") and root != config[DataConfig].ROOT
    is_asked_for = config[RunConfig].TEST_ONLY and (train is None or not dataset.wants("root"))
    arguments = dict(dataset.arguments)
    split = arguments.pop("split", "val" if role == "val" else "test")
    images = replace(dataset, factory=images_for_testing, arguments=arguments).build(
        known, root=root, may_be_all=is_elsewhere or is_asked_for, role=split
    )
    if images is None and role != "test":
        raise ConfigError(
            f"{dataset.key}: {root} has no {split} folder with labelled images. To read a folder "
            f"of classes, add +{dataset.key}.root=FOLDER."
        )
    val = config[ValDataConfig]
    if images is None and config[RunConfig].TEST_ONLY and not (val.FRACTION or val.DATASET):
        advice = "DATA.ROOT=FOLDER" if trained else "+DATA.TEST.DATASET.root=FOLDER"
        raise ConfigError(
            f"{'A test' if trained else 'TEST_ONLY'} needs test data, and {root} has no test or "
            f"val folder. To test on a folder of classes, add {advice}."
        )
    return images


def _images_to_predict(config: Config, dataset: Component, known: Any) -> Any:
    arguments = {name: x for name, x in dataset.arguments.items() if name != "split"}
    return replace(dataset, factory=images_to_predict, arguments=arguments).build(
        known, root=_required_root(config, dataset), may_be_all=not dataset.wants("root")
    )
