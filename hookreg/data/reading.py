"""Reading batches of a dataset by index, in this process or in workers."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import Tensor
from torch.utils.data import Subset, get_worker_info

from hookreg._internal import rng
from hookreg._internal.trees import map_tensors, pin
from hookreg.core.errors import ConfigError, first_line
from hookreg.core.records import BatchRecord

_IDLE = -1


class Readers:
    """Records which sample each process is reading, in shared memory that outlives a worker."""

    def __init__(self, workers: int) -> None:
        self.pids = multiprocessing.RawArray("q", max(workers, 1))
        self.indices = multiprocessing.RawArray("q", [_IDLE] * max(workers, 1))

    def busy(self) -> dict[int, int]:
        """Return the index of the sample that each busy process is reading, by process id."""
        return {pid: x for pid, x in zip(self.pids, self.indices, strict=True) if x != _IDLE}


@dataclass
class Read:
    """A collated batch with its indices. It is not a tuple, which a DataLoader would take apart."""

    sample: Any
    indices: list[int]
    unreadable: dict[int, str]
    is_filler: bool = False

    def pin_memory(self) -> Read:
        """Pin the batch's tensors. A DataLoader's pinning thread calls this method."""
        self.sample = map_tensors(pin, self.sample)
        return self

    def record(self) -> BatchRecord:
        return BatchRecord(
            self.sample, indices=self.indices, is_filler=self.is_filler, unreadable=self.unreadable
        )


@dataclass
class SeededBatches:
    """A dataset whose items are whole batches, each read with a seed from its first index."""

    dataset: Any
    batches: Sequence[Tensor]
    seed: int
    collate: Callable[[Any], Any]
    readers: Readers
    leaves_out_errors: bool = False
    may_repeat: bool = False  # whether samples repeat, so that the seed needs all indices

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Read | ConfigError:
        indices = self.batches[number].tolist()
        self._slot = getattr(get_worker_info(), "id", 0) % len(self.readers.pids)
        self.readers.pids[self._slot] = os.getpid()
        try:
            return self._read(indices)
        except ConfigError as error:
            # Raised in a worker, its short message would be wrapped in a traceback.
            return error
        finally:
            self.readers.indices[self._slot] = _IDLE

    def seed_batch(self, indices: Sequence[int]) -> None:
        rng.seed_host(rng.derive_seed(self.seed, *indices[: None if self.may_repeat else 1]))

    def _read(self, indices: list[int]) -> Read:
        self.seed_batch(indices)
        try:
            if _reads_in_bulk(self.dataset):
                samples = self.dataset.__getitems__(indices)
            else:
                samples = [self._sample(index) for index in indices]
        except Exception:
            if not self.leaves_out_errors:
                raise
            return self._read_what_can_be(indices)
        self.readers.indices[self._slot] = _IDLE
        return Read(self.collate(samples), indices, {})

    def _sample(self, index: int) -> Any:
        self.readers.indices[self._slot] = index
        return self.dataset[index]

    def _read_what_can_be(self, indices: list[int]) -> Read:
        self.seed_batch(indices)
        samples, read, unreadable = [], [], {}
        for index in indices:  # a sampler may repeat one
            try:
                samples.append(self._sample(index))
                read.append(index)
            except Exception as error:
                unreadable[index] = first_line(error)
        if samples:
            return Read(self.collate(samples), read, unreadable)
        # The step still has to be taken, beside other batches and other ranks.
        others = chain(range(indices[0] + 1, len(self.dataset)), range(indices[0]))
        for index in others:
            try:
                sample = self._sample(index)
            except Exception:
                continue
            return Read(self.collate([sample] * len(indices)), [], unreadable, is_filler=True)
        return self._sample(indices[0])  # type: ignore[no-any-return]  # none can be read


def _reads_in_bulk(dataset: Any) -> bool:
    """Return whether a dataset, or the one inside a plain Subset, has `__getitems__`."""
    if type(dataset) is Subset:
        return _reads_in_bulk(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))
