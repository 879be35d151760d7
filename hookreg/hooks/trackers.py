"""What the hooks for TensorBoard, W&B and MLflow have in common."""

from __future__ import annotations

import abc
import uuid
from collections.abc import Mapping
from typing import Any

from hookreg.core.hook import Hook, Stage
from hookreg.core.records import POSITION_FIELDS
from hookreg.core.task import Task
from hookreg.runs.folder.location import fork_of

_NOT_RESULTS = {*POSITION_FIELDS, "test_only"}


class Tracker(Hook, abc.ABC):
    """The base class of hooks that chart the logged numbers against the iteration."""

    # A tracker gets the last line before it closes, and flushes before a checkpoint is written.
    stage = Stage.SAVE
    after = ("metrics",)
    before = ("checkpoint",)
    primary_only = True

    def on_log(self, task: Task, values: Mapping[str, Any]) -> None:
        if task.in_phase and not task.train:  # an evaluation's steps all have the same iteration
            return
        numbers = {
            name: value
            for name, value in values.items()
            if isinstance(value, int | float) and name not in _NOT_RESULTS
        }
        self.write_scalars(task, None if task.in_phase else values.get("split"), numbers)

    @abc.abstractmethod
    def write_scalars(self, task: Task, split: str | None, numbers: Mapping[str, float]) -> None:
        """Write the results of a phase on `split`, or a step's numbers if `split` is None."""


class RemoteTracker(Tracker):
    """The base class of trackers that keep a run on a server, under an id that a resume keeps."""

    def __init__(self) -> None:
        self.run_id = uuid.uuid4().hex[:12]
        self.incidents = 0

    def on_start(self, task: Task) -> None:
        # A fork has the state of the run that it left, and must not write into that run's charts.
        self.run_id = fork_of(task.checkpoint_folder).get("id", self.run_id)

    def write_scalars(self, task: Task, split: str | None, numbers: Mapping[str, float]) -> None:
        self.send(task, {f"{split or 'step'}/{name}": x for name, x in numbers.items()})

    def count_incident(self, task: Task, kind: str) -> None:
        self.incidents += 1
        self.send(task, {"incidents/count": self.incidents, f"incidents/{kind}": 1})

    @abc.abstractmethod
    def send(self, task: Task, values: Mapping[str, Any]) -> None:
        """Send values to the server, under their full names, for this iteration."""

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id, "incidents": self.incidents}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id, self.incidents = state["run_id"], state["incidents"]
