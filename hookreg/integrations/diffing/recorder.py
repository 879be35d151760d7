"""Dividing a script's passes and optimizer steps into updates, and recording a few of those."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hookreg._internal.lines import quoted, users_line
from hookreg._internal.modules import all_parameters
from hookreg.core.errors import first_line
from hookreg.distributed.group import own_rank, world_size
from hookreg.explain.diff.recording import Update
from hookreg.explain.diff.tolerance import coarsest
from hookreg.explain.ranks.snapshots import joint_checksum, spread_over
from hookreg.integrations.diffing import settings
from hookreg.integrations.diffing.calls import CallRecorder, Room
from hookreg.integrations.diffing.passes import add_calls, add_loss, new_pass
from hookreg.integrations.diffing.states import StateRecorder, full_name, module_names
from hookreg.integrations.hosting import Arguments, with_wrapped_closure
from hookreg.integrations.observer.models import Invocation, Model
from hookreg.integrations.observer.passes import BackwardPass, PassListener, PassObserver
from hookreg.integrations.observer.top_level import calling_frame
from hookreg.integrations.watching import discovery

NUMBERS = 3_000_000  # in a recording, half of them for the forward passes. Each takes 20 bytes
MAX_PASSES = 4096  # of one update
_EVIDENCE_MB = 256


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
        self._is_recorded = number >= self._first
        numbers = NUMBERS // 2 // (self._last - self._first + 1)
        self._room = Room(numbers // world_size())
        self._states = StateRecorder(self._update, self._observer, numbers)
        self._stepped = {}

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
        if not (self._is_recorded and torch.is_grad_enabled()):
            return
        model, self.device = invocation.model, invocation.model.device
        self._states.note_model(model)
        self._call = CallRecorder(module_names(model), model.device, self._room.numbers)
        name = full_name(model, invocation.name)
        self._call.start(name, model.root, invocation.call, quoted(line))

    def _stop_call(self) -> None:
        if self._call is not None:
            self._call.stop()
        self._call = None

    def after_call(self, invocation: Invocation, output: Any) -> None:
        if (call := self._call) is not None:
            call.finish(output)
            self._call, self._calls[invocation] = None, call

    def before_backward(self, each: BackwardPass) -> None:
        self.close_update()
        if not self._is_recorded or each.loss is None:
            return
        if is_first := not self._update.passes:
            self._update.events["gradients left from before"] = self._has_old_gradients()
        record = new_pass(each.loss, self._line_of("backward"))
        calls = filter(None, map(self._calls.get, each.invocations))
        add_calls(record, calls, self._room, is_first=is_first)
        add_loss(record, each.operations or [], self._room)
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
        self._has_noted = True
        if self._is_recorded:
            discovery.models_of(optimizer, self._observer)
            self._update.line = self._update.line or line
            self._states.before_step(optimizer, len(self._stepped) + 1)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and optimizer is self._stepping:
            self._stepping = None
            if self._has_noted:
                self._attempt(self._note_step, optimizer)

    def _note_step(self, optimizer: Optimizer) -> None:
        held = list(settings.of_groups(optimizer))
        if self._is_recorded:
            self._states.after_step(held, len(self._stepped) + 1)
        elif not self._stepped:
            self.earlier.append(joint_checksum(held[n] for n in spread_over(held)))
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
        if self._is_recorded:
            self._states.finish()
            update.is_cut |= self._room.was_short
            self.updates.append(update)
        self._begin_update(update.number + 1)
        if update.number == self._last:
            self._on_done(None)

    def _note_events(self, update: Update) -> None:
        count = self._observer.event_count - self._events_seen
        self._events_seen += count
        events = [event for event, _ in self._observer.events][-count:] if count else []
        limits = [x.value[1] if x.value else "by value" for x in events if x.name == "clip"]
        names = [x.name for x in events]
        update.events["the limit of clipping"] = limits[-1] if limits else None
        update.events["loads of a state dict"] = len(self.script.record.loads)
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
