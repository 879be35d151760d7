"""A task to experiment on. It shares the user's model, which is put back afterwards."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from hookreg.core import rng
from hookreg.core.batch_size import BatchSizer
from hookreg.core.buffers import BufferSnapshot
from hookreg.core.collectives import Collectives
from hookreg.core.readings import Readings
from hookreg.core.state import RunState
from hookreg.core.state.optimization import Optimization
from hookreg.core.state.step import Step
from hookreg.core.task import Task
from hookreg.engine.checkpoints.store import CheckpointConfig
from hookreg.engine.rewind import attributes_preserved


def scratch_task(task: Task, folder: Path) -> Task:
    """At the start of a run in `folder`, on one rank, with an optimizer and schedule of its own."""
    scratch = copy.copy(task)
    for name, value in vars(task).items():
        if type(value) in (list, dict, set):  # a subclass may collect things
            setattr(scratch, name, copy.copy(value))
    scratch.run_state = RunState(
        _copied_optimization(task), Step(Readings(task.device), []), BatchSizer(task.base_model)
    )
    scratch.dist, scratch.meters, scratch.test_data = Collectives(), {}, None
    checkpoints = replace(task.settings[CheckpointConfig], DIR=folder)
    sections = {**task.settings.sections, CheckpointConfig: checkpoints}
    scratch.settings = replace(task.settings, sections=sections)
    return scratch


def _copied_optimization(task: Task) -> Optimization:
    optimizer = task.optimizer
    # Not by deepcopy, which keeps only the attributes that every optimizer has.
    twin = object.__new__(type(optimizer))
    shared = [p for group in optimizer.param_groups for p in group["params"]]
    shared += [x for root in task.root_modules() for x in (*root.modules(), *root.parameters())]
    memo: dict[int, Any] = {id(x): x for x in shared} | {id(optimizer): twin}
    # A scheduler has wrapped `step` in a function that calls the original optimizer.
    attributes = {name: value for name, value in vars(optimizer).items() if name != "step"}
    vars(twin).update(copy.deepcopy(attributes, memo))
    scheduler = copy.deepcopy(task.scheduler, memo)
    return Optimization(twin, scheduler, task.run_state.optimization.lr_factor)


@contextmanager
def state_preserved(task: Task) -> Iterator[None]:
    """Weights, gradients, buffers, the modules' modes and attributes, and the random state."""
    roots = task.root_modules()
    parameters = {p for root in roots for p in root.parameters()}
    parameters.update(p for group in task.optimizer.param_groups for p in group["params"])
    before = {p: (p.data, p.data.to("cpu", copy=True), p.grad, p.requires_grad) for p in parameters}
    buffers = BufferSnapshot(*roots)
    buffers.take()
    try:
        with rng.preserved(task.device), attributes_preserved(task), buffers.swapped_in():
            for parameter in parameters:
                parameter.grad = None
            for module in (module for root in roots for module in root.modules()):
                for name, value in vars(module).items():
                    if type(value) is Tensor and not value.requires_grad:  # such as a queue
                        vars(module)[name] = value.clone()
            yield
    finally:
        for parameter, (data, value, gradient, requires_grad) in before.items():
            parameter.data = data.copy_(value)
            parameter.requires_grad_(requires_grad).grad = gradient
