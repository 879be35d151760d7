"""The base class of the detectors of silent faults: when they look, and how they warn."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from hookreg._internal.lines import at, is_users
from hookreg.core.hook import Hook, Stage
from hookreg.core.incident import Incident, is_cause
from hookreg.core.task import Task

# Incidents, each after its place: a key, such as a layer or a line, for which it is reported once.
Found = Iterator[tuple[str, Incident]]
Fault = tuple[str, str | None, str]  # the arguments of `finding`: what is wrong, its line, the fix


def next_sample(iteration: int) -> int:
    """Round an iteration up to one of 0, 1, 2, 4, 8 and so on, and past 1024 to its multiples."""
    if iteration > 1024:
        return iteration + -iteration % 1024
    return iteration and 1 << (iteration - 1).bit_length()


class Detector(Hook):
    """A hook that only reads the step's records, looks at ever fewer steps, and warns once.

    It gets the events of the steps that `next_look` asks for, and of each phase's first step.
    """

    stage = Stage.CHECK
    primary_only = True  # so that a job says each thing once
    only_reads = follows_one_loss = True
    first_look: float = 0  # an iteration, or infinity for a detector that needs no step

    def __init__(self) -> None:
        self.reported: set[tuple[str, str]] = set()  # kinds and places

    def next_look(self, task: Task) -> float:
        """Return the next iteration to look at, which may be the present one."""
        if self.first_look == math.inf:
            return math.inf
        return next_sample(max(task.iteration, int(self.first_look)))

    def is_due(self, task: Task) -> bool:
        """Return whether this is a training step that the detector has asked to look at."""
        return task.train and self.next_look(task) == task.iteration

    def on_step(self, task: Task) -> None:
        if not task.accumulating:
            until = self.next_look(task) if task.train else math.inf
            if until > task.iteration:
                task.services.pause(self, until)

    def warn(self, task: Task, place: str, incident: Incident) -> None:
        """Report an incident, unless one of its kind has been reported for this place."""
        if (incident.kind, place) not in self.reported:
            self.reported.add((incident.kind, place))
            if task.rank == 0:
                task.report(incident)

    def warn_of_script(self, task: Task, place: str, incident: Incident) -> None:
        """Warn as `warn` does, unless the run of another of the script's optimizers has."""
        reported = task.run_state.script.reported
        if (incident.kind, place) not in reported:
            reported.add((incident.kind, place))
            self.warn(task, place, incident)

    def state_dict(self) -> dict[str, Any]:
        return {"reported": sorted(self.reported)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Keep the current findings too, so that a rollback does not repeat their warnings.
        self.reported.update((kind, place) for kind, place in state["reported"])


def finding(kind: str, what: str, line: str | None, fix: str, **fields: Any) -> Incident:
    """Return a warning that says what is wrong, quotes the line of code, and gives the fix."""
    line = line if line and is_users(line) else None  # a library's line shows nothing to change
    details = {"line": line} if line else {}
    message = "\n".join([what, *([at(line)] if line else []), fix])
    return Incident(kind, message, details=details, **fields)


def findings(task: Task) -> set[tuple[str, str]]:
    """Return the kind and place of all that this rank's detectors have found, even if silenced."""
    detectors = (hook for hook in task.services.hooks() if isinstance(hook, Detector))
    return {x for detector in detectors for x in detector.reported} | task.run_state.script.reported


def has_cause(task: Task) -> bool:
    """Return whether a detector has found a fault that explains a run that does not learn."""
    return any(is_cause(kind) for kind, _ in findings(task))


def is_named(task: Task, incident: Incident) -> bool:
    """Return whether a detector has already reported every attribute that the incident blames."""
    blamed = {(incident.kind, name) for name in incident.details.get("attributes", ())}
    return bool(blamed) and blamed <= findings(task)
