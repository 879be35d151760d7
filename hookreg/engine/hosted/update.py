"""The guarded update for batches that come one by one, and for a model under the host's own DDP."""

from __future__ import annotations

from torch import Tensor

from hookreg.core.batch import LastBatch
from hookreg.core.errors import ConfigError
from hookreg.engine.dispatch import Dispatcher
from hookreg.engine.incidents import IncidentDesk
from hookreg.engine.ranks.agreement import Agreement, Meeting, Report
from hookreg.engine.ranks.replicas import backward_nothing
from hookreg.engine.update import GuardedUpdate


class HostedUpdate(GuardedUpdate):
    """A step's weight is not known until its end. So it is guessed, and then corrected."""

    def __init__(self, hooks: Dispatcher, incidents: IncidentDesk, agreement: Agreement) -> None:
        super().__init__(hooks, incidents, agreement, replicas=None)
        if self._needs_closure:
            name = type(self.task.optimizer).__name__
            raise ConfigError(f"{name} needs a closure, which only hookreg.run can give it.")
        self.expected_weight = 0.0  # of one rank, and the same on all

    def begin(self) -> None:
        self._follow_optimizer()
        self.clear_gradients()
        self.task.loss_over_ranks = None
        self._note_learning_rate()

    def expect(self, batch: LastBatch, batches: int) -> None:
        """With even batches the guess is exact, and the gradients are a plain loop's to the bit."""
        if self.task.world_size == 1 or not self.expected_weight:
            self.expected_weight = max(self.agreement.job.gather(batch.weight * batches)) or 1.0

    def backward(self, loss: Tensor, batch: LastBatch, divided_by: int = 1) -> None:
        task = self.task
        task.sections.enter("backward")
        if task.world_size > 1 and not batch.weight:
            backward_nothing(loss, [p for _, p in task.trained_parameters if p.requires_grad])
        elif batch.weight:  # vetoed or not: other ranks, or the host's own hooks, expect gradients
            task.scaled(loss, batch.weight * divided_by, self.expected_weight).backward()
        task.measured_norms = None

    def _weigh(self) -> float:
        task, expected = self.task, self.expected_weight
        batches = task.step_batches
        self._weight = sum(batch.weight for batch in batches)
        if task.world_size > 1:
            own = Report(len(batches), self._weight, self._weight and task.step_loss * self._weight)
            reports = self.agreement.post(Meeting.WITH_GRADIENTS, own)()
            if total := sum(report.weight for report in reports):
                task.loss_over_ranks = sum(report.loss_sum for report in reports) / total
                self.expected_weight = total / task.world_size
            self._weight = total / task.world_size  # DDP has taken the mean over the ranks
        return expected / self._weight if self._weight else 1.0
