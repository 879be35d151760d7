"""Calling hooks, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hookreg.core.hook import EVENTS, Hook, Stage, handles
from hookreg.core.log import log
from hookreg.core.ordering import order_hooks
from hookreg.core.task import Task


class Dispatcher:
    def __init__(self, task: Task, hooks: Sequence[Hook]) -> None:
        self.task = task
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
        task, sections = self.task, self.task.sections
        for hook, handler in self._handlers[event]:
            outer = sections.current if sections.listeners else None
            if outer is not None:
                sections.enter(f"hook {hook.name}")
            try:
                handler(task, *arguments)
            except Exception as error:
                error.add_note(self.whereabouts(hook, event))
                raise
            if outer is not None:
                sections.enter(outer)
            if hook.stage is Stage.MODIFY:
                task.measured_norms = None
            if is_last is not None and is_last(hook):
                return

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
