"""Batches from the user's data, with a position that a checkpoint can hold."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import IterableDataset

from hookreg.core.task import Task
from hookreg.data.feed import BatchSource
from hookreg.data.loaders import LoaderFeed, SeededStream
from hookreg.data.sampling import Loading, SampledFeed
from hookreg.data.streams import StreamFeed, has_state


def is_dataset(data: Any) -> bool:
    """Return whether `data` gives single samples, unlike a loader, which gives batches."""
    return is_indexable(data) or isinstance(data, IterableDataset)


def is_indexable(data: Any) -> bool:
    return hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)


def make_feeds(task: Task) -> dict[str, BatchSource]:
    splits = task.run_state.splits.by_name.items()
    return {split: make_feed(data, Loading.of(task, split), task.device) for split, data in splits}


def make_feed(data: Any, loading: Loading, device: torch.device) -> BatchSource:
    if is_indexable(data):
        return SampledFeed(data, loading)
    loader = SeededStream(data, loading) if isinstance(data, IterableDataset) else data
    return (StreamFeed if has_state(loader) else LoaderFeed)(loader, loading.split, device)
