"""Following a script's DataLoaders, and telling which loaded batch a model has been given."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from hookreg._internal import torch_internals
from hookreg._internal.storage import is_dense
from hookreg.core.records import LoaderRecord, Unread
from hookreg.data.loader_records import record_of_loader
from hookreg.integrations.observer.arguments import find_tensors
from hookreg.integrations.observer.entry_points import FAILED, After

MAX_WAITING = 256  # batches that a script has read ahead


@dataclass(eq=False)
class LoaderPass:
    """One iteration over a DataLoader."""

    record: LoaderRecord
    keeps_order: bool  # its batches come in the order of their draws
    keeps_rows: bool  # its collate function is torch's, which puts the n-th sample in the n-th row
    starts_workers: bool  # of its own, which end with it
    draws: deque[Any] = field(default_factory=deque)  # indices, of batches that are yet to come
    batches: int = 0
    epochs: dict[bool, int] = field(default_factory=dict)  # by whether it is used for training


@dataclass(eq=False)
class Loaded:
    """A batch as a loader has returned it."""

    sample: Any
    source: LoaderPass
    number: int
    count: int | None  # of the samples that were drawn for it
    indices: list[int] | None
    addresses: set[int]
    nbytes: int
    versions: list[tuple[Tensor, int]]

    def is_as_read(self) -> bool:
        """Return whether none of the batch's tensors has been written to."""
        return all(torch_internals.version(tensor) == was for tensor, was in self.versions)


class Match(NamedTuple):
    """The loaded batch that a call of a model is taken to be for."""

    loaded: Loaded
    shares_memory: bool  # so it is certain
    is_only_one: bool  # no other batch was waiting
    has_only_loaded: bool = False  # the call was given no other data with a row for each sample


class LoaderWatch:
    """Keeps the batches that a script has read and not yet used, within a number of bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._passes = weakref.WeakKeyDictionary[Any, LoaderPass]()  # by iterator
        self._opening: LoaderPass | None = None  # workers draw before the iterator is returned
        self._waiting: deque[Loaded] = deque(maxlen=MAX_WAITING)
        self._latest: Match | None = None
        self._may_be_next = self._is_spent = False
        self._epochs = Counter[tuple[int, bool]]()
        self._evaluated: dict[int, str] = {}  # a name for each dataset

    def before_iterating(self, loader: DataLoader[Any]) -> After:
        """Begin a pass over a loader."""
        keeps_order = getattr(loader, "in_order", True)
        keeps_rows = loader.collate_fn is default_collate
        self._opening = LoaderPass(
            record_of_loader(loader), keeps_order, keeps_rows, starts_workers(loader)
        )
        return self._opened

    def _opened(self, iterator: Any) -> None:
        opened, self._opening = self._opening, None
        if opened is not None and iterator is not FAILED:
            self._passes[iterator] = opened

    def pass_of(self, iterator: Any) -> LoaderPass | None:
        return self._passes.get(iterator)

    def is_for_evaluation(self, source: LoaderPass) -> bool:
        """Return whether a pass's dataset has been evaluated on, and never trained on."""
        dataset = source.record.dataset_id
        return dataset in self._evaluated and not self._epochs[dataset, True]

    def before_drawing(self, iterator: Any) -> After | None:
        """Return a callback that records the indices that a loader's sampler gives next."""
        source = self._opening or self._passes.get(iterator)
        if source is None or not source.keeps_order:
            return None
        return partial(_note_draw, source)

    def before_reading(self, iterator: Any) -> After | None:
        """Return a callback that records the batch that a loader gives next."""
        if (source := self._passes.get(iterator)) is None:
            return None
        return partial(self._read, source)

    def _read(self, source: LoaderPass, sample: Any) -> None:
        # The workers of a stream draw for batches that never come, so only the count is of use.
        drawn = source.draws.popleft() if source.draws else None
        if sample is FAILED:
            return
        has_indices = source.keeps_rows and drawn and isinstance(drawn[0], int)
        found = find_tensors(sample)
        tensors = [x for x in found or () if is_dense(x)]
        loaded = Loaded(
            sample=sample if found is not None else Unread(sample),
            source=source,
            number=source.batches,
            count=len(drawn) if isinstance(drawn, list) else None,
            indices=drawn if has_indices else None,
            addresses=_addresses(tensors),
            nbytes=sum(x.nbytes for x in tensors),
            versions=[(x, torch_internals.version(x)) for x in tensors if not x.is_inference()],
        )
        source.batches += 1
        # The newest batch does not count against the limit: the script keeps it alive anyway.
        while sum(x.nbytes for x in self._waiting) > self._limit:
            self._waiting.popleft()
        self._waiting.append(loaded)
        self._may_be_next = True
        if self._is_spent:
            self._latest = None

    def match(self, tensors: Iterable[Tensor]) -> Match | None:
        """Return the loaded batch that shares memory with the tensors, or else the one due."""
        if self._latest is None and not self._waiting:
            return None
        data = [x for x in tensors if is_dense(x)]
        if (match := self._find(_addresses(data))) is None:
            return None
        rows = [x for x in data if x.grad_fn is None and match.loaded.count in x.shape[:2]]
        return match._replace(has_only_loaded=_addresses(rows) <= match.loaded.addresses)

    def _find(self, addresses: set[int]) -> Match | None:
        latest, waiting = self._latest, self._waiting
        found = next((x for x in waiting if x.addresses & addresses), None)
        if found is None and latest is not None and latest.loaded.addresses & addresses:
            return Match(latest.loaded, True, latest.is_only_one)
        if found is None and not (waiting and self._may_be_next):
            return (
                None if latest is None or self._is_spent else latest._replace(shares_memory=False)
            )
        source = (found or waiting[-1]).source
        own = [x for x in waiting if x.source is source]
        self._latest = Match(found or own[0], found is not None, len(own) == 1)
        number, dataset = self._latest.loaded.number, source.record.dataset_id
        later = [
            x
            for x in waiting
            if (x.number > number if x.source is source else x.source.record.dataset_id != dataset)
        ]
        waiting.clear()
        waiting.extend(later)
        self._may_be_next = self._is_spent = False
        return self._latest

    def after_backward(self) -> None:
        """Let the next call of a model be for the next batch, if the script has read ahead."""
        self._may_be_next = True

    def after_update(self) -> None:
        """Stop matching calls to the latest batch, unless they share memory with it."""
        self._is_spent = True

    def place_of(self, source: LoaderPass, *, is_training: bool) -> tuple[str, int]:
        """Return a split name for the pass's data, and its epoch in training or in evaluation."""
        dataset = source.record.dataset_id
        if is_training not in source.epochs:
            source.epochs[is_training] = self._epochs[dataset, is_training]
            self._epochs[dataset, is_training] += 1
        if is_training:
            return "train", source.epochs[True]
        name = f"evaluation {len(self._evaluated) + 1}" if self._evaluated else "evaluation"
        return self._evaluated.setdefault(dataset, name), source.epochs[False]


def starts_workers(loader: DataLoader[Any]) -> bool:
    """Return whether a loader starts its workers anew for each pass."""
    return loader.num_workers > 0 and not loader.persistent_workers


def _note_draw(source: LoaderPass, indices: Any) -> None:
    if indices is not FAILED:
        source.draws.append(list(indices) if isinstance(indices, list) else None)


def _addresses(tensors: list[Tensor]) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in tensors if x.numel()}
