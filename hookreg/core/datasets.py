"""What can be told of a dataset's sample without reading it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset


@dataclass(frozen=True)
class FailedRead:
    """The batch that was being read when the data raised."""

    dataset: Any
    indices: Sequence[int]
    seed: Callable[[], object] = tuple  # sets the generators as they were for that batch


def describe_sample(data: Any, index: int) -> str:
    """Its index, and its file if the dataset has a list of them."""
    file = _file_of(data.dataset if isinstance(data, DataLoader) else data, index)
    return str(index) if file is None else f"{index} ({file})"


def _file_of(dataset: Any, index: int) -> Path | None:
    try:
        if isinstance(dataset, Subset):
            return _file_of(dataset.dataset, int(dataset.indices[index]))
        if isinstance(dataset, ConcatDataset):
            part = bisect_right(dataset.cumulative_sizes, index)
            return _file_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
        for entries in vars(dataset).values():
            if isinstance(entries, list | tuple) and len(entries) == len(dataset):
                entry = entries[index]
                name = entry[0] if isinstance(entry, list | tuple) else entry
                if isinstance(name, Path) or (isinstance(name, str) and _is_file_name(name)):
                    return Path(name)
    except (TypeError, LookupError):
        pass
    return None


def _is_file_name(text: str) -> bool:
    """A dataset of texts has a list of strings too."""
    ending = Path(text).suffix[1:]
    return len(text) < 1024 and "\n" not in text and 0 < len(ending) <= 7 and ending.isalnum()


def sample_in(frames: Iterable[FrameType]) -> tuple[Any, int] | None:
    """The dataset and the index that are being read, from the outermost of these frames."""
    for frame in frames:
        code = frame.f_code
        dataset, index, *_ = [frame.f_locals.get(name) for name in code.co_varnames[:2]] + [
            None
        ] * 2
        method = getattr(type(dataset), "__getitem__", None)
        is_reading = isinstance(dataset, Dataset) and getattr(method, "__code__", None) is code
        if is_reading and isinstance(index, int):
            return dataset, index
    return None
