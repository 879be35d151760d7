"""Calling hooks, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hookreg.core.hook import EVENTS, Hook, Stage, handles
from hookreg.core.log import log
from hookreg.core.ordering import order_hooks
from hookreg.core.task import Task

_MODIFY = Stage.MODIFY  # looking up an enum's member takes longer than many a hook


class Dispatcher:
    def __init__(self, task: Task, hooks: Sequence[Hook]) -> None:
        self.task = task
        self.firing: Hook | None = None
        self.plan = order_hooks(hooks)
        self.hooks = [hook for hook in self.plan if task.rank == 0 or not hook.primary_only]
        # Every rank passes every turn, because the ranks may have to meet after one.
        self._handlers = {
            event: [
                (hook, getattr(hook, event) if task.rank == 0 or not hook.primary_only else _pass)
                for hook in self.plan
                if handles(hook, event)
            ]
            for event in EVENTS
        }

    def fire(
        self, event: str, *arguments: object, is_last: Callable[[Hook], bool] | None = None
    ) -> None:
        task = self.task
        is_timed = task.sections.listeners
        for hook, handler in self._handlers[event]:
            self.firing = hook
            try:
                if is_timed or arguments:
                    self._call_in_section(hook, handler, arguments)
                else:
                    handler(task)
            except Exception as error:
                error.add_note(self.whereabouts(hook, event))
                raise
            if hook.stage is _MODIFY:
                task.measured_norms = None
            if is_last is not None and is_last(hook):
                return

    def _call_in_section(
        self, hook: Hook, handler: Callable[..., None], arguments: Sequence[object]
    ) -> None:
        sections = self.task.sections
        outer = sections.current
        sections.enter(f"hook {hook.name}")
        handler(self.task, *arguments)
        sections.enter(outer)

    def fire_exception(self, error: BaseException) -> None:
        """Tell every hook, whatever the others do."""
        for hook, handler in self._handlers["on_exception"]:
            try:
                handler(self.task, error)
            except (Exception, SystemExit):
                log.exception("The hook %s failed in on_exception.", hook.name)

    def whereabouts(self, hook: Hook, method: str) -> str:
        task = self.task
        return (
            f"In the hook {hook.name}, {method}, at iteration {task.iteration}, rank {task.rank}."
        )


def _pass(*_: object) -> None:
    pass
