"""Steps in which several optimizers take turns, as in a GAN.

Each turn runs the step's batches, and has a `StepRecord` of its own. A bad turn undoes the earlier
ones, so that a bad step still changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from hookreg._internal.buffers import BufferSnapshot
from hookreg._internal.optimizer_list import Alternating, members, parameters_of
from hookreg._internal.trees import map_tensors
from hookreg.core.hook import Hook, Stage
from hookreg.core.records import StepRecord
from hookreg.core.task import Task

Handler = Callable[[Task], None]


class Alternation:
    """Gives each optimizer its turn in a step, and keeps what it takes to undo those turns."""

    def __init__(self, task: Task, optimizer: Alternating) -> None:
        self._task, self._optimizer = task, optimizer
        self._optimization = task.run_state.optimization
        self._turns: list[StepRecord] = []
        self._snapshots: list[_OptimizerSnapshot] = []
        self.buffers = BufferSnapshot()  # from before the step's first turn
        task.optimizer_name = optimizer.leading
        if others := ", ".join(name for name in optimizer.named if name != optimizer.leading):
            task.run_state.unchecked.append(f"the loss of {others}, but for NaN and infinity")

    def begin_step(self, step: StepRecord) -> None:
        """Give a new step to its first optimizer. In evaluation, every optimizer has a turn."""
        task, named, every = self._task, self._optimizer.named, self._optimizer.every
        due = [name for name in named if not task.train or task.updates % every[name] == 0]
        self._optimization.resting = [x for name, x in named.items() if name not in due]
        self._turns, self._snapshots = [], []
        self.buffers.take()
        self._enter(step, due)

    def next_turn(self) -> StepRecord | None:
        """Return the open record of the next optimizer's turn, or None if the step is over."""
        if not self._turns:
            return None
        last = self._turns[-1]
        unrun: dict[str, Any] = dict.fromkeys(("model_output", "loss", "numbers", "trace"))
        step = StepRecord(last.readings, [replace(x, **unrun, random={}) for x in last.batches])
        step.is_open, step.before, step.previous = True, last.before, last.previous
        self._optimization.zero_grad()
        self._enter(step, list(last.turns_left))
        return step

    def _enter(self, step: StepRecord, names: list[str]) -> None:
        optimizer = self._optimizer
        name, *step.turns_left = names
        self._task.optimizer_name = optimizer.current = name
        step.is_leading = name == optimizer.leading
        self._turns.append(step)
        own = parameters_of(optimizer.named[name])
        self._optimization.idle = {p for _, p in self._optimization.parameters if p not in own}

    def before_update(self) -> None:
        """Copy what this turn's update will change, if a later turn could still prove bad."""
        if self._turns[-1].turns_left:
            current = self._optimizer.named[self._optimizer.current]
            self._snapshots += map(_OptimizerSnapshot, members(current))

    def undo(self) -> None:
        while self._snapshots:
            self._snapshots.pop().restore()
        self.buffers.restore()

    def whole_step(self) -> StepRecord:
        """Return the record of a step whose turns have all been taken."""
        step = next(turn for turn in self._turns if turn.is_leading)
        step.other_turns = [turn for turn in self._turns if turn is not step]
        return step

    def end_step(self) -> None:
        self._task.optimizer_name, self._turns, self._snapshots = self._optimizer.leading, [], []


class _OptimizerSnapshot:
    """A copy of an optimizer's parameters, state and settings."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._weights = {p: p.detach().clone() for p in parameters_of(optimizer) if p.requires_grad}
        self._state = map_tensors(torch.clone, dict(optimizer.state))
        self._groups = [dict(group) for group in optimizer.param_groups]

    def restore(self) -> None:
        for parameter, weight in self._weights.items():
            parameter.detach().copy_(weight)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)
        for group, settings in zip(self._optimizer.param_groups, self._groups, strict=False):
            group.update(settings)


def in_own_turns(hook: Hook, event: str, handler: Handler) -> Handler:
    """Return a hook's handler of an event, limited to the turns that concern the hook.

    Only a hook that may change the weights hears of an update that a later turn may yet undo.
    """

    def when_leading(task: Task) -> None:
        if task.run_state.step.is_leading:
            handler(task)

    def when_last(task: Task) -> None:
        if not task.run_state.step.turns_left:
            handler(task)

    if event == "on_update" and hook.stage is not Stage.MODIFY:
        return when_last
    is_of_loss = event in ("on_forward", "on_loss_and_meter", "on_backward")
    return when_leading if is_of_loss and hook.follows_one_loss else handler
