"""Filling one engine's records from what the observer has heard."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from hookreg._internal import rng, torch_internals
from hookreg._internal.batch_parts import first_tensor, target_of
from hookreg._internal.deferred_scalars import DeferredScalars, Reading
from hookreg.core.records import NO_LOADER, PROBED_STEPS, BatchRecord, ModelCall, Unread
from hookreg.core.task import Task
from hookreg.integrations.observer.loaders import Match
from hookreg.integrations.observer.models import Invocation, Model
from hookreg.integrations.observer.observer import Observer


def batch_of_calls(
    task: Task, calls: list[ModelCall], loss: Tensor | None, loaded: int | None = None
) -> BatchRecord:
    """Return a batch record built from a loop's calls of its model."""
    given = [*calls[-1].args, *calls[-1].kwargs.values()] if calls else []
    batch = BatchRecord(
        {"input": Unread.unwrap(given[0]) if given else None}, weight=1.0, calls=calls
    )
    batch.loss = torch.zeros(()) if loss is None else loss.detach().reshape(())
    batch.random = calls[0].random if calls else rng.torch_state(task.device)
    batch.epoch = task.epoch
    if calls:
        batch.model_output = calls[-1].output
        batch.inputs = {"input": calls[0].args, "keywords": calls[0].kwargs}
    # The output stands in for the target. It has no rows if the budget had no room for it.
    output = first_tensor(batch.model_output)
    rows = output if not isinstance(output, Tensor) or output.numel() else None
    inputs = given[0] if len(given) == 1 else dict(enumerate(given))
    task.run_state.sizer.measure(batch, {"input": inputs, "target": rows}, loaded)
    return batch


class Recorder:
    """Builds one task's records from observed calls. `prefixes` names each model in the task."""

    def __init__(self, task: Task, observer: Observer, prefixes: Mapping[Model, str]) -> None:
        self.task, self.observer, self.prefixes = task, observer, dict(prefixes)
        self._events_taken = 0
        self._probe: Callable[[], Any] | None = None
        state, script = task.run_state, observer.script.record
        if state.sections.timeline is state.script.timeline:  # the engine has begun to time
            script.timeline = state.script.timeline
        state.script = script

    def batch_of(
        self, invocations: Sequence[Invocation], loss: Tensor | None, *, is_training: bool = True
    ) -> BatchRecord:
        """Return the record of the batch that these calls were for."""
        own = sorted((x for x in invocations if x.model in self.prefixes), key=lambda x: x.time)
        calls = [self.call_of(x) for x in own]
        matches = [x.match for x in own if x.match is not None]
        match = next((x for x in matches if x.shares_memory), next(iter(matches), None))
        batch = batch_of_calls(self.task, calls, loss, match and match.loaded.count)
        self.add_source(batch, match, is_training=is_training)
        if not is_training:
            batch.trace, batch.graphs_kept = own[0].trace, own[0].graphs_kept
            batch.split = batch.split if match else NO_LOADER
        if match is not None and any(x.loaded is not match.loaded for x in matches):
            batch.indices = batch.unconfirmed_indices = None  # a row may be either loader's
        elif batch.indices and not all(x.match and x.match.has_only_loaded for x in own):
            batch.indices, batch.unconfirmed_indices = None, batch.indices
        return batch

    def call_of(self, invocation: Invocation) -> ModelCall:
        """Return an observed call, with its module named as in the task's model."""
        name = ".".join(filter(None, [self.prefixes[invocation.model], invocation.name]))
        if invocation.is_named and invocation.call.module != name:  # by another optimizer's task
            return replace(invocation.call, module=name)
        # The observer's own record, so that what it lets go is freed.
        invocation.call.module, invocation.is_named = name, True
        return invocation.call

    def add_source(self, batch: BatchRecord, match: Match | None, *, is_training: bool) -> None:
        """Fill in the loader that a batch has come from, and its place in that loader's data."""
        if match is None:
            return
        loaded = match.loaded
        batch.split, epoch = self.observer.loaders.place_of(loaded.source, is_training=is_training)
        batch.epoch = max(epoch, self.task.epoch) if is_training else epoch  # it may be resumed
        batch.loader, batch.number = loaded.source.record, loaded.number
        batch.on_host = loaded.sample
        if match.shares_memory or match.is_only_one:
            batch.target = target_of(loaded.sample)
        if not loaded.is_as_read():  # the script may have reordered its rows in place
            return
        if match.shares_memory and match.has_only_loaded:
            batch.indices = loaded.indices
        else:
            batch.unconfirmed_indices = loaded.indices

    def limit_outputs(self, batch: BatchRecord) -> None:
        """Free a batch's outputs that exceed the budget, ahead of its backward pass."""
        if batch.calls:
            self.observer.limit_outputs(batch.calls)
            batch.model_output = batch.calls[-1].output

    def release_earlier_batches(self) -> None:
        """Free the previous batch's tensors that the budget does not count, before the next."""
        step = self.task.run_state.step
        if step.is_open and step.batches and not (batch := step.batches[-1]).awaits_gradients:
            batch.on_host = batch.inputs = batch.target = batch.unconfirmed_indices = None
            if not all(call.has_arguments for call in batch.calls or ()):
                batch.sample = {"input": None}

    def add_events(self) -> None:
        """Append the script's events since the last such call to the latest step's record."""
        observer = self.observer
        if observer.event_count == self._events_taken:
            return
        new = islice(reversed(observer.events), observer.event_count - self._events_taken)
        self.task.run_state.step.events += [
            event._replace(norms=norms[id(self)]) if id(self) in norms else event
            for event, norms in reversed(list(new))
        ]
        self._events_taken = observer.event_count

    def probe_gradients(self) -> None:
        """Have the events of the first few steps measure one gradient. Call it after each step."""
        task, probes = self.task, self.observer.probes
        if task.run_state.history.updates >= PROBED_STEPS:
            probes.pop(id(self), None)
        elif id(self) not in probes:
            trained = [p for _, p in task.trained_parameters if _has_plain_gradient(p)]
            if chosen := [p for p in trained if p.ndim > 1] or trained:
                self._probe = partial(_gradient_norm, chosen[-1], task.readings)
                probes[id(self)] = self._probe  # which holds it weakly

    def note_scheduler(self, scheduler: Any) -> None:
        """Tell the detectors of a scheduler that the script steps, if it is this task's."""
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        if groups is self.task.optimizer.param_groups:
            self.task.run_state.optimization.observed_schedulers.add(scheduler)


def _has_plain_gradient(parameter: Tensor | None) -> bool:
    gradient = parameter.grad if type(parameter) is nn.Parameter else None
    return type(gradient) is Tensor and not gradient.is_sparse


def _gradient_norm(parameter: Tensor, readings: DeferredScalars) -> Reading:
    if not _has_plain_gradient(parameter) or torch_internals.is_transforming():
        return [0.0]
    return readings.later([parameter.grad.detach().norm().float()])  # type: ignore[union-attr]
