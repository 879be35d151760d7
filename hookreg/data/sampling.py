"""Sampling from an indexable dataset.

The order depends on the seed and the epoch alone, and the random numbers of a batch on those and
its first sample. So any position can be resumed at once, with any number of workers.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from hookreg._internal import devices, rng
from hookreg._internal.trees import pin
from hookreg.core.errors import ConfigError
from hookreg.core.records import BatchRecord
from hookreg.core.settings import OptimizerConfig, RunConfig
from hookreg.core.task import Task
from hookreg.data.config import DataConfig, TrainDataConfig
from hookreg.data.datasets import FailedRead
from hookreg.data.feed import BatchSource, generator_caveats, set_epoch
from hookreg.data.order import Order, sampled, shuffled
from hookreg.data.reading import Read, Readers, SeededBatches
from hookreg.data.transfer import copied_ahead


@dataclass(frozen=True, kw_only=True)
class Loading:
    """The settings with which one rank reads and batches one split."""

    split: str
    batch_size: int
    collate: Callable[[Any], Any]
    sampler: Any
    batches_per_step: int
    drop_last: bool
    num_workers: int
    leaves_out_errors: bool
    seed: int
    device: torch.device
    rank: int
    world_size: int

    @classmethod
    def of(cls, task: Task, split: str) -> Loading:
        batching = task.run_state.splits.batching_of(split)
        return cls(
            split=split,
            batch_size=batching.batch_size,
            collate=batching.collate or default_collate,
            sampler=batching.sampler,
            batches_per_step=task.settings[OptimizerConfig].accumulate_steps,
            drop_last=split == "train" and task.settings[TrainDataConfig].DROP_LAST,
            num_workers=task.settings[DataConfig].NUM_DATALOADER_WORKERS,
            leaves_out_errors=task.settings[DataConfig].MAX_BAD_SAMPLES > 0,
            seed=task.settings[RunConfig].SEED_VALUE,
            device=task.device,
            rank=task.rank,
            world_size=task.world_size,
        )

    @property
    def pin_memory(self) -> bool:
        return devices.has_streams(self.device)

    def takers(self, samples: int) -> int:
        """Return how many ranks get a share of a global batch of `samples` samples.

        Each gets at least two where it can, because BatchNorm cannot train on a single sample.
        """
        least = min(self.batch_size, 2)
        return min(self.world_size, max(samples // least, 1)) if samples else 0

    def epoch_seed(self, epoch: int) -> int:
        """Return the seed for an epoch's pass. Evaluation data has the same seed in every epoch."""
        return rng.derive_seed(self.seed, epoch if self.split == "train" else "test")


class SampledFeed(BatchSource):
    """A batch source that gives each rank its share of every global batch of a map-style dataset.

    No sample is repeated to even the shares out. `position` counts the samples of all ranks, so the
    batch size and the number of ranks can change in the middle of an epoch.
    """

    is_sharded = True

    def __init__(self, dataset: Any, loading: Loading) -> None:
        super().__init__(dataset, loading.split)
        self._stride = loading.batch_size * loading.world_size
        self.readers = Readers(loading.num_workers)
        self._reading: SeededBatches | None = None
        self._step_size = self._stride * loading.batches_per_step  # that this pass began with
        self.loading = loading

    @property
    def _size(self) -> int:
        return len(self.data if self.loading.sampler is None else self.loading.sampler)

    def _order(self, seed: int) -> Order:
        if self.loading.sampler is not None:
            return sampled(self.loading.sampler, len(self.data), self.epoch, seed, self._step_size)
        return shuffled(self.data, seed) if self.loading.split == "train" else range(self._size)

    def _rest_of_epoch(self) -> Generator[BatchRecord]:
        set_epoch(self.epoch, self.data)
        loading, seed = self.loading, self.loading.epoch_seed(self.epoch)
        starts = range(self.position, self._size, self._stride)[: self.count_batches(self.position)]
        self._fetched = 0
        self._reading = batches = SeededBatches(
            self.data,
            _Shares(self._order(seed), starts, loading),
            seed,
            loading.collate,
            self.readers,
            leaves_out_errors=loading.leaves_out_errors,
            may_repeat=loading.sampler is not None,
        )
        with closing(_fetch(batches, loading)) as reads:
            read = map(Read.record, reads)
            # Its batches have random numbers of their own, so reading early changes nothing.
            for batch in copied_ahead(read, loading.device) if loading.pin_memory else read:
                self._fetched += 1
                yield batch

    def failed_read(self) -> FailedRead | None:
        if self._reading is None or self._fetched >= len(self._reading):
            return None
        indices = self._reading.batches[self._fetched].tolist()
        return FailedRead(self.data, indices, partial(self._reading.seed_batch, indices))

    def next_epoch(self) -> None:
        super().next_epoch()
        self._reading = None  # a large index is freed before the next is made
        self._step_size = self._stride * self.loading.batches_per_step

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"step_size": self._step_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        own = self._stride * self.loading.batches_per_step
        self._step_size = state.get("step_size", own) if self.position else own

    def advance(self, batches: Sequence[BatchRecord]) -> None:
        self.position = min(self.position + len(batches) * self._stride, self._size)

    def count_batches(self, position: int = 0) -> int:
        whole, rest = divmod(self._size - position, self._stride)
        has_short_batch = self.loading.rank < self.loading.takers(rest)
        return whole + (has_short_batch and not self.loading.drop_last)

    def certain_batches(self) -> int:
        return self.count_batches(self.position)

    @property
    def batches_done(self) -> int:
        return self.count_batches() - self.count_batches(self.position)

    def layout(self) -> str:
        if (sampler := self.loading.sampler) is None:
            return f"{len(self.data)} samples"
        return f"{len(sampler)} of {len(self.data)} samples, by {type(sampler).__name__}"

    def caveats(self) -> list[str]:
        sampler = getattr(self.loading.sampler, "__dict__", {})
        unseeded = [value for name, value in sampler.items() if name != "generator"]
        if isinstance(getattr(self.loading.collate, "seed", None), int):
            return ["its collate function has a seed, and so a generator that is not saved"]
        return generator_caveats(self.data) or generator_caveats([self.loading.collate, unseeded])


