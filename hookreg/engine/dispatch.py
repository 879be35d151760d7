"""Calling hooks, in order."""

from __future__ import annotations

import copy
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from hookreg._internal import torch_internals
from hookreg._internal.log import log
from hookreg.checkpoint.portable import portable
from hookreg.core.errors import first_line
from hookreg.core.hook import EVENTS, Hook, Stage, handles
from hookreg.core.ordering import order_hooks
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task
from hookreg.engine import alternation, closure

_MODIFY = Stage.MODIFY  # looking up an enum's member takes longer than many a hook
TURNED_OFF = "is turned off for this run, because it raised"
_STEP_EVENTS = (
    *("on_batch_start", "on_forward", "on_loss_and_meter"),
    *("on_backward", "on_update", "on_step"),
)


class Dispatcher:
    """Calls a run's hooks for each event, in order."""

    def __init__(self, task: Task, hooks: Sequence[Hook]) -> None:
        self.task = task
        self._sections, self._device_type = task.sections, task.device.type
        self._turned_off: set[int] = set()  # the ids of hooks
        self.plan = order_hooks(hooks)
        self.active = [hook for hook in self.plan if task.rank == 0 or not hook.primary_only]
        # Other ranks get a no-op for a primary_only hook, because ranks may have to sync after it.
        self._all_handlers = {
            event: [
                (hook, self._handler(hook, event), f"the hook {hook.name}, {event}")
                for hook in self.handling(event)
            ]
            for event in (*EVENTS, "see_batch", "see_trace", "see_changed_loss")
        }
        self.next_change = math.inf  # the iteration at which `apply_pauses` has work to do
        self.unpause_all()
        self._batches = 0  # that have been shown to the hooks
        self._pass: object = None  # of the latest of those, if it was trained on
        self._spared_until: dict[int, float] = {}  # by the hook's id
        local = [hook for hook in self.handling("on_backward") if hook.rank_local]
        self.last_rank_local = local[-1] if local else None
        self.may_modify_gradients = any(x.stage is _MODIFY for x in self.handling("on_backward"))
        self.may_modify_loss = any(x.stage is _MODIFY for x in self.handling("on_loss_and_meter"))

    def _handler(self, hook: Hook, event: str) -> Any:
        is_active = self.task.rank == 0 or not hook.primary_only
        handler = getattr(hook if is_active else Hook(), event)
        optimization = self.task.run_state.optimization
        if event == "on_log":
            handler = partial(_with_own_copy, handler)
        if hook.only_reads:
            handler = partial(self.attempt, hook, handler)
        elif event in closure.EVENTS and optimization.needs_closure:
            handler = closure.repeated_if_it_modifies(hook, handler)
        if optimization.alternates:
            handler = alternation.in_own_turns(hook, event, handler)
        return handler

    def attempt(self, hook: Hook, check: Callable[..., object], *arguments: object) -> None:
        """Run a check without gradients or autocast. If it raises, turn its hook off."""
        if id(hook) in self._turned_off:
            return
        had_gradients, kind = torch_internals.swap_grad_mode(False), self._device_type
        try:
            if torch.is_autocast_enabled(kind):
                with torch.autocast(kind, enabled=False):
                    check(*arguments)
            else:
                check(*arguments)
        except Exception as error:
            if any(note.startswith("In the hook ") for note in getattr(error, "__notes__", ())):
                raise  # another hook's, from its on_incident
            self._turned_off.add(id(hook))
            self.task.run_state.unchecked.append(f"{hook.name}: it raised an error")
            log.warning("Notice: %s %s %s", hook.name, TURNED_OFF, first_line(error))
            log.debug("%s", "".join(traceback.format_exception(error)).rstrip())
        finally:
            torch_internals.swap_grad_mode(had_gradients)

    def handling(self, event: str) -> list[Hook]:
        return [hook for hook in self.plan if handles(hook, event)]

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Fire no event of a step inside the block."""
        self._handlers.update({event: [] for event in _STEP_EVENTS})
        try:
            yield
        finally:
            self.unpause_all()

    def spare_batches(self, hook: Hook, count: float) -> None:
        if self._pass is not None:
            self._spared_until[id(hook)], self._next_return = self._batches + count + 1, 0.0

    def show_batch(self, batch: BatchRecord) -> None:
        """Fire `see_batch`, for the hooks that have not asked to be spared this training batch."""
        self._batches += 1
        this_pass = (batch.epoch, batch.loader) if batch.split == "train" else None
        if this_pass != self._pass:
            self._pass, self._spared_until, self._next_return = this_pass, {}, 0.0
        if self._batches >= self._next_return:
            spared = {key: x for key, x in self._spared_until.items() if x > self._batches}
            self._spared_until, self._next_return = spared, min(spared.values(), default=math.inf)
            handlers = self._all_handlers["see_batch"]
            self._handlers["see_batch"] = [x for x in handlers if id(x[0]) not in spared]
        self.fire("see_batch", batch)

    def pause(self, hook: Hook, until: float) -> None:
        self._paused[id(hook)], self.next_change = until, 0

    def unpause_all(self) -> None:
        self._handlers: dict[str, list[tuple[Hook, Any, str]]] = dict(self._all_handlers)
        self._paused: dict[int, float] = {}  # by id, since a hook that is a dataclass has no hash
        self.next_change = math.inf
        self._next_return = 0.0  # the batch at which `show_batch` has to list its hooks again

    def apply_pauses(self, iteration: int) -> None:
        """Apply or end pauses before a step, so that a hook gets all of its events or none."""
        paused = self._paused = {key: x for key, x in self._paused.items() if x > iteration}
        self.next_change = min(paused.values(), default=math.inf)
        for event in _STEP_EVENTS:
            self._handlers[event] = [x for x in self._all_handlers[event] if id(x[0]) not in paused]

    def fire(self, event: str, *arguments: object) -> None:
        if not (handlers := self._handlers[event]):
            return
        task, sections = self.task, self._sections
        outer = sections.detail
        try:
            if sections.listeners:
                for hook, handler, sections.detail in handlers:
                    self._call_timed(hook, handler, *arguments)
            else:
                for hook, handler, sections.detail in handlers:  # noqa: B007
                    handler(task, *arguments)
        except Exception as error:
            error.add_note(self._note(hook, event))
            raise
        sections.detail = outer

    def fire_start(self, *, savers: bool) -> None:
        """Fire `on_start` for the hooks before the SAVE stage, or with `savers` for the rest."""
        self._handlers["on_start"] = self._part("on_start", savers=savers)
        self.fire("on_start")

    def check_start(self) -> None:
        for hook in self.active:
            self._call(hook, "check_start", self.task)

    def _part(self, event: str, *, savers: bool) -> list[tuple[Hook, Any, str]]:
        handlers = self._all_handlers[event]
        saving = (n for n, (hook, _, _) in enumerate(handlers) if hook.stage is Stage.SAVE)
        first = next(saving, len(handlers))
        return handlers[first:] if savers else handlers[:first]

    def fire_backward(
        self, is_vetoed_after: Callable[[Hook], bool], together: bool = False
    ) -> None:
        """Fire `on_backward` for each hook until the step is vetoed.

        Gradient norms are measured again after a MODIFY hook. With `together`, measuring them takes
        all ranks, so it is done up front and not when one rank asks.
        """
        task, sections = self.task, self._sections
        step, outer = task.run_state.step, sections.detail
        for hook, handler, sections.detail in self._handlers["on_backward"]:
            if together and (hook.stage is not Stage.PREPARE or hook.primary_only):
                _ = task.grad_norms
            try:
                self._call_timed(hook, handler) if sections.listeners else handler(task)
            except Exception as error:
                error.add_note(self._note(hook, "on_backward"))
                raise
            if hook.stage is _MODIFY:
                step.grad_norms = None
            if (step.vetoes or hook is self.last_rank_local) and is_vetoed_after(hook):
                break
        sections.detail = outer

    def _call_timed(self, hook: Hook, handler: Callable[..., None], *arguments: object) -> None:
        outer = self._sections.current
        self._sections.enter(f"hook {hook.name}")
        handler(self.task, *arguments)
        self._sections.enter(outer)

    def is_firing_last(self) -> bool:
        """Whether the hook that is running comes after all others."""
        return str(self._sections.detail).startswith(f"the hook {self.plan[-1].name}, ")

    def fire_exception(self, error: BaseException, *, savers: bool) -> None:
        """Fire `on_exception` for the hooks before the SAVE stage, or with `savers` the rest.

        An error in one hook is logged, and the others are still called.
        """
        for hook, handler, _ in self._part("on_exception", savers=savers):
            try:
                handler(self.task, error)
            except (Exception, SystemExit):
                log.exception("The hook %s failed in on_exception.", hook.name)

    def states(self, *, shared: bool) -> dict[str, Any]:
        """Return state dicts by name: with `shared`, of the hooks with a `checkpoint_entry`.

        Without `shared`, it returns those of the other hooks.
        """
        return {
            hook.checkpoint_entry or hook.name: portable(
                self._call(hook, "state_dict"), f"The hook {hook.name}"
            )
            for hook in self.active
            if handles(hook, "state_dict") and shared == (hook.checkpoint_entry is not None)
        }

    def load_states(self, shared: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        for hook in self.active:
            state = shared.get(hook.checkpoint_entry or "", own.get(hook.name))
            if state is not None:
                self._call(hook, "load_state_dict", copy.deepcopy(state))

    def _call(self, hook: Hook, method: str, *arguments: object) -> Any:
        try:
            return getattr(hook, method)(*arguments)
        except Exception as error:
            error.add_note(self._note(hook, method))
            raise

    def _note(self, hook: Hook, method: str) -> str:
        place = f"iteration {self.task.iteration}, rank {self.task.rank}"
        return f"In the hook {hook.name}, {method}, at {place}."


def _with_own_copy(handler: Callable[[Task, Any], None], task: Task, values: Any) -> None:
    handler(task, copy.deepcopy(values))
