"""Describing a loader or a dataset for the detectors, whichever loop reads it."""

from __future__ import annotations

import weakref
from dataclasses import replace
from itertools import count
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from hookreg.core.records import LoaderRecord
from hookreg.core.task import Task
from hookreg.data import is_dataset
from hookreg.data.config import DataConfig

SAMPLERS_OF_EVERYTHING = (SequentialSampler, RandomSampler, DistributedSampler)
_IDENTITIES: dict[int, int] = {}  # by id, of the datasets that are alive
_NUMBERS = count(1)


def record_of_loader(loader: DataLoader[Any]) -> LoaderRecord:
    """Return the facts of a DataLoader, without keeping it or its workers alive."""
    dataset, reference = loader.dataset, weakref.ref(loader)
    batches = loader.batch_sampler
    sampler: Any = loader.sampler if batches is None else getattr(batches, "sampler", batches)
    # Any other sampler may be meant to cut a split from the dataset.
    reads_all = type(sampler) in SAMPLERS_OF_EVERYTHING
    is_stream = isinstance(dataset, IterableDataset)
    covers = (reads_all or is_stream) and not getattr(sampler, "replacement", False)
    # A script's own sampler may draw random numbers to count its batches.
    is_torchs = reads_all or type(sampler) in (SubsetRandomSampler, WeightedRandomSampler)
    is_batched = batches is None or type(batches) is BatchSampler
    has_length = is_torchs and is_batched and not is_stream
    return LoaderRecord(
        dataset=lambda: getattr(reference(), "dataset", None),
        dataset_id=identity(dataset if reads_all or is_stream else sampler),
        cut_from=_cut_from(dataset),
        size=_length(dataset if reads_all else sampler) if is_torchs and not is_stream else None,
        batches=_length(loader) if has_length else None,
        batch_size=loader.batch_size,
        collates=batches is not None,
        drops_last=loader.drop_last,
        is_shuffled=_is_shuffled(sampler),
        workers=loader.num_workers,
        is_stream=is_stream,
        covers_dataset=covers,
    )


def identity(data: Any) -> int:
    """Return a number for a dataset which, unlike its `id`, no later dataset has."""
    if (key := id(data)) not in _IDENTITIES:
        try:
            weakref.finalize(data, _IDENTITIES.pop, key).atexit = False
        except TypeError:  # a list or a tuple, whose first sample tells it from most others
            return hash((key, *map(id, data[:1]))) if type(data) in (list, tuple) else key
        _IDENTITIES[key] = next(_NUMBERS)
    return _IDENTITIES[key]


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # a script that never asks may have a length that raises
        return None


def _is_shuffled(sampler: Any) -> bool | None:
    if isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler):
        return True
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle
    return False if isinstance(sampler, SequentialSampler) else None


def _cut_from(dataset: Any) -> tuple[int, ...]:
    if not isinstance(dataset, Subset):
        return ()
    return identity(dataset.dataset), *_cut_from(dataset.dataset)


def record_of_split(task: Task, split: str) -> LoaderRecord:
    """Return the facts of one of the sets of data that the task was built with."""
    splits = task.run_state.splits
    data = splits.by_name[split]
    if isinstance(data, DataLoader):
        record = record_of_loader(data)
    elif is_dataset(data):
        record = LoaderRecord(
            lambda: data,
            identity(data),
            size=None if isinstance(data, IterableDataset) else _length(data),
            workers=task.settings[DataConfig].NUM_DATALOADER_WORKERS,
            workers_option="DATA.NUM_DATALOADER_WORKERS",
            is_stream=isinstance(data, IterableDataset),
        )
    else:
        record = LoaderRecord(lambda: data, id(data), workers=getattr(data, "num_workers", 0))
    training = splits.batching.get("train")
    return replace(
        record,
        role="extra" if split in splits.extra else splits.role(split),
        may_repeat=training is not None and training.sampler is not None,
        has_transform=training is not None and training.transform is not None,
    )
