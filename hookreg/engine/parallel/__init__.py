"""All that depends on the number of ranks. `base.py` has the interface."""

from __future__ import annotations

from hookreg.core.task import Task
from hookreg.engine.parallel.base import Parallelism
from hookreg.engine.parallel.ddp import DataParallel
from hookreg.engine.parallel.managed import ManagedDataParallel


def choose_parallelism(task: Task) -> Parallelism:
    if task.world_size == 1:
        return Parallelism(task)
    return ManagedDataParallel(task) if task.settings.host.owns_run else DataParallel(task)
