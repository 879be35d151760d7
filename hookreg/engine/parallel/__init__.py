"""All that depends on the number of ranks. `base.py` has the interface."""

from __future__ import annotations

from hookreg.core.collectives import Alone
from hookreg.core.shards import is_sharded
from hookreg.core.task import Task
from hookreg.engine.parallel.base import Independent, Parallelism
from hookreg.engine.parallel.ddp import DataParallel
from hookreg.engine.parallel.managed import ManagedDataParallel
from hookreg.engine.parallel.sharded import Sharded


def choose_parallelism(task: Task) -> Parallelism:
    if is_sharded(task.base_model):
        return Sharded(task)
    if isinstance(task.dist, Alone):
        return Independent(task)
    if task.world_size == 1:
        return Parallelism(task)
    return ManagedDataParallel(task) if task.settings.host.owns_run else DataParallel(task)
