"""Shared code of the data detectors: which batches they inspect, and how they read a batch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hookreg._internal.batch_parts import target_of
from hookreg._internal.criteria import IGNORED, ignored_label
from hookreg._internal.trees import named_tensors, tensors_in
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task
from hookreg.detect.detector import Detector

MAX_ROWS = 512  # of one batch
_ON_DEVICE = 4  # batches of a pass that are worth a device sync, if there is no CPU copy
_MAX_SETS = 16
_MAX_VALUES = 4096  # of one sample, in a fingerprint


class Batch:
    """Holds the tensors of a batch that have one row per sample, with the batch dimension first."""

    def __init__(self, task: Task, batch: BatchRecord, sample: Any) -> None:
        """Collect the tensors of `sample`, which is the batch as loaded or as the model got it."""
        self.record, self.sample = batch, sample
        self.size = size = batch.size or 0
        self._loss = task.loss
        self.tensors: dict[str, Tensor] = {}
        for name, tensor in named_tensors(self.sample):
            if tensor.layout is torch.strided and not tensor.is_nested and tensor.numel():
                if batch.layout == "columns" and tensor.ndim > 1 and tensor.size(1) == size:
                    self.tensors[name] = _first_rows(tensor.transpose(0, 1))
                elif batch.layout in ("rows", "columns") and tensor.shape[:1] == (size,):
                    self.tensors[name] = _first_rows(tensor)

    def inputs(self) -> Tensor | None:
        """Return the first floating-point tensor of 2 or more dimensions that is not the target."""
        target = target_of(self.sample)
        targets = {x.data_ptr() for x in tensors_in(target) if x.layout is torch.strided}
        floats = (x for x in self.tensors.values() if x.is_floating_point() and x.ndim > 1)
        first = next(iter(self.tensors.values()), None)
        return next((x for x in floats if x is first or x.data_ptr() not in targets), None)

    def labels(self) -> list[int]:
        """Return the class labels, or an empty list unless the target has one class per sample."""
        target = target_of(self.sample)
        if not isinstance(target, Tensor) or target.shape not in ((self.size,), (self.size, 1)):
            return []
        values = _first_rows(target).cpu().double().numpy().ravel().tolist()
        # Real numbers are a regression's targets, which may well rise, unless they are binary.
        is_class = not target.is_floating_point() or set(values) <= {-1, 0, 1}
        ignored = IGNORED, ignored_label(self._loss)
        return [int(value) for value in values if value not in ignored] if is_class else []

    def fingerprints(self) -> list[int]:
        """Return a hash of each sample. Equal samples hash alike, even in another process."""
        # A label beside inputs that are text, sparse or ragged does not identify its sample.
        if sum(x.numel() // len(x) for x in self.tensors.values()) < 2:
            return []
        masks = (x for name, x in self.tensors.items() if name.endswith("['attention_mask']"))
        mask = next(masks, None)
        total = np.zeros(min(self.size, MAX_ROWS), np.uint64)
        for place, tensor in enumerate(self.tensors.values()):
            is_padded = mask is not None and tensor.shape == mask.shape and mask.ndim == 2
            total += _hash_rows(tensor, place, mask if is_padded else None)
        return list(total.tolist())


def _first_rows(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor[:MAX_ROWS] if len(tensor) > MAX_ROWS else tensor


@lru_cache(maxsize=32)
def _keys(place: int, width: int) -> NDArray[np.uint64]:
    """Return `width` random hash keys, seeded by `place`. A larger width only appends keys."""
    return np.random.default_rng(place).integers(2**64, size=width, dtype=np.uint64)


def _hash_rows(tensor: Tensor, place: int, mask: Tensor | None) -> NDArray[np.uint64]:
    """Return a multilinear hash per row: each 32 bits times a random key, summed modulo 2**64."""
    if mask is not None:  # how far a text is padded depends on the others in its batch
        kept, words = mask.cpu().bool().numpy(), tensor.float().cpu().numpy().view(np.uint32)
        keys = _keys(place, kept.shape[1] + 1)[kept.cumsum(1)]
        return np.asarray((keys * words * kept).sum(1))
    rows = tensor.reshape(len(tensor), -1)
    if rows.size(1) > _MAX_VALUES:
        rows = rows[:, :: rows.size(1) // _MAX_VALUES | 1]
    values = (rows if rows.element_size() >= 4 else rows.float()).cpu().numpy()
    words = np.ascontiguousarray(values).view(np.uint32)
    return np.asarray(words @ _keys(place, words.shape[1]))


def repeated_share(samples: Mapping[int, int]) -> float:
    """Return the fraction of samples that occur more than once, given each fingerprint's count.

    This is also the chance that a new sample has a duplicate among them.
    """
    return sum(count for count in samples.values() if count > 1) / max(sum(samples.values()), 1)


def in_both(first: Counter[int], second: Counter[int]) -> set[int]:
    """Return the fingerprints that both counters have, if there are far more than chance gives."""
    common = first.keys() & second.keys()
    share = sum(second[x] for x in common) / max(second.total(), 1)
    is_evidence = len(first) >= 100 and len(common) >= 20
    return common if is_evidence and share > 3 * repeated_share(first) + 0.01 else set()


class DataDetector(Detector):
    """A detector that inspects the first batches of a pass over the data, and ever fewer later.

    Its checkpoint state holds only what it has reported. After a resume it gathers evidence anew.
    """

    optional_events = ("on_phase_end",)
    first_batches = 128  # of a pass, all inspected. Later gaps widen after each such stretch
    epochs = 1  # training epochs to inspect
    looks_at_test = True  # the first pass over each evaluated set, after some training
    first_look = math.inf  # `see_batch` chooses its own batches

    def begin(self) -> None:
        """Reset the evidence gathered from batches, when a run starts or state is loaded."""

    def sample_of(self, batch: BatchRecord) -> Any:
        """Return the form of a batch to look at: by default, as the loader gave it."""
        return batch.inputs if batch.on_host is None else batch.on_host

    def look(self, task: Task, batch: Batch, number: int) -> None:
        """Take evidence from a batch. `number` counts the batches of its pass, from 0."""

    def conclude(self, task: Task, last: BatchRecord) -> None:
        """Judge the evidence when a pass ends. `last` has that pass's loader, split and epoch."""

    def on_start(self, task: Task) -> None:
        self._passes: dict[tuple[str, int], _Pass] = {}  # by split and epoch
        self._dataset_id: int | None = None  # of the first training loader
        self.begin()

    def see_batch(self, task: Task, batch: BatchRecord) -> None:
        place = batch.split, batch.epoch
        if batch.split == "train" and batch.loader is not None:
            self._dataset_id = self._dataset_id or batch.loader.dataset_id
            if batch.loader.dataset_id != self._dataset_id:
                return
        self._conclude(task, going_on=place)
        if place not in self._passes:
            if not self._wants(batch.split):
                task.services.spare_batches(self)
                return
            self._passes[place] = _Pass()
        this = self._passes[place]
        # A script may train on one batch several times.
        if this.is_over or (batch.number is not None and batch.number == this.last_number):
            return
        if batch.number is not None and this.last_number is not None:
            this.spared = min(max(batch.number - this.last_number - 1, 0), this.spared)
        number, this.last_number = this.batches + this.spared, batch.number
        this.batches = number + 1
        this.facts = this.facts or BatchRecord(loader=batch.loader, split=place[0], epoch=place[1])
        if number >= this.due:
            this.due = number + 1 + number // self.first_batches * 4
            task.services.attempt(self, partial(self._look, task, batch, number))
        this.spared = this.due - this.batches if batch.split == "train" else 0
        if this.spared:
            task.services.spare_batches(self, this.spared)

    def _look(self, task: Task, batch: BatchRecord, number: int) -> None:
        rows = Batch(task, batch, self.sample_of(batch))
        if number < _ON_DEVICE or all(x.is_cpu for x in rows.tensors.values()):
            self.look(task, rows, number)

    def _wants(self, split: str) -> bool:
        seen = Counter(name for name, _ in self._passes)
        if split == "train":
            return seen[split] < self.epochs
        is_new = not seen[split] and len(seen) < _MAX_SETS
        return self.looks_at_test and seen["train"] > 0 and is_new

    def _conclude(self, task: Task, going_on: tuple[str, int] | None = None) -> None:
        for place, this in self._passes.items():
            if this.facts is not None and place != going_on:
                # An evaluation may interrupt an epoch, which then goes on.
                last, this.facts, this.is_over = this.facts, None, place[0] != "train"
                task.services.attempt(self, partial(self.conclude, task, last))

    def on_phase_end(self, task: Task) -> None:
        self._conclude(task)

    def on_end(self, task: Task) -> None:
        self._conclude(task)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.begin()  # after a rollback, the batches that it reads again are no repeats


@dataclass
class _Pass:
    """A detector's progress through one pass over one set of data."""

    batches: int = 0
    due: int = 0  # the next batch to look at
    spared: int = 0  # the batches since the last that it has asked not to be shown
    last_number: int | None = None
    facts: BatchRecord | None = None  # with no tensors. None once it has been judged
    is_over: bool = False
