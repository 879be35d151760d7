"""What the loop asks of any source of batches."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from itertools import islice
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from hookreg.core.errors import ConfigError
from hookreg.core.records import BatchRecord
from hookreg.core.splits import data_name
from hookreg.data.datasets import FailedRead
from hookreg.data.reading import Readers


class BatchSource(ABC):
    """A resumable source of batches, which makes one pass over the data per epoch.

    `position` counts what this pass has used, not what it has fetched.
    """

    # Whether hookreg shares the data out. Then a short last batch does not make the ranks uneven.
    is_sharded = False

    def __init__(self, data: Any, split: str) -> None:
        self.data = data
        self.readers = Readers(0)
        self.left_out: set[int] = set()  # samples that raise when they are read
        self.has_failed = False
        self.name = data_name(split)
        self.epoch = 0
        self.position = 0
        self._batches: Generator[BatchRecord] | None = None
        self._peeked: list[BatchRecord] = []

    def take(self, count: int) -> list[BatchRecord]:
        """Return up to `count` further batches, or an empty list once the pass is over."""
        if self._batches is None:
            self._batches = self._rest_of_epoch()
        batches, self._peeked = self._peeked, []
        try:
            batches += islice(self._batches, count - len(batches))
        except Exception:
            self.has_failed = True
            raise
        return batches

    def has_more(self) -> bool:
        self._peeked = self.take(1)
        return bool(self._peeked)

    def next_epoch(self) -> None:
        self.close()
        self.epoch += 1
        self.position = 0

    def restart_epoch(self) -> None:
        """Forget the batches that have been taken from this pass."""
        self.next_epoch()
        self.epoch -= 1

    def close(self) -> None:
        """Close the iterator, which releases its workers."""
        if self._batches is not None:
            self._batches.close()
        self._batches, self._peeked = None, []

    def state_dict(self) -> dict[str, Any]:
        position = {"epoch": self.epoch, "position": self.position, "layout": self.layout()}
        return position | {"left_out": sorted(self.left_out)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["position"] and state["layout"] != self.layout():
            raise ConfigError(
                f"it is in the middle of a pass over the {self.name}, which was "
                f"{state['layout']} and is now {self.layout()}"
            )
        self.close()
        self.epoch, self.position = state["epoch"], state["position"]
        if state["layout"] == self.layout():
            self.left_out = set(state.get("left_out", ()))

    def raise_for(self, index: int, error: str) -> NoReturn:
        """Read a sample that has raised elsewhere, so that the error comes with its traceback."""
        self.has_failed = True
        self.data[index]
        raise RuntimeError(f"Sample {index} could not be read, though it can now. {error}")

    def indices_of(self, number: int) -> Sequence[int] | None:
        """Return the sample indices of the batch that is `number` past `position`, or None.

        It is used after a crash, for a batch that came without its indices.
        """
        return None

    @abstractmethod
    def failed_read(self) -> FailedRead | None:
        """Return the samples of the batch whose reading raised, or None if they are unknown."""

    @abstractmethod
    def _rest_of_epoch(self) -> Generator[BatchRecord]:
        """Yield this epoch's batches from `position` on."""

    @abstractmethod
    def advance(self, batches: Sequence[BatchRecord]) -> None:
        """Move `position` past batches that are done with."""

    @abstractmethod
    def count_batches(self, position: int = 0) -> int | None:
        """Return how many batches a pass has from `position` on, or None if that is unknown."""

    @abstractmethod
    def certain_batches(self) -> int:
        """Return how many more batches this pass is sure to have."""

    @property
    @abstractmethod
    def batches_done(self) -> int:
        """The number of batches that this rank has used in this pass."""

    @abstractmethod
    def layout(self) -> str:
        """Describe the data that `position` refers to, as in "1000 samples".

        Checkpoints store and compare this text, so its wording must not change.
        """

    @abstractmethod
    def caveats(self) -> list[str]:
        """Return the reasons why a resumed run might not get exactly the same batches."""


def set_epoch(epoch: int, *holders: object) -> None:
    for holder in holders:
        if hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)
        elif isinstance(holder, Subset):
            set_epoch(epoch, holder.dataset)
        elif isinstance(holder, ConcatDataset):
            set_epoch(epoch, *holder.datasets)


def generator_caveats(dataset: object) -> list[str]:
    if _holds_generator(dataset, depth=6):
        return ["it holds a random generator of its own, which is not saved"]
    return []


def _holds_generator(value: Any, depth: int) -> bool:
    kinds = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
    if isinstance(value, kinds):
        return True
    if depth == 0 or isinstance(value, type | type(np)):
        return False
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    # A long collection is samples, not transforms.
    return any(_holds_generator(part, depth - 1) for part in islice(value, 32))
