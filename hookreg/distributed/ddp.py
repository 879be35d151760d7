"""Several ranks, whose gradients the host's own DistributedDataParallel averages."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from pydantic import PositiveFloat
from torch import Tensor, nn

from hookreg._internal import rng
from hookreg.core.collectives import GroupCollectives
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook, names_by_event
from hookreg.core.protocols import Meter
from hookreg.core.records import StepRecord
from hookreg.core.settings import OptimizerConfig, RunConfig
from hookreg.core.task import Task
from hookreg.distributed.base import Parallelism, Reduction, Value
from hookreg.distributed.flags import Exchange, Flags, Load, OutOfStep, SyncPoint
from hookreg.distributed.group import host_group, note_failure
from hookreg.distributed.meters import combine, keep_local

Rows = Callable[[], list[list[float]]]
_NO_FLAGS = Flags()
# They decide when ranks sync. The others, such as the batch size, may differ between ranks.
_SHARED_KEYS = {
    *("SEED_VALUE", "TEST_ONLY", "TEST_EVERY_NUM_EPOCH", "TEST_EVERY_NUM_ITERS"),
    *("num_epochs", "max_iterations", "accumulate_steps", "uneven_inputs", "SANITY_CHECK"),
}


@dataclass(frozen=True)
class DdpConfig:
    """Holds the keys under DDP.

    Config:
        uneven_inputs: What to do when a rank runs out of data first: `continue`, `stop` or
            `error`.
        find_unused_parameters: Keep training when a parameter gets no gradient on some rank.
        stall_timeout: Seconds without progress that count as a stall, also in one process.
    """

    uneven_inputs: Literal["continue", "stop", "error"] = "continue"
    find_unused_parameters: bool = False
    stall_timeout: PositiveFloat = 600


class DataParallel(Parallelism):
    """Data parallelism in which the host's own DistributedDataParallel averages the gradients.

    Control messages use a gloo group of their own, and so never wait for a GPU. Gradients on the
    CPU have their own group too. Two NCCL communicators may deadlock if they run at once, so on a
    device gradients share the default group with the model's own collectives.
    """

    is_distributed = True
    timeout: timedelta | None = None  # of hookreg's own process groups. None is torch's default

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._control = GroupCollectives(host_group(self.timeout), rng.CPU)
        self._gradient_group: Any = dist.group.WORLD
        self._own_groups = [self._control.group]
        if task.device == rng.CPU:
            self._gradient_group = dist.new_group(timeout=self.timeout)
            self._own_groups.insert(0, self._gradient_group)
        self._averaged_over = task.dist.total(1)  # 1 if gradients are summed
        self._patches = ExitStack()
        self._merged = self._patches.enter_context(ExitStack())
        self._receive: Callable[[], Exchange] | None = None
        self._busy = 0.0
        self._busy_since: float | None = None
        self._batches_before = 0  # of this rank, in this epoch

    def close(self, *, failed: bool) -> None:
        super().close(failed=failed)
        self._patches.close()
        self.has_failed = failed
        if failed:
            note_failure()
        for group in () if failed else self._own_groups:
            dist.destroy_process_group(group)

    def gather(self, value: Value) -> list[Value]:
        return self._control.gather_objects(value)

    def gather_on_primary(self, value: Value) -> list[Value]:
        values: list[Any] = [None for _ in self._control.all_ranks if self.is_primary]
        dist.gather_object(value, values or None, 0, self._control.group)
        return values

    def broadcast(self, value: Value, source: int = 0) -> Value:
        box = [value]
        dist.broadcast_object_list(box, source, self._control.group)
        return box[0]

    def barrier(self) -> None:
        self._control.barrier()

    def exchange(self, point: SyncPoint, flags: Flags, load: Load) -> Exchange:
        return self._send(point, flags, load)()

    def _send(self, point: SyncPoint, flags: Flags, load: Load) -> Callable[[], Exchange]:
        """Start an exchange without blocking, and return a function that waits for its result."""
        work, read_rows = self._begin_exchange(point, flags, load)

        def receive() -> Exchange:
            work.wait()
            self.task.sections.waiting_at = 0
            self._start_clock()
            rows = read_rows()
            if len({row[0] for row in rows} - {SyncPoint.ANY}) > 1:
                raise OutOfStep([SyncPoint(int(row[0])) for row in rows])
            all_flags = self.gather(flags) if any(row[1] for row in rows) else []
            return Exchange([Load(*row[2:]) for row in rows], all_flags)

        return receive

    def _begin_exchange(self, point: SyncPoint, flags: Flags, load: Load) -> tuple[Any, Rows]:
        self._stop_clock()
        self.task.sections.waiting_at = point
        return self._share([point, flags != _NO_FLAGS, *load])

    def _share(self, row: list[float]) -> tuple[Any, Rows]:
        """Start all-gathering `row`. Return the async work, and a function that reads all rows."""
        sent = torch.tensor(row, dtype=torch.float64)
        received = [torch.empty_like(sent) for _ in self._control.all_ranks]
        work = dist.all_gather(received, sent, self._control.group, async_op=True)
        return work, lambda: [row.tolist() for row in received]

    def drop_out(self, flags: Flags, seconds: float) -> list[Flags] | None:
        return None  # the others are somewhere in the host's code

    def _start_clock(self) -> None:
        self._busy_since = self._busy_since or time.perf_counter()

    def _stop_clock(self) -> None:
        if self._busy_since is not None:
            self._busy += time.perf_counter() - self._busy_since
        self._busy_since = None

    def check_same_plan(self, hooks: Sequence[Hook]) -> None:
        task = self.task
        sections = (vars(task.settings[kind]) for kind in (RunConfig, OptimizerConfig, DdpConfig))
        own = {key: x for section in sections for key, x in section.items() if key in _SHARED_KEYS}
        own |= {f"the hooks of {event}": names for event, names in names_by_event(hooks).items()}
        own |= {"meters": list(task.meters), "having test data": task.test_data is not None}
        own["their sets of data"] = list(task.run_state.splits.by_name)
        first, *others = self.gather(own)
        for rank, other in enumerate(others, 1):
            for what in (what for what in first if first[what] != other[what]):
                raise ConfigError(
                    f"The ranks differ in {what}: rank 0 has {first[what]}, and rank {rank} has "
                    f"{other[what]}.\nGive all the same. A hook for rank 0 alone is primary_only."
                )

    def expected_weight(self, own_weight: float) -> float:
        """Return the loss's divisor, estimated from the last step's weight on all ranks.

        With even batches the estimate is exact, and the gradients equal plain DDP's bit for bit.
        """
        if not self.step_weight:
            self.step_weight = self._control.total(max(self.gather(own_weight)) or 1.0)
        return self.step_weight / self._averaged_over

    def before_hosts_backward(self) -> None:
        self._stop_clock()

    def backward(self, loss: Tensor, step: StepRecord) -> None:
        self.before_hosts_backward()
        self._backward(loss, step)

    def _backward(self, loss: Tensor, step: StepRecord) -> None:
        # Zeros for a vetoed step too: a communication hook may keep what it is given.
        if step.last_batch.weight and not step.vetoes:
            loss.backward()
            return
        # The loss may have collectives in its backward pass, but its gradients must not count.
        # A zero to start from is not enough: times a NaN, it is a NaN.
        with ExitStack() as handles:
            for parameter in self._trainable():
                handles.enter_context(parameter.register_hook(torch.zeros_like))
            loss.backward(torch.zeros_like(loss))

    def _trainable(self) -> list[nn.Parameter]:
        return [p for _, p in self.task.trained_parameters if p.requires_grad]

    def _send_with_gradients(self, step: StepRecord, flags: Flags) -> None:
        weight, batches = step.weight, sum(not batch.is_filler for batch in step.batches)
        loss_sum = 0 if step.readings.are_deferred else weight and step.loss * step.divisor(weight)
        self._stop_clock()
        load = Load(batches, weight, loss_sum, self._batches_before, self._busy, step.data_seconds)
        self._busy = 0.0
        self._receive = self._send(SyncPoint.WITH_GRADIENTS, flags, load)

    def reduce(self, step: StepRecord) -> Reduction:
        self._send_with_gradients(step, self.take_flags())
        return self._weigh(step, self._receive_with_gradients())

    def _receive_with_gradients(self) -> Exchange:
        receive, self._receive = self._receive, None
        assert receive is not None
        return receive()

    def _weigh(self, step: StepRecord, ranks: Exchange) -> Reduction:
        step.batches_by_rank = [load.batches_so_far for load in ranks.loads]
        step.work_by_rank = [(x.weight, x.busy_seconds, x.data_seconds) for x in ranks.loads]
        weight = sum(load.weight for load in ranks.loads)
        if divisor := step.divisor(weight):
            step.loss_over_ranks = [sum(load.loss_sum for load in ranks.loads) / divisor]
            if step.readings.are_deferred:  # then it comes to the host with the gradients' norms
                own = [
                    x.loss.float() * x.weight
                    for x in step.batches
                    if x.loss is not None and x.weight
                ]
                total = sum(own, torch.zeros((), device=self.task.device))
                dist.all_reduce(total, group=self._gradient_group)
                step.loss_over_ranks = step.readings.later([total / divisor])
            self.step_weight = weight
        return divisor / self._averaged_over, ranks.flags, []

    def all_reduce_gradients(self) -> None:
        self._all_reduce(self._trainable(), has_data=True)

    def _all_reduce(self, parameters: Sequence[nn.Parameter], *, has_data: bool) -> None:
        """All-reduce the parameters' gradients. A parameter that no rank has used gets None."""
        used = [has_data and parameter.grad is not None for parameter in parameters]
        users = self._control.all_reduce(torch.tensor(used, dtype=torch.int32))
        for parameter, count in zip(parameters, users.tolist(), strict=True):
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if count:
                dist.all_reduce(own, group=self._gradient_group)
            parameter.grad = own.div_(self._averaged_over) if count else None

    def prepare_meters(self, meters: Mapping[str, Meter]) -> None:
        for name, meter in meters.items():
            keep_local(name, meter, self._patches)
        self._merged.close()

    def combine_meters(self, meters: Mapping[str, Meter]) -> None:
        for meter in meters.values():
            combine(meter, self.gather, self.task.device, self._merged)
