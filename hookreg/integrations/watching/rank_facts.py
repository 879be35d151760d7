"""Noting what one rank of a watched script trains and reads, to be compared with the others."""

from __future__ import annotations

import gc
import time
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hookreg._internal import torch_internals
from hookreg._internal.modules import all_parameters
from hookreg._internal.shards import is_by_rows, is_shard
from hookreg._internal.storage import is_dense
from hookreg._internal.trees import tensors_in
from hookreg.explain.ranks import equality, snapshots
from hookreg.explain.ranks.records import (
    FIRST_INPUTS,
    FIRST_SAMPLES,
    MAX_PARAMETERS,
    MAX_STEPS,
    Facts,
    Snapshot,
    Step,
)
from hookreg.explain.ranks.snapshots import checksums, joint_checksum
from hookreg.integrations.observer.loaders import Loaded
from hookreg.integrations.observer.observer import Observer
from hookreg.integrations.observer.passes import BackwardPass

_NEVER = 32  # updates under no_sync
_PACE_EVERY = 1024  # backward passes, after which the steps are timed anew


class RankFacts:
    """Fills a rank's `Facts` from its first optimizer's steps, and from its backward passes."""

    def __init__(self, observer: Observer) -> None:
        self.record, self.version = Facts(), 0
        self.batches: int | None = None  # in a pass over the latest training loader
        self._observer = observer
        self._optimizer: int | None = None  # its id
        self._chosen: list[int] = []  # places among its parameters
        self._updates, self._passes = 0, 0
        self._unsynced: list[int] = []  # the latest updates in a row that were under no_sync
        self._collectives = 0  # of this rank, at the first of those
        self._is_synced = True  # the latest backward pass
        self._has_synced = False  # any pass since the last update
        self.epochs, self._source = 0, object()
        self.skipped = self._number = 0  # the latter of the latest batch in its pass
        self._left: list[int] | None = None  # `_doubted_weights` after the latest update
        self._waited = 0.0  # for data, by the latest backward pass
        self._open: Snapshot | None = None
        self._began = time.perf_counter()
        self._first_pass: object = None  # over the training set, while it lasts

    def note_pass(self, each: BackwardPass) -> None:
        """Record the inputs of a backward pass that is about to run."""
        calls, facts = each.invocations, self.record
        wrappers = [ddp for x in calls if (ddp := x.model.ddp()) is not None]
        # DDP has decided in the forward pass, and has noted that here.
        self._is_synced = all(ddp.require_forward_param_sync for ddp in wrappers)
        self._has_synced |= self._is_synced
        loaded = next((x.match.loaded for x in calls if x.match is not None), None)
        if any(map(torch_internals.has_joined, wrappers)):  # the ranks' steps no longer pair up
            self._give_up_on_weights()
            self.batches, loaded = None, None
        # A rank may train another model by itself.
        if loaded is not None and (wrappers or set(facts.roles) <= {equality.LOCAL}):
            self.batches = loaded.source.record.batches
            is_new = loaded.source is not self._source
            self.epochs += is_new
            self.skipped += max(loaded.number - (0 if is_new else self._number + 1), 0)
            self._source, self._number = loaded.source, loaded.number
            rows = [len(x) for x in _dense_arguments(each) if x.ndim]
            if loaded.count in rows:  # or each rank takes its own part of one batch
                self._note_samples(loaded)
        self._passes += 1
        waited = self._observer.script.record.timeline.data_seconds
        if self._passes % _PACE_EVERY == 0:
            facts.steps, facts.steps_from = [], self._passes
        if len(facts.steps) < MAX_STEPS:
            given = [x for x in _dense_arguments(each) if not x.requires_grad]
            if len(facts.inputs) < FIRST_INPUTS:
                facts.inputs = [*facts.inputs, joint_checksum(given)]
            step = Step(
                elements=sum(map(torch.numel, given)),
                seconds=round(time.perf_counter() - self._began, 5),
                data_seconds=round(waited - self._waited, 5),
            )
            facts.steps.append(step)
            self.version += len(facts.steps) in (FIRST_INPUTS, 40, MAX_STEPS)
        self._waited = waited

    def after_pass(self) -> None:
        self._began = time.perf_counter()

    def _note_samples(self, loaded: Loaded) -> None:
        record, source = loaded.source.record, loaded.source
        if self._first_pass is None and loaded.number == 0 and record.covers_dataset:
            self._first_pass = source
        if self._first_pass is not source or loaded.indices is None:
            return
        first = next((x for x in tensors_in(loaded.sample) if is_dense(x) and x.ndim), None)
        rows = {n: x for n, x in enumerate(loaded.indices) if 0 <= x < FIRST_SAMPLES}
        if first is None or len(first) != len(loaded.indices):
            self._first_pass = False
            return
        self.record.samples.update(
            zip(rows.values(), checksums(first[n] for n in rows), strict=True)
        )
        if loaded.number + 1 == record.batches:
            self._first_pass, self.record.size = False, record.size
            self.version += 1

    def before_update(self, optimizer: Optimizer) -> None:
        """Count a step of the first optimizer. If due, checksum some weights and gradients."""
        if self._optimizer is None:
            self._optimizer = id(optimizer)
            self._survey(optimizer)
        if self._optimizer != id(optimizer):
            return
        self._updates = update = self._updates + 1
        found = None if self._left is None else self._doubted_weights(optimizer)
        if found is not None and found != self._left:
            self._give_up_on_weights()  # the script averages them between its steps
        self._note_sync()
        if snapshots.is_due(update):
            chosen = self._parameters(optimizer)
            rates = [x.get("lr") for x in optimizer.param_groups[:8]]
            self._open = Snapshot(
                update=update,
                backwards=self._observer.script.record.backwards,
                rates=[float(x) for x in rates if isinstance(x, int | float)],
                before=checksums(chosen),
                gradients=checksums(p.grad for p in chosen),
            )

    def after_update(self, optimizer: Optimizer) -> None:
        if self._optimizer == id(optimizer):
            if (snapshot := self._open) is not None:
                self._open, snapshot.after = None, checksums(self._parameters(optimizer))
                self.record.snapshots = snapshots.kept_with(self.record.snapshots, snapshot)
                self.version += 1
            self._left = self._doubted_weights(optimizer)
        self._began = time.perf_counter()

    def _doubted_weights(self, optimizer: Optimizer) -> list[int] | None:
        """Return a checksum of one parameter whose gradient has not been averaged, if any."""
        roles, doubts = self.record.roles, (equality.AROUND, equality.NEVER, equality.UNSYNCED)
        places = (n for n, x in enumerate(roles) if x in doubts or (self.record.unsynced and not x))
        if (place := next(places, None)) is None or self._updates > equality.PATIENCE:
            return None
        return checksums(self._parameters(optimizer)[place : place + 1])

    def _give_up_on_weights(self) -> None:
        if set(self.record.roles) - {equality.LOCAL}:
            self.record.roles = [equality.LOCAL] * len(self.record.roles)
            self.version += 1

    def _parameters(self, optimizer: Optimizer) -> list[Tensor]:
        held = [p for group in optimizer.param_groups for p in group["params"]]
        return [held[n] for n in self._chosen if n < len(held)]

    def _note_sync(self) -> None:
        """Record an update whose gradients DDP has not averaged, unless it looks like local SGD."""
        facts, roles = self.record, self.record.roles
        if self._is_synced:
            if len(self._unsynced) == 1 and facts.unsynced is None:
                facts.unsynced = self._unsynced[0]
                roles = ["" if x == equality.UNSYNCED else x for x in roles]
            self._unsynced = []
        elif self._has_synced:  # but not in its last pass
            facts.unsynced = facts.unsynced or self._updates
        elif facts.unsynced is None:
            if not self._unsynced:
                self._collectives = torch_internals.collectives_begun()
            self._unsynced = [*self._unsynced[: _NEVER - 1], self._updates]
            is_alone = torch_internals.collectives_begun() == self._collectives
            is_never = is_alone and self._unsynced[0] == 1 and len(self._unsynced) == _NEVER
            role = equality.NEVER if is_never else equality.UNSYNCED
            roles = [role if x in ("", equality.UNSYNCED) else x for x in roles]
        facts.roles, self._has_synced = roles, False

    def _survey(self, optimizer: Optimizer) -> None:
        """Choose parameters to follow, and find what should keep each equal across ranks."""
        held: list[Any] = [p for group in optimizer.param_groups for p in group["params"]]
        models = [x for x in self._observer.models if x.is_alive]
        called = {id(ddp) for x in models if (ddp := x.ddp()) is not None}
        names: dict[Tensor, str] = {
            p: name for x in models for name, p in x.root.named_parameters()
        }
        roles: dict[Tensor, str] = {}
        wrappers = (x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))
        for ddp in (x for x in wrappers if "reducer" in vars(x)):
            own = dict(ddp.module.named_parameters())
            # A hook may average in a way of its own, as that of local SGD does.
            if set(held).isdisjoint(own.values()) or torch_internals.has_comm_hook(ddp):
                continue
            group, reduced = _name_of(ddp.process_group), torch_internals.reduced_parameters(ddp)
            self.record.group = self.record.group or group
            for name, p in own.items() if group == self.record.group else ():
                if name not in ddp.parameters_to_ignore:
                    role = "" if id(ddp) in called else equality.AROUND
                    roles[p], names[p] = role if id(p) in reduced else equality.ADDED, name
        if not self.record.group and any(_is_fully_sharded(x.root) for x in models):
            self.record.group = _name_of(dist.group.WORLD)
            if (shard := next(filter(is_shard, held), None)) is not None:
                self.record.shard = str(shard.device_mesh.get_coordinate()[-1])
                roles = dict.fromkeys(filter(is_shard, held), equality.SHARD)
        trained = [n for n, p in enumerate(held) if snapshots.can_follow(p)]
        suspects = [n for n in trained if roles.get(held[n])][: MAX_PARAMETERS // 2]
        self._chosen = sorted({*suspects, *snapshots.spread_over(held)})
        chosen = self._parameters(optimizer)
        self.record.names = [names.get(p, f"parameter {n}")[:200] for n, p in enumerate(chosen)]
        self.record.roles = [roles.get(p, equality.LOCAL) for p in chosen]


def _dense_arguments(each: BackwardPass) -> list[Tensor]:
    given = [(x.call.args, x.call.kwargs) for x in each.invocations]
    return [x for x in tensors_in(given) if is_dense(x)]


def _name_of(group: Any) -> str:
    """Return the size of a process group, and a checksum of its ranks."""
    ranks = dist.get_process_group_ranks(group)
    return f"{len(ranks)}:{crc32(repr(ranks).encode())}"


def _is_fully_sharded(model: nn.Module) -> bool:
    """Return whether FSDP spreads a model over all ranks, with no other parallelism."""
    shards: list[Any] = [p for p in all_parameters(model) if is_shard(p)]
    is_fsdp = any(kind.__name__ == "FSDPModule" for kind in type(model).__mro__)
    sizes = {p.device_mesh.size() for p in shards}
    return is_fsdp and sizes == {dist.get_world_size()} and all(map(is_by_rows, shards))
