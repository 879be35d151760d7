"""Recording incidents, and holding their actions until the engine can take them."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from hookreg.core.errors import TrainingAborted
from hookreg.core.incident import ACTIONS, Incident
from hookreg.core.jsonl import append_line
from hookreg.core.log import log
from hookreg.core.task import Task
from hookreg.engine.checkpoints.files import CheckpointFolder
from hookreg.engine.dispatch import Dispatcher


class RollbackRequested(Exception):
    """Leaves the phase, for the loop to take the run up again from a checkpoint."""

    def __init__(self, incident: Incident) -> None:
        self.incident = incident


@dataclass
class Objections:
    """What one rank has to tell the others."""

    incidents: list[Incident] = field(default_factory=list)
    skip: bool = False
    state_is_suspect: bool = False  # a stop that came after an update


class IncidentDesk:
    """With one rank, an incident is taken at once. With more, at their next meeting."""

    def __init__(self, hooks: Dispatcher, *, can_roll_back: bool = True) -> None:
        self.can_roll_back = can_roll_back
        self.hooks = hooks
        self.task = hooks.task
        self.step_is_open = False
        self.state_is_suspect = False
        self.objections = 0  # to the open step
        self.pending: Incident | None = None
        self._outbox = Objections()

    def report(self, incident: Incident) -> None:
        incident = self._feasible(incident.placed(self.task))
        self.objections += incident.action != "warn" and self.step_is_open
        self._outbox.state_is_suspect |= incident.action == "stop" and not self.step_is_open
        self._outbox.incidents.append(incident)
        if self.task.world_size == 1:
            self.deliver([self.hand_over()])

    def _feasible(self, incident: Incident) -> Incident:
        task = self.task
        if incident.action == "skip" and not self.step_is_open:
            incident.action = "warn"
            incident.message += "\nNothing was skipped: a skip must be asked for before the update."
        if incident.action == "rollback" and not self.can_roll_back:
            incident.action = "stop"
            incident.message += "\nOnly hookreg's own loop can roll back."
        if incident.action == "rollback" and not (self.step_is_open and task.train):
            incident.action = "stop"
            incident.message += "\nA rollback must be asked for in training, before the update."
        if incident.action == "rollback" and not CheckpointFolder(task.checkpoint_folder).paths():
            incident.action = "stop"
            incident.message += "\nThere is no checkpoint to go back to."
        return incident

    def skip_step(self) -> None:
        self.objections += self.step_is_open
        self._outbox.skip |= self.step_is_open and self.task.train and self.task.world_size > 1

    def hand_over(self) -> Objections:
        outbox, self._outbox = self._outbox, Objections()
        return outbox

    def deliver(self, ranks: Sequence[Objections]) -> None:
        self.state_is_suspect |= any(rank.state_is_suspect for rank in ranks)
        self.objections += any(rank.skip for rank in ranks) and self.step_is_open
        self.accept(_distinct([rank.incidents for rank in ranks]))

    def accept(self, incidents: Sequence[Incident]) -> None:
        """Incidents that every rank has."""
        for incident in incidents:
            # A skip in a test phase was for one rank's batch, which is past.
            is_current = incident.action == "stop" or self.step_is_open
            if is_current and _gravity(incident) > _gravity(self.pending):
                self.pending = incident
            self.record(incident, write=self.task.rank == 0)
            self.hooks.fire("on_incident", incident)

    def record(self, incident: Incident, *, write: bool = True) -> None:
        log.log(logging.ERROR if incident.action == "stop" else logging.WARNING, "%s", incident)
        if write:
            write_incident(self.task, incident)

    def record_undelivered(self) -> None:
        """After a failure, when there will be no next meeting."""
        for incident in self.hand_over().incidents:
            with suppress(OSError):
                self.record(incident)

    @property
    def holds_a_stop(self) -> bool:
        return any(incident.action == "stop" for incident in self._outbox.incidents)

    def vetoed(self) -> bool:
        return self.objections > 0 or self.pending is not None

    def raise_if_stopped(self) -> None:
        if self.pending is not None and self.pending.action == "stop":
            raise TrainingAborted(self.pending)

    def close_step(self) -> bool:
        """End the time for objections. True if the step stands."""
        self.raise_if_stopped()
        pending, stands = self.pending, not self.vetoed()
        self.reset()
        if pending is not None and pending.action == "rollback":
            raise RollbackRequested(pending)
        return stands

    def reset(self) -> None:
        self.pending, self.objections, self.step_is_open = None, 0, False


def write_incident(task: Task, incident: Incident) -> None:
    append_line(task.checkpoint_folder / "incidents.jsonl", incident.record(), durable=True)


def _distinct(by_rank: Sequence[Sequence[Incident]]) -> list[Incident]:
    """What several ranks saw alike, once; and no echo of a fault that another has explained."""
    first_seen_by: dict[object, int] = {}
    incidents = [
        x
        for rank, own in enumerate(by_rank)
        for x in own
        if first_seen_by.setdefault((x.kind, x.message, x.iteration), rank) == rank
    ]
    explained = [incident for incident in incidents if not incident.details.get("unexplained")]
    return explained if any(incident.action != "warn" for incident in explained) else incidents


def _gravity(incident: Incident | None) -> int:
    return 0 if incident is None else ACTIONS.index(incident.action)
