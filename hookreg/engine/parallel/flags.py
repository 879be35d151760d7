"""What ranks tell each other when they synchronise.

Each sends seven numbers: the sync point, whether it has any flag set, and its `Load`. Only if one has
a flag set is there a second round, which carries the flags.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from hookreg.core.incident import Incident


class SyncPoint(enum.IntEnum):
    BETWEEN_STEPS = enum.auto()
    BEFORE_STEP = enum.auto()
    WITH_GRADIENTS = enum.auto()
    AFTER_BACKWARD = enum.auto()


@dataclass
class Flags:
    incidents: list[Incident] = field(default_factory=list)
    skip: bool = False
    save: bool = False
    stop_reason: str | None = None
    signal: int | None = None
    state_is_suspect: bool = False  # a stop was asked for after an update
    unused: tuple[str, ...] = ()  # parameters that got no gradient here
    loader_failed: bool = False


class Load(NamedTuple):
    """One rank's part of a step."""

    batches: float = 0
    weight: float = 0
    loss_sum: float = 0
    batches_before: float = 0  # in this epoch
    busy_seconds: float = 0

    @property
    def batches_so_far(self) -> int:
        return int(self.batches_before + self.batches)


class Exchange(NamedTuple):
    """Both are by rank. `flags` may be empty if none was set."""

    loads: list[Load]
    flags: list[Flags]


class OutOfStep(RuntimeError):
    """The ranks have come to different sync points."""


class LoaderFailed(Exception):
    """A signal has killed some rank's loader workers, so this step cannot be run."""
