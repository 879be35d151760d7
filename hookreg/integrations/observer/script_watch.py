"""Filling the record of a script from its optimizers, its schedulers and what it loads."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain, islice
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from hookreg._internal.lines import users_line
from hookreg._internal.modules import all_parameters
from hookreg._internal.optimizer_list import parameters_of
from hookreg._internal.schedulers import plateau_of
from hookreg._internal.storage import is_dense
from hookreg._internal.trees import tensors_in
from hookreg.core.records import Event
from hookreg.core.script import LoadRecord, ModelRecord, OptimizerRecord, ScriptRecord, Use
from hookreg.data.loader_records import record_of_loader
from hookreg.integrations.observer.evidence import key_of
from hookreg.integrations.observer.models import Invocation, Model, callers

_RECENT_EVENTS, _MAX_ARGUMENTS = 16, 256
_MAX_DATASETS = 1024
_MOMENTS = ("betas", "momentum", "alpha")
_STAGE, _MAX_STAGES = 16, 8  # the fewest passes of one optimizer that count as a stage


class ScriptWatch:
    """Keeps a `ScriptRecord` up to date."""

    def __init__(self) -> None:
        self.record = ScriptRecord()
        self._optimizers = weakref.WeakKeyDictionary[Optimizer, OptimizerRecord]()
        self._last_input: Hashable = None
        self._calls_before = 0  # at the latest backward pass
        self._unset_passes = weakref.WeakKeyDictionary[Any, float]()  # by sampler, at epoch 0
        self._schedulers = weakref.WeakSet[Any]()
        # For each recent state dict: its first tensor's id, and the updates made by then.
        self._taken: deque[tuple[int, int]] = deque(maxlen=64)

    def optimizer(self, optimizer: Optimizer, line: str | None = None) -> OptimizerRecord:
        """Return an optimizer's record, which is new if the optimizer is. `line` has built it."""
        if (record := self._optimizers.get(optimizer)) is None:
            record = OptimizerRecord(type(optimizer).__name__, line, _ids(optimizer))
            self._optimizers[optimizer] = record
            self.record.optimizers.append(record)
        return record

    def note_step(self, optimizer: Optimizer, line: str | None) -> None:
        """Count a step that has gradients."""
        record = self.optimizer(optimizer)
        record.steps, record.idle_steps, record.step_line = record.steps + 1, 0, line
        record.last_update = self.record.updates = self.record.updates + 1
        # The passes before an optimizer's first step have lost their graphs, or are another's.
        for model in self.record.models if record.steps == 1 else ():
            is_later = (
                model.backwards > model.stages[-1] + (_STAGE if model.stages[-1] else 2)
                and len(model.stages) < _MAX_STAGES
            )
            if (
                is_later
                and (root := model.module()) is not None
                and record.parameter_ids & _ids_in(root)
            ):
                model.parameter_ids |= _ids_in(root)  # it may have got adapters or a new head
                model.stages.append(model.backwards)
        if record.steps & (record.steps - 1) == 0:  # groups may be added
            record.parameter_ids |= _ids(optimizer)
            for model in self.record.models:
                is_held = model.module() is not None and model.parameter_ids & record.parameter_ids
                model.is_optimized |= bool(is_held)
            record.has_state = any(map(optimizer.param_groups[0].get, _MOMENTS))

    def note_idle_step(self, optimizer: Optimizer, events: Iterable[Event]) -> None:
        """Count a step without any gradient. `events` are the script's, latest first."""
        record = self.optimizer(optimizer)
        record.idle_steps += 1
        record.is_frozen = not any(p.requires_grad for p in parameters_of(optimizer))
        record.idle_events = [Event(x.name, x.line) for x in islice(events, _RECENT_EVENTS)][::-1]

    def note_scheduler(self, scheduler: Any, argument: Any, line: str | None) -> None:
        """Count a scheduler's step. Its first is the one that its constructor makes."""
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        is_new = scheduler not in self._schedulers and getattr(scheduler, "last_epoch", 0) == -1
        self._schedulers.add(scheduler)
        for optimizer, record in self._optimizers.items():
            if getattr(optimizer, "param_groups", ()) is groups:
                if is_new or record.scheduler is None:
                    record.scheduler = type(scheduler).__name__, line
                if not is_new:
                    record.scheduler_steps, record.scheduler_line = record.scheduler_steps + 1, line
                    record.scheduler_mode = getattr(plateau_of(scheduler), "mode", None)
                    is_number = isinstance(argument, float) or getattr(argument, "is_cpu", False)
                    if is_number and len(record.scheduler_arguments) < _MAX_ARGUMENTS:
                        record.scheduler_arguments.append(float(torch.as_tensor(argument).detach()))

    def note_call(self, record: ModelRecord, use: Use, line: str | None) -> None:
        """Count a model's call that is about to run, and sample its weights now and then."""
        self.record.calls += 1
        record.last_call, record.last_use = self.record.calls, use
        record.last_line = line or record.last_line
        record.resample(self.record.backwards)

    def note_place(self, invocation: Invocation, first: Tensor | None, frame: FrameType) -> None:
        """Record the line of a model's call, and whether it needs the model in training mode.

        `first` is the first argument of a call outside training.
        """
        record, call = invocation.model.record, invocation.call
        key = None if first is None else key_of(first)
        if call.line or record.last_use not in record.lines:
            call.line = record.last_line = call.line or users_line(frame)
            record.lines.setdefault(record.last_use, call.line)
            record.needs_training_mode |= key is not None and key == self._last_input
            record.needs_training_mode |= any(
                x.f_code.co_name == "update_bn" for x in islice(callers(frame), 4)
            )
        self._last_input = key

    def note_backward(self, reached: Sequence[Invocation], models: Iterable[Model]) -> None:
        """Count a backward pass that reaches these calls. `models` are all that the script has."""
        script, own = self.record, {x.model for x in reached}
        script.backwards += 1
        for model in own:
            model.record.backwards += 1
        if script.backwards & (script.backwards - 1) == 0 or script.backwards < 64:
            ids = [x.record.parameter_ids for x in own]
            holders = (x for x in script.optimizers if any(x.parameter_ids & each for each in ids))
            script.is_shared_pass = len({x.parameter_ids for x in holders}) > 1 and len(own) > 1
            script.is_adversarial |= script.is_shared_pass
            for model in (x for x in models if x not in own):
                _compare_inputs(model, reached, self._calls_before)
        self._calls_before = script.calls

    def note_loader(self, loader: DataLoader[Any], frame: FrameType) -> None:
        """Record that the script begins a pass over a loader."""
        record, script = record_of_loader(loader), self.record
        if len(script.datasets_read) < _MAX_DATASETS:
            script.datasets_read.add(record.dataset_id)
            self._note_epoch(loader.sampler, record.dataset_id, frame)
            if record.size and record.batches == 0 and record.drops_last:
                script.empty_loaders[users_line(frame)] = record.size

    def _note_epoch(self, sampler: Any, dataset: int, frame: FrameType) -> None:
        if type(sampler) is DistributedSampler and sampler.shuffle:
            passes = self._unset_passes[sampler] = self._unset_passes.get(sampler, 0) + 1
            if sampler.epoch:
                self._unset_passes[sampler] = -math.inf
                self.record.unset_epochs.pop(dataset, None)
            elif passes > 1:
                self.record.unset_epochs[dataset] = users_line(frame)

    def note_state_dict(self, state: Any) -> None:
        """Remember when a module's `state_dict` was taken."""
        if (first := _first_tensor(state)) is not None:
            self._taken.append((id(first), self.record.updates))

    def note_load(self, module: nn.Module, state: Any, line: str | None, result: Any) -> None:
        """Record a call of `load_state_dict` that has returned `result`."""
        missing, unexpected = map(list, result)
        entries = len(state) - len(unexpected) + len(missing)
        record = LoadRecord(type(module).__name__, id(module), line, entries, missing, unexpected)
        if (taken := dict(self._taken).get(id(_first_tensor(state)))) is not None:
            own = chain(module.named_parameters(), module.named_buffers())
            pairs = [(state[name], x) for name, x in own if name in state]
            if pairs and all(_are_same(*pair) for pair in pairs):
                record.updates_since_alias = self.record.updates - taken
        self.record.loads.append(record)

    def note_early_loads(self, loads: Iterable[tuple[Any, ...]]) -> None:
        """Record the `load_state_dict` calls that the script made before hookreg was imported."""
        for reference, *load in loads:
            if (module := reference()) is not None:
                self.note_load(module, *load)


