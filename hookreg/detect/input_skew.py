"""Warns when a rank has been out of data for long, and so does no useful work."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import NonNegativeInt

from hookreg.core.hook import MANY_RANKS, Hook, Stage
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.registry import register_hook
from hookreg.core.task import Task

define_kind(
    "input_skew",
    Topic.RANKS,
    "One rank ran out of data long before the others",
    "Split the data evenly",
    why="The other ranks then train with a smaller batch, or wait",
    example="files[rank::world_size]  # of very different sizes",
)


@register_hook("input_skew")
class InputSkew(Hook):
    """Warns when one rank has run out of data many batches before another.

    Config:
        threshold: Report a rank that has been out of data for more batches than this.
    """

    stage = Stage.CHECK
    primary_only = only_reads = True
    needs = ("batches_by_rank",)
    config_switch = MANY_RANKS
    config_keys: ClassVar[Mapping[str, str]] = {"threshold": "DDP.skew_threshold"}

    def __init__(self, threshold: NonNegativeInt = 1000) -> None:
        self.threshold = threshold
        self.reported = False

    def on_step(self, task: Task) -> None:
        counts = task.batches_by_rank
        if self.reported or not counts or max(counts) - min(counts) <= self.threshold:
            return
        self.reported = True
        rank = counts.index(min(counts))
        message = (
            f"rank {rank} ran out of data after {min(counts)} batches, and another is at "
            f"{max(counts)} (DDP.skew_threshold={self.threshold}).\n"
            "Training stays right, but that rank does no useful work. Share the data out evenly."
        )
        task.report(Incident("input_skew", message, rank=rank, details={"batches": counts}))

    def state_dict(self) -> dict[str, Any]:
        return {"reported": self.reported}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reported = state["reported"]
