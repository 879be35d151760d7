"""How ranks come to act at the same step.

At a meeting each rank sends six numbers. Only if one of them has more to say (an incident, a
request, a signal) is there a second round, in which all read everyone's mail. In training, the one
meeting of a step travels beside its last gradients, and so costs no wait of its own.
"""

from __future__ import annotations

import enum
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from hookreg.core.collectives import GroupCollectives
from hookreg.core.errors import TrainingAborted
from hookreg.core.incident import Incident
from hookreg.core.task import Task
from hookreg.engine.incidents import IncidentDesk, Objections
from hookreg.engine.ranks.job import Job
from hookreg.engine.signals import SignalWatch


class Meeting(enum.IntEnum):
    BETWEEN_STEPS = enum.auto()
    BEFORE_STEP = enum.auto()
    WITH_GRADIENTS = enum.auto()
    AFTER_BACKWARD = enum.auto()


class Report(NamedTuple):
    """One rank's part in a step."""

    batches: float = 0
    weight: float = 0
    loss_sum: float = 0
    batches_before: float = 0  # in this pass

    @property
    def batches_so_far(self) -> int:
        return int(self.batches_before + self.batches)


@dataclass
class Mail:
    objections: Objections = field(default_factory=Objections)
    stop_reason: str | None = None
    save: bool = False
    signal: int | None = None
    unused: tuple[str, ...] = ()
    lost_its_loader: bool = False


class Agreement:
    """Its attributes change only at meetings, and so are the same on all ranks."""

    def __init__(self, task: Task, job: Job, incidents: IncidentDesk, signals: SignalWatch) -> None:
        self.task = task
        self.job = job
        self.incidents = incidents
        self.signals = signals
        self.stop_reason: str | None = None
        self.save = False
        self.signal: signal.Signals | None = None
        self.mail: list[Mail] = []  # of the latest meeting, by rank; empty if nobody had any

    def has_news(self) -> bool:
        """Whether a lone rank has anything to tell itself. Its incidents need no meeting."""
        task = self.task
        return (
            task.checkpoint_requested or task.stop_reason is not None or bool(self.signals.received)
        )

    def meet(self, meeting: Meeting = Meeting.BETWEEN_STEPS) -> None:
        self.post(meeting, Report())()

    def post(
        self, meeting: Meeting, report: Report, mail: Mail | None = None
    ) -> Callable[[], list[Report]]:
        """Send this rank's part. The result waits for the others'."""
        task, own = self.task, mail or Mail()
        own.objections = self.incidents.hand_over()
        own.save, task.checkpoint_requested = task.checkpoint_requested, False
        own.stop_reason = task.stop_reason if self.stop_reason is None else None
        own.signal = self.signals.received if self.signal is None else None
        if not isinstance(control := self.job.control, GroupCollectives):
            return lambda: self._deliver([own], [report])

        sent = torch.tensor([meeting, own != _NO_MAIL, *report], dtype=torch.float64)
        received = [torch.empty_like(sent) for _ in range(control.world_size)]
        work = dist.all_gather(received, sent, control.group, async_op=True)

        def collect() -> list[Report]:
            work.wait()
            rows = [row.tolist() for row in received]
            if any(row[0] != meeting for row in rows):
                raise self._out_of_step(meeting, own)
            mail = self.job.gather(own) if any(row[1] for row in rows) else []
            reports = self._deliver(mail, [Report(*row[2:]) for row in rows])
            if any(letter.objections.incidents for letter in mail):
                self.meet()  # a hook may have answered one, in on_incident, on its rank alone
                self.mail = mail
            return reports

        return collect

    def _deliver(self, mail: list[Mail], reports: list[Report]) -> list[Report]:
        self.mail = mail
        for letter in mail:
            self.save |= letter.save
            if self.stop_reason is None:
                self.stop_reason = letter.stop_reason
            if self.signal is None and letter.signal is not None:
                self.signal = signal.Signals(letter.signal)
        if mail and self.job.world_size > 1:
            self.incidents.deliver([letter.objections for letter in mail])
        return reports

    def _out_of_step(self, meeting: Meeting, own: Mail) -> Exception:
        if meeting is not Meeting.AFTER_BACKWARD:
            return RuntimeError(
                "The ranks are out of step: another has objected to an update alone."
            )
        asked = "".join(f"\nIt reported {x.kind}: {x.message}" for x in own.objections.incidents)
        incident = Incident(
            "rank_divergence",
            "a hook objected in on_backward on this rank alone, and the others have updated."
            f"{asked}\nA hook that decides there on one rank's data must set rank_local = True.",
            "stop",
        ).placed(self.task)
        self.incidents.record(incident)
        return TrainingAborted(incident)


_NO_MAIL = Mail()
