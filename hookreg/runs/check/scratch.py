"""Make a copy of a task to experiment on. It shares the user's model, which is then restored."""

from __future__ import annotations

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from hookreg._internal import optimizer_list, schedulers
from hookreg.checkpoint.store import CheckpointConfig
from hookreg.core.collectives import Collectives
from hookreg.core.splits import Splits
from hookreg.core.task import Task
from hookreg.engine.state import RunState
from hookreg.engine.state.optimization import Optimization


def scratch_task(task: Task, folder: Path) -> Task:
    """Return a copy of the task that starts a new single-rank run in `folder`.

    The copy shares the model, and has its own optimizer and LR scheduler.
    """
    scratch = copy.copy(task)
    for name, value in vars(task).items():
        if type(value) in (list, dict, set):  # a subclass may collect things
            setattr(scratch, name, copy.copy(value))
    splits = Splits(task.train_data, batching=task.run_state.splits.batching)
    scratch.run_state = RunState.new(
        task.base_model, _copied_optimization(task), splits, task.device
    )
    scratch.dist, scratch.meters = Collectives(), {}
    checkpoints = replace(task.settings[CheckpointConfig], DIR=folder)
    sections = {**task.settings.sections, CheckpointConfig: checkpoints}
    scratch.settings = replace(task.settings, sections=sections)
    return scratch


def _copied_optimization(task: Task) -> Optimization:
    own = task.run_state.optimization
    shared = [p for group in own.optimizer.param_groups for p in group["params"]]
    shared += [x for root in task.root_modules() for x in (*root.modules(), *root.parameters())]
    memo: dict[int, Any] = {id(x): x for x in shared}
    for optimizer in dict.fromkeys([*optimizer_list.members(own.optimizer), own.optimizer]):
        # Not by deepcopy, which keeps only the attributes that every optimizer has.
        memo[id(optimizer)] = twin = object.__new__(type(optimizer))
        # A scheduler has wrapped `step` in a function that calls the original optimizer.
        attributes = {name: value for name, value in vars(optimizer).items() if name != "step"}
        vars(twin).update(copy.deepcopy(attributes, memo))
    # One step gives a plateau scheduler no metric.
    scheduler = None if schedulers.plateaus(own.scheduler) else copy.deepcopy(own.scheduler, memo)
    return Optimization(own.config, twin, scheduler, own.lr_factor, own.frozen_norms)
