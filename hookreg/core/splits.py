"""A run's sets of data, and which of them is evaluated when."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

ROLES = ("train", "val", "test")


@dataclass(frozen=True)
class Batching:
    """How a dataset's samples become batches."""

    batch_size: int
    collate: Callable[[Any], Any] | None = None
    sampler: Any = None
    transform: Callable[[Any], Any] | None = None  # of a batch, on the device


def named_sets(data: Any, role: str) -> dict[str, Any]:
    """A mapping from text holds several sets. Any other may be a dataset."""
    if isinstance(data, Mapping) and data and all(isinstance(key, str) for key in data):
        return dict(data)
    return {} if data is None else {role: data}


def data_name(split: str) -> str:
    """As a message calls it."""
    words = {"train": "training data", "val": "validation data", "test": "test data"}
    return words.get(split, f"set {split}")


@dataclass
class Splits:
    train: Any = None
    val: Any = None  # data, or a mapping from name to data. So is `test`
    test: Any = None
    extra: dict[str, Any] = field(default_factory=dict)
    batching: dict[str, Batching] = field(default_factory=dict)  # by role, or an extra set's name
    has_training_data: bool = True  # or the test data stands in for it, in a run that only tests
    # For each meter that is not for all: the roles and the names of the sets that it is for.
    meters: dict[str, Sequence[str]] = field(default_factory=dict)

    @property
    def evaluated(self) -> dict[str, Any]:
        return named_sets(self.val, "val") | named_sets(self.test, "test") | self.extra

    @property
    def by_name(self) -> dict[str, Any]:
        return ({} if self.train is None else {"train": self.train}) | self.evaluated

    @property
    def periodic(self) -> list[str]:
        """Those that are evaluated in turn, between train phases."""
        return [*(named_sets(self.val, "val") or named_sets(self.test, "test")), *self.extra]

    @property
    def final(self) -> list[str]:
        """Those that are kept for the end."""
        return [] if self.val is None else list(named_sets(self.test, "test"))

    @property
    def deciding(self) -> str:
        """The one that early stopping, the best checkpoint and plateau schedulers follow."""
        return "train" if self.val is None and self.test is None else self.periodic[0]

    def role(self, split: str) -> str:
        """An extra set is its own."""
        if split in named_sets(self.val, "val"):
            return "val"
        return "test" if split in named_sets(self.test, "test") else split

    @property
    def reported(self) -> str:
        """The one whose metrics are the run's result."""
        return next(iter(self.final), self.deciding)

    def batching_of(self, split: str) -> Batching:
        return self.batching[self.role(split)]

    def covers(self, splits: Sequence[str] | None, split: str) -> bool:
        """None covers all. An extra set goes with the validation data, or else the test data."""
        role = self.role(split)
        if split in self.extra:
            role = "test" if self.val is None else "val"
        return splits is None or split in splits or role in splits
