"""Several ranks, where hookreg drives the reducer of DDP (its own wrapper, or the user's).

DDP waits for every parameter's gradient on every rank. So a rank that has none for some (they are
unused, or it had no batch) finishes the reduction with zeros, and says so in its flags.
"""

# No postponed annotations here: DDP checks those of its communication hook.
import operator
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hookreg._internal import torch_internals
from hookreg._internal.buffers import buffer_slots
from hookreg._internal.log import log
from hookreg._internal.modules import named_modules, plain_name, wrappers
from hookreg._internal.quantization import quantizer_buffers
from hookreg._internal.shards import is_shard
from hookreg._internal.structure import Structure
from hookreg._internal.torch_internals import GradBucket
from hookreg.core.errors import ConfigError, some
from hookreg.core.incident import Incident
from hookreg.core.records import BatchRecord, StepRecord
from hookreg.core.task import Task
from hookreg.data.feed import BatchSource
from hookreg.distributed.base import Reduction
from hookreg.distributed.ddp import DataParallel, DdpConfig
from hookreg.distributed.flags import Exchange, Flags, Load, SyncPoint
from hookreg.distributed.group import NO_TIMEOUT
from hookreg.distributed.uneven import UnevenInputs


class ManagedDataParallel(DataParallel):
    """Data parallelism in which hookreg wraps the model and starts each reduction."""

    needs_shared_folder = True
    timeout: timedelta | None = NO_TIMEOUT

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.step_weight = 1.0
        self._given = task.model
        found = (x for x in wrappers(task.model) if isinstance(x, DistributedDataParallel))
        self._users_ddp = ddp = next(found, None)
        if ddp is None:
            self._averaged_over = 1
        self._ddp_finds_unused = bool(ddp and ddp.find_unused_parameters and not ddp.static_graph)
        self._allows_unused = task.settings[DdpConfig].find_unused_parameters or bool(
            ddp and (ddp.find_unused_parameters or ddp.static_graph)
        )
        self._wrapping = self._patches.enter_context(ExitStack())
        self._wrapped: list[nn.Parameter] | None = None  # what was trainable then
        self._inside: list[nn.Parameter] = []  # what the reducer reduces
        self._ignored: list[nn.Parameter] = []  # what the user has told it to leave alone
        self._outside: list[nn.Parameter] = []  # such as the loss's
        self._structure = Structure(task.base_model)
        self._list_buffers()
        self._before_reduction: dict[nn.Parameter, object] | None = None  # each gradient's stamp
        self._unused: tuple[str, ...] = ()

    def _list_buffers(self) -> None:
        model, ddp = self.task.base_model, self._users_ddp
        self._buffer_slots = buffer_slots(model)
        if ddp is not None and not ddp.broadcast_buffers:
            # A checkpoint has each rank's non-persistent buffers, and one set of the rest.
            saved = set(map(plain_name, model.state_dict()))
            self._buffer_slots = [slot for slot in self._buffer_slots if slot[0] in saved]
        of_quantizers = quantizer_buffers(model)
        self._resizable = [(x, key) for name, x, key in self._buffer_slots if name in of_quantizers]

    def _refuse_lazy_layers(self) -> None:
        tensors = [*self.task.trained_parameters, *self.task.base_model.named_buffers()]
        if lazy := [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]:
            raise ConfigError(
                f"Several ranks cannot share lazy layers that have no shape yet: {some(lazy)}.\n"
                "Run the model on one batch before the run."
            )

    def _refuse_sparse_gradients(self) -> None:
        modules = named_modules(self.task.base_model).items()
        sparse = [name for name, module in modules if getattr(module, "sparse", None) is True]
        if sparse and self.task.device.type != "cpu" and dist.get_backend() != "gloo":
            raise ConfigError(
                f"{dist.get_backend()} cannot reduce the sparse gradients of {some(sparse)}. Give "
                "those layers sparse=False."
            )

    def wrap_model(self) -> None:
        trainable, wrapped = self._trainable(), self._wrapped or ()
        is_same = len(trainable) == len(wrapped) and all(map(operator.is_, trainable, wrapped))
        if is_same and not self._structure.has_changed():
            return
        self._refuse_lazy_layers()
        self._refuse_sparse_gradients()
        self.task.sections.waiting_at = SyncPoint.BEFORE_STEP
        if not is_same:
            if self._users_ddp is None or self._wrapped is None:
                self._wrap()
            self._wrapped, inside = trainable, {*self._inside, *self._ignored}
            self._outside = [p for p in trainable if p not in inside and not is_shard(p)]
            for parameter in self._outside:
                dist.broadcast(parameter.data, 0, self._gradient_group)
        self._list_buffers()
        self.broadcast_buffers()
        self.task.sections.waiting_at = 0

    def _wrap(self) -> None:
        """Wrap the model in DDP, or take over the reducer of the user's DDP.

        DDP's parameters are fixed, so hookreg's wrapper is rebuilt when a hook freezes or unfreezes
        any.
        """
        self._wrapping.close()
        self._inside = [p for p in self._given.parameters() if p.requires_grad]
        if (ddp := self._users_ddp) is not None:
            self._reducer = torch_internals.Reducer(ddp)
            self._inside = self._reducer.parameters()
            self._wrapping.callback(self._reducer.broadcast_buffers_in_forward, True)
            self._ignored = self._reducer.ignored_parameters()
            if not ddp.broadcast_buffers and self._buffer_slots:
                why = "a checkpoint holds one set of the persistent ones"
                log.warning("Notice: ranks share buffers despite broadcast_buffers=False: %s.", why)
        elif not self._inside:
            return
        else:
            self.task.model = ddp = DistributedDataParallel(
                self._given, process_group=self._gradient_group, gradient_as_bucket_view=True
            )
            ddp.register_comm_hook(None, self._sum_bucket)
            self._reducer = torch_internals.Reducer(ddp)
            self._wrapping.callback(setattr, self.task, "model", self._given)
            self._wrapping.callback(self._reducer.remove_autograd_hooks)
        self._reducer.broadcast_buffers_in_forward(False)  # `reduce` does, after each step
        # `backward` starts the reduction itself, whichever way the task has called the model.
        self._wrapping.enter_context(ddp.no_sync())
        # After its first reduction DDP lays its buckets out anew. Doing that now, the same way each
        # time, keeps the order of a sum of three ranks the same in a resumed run.
        if ddp is not self._users_ddp or ddp.static_graph or len(self.task.dist.all_ranks) > 2:
            self._backward_zeros(self._inside, prepare=True)
            if self._reducer.awaits_static_graph:
                self._reducer.finish_static_graph()
            self._reducer.rebuild_buckets()
            self.task.run_state.optimization.zero_grad()

    def _sum_bucket(self, _state: object, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        if bucket.is_last():  # under reentrant checkpointing, DDP waits before the pass is over
            self.task.sections.waiting_at = SyncPoint.WITH_GRADIENTS
        buffer = bucket.buffer()
        work = dist.all_reduce(buffer, group=self._gradient_group, async_op=True)
        # The value raises any error. It is the buffer, except on torch's fake process group.
        summed: torch.futures.Future[Tensor] = work.get_future().then(
            lambda done: (done.value() or [buffer])[0]
        )
        return summed

    def backward(self, loss: Tensor, step: StepRecord) -> None:
        batch, inside = step.last_batch, self._inside
        if batch is not step.batches[-1]:
            if loss.requires_grad:
                self._backward(loss, step)
            if step.batches[-1].is_filler and not batch.is_filler:
                self._unused = self._without_gradient(inside)
            return
        missing: list[nn.Parameter] = []

        def send_flags() -> None:
            """Send this rank's flags while DDP waits for the gradients, so they add no wait."""
            missing.extend(self._not_reduced())
            flags = self.take_flags()
            flags.unused = self._unused if batch.is_filler else self._without_gradient(missing)
            self._send_with_gradients(step, flags)

        if loss.requires_grad:
            self._before_reduction = {p: _stamp(p) for p in inside} if len(step.batches) > 1 else {}
            if inside:
                self._reducer.prepare_for_backward([loss])
            with loss.register_hook(lambda _: torch_internals.call_after_backward(send_flags)):
                self._backward(loss, step)
        else:
            send_flags()
        self._before_reduction = None
        if missing and not (self._ddp_finds_unused and len(missing) < len(inside)):
            self._backward_zeros(missing, prepare=not loss.requires_grad)

    def _without_gradient(self, parameters: Sequence[nn.Parameter]) -> tuple[str, ...]:
        unused = {p for p in parameters if p.grad is None and p.requires_grad}
        optimization = self.task.run_state.optimization
        unused -= optimization.replaced | optimization.idle
        return tuple(n for n, p in self.task.trained_parameters if p in unused) if unused else ()

    def drop_out(self, flags: Flags, seconds: float) -> list[Flags] | None:
        if self._receive is not None:  # its flags for this step are on their way already
            return None
        work, read_rows = self._begin_exchange(SyncPoint.ANY, flags, Load())
        try:
            work.wait(timedelta(seconds=seconds))
        except RuntimeError:  # they wait in a collective of the model's or the loss's, or are gone
            return None
        finally:
            self.task.sections.waiting_at = 0
        rows = read_rows()
        if self._inside and any(row[0] == SyncPoint.WITH_GRADIENTS for row in rows):
            is_reducing = self._before_reduction is not None
            if missing := self._not_reduced() if is_reducing else self._inside:
                self._backward_zeros(missing, prepare=not is_reducing)
        return self.gather(flags)

    def _not_reduced(self) -> list[nn.Parameter]:
        before = self._before_reduction or {}
        return [p for p in self._inside if p.grad is None or (before and before[p] == _stamp(p))]

    def begin_train_phase(self, feed: BatchSource) -> None:
        self._uneven = UnevenInputs(feed, self)

    def balance(self, feed: BatchSource, batches: list[BatchRecord]) -> list[BatchRecord]:
        self._batches_before = feed.batches_done
        batches, weight = self._uneven.balance(batches)
        # Not at the end of an epoch, which a run that is tested by iterations may never reach.
        # The loss may yet show that a sample has many labels, and a far lower guess overflows fp16.
        if weight and weight * 16 > (self.step_weight or 0):
            self.step_weight = weight
        return batches

    def _backward_zeros(self, parameters: Sequence[nn.Parameter], *, prepare: bool) -> None:
        """Run a backward pass that gives `parameters` zero gradients, so that DDP can finish.

        Autograd runs the newest view first, so the parameters come in reverse, as in a real pass.
        """
        modules = self.task.base_model.modules()
        sparse = {module.weight for module in modules if getattr(module, "sparse", None) is True}
        # The user's wrapper still waits for those that a hook has frozen since.
        frozen = [p.requires_grad_() for p in parameters if not p.requires_grad]
        with torch.enable_grad():
            roots = [p if p in sparse else p.view_as(p) for p in parameters]
        zeros = [
            torch.zeros_like(p).to_sparse(1) if p in sparse else p.new_zeros(()).expand_as(p)
            for p in parameters
        ]
        if prepare:
            self._reducer.prepare_for_backward(roots)
        torch.autograd.backward(roots, zeros)
        for parameter in frozen:
            parameter.requires_grad, parameter.grad = False, None

    def reduce(self, step: StepRecord) -> Reduction:
        self._end_filler()
        ranks, self._unused = self._receive_with_gradients(), ()
        if any(flags.dropped_out for flags in ranks.flags):
            return 0.0, ranks.flags, []
        if self._outside:
            self._all_reduce(self._outside, has_data=step.weight > 0)
        # As DDP does, but from a rank that had data, and after backward, so that all save alike.
        counts = [load.batches for load in ranks.loads]
        self.task.sections.waiting_at = SyncPoint.WITH_GRADIENTS
        self.broadcast_buffers(counts.index(max(counts)))
        if self._inside:  # or the next call of the wrapper would, which may be one rank's alone
            self._reducer.rebuild_buckets()
        self.task.sections.waiting_at = 0
        weight, flags, _ = self._weigh(step, ranks)
        has_unused = weight and any(each.unused for each in flags)
        return weight, flags, self._drop_unused(step, ranks) if has_unused else []

    def _drop_unused(self, step: StepRecord, ranks: Exchange) -> list[Incident]:
        """Set `grad` to None for the parameters that no rank used, as in one process.

        Return incidents for the parameters that any rank left unused, unless that is allowed.
        """
        unused = {rank: ranks.flags[rank].unused for rank, x in enumerate(ranks.loads) if x.weight}
        parameters = dict(self.task.trained_parameters)
        for name in set(parameters).intersection(*unused.values()):
            parameters[name].grad = None
        step.unused_here = unused.get(self.task.rank, ())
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
            if not self._allows_unused
        ]

    @torch.no_grad()
    def broadcast_buffers(self, source: int = 0) -> None:
        if self._structure.has_changed():
            self._list_buffers()
        if resizable := [b for owner, key in self._resizable if (b := owner.get(key)) is not None]:
            # An observer takes its shape from its first batch, which a rank may not have had.
            shapes = self.broadcast([buffer.shape for buffer in resizable], source)
            for buffer, shape in zip(resizable, shapes, strict=True):
                if buffer.shape != shape:
                    buffer.resize_(shape)
        slots = self._buffer_slots
        if buffers := [b for _, owner, key in slots if (b := owner.get(key)) is not None]:
            torch_internals.broadcast_coalesced(buffers, source, self._gradient_group)


def _stamp(parameter: nn.Parameter) -> tuple[int, int] | None:
    """Return a value that changes whenever a backward pass adds to the parameter's gradient."""
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), torch_internals.version(gradient))