def _compare_inputs(model: Model, reached: Sequence[Invocation], calls_before: int) -> None:
    """Note whether a copy was called for this backward pass, and on inputs of its own."""
    record = model.record
    sources = [x.call for x in reached if x.model.record.shapes == record.shapes]
    record.gives_targets = (
        bool(sources) and record.last_call > calls_before and record.uses.total() > 1
    )
    if record.gives_targets:
        calls = [x.call for each in model.recent.values() for x in each]
        own, theirs = (
            [x for call in side for x in tensors_in(call.args)[:1]] for side in (calls, sources)
        )
        pairs = [(a, b) for a in own for b in theirs if a.shape == b.shape and a.device == b.device]
        record.has_own_inputs = bool(pairs) and not any(a.equal(b) for a, b in pairs)


def _ids(optimizer: Optimizer) -> frozenset[int]:
    return frozenset(map(id, parameters_of(optimizer)))


def _ids_in(module: nn.Module) -> frozenset[int]:
    return frozenset(map(id, all_parameters(module)))


def _first_tensor(state: Any) -> Tensor | None:
    first = next(iter(state.values()), None) if isinstance(state, Mapping) else None
    return first if isinstance(first, Tensor) else None


def _are_same(given: Any, own: Tensor) -> bool:
    are_dense = isinstance(given, Tensor) and is_dense(given) and is_dense(own)
    return are_dense and given.data_ptr() == own.data_ptr()
