"""The counters of a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hookreg.core.records import COUNTERS, POSITION_FIELDS


@dataclass(slots=True)
class Progress:
    """Counts a run's phases, epochs, iterations, updates and batches."""

    train: bool = True
    in_phase: bool = False
    evaluated: str = "test"  # the split of the latest test phase
    phase_idx: int = -1
    train_phase_idx: int = -1
    epoch: int = 0
    iteration: int = 0
    updates: int = 0
    batches: int = 0  # in this phase, on this rank
    max_iteration: int | None = None
    rollbacks: int = 0
    passed_over: set[int] = field(default_factory=set)  # iterations that a rollback has ruled out
    is_restored: bool = False

    @property
    def is_new_run(self) -> bool:
        """Whether the run has neither begun a phase nor been restored from a checkpoint.

        The counters alone do not tell, because a checkpoint may be from before the first phase.
        """
        return self.phase_idx < 0 and not self.is_restored

    @property
    def phase(self) -> str:
        return "train" if self.train else "test"

    @property
    def split(self) -> str:
        return "train" if self.train else self.evaluated

    @property
    def position(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in POSITION_FIELDS}

    @property
    def step_name(self) -> str:
        """The step's name for use in file names.

        A set's name is the user's text, so the index of its phase stands in for it.
        """
        if self.train:
            return str(self.iteration)
        where = self.split if self.split in ("val", "test") else f"phase{self.phase_idx}-batch"
        return f"{self.iteration}-{where}{self.batches}"

    def begin_phase(self, split: str, epoch: int) -> None:
        self.train, self.in_phase, self.batches = split == "train", True, 0
        self.phase_idx += 1
        if self.train:
            self.train_phase_idx += 1
            self.epoch = epoch
        else:
            self.evaluated = split

    def end_phase(self, batches: int) -> None:
        self.in_phase, self.batches = False, batches

    def end_step(self, *, updated: bool) -> None:
        self.iteration += self.train
        self.updates += updated

    def pass_over(self, batches: int) -> None:
        self.iteration += 1
        self.batches += batches

    def roll_back(self, bad_iterations: range) -> None:
        self.rollbacks += 1
        self.passed_over.update(bad_iterations)

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self, name) for name in ("train", *COUNTERS, "rollbacks")}
        return counters | {"evaluated": self.evaluated, "passed_over": sorted(self.passed_over)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore whichever counters `state` holds. Rollbacks are never undone."""
        self.is_restored = True
        for name in state.keys() & {"train", "evaluated", *COUNTERS}:
            setattr(self, name, state[name])
        self.rollbacks = max(self.rollbacks, state.get("rollbacks", 0))
        self.passed_over.update(state.get("passed_over", ()))
