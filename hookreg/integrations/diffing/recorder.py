"""Recording a few updates of a script from what the observer hears."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hookreg._internal import graphs
from hookreg._internal.lines import quoted, users_line
from hookreg._internal.modules import all_parameters, named_modules, plain_name
from hookreg._internal.shards import is_shard
from hookreg.core.errors import first_line
from hookreg.distributed.group import own_rank, world_size
from hookreg.explain.diff import sketches
from hookreg.explain.diff.names import owner_of
from hookreg.explain.diff.recording import Entry, Operation, Pass, Sketch, State, Update
from hookreg.explain.diff.tolerance import coarsest
from hookreg.explain.ranks.snapshots import checksums, spread_over
from hookreg.integrations.diffing import settings
from hookreg.integrations.diffing.calls import CallRecorder, Room, extended
from hookreg.integrations.hosting import Arguments, with_wrapped_closure
from hookreg.integrations.observer.models import Invocation, Model
from hookreg.integrations.observer.passes import BackwardPass, PassListener, PassObserver
from hookreg.integrations.observer.top_level import calling_frame
from hookreg.integrations.watching import discovery

NUMBERS = 3_000_000  # in a recording, half of them for the forward passes. Each takes 20 bytes
MAX_PASSES = 4096  # of one update
_MAX_MODULES, _MAX_OPERATIONS, _MAX_TARGETS = 4096, 64, 8
_EVIDENCE_MB = 256
# The autograd nodes of functions whose gradient jumps.
_KINKS = frozenset(
    {"Abs", "AdaptiveMaxPool2D", "Amax", "Amin", "Clamp", "ClampMax", "ClampMin", "Hardtanh"}
    | {"Hardswish", "Hardsigmoid", "LeakyRelu", "Max", "MaxPool2DWithIndices", "Maximum", "Min"}
    | {"MaxPool3DWithIndices", "Minimum", "PreluKernel", "Relu", "Sort", "Threshold", "Topk"}
    | {"Where", "CompiledFunction", "CheckpointFunction"}  # these may hide any
)


class Recorder(PassListener):
    """Records the updates from `first` to `last`, counted from 1, and then calls `on_done`.

    `on_done` gets the reason if the script cannot be recorded.
    """

    def __init__(self, first: int, last: int, on_done: Callable[[str | None], object]) -> None:
        self._first, self._last, self._on_done = first, last, on_done
        self.updates: list[Update] = []
        self.earlier: list[int] = []
        self.device = torch.device("cpu")
        self._observer = PassObserver(self, _EVIDENCE_MB, is_for_detectors=False)
        self.script = self._observer.script
        self._calls = weakref.WeakKeyDictionary[Invocation, CallRecorder]()
        self._call: CallRecorder | None = None  # that is under way
        self._stepping: Optimizer | None = None
        self._stepped: dict[int, Optimizer] = {}  # in this update, by id
        self._earlier_steps: set[frozenset[int]] = set()  # the optimizers of each closed update
        self._events_seen = 0
        self._begin_update(1)
        self.hooks = ExitStack()
        self.hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self.hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
        self.hooks.callback(self._observer.stop)
        self.hooks.callback(self._stop_call)
        self._observer.start()

    def _begin_update(self, number: int) -> None:
        self.place = own_rank(), world_size()  # for when the process group has gone
        self._update, self._passes = Update(number=number), 0
        self._is_close = number >= self._first
        self._numbers = NUMBERS // 2 // (self._last - self._first + 1)
        self._room = Room(self._numbers // world_size())
        self._stepped, self._begun = {}, set[Model]()

    def accepts(self, model: nn.Module) -> bool:
        if discovery.has_flat_shards(model):
            self._on_done("FSDP1 or DeepSpeed holds its model, whose gradients are out of reach")
        return True

    def on_error(self, error: Exception) -> None:
        self._on_done(f"hookreg has failed to record it: {first_line(error)}")

    # The forward and backward passes.

    def before_call(self, model: Model) -> None:
        self.close_update()

    def on_call(self, invocation: Invocation, line: str) -> None:
        self._stop_call()
        if not (self._is_close and torch.is_grad_enabled()):
            return
        model, self.device = invocation.model, invocation.model.device
        names = _module_names(model)
        if model not in self._begun:
            self._begun.add(model)
            self._note_model(model, names)
        self._call = CallRecorder(names, model.device, self._room.numbers)
        name = _joined(model, invocation.name)
        self._call.start(name, model.root, invocation.call, quoted(line))

    def _stop_call(self) -> None:
        if self._call is not None:
            self._call.stop()
        self._call = None

    def after_call(self, invocation: Invocation, output: Any) -> None:
        if (call := self._call) is not None:
            call.finish(output)
            self._call, self._calls[invocation] = None, call

    def _note_model(self, model: Model, names: Mapping[nn.Module, str]) -> None:
        """Record the settings and the buffers of a model, before its first call in an update."""
        if own_rank():
            return
        for module, name in list(names.items())[:_MAX_MODULES]:
            self._update.modules[name] = settings.of_module(module, is_root=module is model.root)
        for name, buffer in _buffers(model):
            self._update.buffers[name] = State(before=sketches.sketch_of(buffer, width=64))

    def before_backward(self, each: BackwardPass) -> None:
        self.close_update()
        if not self._is_close or each.loss is None:
            return
        if not self._update.passes:
            self._update.events["gradients left from before"] = self._has_old_gradients()
        record = Pass(loss=float(each.loss.detach()), line=self._line_of("backward"))
        for call in filter(None, map(self._calls.get, each.invocations)):
            self._room.was_short |= call.room.was_short
            if all([*map(self._room.take_for, call.record.sketches)]) or not self._update.passes:
                record.samples = record.samples or call.record.samples
                record.entries += extended(record, call.record)
        self._note_loss(record, each)
        kinds = map(graphs.operation, graphs.graph_nodes(each.loss))
        record.has_kinks = not _KINKS.isdisjoint(kinds)
        self._update.passes.append(record)

    def after_backward(self, each: BackwardPass) -> None:
        self._passes += 1
        if self._passes > MAX_PASSES:
            self._on_done(f"it has run {MAX_PASSES:,} backward passes with no optimizer's step")

    def _has_old_gradients(self) -> bool:
        parameters = (
            p for x in self._observer.models if x.is_alive for p in all_parameters(x.root)
        )
        gradients = (p.grad for p in parameters if type(p.grad) is Tensor and not p.grad.is_sparse)
        return bool(next(gradients, torch.zeros(())).any())

    def _note_loss(self, record: Pass, each: BackwardPass) -> None:
        targets = 0
        for operation in (each.operations or [])[-_MAX_OPERATIONS:] if self._room.take(64) else ():
            line, own = quoted(operation.line), settings.of_operation(operation)
            record.operations.append(Operation(name=operation.name, line=line, settings=own))
            data = (x.value for x in operation.operands if not (x.requires_grad or x.source))
            for value in (x for x in data if x is not None and x.ndim and sketches.can_sketch(x)):
                sketch, targets = sketches.sketch_of(value, record.samples), targets + 1
                if targets <= _MAX_TARGETS and self._room.take_for(sketch):
                    fields: Any = {"sketch": len(record.sketches), "precision": sketch.dtype}
                    record.entries.append(
                        Entry(role="target", module="", place="", line=line, **fields)
                    )
                    record.sketches.append(sketch)

    def _line_of(self, name: str) -> str:
        events = (event for event, _ in reversed(self._observer.events) if event.name == name)
        return quoted(next((x.line for x in events), None) or "")

    # The update.

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if torch.compiler.is_compiling() or self._stepping is not None:
            return None
        if threading.get_ident() != self._observer.calls.thread:
            return None
        if id(optimizer) in self._stepped:
            self.close_update()
        self._stepping, line = optimizer, quoted(users_line(calling_frame()))
        note = partial(self._attempt, self._note_gradients, optimizer, line)
        self._has_noted = False
        wrapped = with_wrapped_closure(args, kwargs, _evaluate_before, note)
        if wrapped is None:
            note()
        return wrapped

    def _attempt(self, work: Callable[..., object], *arguments: Any) -> None:
        try:
            with self._observer.paused():
                work(*arguments)
        except Exception as error:
            self.on_error(error)

    def _note_gradients(self, optimizer: Optimizer, line: str) -> None:
        """Record the weights and the gradients, after the first evaluation of any closure."""
        found_inf = getattr(optimizer, "found_inf", None)  # which a scaler gives a fused optimizer
        groups = settings.of_groups(optimizer)
        if (
            self._has_noted
            or all(p.grad is None for p in groups)
            or (found_inf is not None and found_inf)
        ):
            return
        self._has_noted, update = True, self._update
        if not self._is_close:
            return
        discovery.models_of(optimizer, self._observer)
        update.line, scale = update.line or line, getattr(optimizer, "grad_scale", None)
        held, script = list(groups), self._observer.script.record
        chosen = [held[n].grad for n in spread_over(held) if not is_shard(held[n])]
        update.gradients = update.gradients or crc32(repr(checksums(chosen)).encode())
        for name, parameter in self._parameters(held).items():
            state = update.parameters.get(name)
            if state is None and (before := self._sketch(parameter)) is not None:
                state = update.parameters[name] = State(before=before)
            # Another optimizer's gradients may be left over, to be cleared before its step.
            is_loose = not any(id(parameter) in x.parameter_ids for x in script.optimizers)
            if parameter in groups or (is_loose and not self._stepped):
                gradient = self._sketch(parameter.grad)
                if gradient is not None and scale is not None:
                    gradient = sketches.combined(gradient, (1 / float(scale), gradient))
                if state is not None:
                    state.gradient, state.group = gradient, groups.get(parameter)

    def _parameters(self, held: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the parameters of all models, and any others that are held, in order of use."""
        names: dict[Tensor, str] = {}
        for model in (x for x in self._observer.models if x.is_alive):
            for name, parameter in model.root.named_parameters():
                names.setdefault(parameter, _joined(model, plain_name(name)))
        loose = (p for p in held if p not in names)
        names |= {p: f"optimizer {len(self._stepped) + 1}.{n}" for n, p in enumerate(list(loose))}
        used = [
            x.module for each in self._update.passes[:1] for x in each.entries if x.role == "output"
        ]
        turns = {name: number for number, name in reversed(list(enumerate(used)))}

        def turn(name: str) -> int:
            return turns.get(name, len(used)) if name in turns or not name else turn(owner_of(name))

        self._width = max(min(self._numbers // 3 // len(names) - 48, sketches.WIDTH), 16)
        self._width = 1 << self._width.bit_length() - 1
        room = self._numbers // 3 // (self._width + 48)
        self._update.is_cut |= len(names) > room
        return {name: p for p, name in sorted(names.items(), key=lambda x: turn(x[1]))[:room]}

    def _sketch(self, tensor: Any) -> Sketch | None:
        """Return a parameter's sketch on rank 0. All ranks must come here, to gather any shards."""
        if is_shard(tensor):
            with torch.no_grad():
                tensor = tensor.full_tensor()
        is_wanted = tensor is not None and not own_rank() and sketches.can_sketch(tensor)
        return sketches.sketch_of(tensor, width=self._width) if is_wanted else None

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and optimizer is self._stepping:
            self._stepping = None
            if self._has_noted:
                self._attempt(self._note_step, optimizer)

    def _note_step(self, optimizer: Optimizer) -> None:
        held = list(settings.of_groups(optimizer))
        for name, parameter in self._parameters(held).items() if self._is_close else ():
            after = self._sketch(parameter)
            if name in self._update.parameters:
                self._update.parameters[name].after = after
        if not (self._is_close or self._stepped):
            self.earlier.append(crc32(repr(checksums(held[n] for n in spread_over(held))).encode()))
        self._stepped[id(optimizer)] = optimizer
        stepped = {p for x in self._stepped.values() for p in settings.of_groups(x)}
        models = (x.root for x in self._observer.models if x.is_alive)
        is_whole = all(p in stepped or p.grad is None for x in models for p in all_parameters(x))
        # Or another optimizer may yet step on the same gradients.
        if is_whole or frozenset(self._stepped) in self._earlier_steps:
            self.close_update()

    def close_update(self) -> None:
        """End the update, if an optimizer has stepped."""
        if not self._stepped:
            return
        update = self._update
        self._earlier_steps.add(frozenset(self._stepped))
        self._note_events(update)
        if self._is_close:
            for model in (x for x in self._observer.models if x.is_alive):
                if model not in self._begun:  # its calls were compiled, or had no gradients
                    self._note_model(model, _module_names(model))
                for name, buffer in _buffers(model):
                    if name in update.buffers:
                        update.buffers[name].after = sketches.sketch_of(buffer, width=64)
            update.is_cut |= self._room.was_short
            self.updates.append(update)
        self._begin_update(update.number + 1)
        if update.number == self._last:
            self._on_done(None)

    def _note_events(self, update: Update) -> None:
        count, self._events_seen = (
            self._observer.event_count - self._events_seen,
            self._observer.event_count,
        )
        events = [event for event, _ in self._observer.events][-count:] if count else []
        limits = [x.value[1] if x.value else "by value" for x in events if x.name == "clip"]
        names = [x.name for x in events]
        update.events["the limit of clipping"] = limits[-1] if limits else None
        update.events["loads of a state dict"] = len(self._observer.script.record.loads)
        update.events["loss scaling"] = "scale" in names
        skipped = names.count("scaler_update") - (update.number > 1) if "scale" in names else 0
        update.events["updates that a scaler has skipped"] = max(skipped, 0)
        entries = (x.precision for each in update.passes for x in each.entries)
        if update.passes and update.passes[0].entries:
            update.events["precision"] = coarsest(entries)


def _evaluate_before(after: Callable[[], None], closure: Callable[[], Any]) -> Any:
    loss = closure()
    after()
    return loss


def _joined(model: Model, name: str) -> str:
    return f"{model.record.label}.{name}".rstrip(".")


def _module_names(model: Model) -> dict[nn.Module, str]:
    return {module: _joined(model, name) for name, module in named_modules(model.root).items()}


def _buffers(model: Model) -> Iterator[tuple[str, Tensor]]:
    for name, buffer in list(model.root.named_buffers())[:_MAX_MODULES]:
        if sketches.can_sketch(buffer):
            yield _joined(model, plain_name(name)), buffer
