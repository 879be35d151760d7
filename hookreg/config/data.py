"""The training and test data that a config names."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from typing import Any

import torch

from hookreg.config.components import Component, required
from hookreg.config.validation import Config
from hookreg.core.errors import ConfigError
from hookreg.core.settings import RunConfig
from hookreg.engine.data import is_dataset, is_indexable
from hookreg.engine.data.config import DataConfig


def build_data(config: Config, train: Any, test: Any) -> tuple[Any, Any, list[str]]:
    notices = []
    wants_test = config[RunConfig].TEST_MODEL
    if train is None:
        train = _dataset(config, required(config.train_data, "DATA.TRAIN.DATASET"), "train")
        if test is None and wants_test and config.test_data is not None:
            test = _dataset(config, config.test_data, "test")
            if test is None:
                notices.append("DATA.ROOT has no test or val folder, so there are no test phases.")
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
        return dataset.build()
    if not dataset.wants("root"):
        return dataset.build(split)
    if config[DataConfig].ROOT is None:
        raise ConfigError("DATA.ROOT is required for this data. Add DATA.ROOT=FOLDER.")
    return dataset.build(split, root=config[DataConfig].ROOT)
