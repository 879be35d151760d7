"""The model's replicas: reducing their gradients with DistributedDataParallel, and never hanging.

DDP waits for every parameter's gradient on every rank. So a rank that has none for some (they are
unused, or it had no batch) finishes the reduction with zeros, and says so in the step's meeting.
"""

# No postponed annotations here: DDP checks those of its communication hook.
import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hookreg.core.batch import LastBatch
from hookreg.core.buffers import buffer_slots
from hookreg.core.errors import some
from hookreg.core.incident import Incident
from hookreg.core.task import Task
from hookreg.engine.ranks.agreement import Agreement, Mail, Meeting, Report


class Replicas:
    def __init__(self, task: Task, agreement: Agreement) -> None:
        self.task = task
        self.agreement = agreement
        self.group = agreement.job.gradient_group
        # Losses are divided by this before the true total is known, and corrected afterwards.
        self.expected_weight = 1.0
        self.batches_before = 0
        self.is_reducing = False
        self._given = task.model
        self._wrapping = ExitStack()
        self._trainable: list[nn.Parameter] = []
        self._is_wrapped = False
        self._mail = Mail()
        self._collect: Callable[[], list[Report]] | None = None

    def wrap(self) -> None:
        """DDP's parameters are fixed, so it is built anew when a hook freezes or thaws any."""
        task = self.task
        trainable = [p for _, p in task.trained_parameters if p.requires_grad]
        if (
            self._is_wrapped
            and len(trainable) == len(self._trainable)
            and all(map(operator.is_, trainable, self._trainable))
        ):
            return
        self.unwrap()
        model = (
            self._given.module if isinstance(self._given, DistributedDataParallel) else self._given
        )
        self._trainable, self._is_wrapped = trainable, True
        self._inside = [p for p in model.parameters() if p.requires_grad]
        inside = set(self._inside)
        self._outside = [p for p in trainable if p not in inside]  # such as the loss's
        for parameter in self._outside:
            dist.broadcast(parameter.data, 0, self.group)
        self._buffer_slots = [(owner, key) for _, owner, key in buffer_slots(task.base_model)]
        self.share_buffers(0)
        if not self._inside:
            return
        task.model = self._ddp = DistributedDataParallel(
            model, process_group=self.group, gradient_as_bucket_view=True
        )
        self._ddp.require_forward_param_sync = False  # buffers are shared after each step instead
        self._wrapping.callback(self._ddp._remove_autograd_hooks)
        # `backward` arms the reduction itself, whichever way the task has called the model.
        self._wrapping.enter_context(self._ddp.no_sync())
        self._ddp.register_comm_hook(None, self._reduce_bucket)
        self._settle_buckets()

    def unwrap(self) -> None:
        self._wrapping.close()
        self.task.model = self._given

    def _settle_buckets(self) -> None:
        """DDP lays its buckets out anew after its first step, which changes the order of the sums.

        Doing that now, the same way each time, keeps a resumed run bit-identical on three ranks.
        """
        self._collect = list  # no meeting goes with these gradients
        self._ddp.reducer.prepare_for_backward([])
        self._backward_zeros(self._inside)
        self._ddp.reducer._rebuild_buckets()
        self._collect = None
        for parameter in self._inside:
            parameter.grad = None

    def _reduce_bucket(
        self, _state: object, bucket: dist.GradBucket
    ) -> torch.futures.Future[Tensor]:
        work = dist.all_reduce(bucket.buffer(), group=self.group, async_op=True)
        if bucket.is_last() and self._collect is None:
            self._post()
        reduced: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        return reduced

    def _post(self) -> None:
        real = [batch for batch in self.task.step_batches if not batch.is_filler]
        weight = sum(batch.weight for batch in real)
        loss_sum = weight and self.task.step_loss * weight
        report = Report(len(real), weight, loss_sum, self.batches_before)
        self._collect = self.agreement.post(Meeting.WITH_GRADIENTS, report, self._mail)
        self.is_reducing = True

    def backward(self, loss: Tensor, batch: LastBatch) -> None:
        """Every rank runs it, vetoed or not: a loss may have collectives in its backward."""
        batches = self.task.step_batches
        if batch is batches[0]:
            self._mail = Mail()
        is_last = batch is batches[-1]
        accumulated = self._inside if is_last and len(batches) > 1 else ()
        earlier = {p: (p.grad, p.grad._version) for p in accumulated if p.grad is not None}
        if is_last and self._inside:
            self._ddp.reducer.prepare_for_backward([])
        if loss.requires_grad and batch.weight:
            self.task.scaled(loss, batch.weight, self.expected_weight).backward()
        elif loss.requires_grad:
            backward_nothing(loss, self._trainable)
        if not batch.is_filler and self._collect is None and (is_last or batches[-1].is_filler):
            unused = {parameter for parameter in self._inside if parameter.grad is None}
            self._mail.unused = tuple(n for n, p in self.task.trained_parameters if p in unused)
        if is_last and self._collect is None:
            self._complete([p for p in self._inside if _is_untouched(p, earlier.get(p))])

    def stand_by(self) -> None:
        """Take part in a step that the others have begun, after a signal killed the loader."""
        self._mail = Mail(lost_its_loader=True)
        self.task.step_batches = []
        if self._inside:
            self._ddp.reducer.prepare_for_backward([])
        self._complete(self._inside)

    def _complete(self, missing: Sequence[nn.Parameter]) -> None:
        if missing:
            self._backward_zeros(missing)
        if self._collect is None:
            self._post()

    def _backward_zeros(self, parameters: Sequence[nn.Parameter]) -> None:
        """Autograd runs the newest view first, so parameters come in reverse, as in a real pass."""
        modules = self.task.base_model.modules()
        sparse = {module.weight for module in modules if getattr(module, "sparse", None) is True}
        with torch.enable_grad():
            roots = [p if p in sparse else p.view_as(p) for p in parameters]
        zeros = [
            torch.zeros_like(p).to_sparse(1) if p in sparse else p.new_zeros(()).expand_as(p)
            for p in parameters
        ]
        torch.autograd.backward(roots, zeros)

    def finish(self) -> list[Report]:
        """After the last backward: every rank's report. The gradients are sums over all of them."""
        assert self._collect is not None
        if self._outside:
            self._reduce_outside()
        collect, self._collect = self._collect, None
        reports = collect()
        self.is_reducing = False
        return reports

    def _reduce_outside(self) -> None:
        has_data = any(batch.weight for batch in self.task.step_batches)
        used = [has_data and parameter.grad is not None for parameter in self._outside]
        users = torch.tensor(used, dtype=torch.int32, device=self.task.device)
        dist.all_reduce(users, group=self.group)
        for parameter, count in zip(self._outside, users.tolist(), strict=True):
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if count:
                dist.all_reduce(own, group=self.group)
            parameter.grad = own if count else None

    def settle_unused(self, reports: Sequence[Report]) -> list[Incident]:
        """A parameter that no rank used has no gradient, as in one process."""
        task, mail = self.task, self.agreement.mail
        task.unused_here = ()
        if not any(letter.unused for letter in mail):
            return []
        unused = {rank: mail[rank].unused for rank, report in enumerate(reports) if report.weight}
        parameters = dict(task.trained_parameters)
        for name in set(parameters).intersection(*unused.values()):
            parameters[name].grad = None
        task.unused_here = unused.get(task.rank, ())
        if task.settings.find_unused_parameters:
            return []
        first_ranks = {names: rank for rank, names in reversed(unused.items()) if names}
        return [
            Incident(
                "unused_parameters",
                "some trainable parameters get no gradient: "
                f"{some((f'{name} {list(parameters[name].shape)}' for name in names), limit=12)}.\n"
                "No weight was changed. Use them, freeze them with requires_grad_(False), or set "
                "DDP.find_unused_parameters=true if that is meant.",
                "stop",
                rank=rank,
                parameters=list(names),
            )
            for names, rank in first_ranks.items()
        ]

    @torch.no_grad()
    def share_buffers(self, source: int) -> None:
        """As DDP does, but from a rank that had data, and after backward, so all save alike."""
        if buffers := [b for owner, key in self._buffer_slots if (b := owner[key]) is not None]:
            dist._broadcast_coalesced(self.group, buffers, 256 << 20, source)


def _is_untouched(parameter: nn.Parameter, earlier: tuple[Tensor, int] | None) -> bool:
    """Whether the latest backward pass has left the gradient alone."""
    gradient = parameter.grad
    return gradient is None or (
        earlier is not None and gradient is earlier[0] and gradient._version == earlier[1]
    )


def backward_nothing(loss: Tensor, parameters: Sequence[nn.Parameter]) -> None:
    """Nothing of the batch may reach other ranks, and nothing that they send may stay here.

    A zero to start from is not enough: times a NaN, it is a NaN.
    """
    with ExitStack() as handles:
        for parameter in parameters:
            handles.enter_context(parameter.register_hook(torch.zeros_like))
        loss.backward(torch.zeros_like(loss))
