"""Several ranks, each of which holds a part of the model, under torch's FSDP2.

Gradients are scattered after every batch, so a step is undone by dropping the shards' gradients.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hookreg._internal import shards, torch_internals
from hookreg._internal.torch_internals import FsdpUnit
from hookreg._internal.trees import tensors_in
from hookreg.core.errors import ConfigError
from hookreg.core.records import BatchRecord, StepRecord
from hookreg.core.task import Task
from hookreg.distributed.base import Reduction
from hookreg.distributed.ddp import Rows
from hookreg.distributed.flags import Exchange, Flags, Load, OutOfStep, SyncPoint
from hookreg.distributed.managed import ManagedDataParallel
from hookreg.distributed.route import Collective, Walk
from hookreg.distributed.turns import Turns
from hookreg.distributed.uneven import with_fillers

_ALIKE = (0, 2, 5)  # in an exchange's row: the sync point, the batches, and those before
_HAS_FLAGS, _BUSY = 1, 6
_SLOW, _SLOW_STEPS = 1.2, 2  # times the ranks' mean, and so often, makes a rank worth naming
_COMPARED_STEPS = 2  # under a host, whose batches begin out of sight
_RULE = (
    "Every rank must run the same units of a sharded model, in the same order. Call the model on "
    "all ranks alike, or shard in larger units (FSDP.wrap), so that the choice lies inside one."
)


class Sharded(ManagedDataParallel):
    """Data parallelism for an FSDP2 model, which checks that all ranks run the same collectives."""

    is_model_sharded = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._averaged_over, self.step_weight = task.dist.total(1), None
        self._units = FsdpUnit.all_of(task.base_model)
        self._turns = Turns(self, self._units)
        self._routes: dict[object, list[Collective]] = {}  # by `_kind_of_pass`
        self._route_varies = False
        self._slow_steps = 0  # in a row, of this rank
        self._walk: Walk | None = None
        self._batches_begun = 0  # of this step
        self._is_muted = False  # this batch's gradients must not count
        self._used: set[nn.Parameter] = set()  # in this step
        self._untagged = set(self._units)
        for unit in self._units:
            unit.announce(self._patches, partial(self._before_collective, unit))
            unit.wrap(self._patches, "wait_for_unshard", partial(self._after_gathering, unit))
            unit.wrap(self._patches, "post_backward", partial(self._before_scattering, unit))

    def _wrap(self) -> None:
        self._routes.clear()  # a parameter has been frozen or thawed

    def _share(self, row: list[float]) -> tuple[Any, Rows]:
        """Start sharing `row` by one all-reduce, whose size does not grow with the ranks.

        The rows themselves are gathered only when needed, as when the ranks differ or have flags.
        """
        ranks, share_rows = self.task.dist, super()._share
        is_slow = self._slow_steps >= _SLOW_STEPS
        squares = (row[place] ** 2 for place in _ALIKE)
        total = torch.tensor([*row, *squares, is_slow], dtype=torch.float64)
        work = dist.all_reduce(total, group=self._control.group, async_op=True)

        def read_rows() -> list[list[float]]:
            *sums, slow_ranks = total.tolist()
            if sums[_BUSY]:
                was_slow = row[_BUSY] > _SLOW * ranks.per_rank(sums[_BUSY])
                self._slow_steps = self._slow_steps + 1 if was_slow else 0
            squares = zip(_ALIKE, sums[len(row) :], strict=True)
            is_alike = all(sums[place] ** 2 == ranks.total(square) for place, square in squares)
            if is_alike and not (sums[_HAS_FLAGS] or slow_ranks or row[0] == SyncPoint.BEFORE_STEP):
                return [[x if place in _ALIKE else sums[place] for place, x in enumerate(row)]]
            gathering, rows = share_rows(row)
            gathering.wait()
            return rows()

        return work, read_rows

    # A batch's collectives.

    def begin_batch(self) -> None:
        super().begin_batch()
        step = self.task.run_state.step
        self._batches_begun = next(n for n, x in enumerate(step.batches, 1) if x is step.last_batch)
        self._walk = Walk(self._routes.get(self._kind_of_pass), [])

    @property
    def _kind_of_pass(self) -> tuple[bool, str | None]:
        return self.task.train, self.task.optimizer_name

    def _before_collective(
        self, unit: FsdpUnit, gathers: bool, output: Tensor, given: Tensor, group: Any
    ) -> None:
        self._stop_clock()
        if self._turns.leader is not None:
            self._turns.before_gathering(unit)
        else:
            sizes = output.numel(), given.numel()
            self._pass(Collective(unit, gathers, sizes, given.dtype, group))

    def _end_batch(self) -> None:
        self._pass(None)
        walk, self._walk = self._walk, None
        if walk is not None and not self._route_varies:
            self._routes[self._kind_of_pass] = walk.done

    def _pass(self, collective: Collective | None) -> None:
        """Check and record the next collective. None stands for the end of the batch."""
        walk = self._walk
        what = "has finished" if collective is None else str(collective)
        if walk is not None and walk.route is not None and not walk.is_next(collective):
            self._leave_route(what)
        if (walk is None or walk.route is None) and self._compares():
            self._compare(what)
        if walk is not None and collective is not None:
            walk.done.append(collective)

    def _compares(self) -> bool:
        """Return whether the ranks check at this step that they run the same units."""
        return True

    def _compare(self, what: str) -> None:
        code = zlib.crc32(what.encode()) % 2**16  # whose square is exact
        ranks = self.exchange(SyncPoint.IN_THE_MODEL, Flags(), Load(batches=code))
        self.apply_flags(ranks.flags)
        if len({load.batches for load in ranks.loads}) > 1:
            doing = self.gather(what)
            other = next(rank for rank, each in enumerate(doing) if each != doing[0])
            raise ConfigError(f"Rank 0 {doing[0]} while rank {other} {doing[other]}.\n{_RULE}")

    def _send(self, point: SyncPoint, flags: Flags, load: Load) -> Callable[[], Exchange]:
        receive = super()._send(point, flags, load)

        def checked() -> Exchange:
            try:
                ranks = receive()
            except OutOfStep as error:
                if SyncPoint.IN_THE_MODEL not in error.points:
                    raise
                rank = error.points.index(SyncPoint.IN_THE_MODEL)
                raise ConfigError(f"Rank {rank} runs the model alone.\n{_RULE}") from None
            detours = {rank: x.detour for rank, x in enumerate(ranks.flags) if x.detour}
            if 0 < len(detours) < len(ranks.flags) and not any(x.crash for x in ranks.flags):
                rank, what = min(detours.items())
                raise ConfigError(f"Rank {rank} {what}, unlike other ranks.\n{_RULE}")
            return ranks

        return checked

    def _leave_route(self, what: str) -> None:
        """Report that this rank departs from the usual collectives, which is valid if all do.

        The ranks then compare every collective from here on.
        """
        assert self._walk is not None
        usual = next(iter(self._walk.rest()), "has finished")
        self._play_rest_of_step()
        detour = f"{what} where it usually {usual}"
        self.apply_flags(self.exchange(SyncPoint.ANY, Flags(detour=detour), Load()).flags)
        self._walk.route, self._route_varies = None, True
        self._routes.clear()

    def _play_rest_of_step(self) -> None:
        """Join the step's remaining collectives with zeros, so that the other ranks can end it."""
        step, route = self.task.run_state.step, self._routes.get(self._kind_of_pass, [])
        rest = self._walk.rest() if self._walk is not None else []
        if step.is_open:
            batches = len(step.batches)
        else:  # the others may have begun a step while this rank failed to read
            batches = self._uneven.batches_unasked() if self.task.train else 0
        for collective in rest + route * (batches - self._batches_begun):
            collective.play(self.task.device)

    def drop_out(self, flags: Flags, seconds: float) -> list[Flags] | None:
        self._play_rest_of_step()
        self._walk = None
        return super().drop_out(flags, seconds)

    # Gradients.

    def _after_gathering(self, unit: FsdpUnit, wait: Callable[[], None]) -> None:
        wait()
        self._start_clock()
        if unit in self._untagged:
            for shard, whole in unit.parameters():
                if whole is not None:
                    shards.SHARD_OF[whole] = shard
                    self._untagged.discard(unit)

    def _before_scattering(self, unit: FsdpUnit, scatter: Callable[[], None], *_: Any) -> None:
        """Give unused or muted parameters zero gradients, then run FSDP's reduce-scatter.

        FSDP would mix up the gradients of ranks that have them for different parameters.
        """
        for shard, whole in unit.parameters() if self._turns.leader is None else ():
            if whole is not None and whole.requires_grad:
                if whole.grad is not None and not self._is_muted:
                    self._used.add(shard)
                else:
                    whole.grad = torch.zeros(whole.shape, dtype=whole.dtype, device=whole.device)
        scatter()
        self._start_clock()

    def backward(self, loss: Tensor, step: StepRecord) -> None:
        batch = step.last_batch
        if batch is step.batches[0]:
            self._used.clear()
        self._is_muted = not (batch.weight and loss.requires_grad) or step.vetoes > 0
        if not self._is_muted:
            loss.backward()
        else:
            roots = [loss] if loss.requires_grad else tensors_in(batch.model_output)
            roots = [root for root in roots if root.requires_grad]
            with ExitStack() as handles:
                for parameter in self._outside:
                    handles.enter_context(parameter.register_hook(torch.zeros_like))
                torch.autograd.backward(roots, list(map(torch.zeros_like, roots)))
        self._is_muted = False
        self._end_batch()

    def reduce(self, step: StepRecord) -> Reduction:
        self._batches_begun = 0
        flags = self.take_flags()
        if step.weight and not step.vetoes:
            named, idle = self.task.trained_parameters, self.task.run_state.optimization.idle
            flags.unused = tuple(
                n
                for n, p in named
                if p not in self._used and p not in idle and p.requires_grad and shards.is_shard(p)
            )
        self._send_with_gradients(step, flags)
        return super().reduce(step)

    def all_reduce_gradients(self) -> None:
        """Do nothing, because FSDP has reduced the gradients after each batch."""

    def abandon_step(self) -> None:
        super().abandon_step()
        self._walk, self._batches_begun = None, 0
        torch_internals.reset_fsdp(self.task.base_model)
        for unit in self._units:
            unit.drop_whole_gradients()
            unit.reshard()

    # Evaluation.

    def balance_test(self, batches: list[BatchRecord]) -> list[BatchRecord]:
        loads, flags = self.exchange(SyncPoint.BEFORE_STEP, self.take_flags(), Load(len(batches)))
        self.apply_flags(flags)
        counts = [int(load.batches) for load in loads]
        return batches if min(counts) == max(counts) else with_fillers(batches, counts, self)

    def reshard(self) -> None:
        for unit in self._units:  # FSDP keeps the root whole for a backward pass
            unit.reshard()

    def end_test_batch(self) -> None:
        self._end_batch()
        self._batches_begun = 0
        self.reshard()
        # A rank that has crashed says so here, before a hook's collective can wait for it.
        self.apply_flags(self.exchange(SyncPoint.AFTER_FORWARD, Flags(), Load()).flags)

    # A second run.

    def take_turns(self, work: Callable[[], object] | None) -> bool:
        walk, begun = self._walk, self._batches_begun
        self.abandon_step()
        try:
            return self._turns.take(work)
        finally:
            self._walk, self._batches_begun = walk, begun

    def running_again(self) -> AbstractContextManager[None]:
        return self._turns.running()

    def whole(self, tensor: Any) -> Any:
        return self._turns.whole(tensor)


class ShardedByScript(Sharded):
    """A sharded model that a script runs, so the other ranks may be anywhere in its code."""

    timeout = None
    _first_iteration: int | None = None

    def _compares(self) -> bool:
        if self._first_iteration is None:
            self._first_iteration = self.task.iteration
        return self.task.iteration < self._first_iteration + _COMPARED_STEPS

    def drop_out(self, flags: Flags, seconds: float) -> list[Flags] | None:
        return None