@dataclass
class _Shares(Sequence[Tensor]):
    """This rank's indices in each global batch, cut out when they are asked for."""

    order: Order
    starts: range
    loading: Loading

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, number: Any) -> Any:
        start, loading = self.starts[number], self.loading
        indices = torch.as_tensor(self.order[start : start + self.starts.step], dtype=torch.int64)
        takers = loading.takers(len(indices))
        return indices if takers == 1 else indices.tensor_split(takers)[loading.rank]


def read_batches(dataset: Any, rows: Sequence[Tensor], loading: Loading) -> Iterator[Read]:
    """Read one batch for each row of indices, with the same random numbers at every call."""
    readers = Readers(loading.num_workers)
    seeded = SeededBatches(
        dataset, rows, loading.seed, loading.collate, readers, loading.leaves_out_errors
    )
    return _fetch(seeded, loading)


def _fetch(batches: SeededBatches, loading: Loading) -> Generator[Read]:
    if batches.collate is default_collate and (in_memory := _as_tensors(batches.dataset)):
        tensors, rows = in_memory
        for indices in batches.batches:
            chosen = indices if rows is None else rows[indices]
            batch = [tensor.index_select(0, chosen.to(tensor.device)) for tensor in tensors]
            yield Read([*map(pin, batch)] if loading.pin_memory else batch, indices.tolist(), {})
        return
    for read in _from_workers(batches, loading) if loading.num_workers else _in_process(batches):
        if isinstance(read, ConfigError):
            raise read
        if loading.pin_memory:
            read.pin_memory()
        yield read


def _from_workers(seeded: SeededBatches, loading: Loading) -> Iterator[Any]:
    yield from DataLoader(
        seeded,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=loading.num_workers,
        pin_memory=loading.pin_memory,
        generator=torch.Generator(),  # or it would draw from the global one
    )


def _in_process(seeded: SeededBatches) -> Iterator[Any]:
    for index in range(len(seeded)):
        with rng.preserved():
            sample = seeded[index]
        yield sample


def _as_tensors(dataset: Any) -> tuple[Sequence[Tensor], Tensor | None] | None:
    """Return the tensors of a plain TensorDataset or its Subset, and the subset's rows, or None."""
    if type(dataset).__getitem__ is TensorDataset.__getitem__:
        return dataset.tensors, None
    if type(dataset) is Subset and (whole := _as_tensors(dataset.dataset)):
        tensors, rows = whole
        rows = torch.arange(len(tensors[0])) if rows is None else rows
        return tensors, rows[torch.as_tensor(dataset.indices, dtype=torch.int64)]
    return None


def _unchanged(batch: Any) -> Any:
    return batch
