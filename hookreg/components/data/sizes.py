"""The sizes that a built-in network takes from the data."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from hookreg.core.errors import ConfigError

MAX_SCANNED_SAMPLES = 20_000


def input_shape(data: Any) -> tuple[int, ...]:
    dataset = _samples(data, "input_shape")
    first = next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[0]
    given = _pair(first, "input_shape")[0]
    has_views = isinstance(given, list | tuple) and getattr(given[0], "ndim", 0) > 0
    return tuple(
        torch.as_tensor(
            given[0] if has_views and isinstance(given[0], torch.Tensor) else given
        ).shape
    )


def num_classes(data: Any) -> int:
    """The number of outputs: one for each class, or for each value of a real-valued target."""
    dataset = _samples(data, "num_classes")
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if isinstance(classes := getattr(dataset, "classes", None), Sized):
        return len(classes)
    if isinstance(dataset, TensorDataset):
        targets = _pair(dataset.tensors, "num_classes")[1]
    elif hasattr(dataset, "targets"):
        targets = torch.as_tensor(dataset.targets)
    elif not isinstance(dataset, IterableDataset) and len(dataset) <= MAX_SCANNED_SAMPLES:
        pairs = (_pair(dataset[index], "num_classes") for index in range(len(dataset)))
        targets = torch.stack([torch.as_tensor(target) for _, target in pairs])
    else:
        raise _unknown("num_classes")
    return int(targets[0].numel() if targets.is_floating_point() else targets.max() + 1)


def _samples(data: Any, size: str) -> Any:
    if isinstance(data, DataLoader):
        if data.batch_sampler is None:
            raise _unknown(size)
        data = data.dataset
    if not (isinstance(data, IterableDataset) or hasattr(data, "__getitem__")):
        raise _unknown(size)
    return data


def _pair(sample: Any, size: str) -> tuple[Any, Any]:
    if isinstance(sample, Mapping) and {"input", "target"} <= sample.keys():
        return sample["input"], sample["target"]
    if isinstance(sample, list | tuple) and len(sample) >= 2:
        return sample[0], sample[1]
    raise _unknown(size)


def _unknown(size: str) -> ConfigError:
    return ConfigError(f"The network cannot take {size} from this data. Set +MODEL.NET.{size}=...")
