"""The guarded update: the only code that steps the optimizer."""

from __future__ import annotations

import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hookreg.components.direct_sgd import stepper
from hookreg.core.batch import LastBatch
from hookreg.core.buffers import BufferSnapshot
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook, handles
from hookreg.core.sections import OTHER
from hookreg.engine.dispatch import Dispatcher
from hookreg.engine.incidents import IncidentDesk
from hookreg.engine.ranks.agreement import Agreement, Meeting
from hookreg.engine.ranks.replicas import Replicas
from hookreg.engine.ranks.sharing import LoaderLost


class GuardedUpdate:
    """`begin`, then `backward` for each batch, then `settle` and, if the step stands, `apply`."""

    def __init__(
        self,
        hooks: Dispatcher,
        incidents: IncidentDesk,
        agreement: Agreement,
        replicas: Replicas | None,
    ) -> None:
        self.task = task = hooks.task
        self.hooks = hooks
        self.incidents = incidents
        self.agreement = agreement
        self.replicas = replicas
        closure = inspect.signature(task.optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        if self._needs_closure and self.replicas:
            raise ConfigError(f"{type(task.optimizer).__name__} needs a closure, and so one rank.")
        local = [hook for hook in hooks.plan if hook.rank_local and handles(hook, "on_backward")]
        self._last_local_hook = local[-1] if local else None
        self._is_alone = task.world_size == 1
        self._weight = 0.0
        self._objections_seen = 0
        self.survey()

    def survey(self) -> None:
        """List parameters and buffers. Between phases, a hook may have changed the model."""
        self._groups = -1
        self._follow_optimizer()
        self.buffers = BufferSnapshot(self.task.base_model, self.task.loss)

    def _follow_optimizer(self) -> None:
        """A group that is added to it may hold parameters from outside the model."""
        if (groups := len(self.task.optimizer.param_groups)) != self._groups:
            self._groups = groups
            self.task.list_parameters()
            self._step_optimizer = stepper(self.task.optimizer)

    def begin(self) -> None:
        task = self.task
        self._follow_optimizer()
        if self.replicas:
            self.replicas.wrap()
        self.buffers.take()
        self.clear_gradients()
        self._weight = sum(batch.weight for batch in task.step_batches)
        task.loss_over_ranks = None
        if task.lr_factor is not None:
            factor = task.lr_factor(task)
            for group in task.optimizer.param_groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
        self._note_learning_rate()

    def _note_learning_rate(self) -> None:
        task = self.task
        rate = task.optimizer.param_groups[0].get("lr")
        task.step_lr = None if rate is None else float(rate)

    def clear_gradients(self) -> None:
        for _, parameter in self.task.trained_parameters:
            parameter.grad = None

    def backward(self, loss: Tensor, batch: LastBatch) -> None:
        self.task.sections.enter("backward")
        if self.replicas:
            self.replicas.backward(loss, batch)
        # A batch of no weight has the mean of nothing as its loss.
        elif batch.weight and not self.incidents.vetoed():
            self.task.scaled(loss, batch.weight, self._weight).backward()
        self.task.measured_norms = None

    def stand_by(self) -> None:
        """For a rank that has no batch for a step that the others have begun."""
        assert self.replicas is not None
        self.replicas.wrap()
        self.clear_gradients()
        self.replicas.stand_by()
        self.replicas.finish()

    def settle(self) -> bool:
        """Let the hooks see the gradients. True if none of them, on any rank, objects."""
        correction = self._weigh()
        if self._weight and not self.incidents.vetoed():
            self.unscale(correction)
            self.task.sections.enter(OTHER)
            self._objections_seen = 0
            self.hooks.fire("on_backward", is_last=self._ends_objections)
        return self.incidents.close_step() and self._weight > 0

    def _weigh(self) -> float:
        """Learn the step's whole weight. Returns the factor that makes its gradients a mean."""
        if (replicas := self.replicas) is None:
            return 1.0
        task, reports = self.task, replicas.finish()
        if any(letter.lost_its_loader for letter in self.agreement.mail):
            raise LoaderLost
        task.batches_by_rank = [report.batches_so_far for report in reports]
        replicas.share_buffers(max(range(len(reports)), key=lambda rank: reports[rank].batches))
        self._weight = sum(report.weight for report in reports)
        if not self._weight:
            return 1.0
        task.loss_over_ranks = sum(report.loss_sum for report in reports) / self._weight
        if not self.incidents.vetoed():
            self.incidents.accept([x.placed(task) for x in replicas.settle_unused(reports)])
        correction, replicas.expected_weight = replicas.expected_weight / self._weight, self._weight
        return correction

    def _ends_objections(self, hook: Hook) -> bool:
        """Most hooks see the same on all ranks, and object on all. Only the rest cost a wait."""
        incidents = self.incidents
        if self._is_alone:
            return incidents.vetoed()
        has_objected = incidents.objections > self._objections_seen
        self._objections_seen = incidents.objections
        if (has_objected and not hook.rank_local) or hook is self._last_local_hook:
            self.agreement.meet(Meeting.AFTER_BACKWARD)
            return incidents.vetoed()
        return False

    def unscale(self, correction: float = 1.0) -> None:
        task = self.task
        factor = correction / (task.loss_scale or 1.0)
        if factor != 1:
            gradients = [p.grad for _, p in task.trained_parameters if p.grad is not None]
            if gradients:
                torch._foreach_mul_(gradients, factor)

    def undo(self) -> None:
        self.buffers.restore()
        self.clear_gradients()

    def apply(self, reevaluate: Callable[[], float] | None = None) -> None:
        task = self.task
        task.sections.enter("optimizer")
        if self._needs_closure and reevaluate is not None:
            # The first value that such an optimizer asks for is the one that the hooks have seen.
            known = [task.step_loss]
            task.optimizer.step(lambda: known.pop() if known else reevaluate())
        else:
            self._step_optimizer()
        self.hooks.fire("on_update")
        if task.scheduler is not None and not isinstance(task.scheduler, ReduceLROnPlateau):
            task.scheduler.step()
        task.updates += 1
        task.sections.enter(OTHER)
