"""The engine's own lines between the ranks, for one run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from hookreg.core import rng
from hookreg.core.collectives import Collectives, GroupCollectives
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook, names_by_event
from hookreg.core.ordering import order_hooks
from hookreg.core.task import Task
from hookreg.engine.ranks.group import NO_TIMEOUT

Value = TypeVar("Value")

# Settings that decide when ranks meet. The others, such as the batch size, may differ.
_SHARED_SETTINGS = (
    "seed",
    "num_epochs",
    "max_iterations",
    "accumulate_steps",
    "test_every_epochs",
    "test_every_iterations",
    "test_only",
    "uneven_inputs",
)


class Job:
    """Its groups are apart from the default one, where hooks and losses have their collectives.

    Control messages go by gloo, and so never wait for a GPU.
    """

    def __init__(self, control: Collectives, gradient_group: Any = None) -> None:
        self.control = control
        self.gradient_group = gradient_group
        self.rank = control.rank
        self.world_size = control.world_size
        self.is_primary = control.rank == 0

    def gather(self, value: Value) -> list[Value]:
        return self.control.gather_objects(value)

    def gather_on_primary(self, value: Value) -> list[Value]:
        """Empty on the other ranks."""
        if not isinstance(self.control, GroupCollectives):
            return [value]
        values: list[Any] = [None] * self.world_size if self.is_primary else []
        dist.gather_object(value, values or None, 0, self.control.group)
        return values

    def value_of(self, rank: int, value: Value) -> Value:
        if not isinstance(self.control, GroupCollectives):
            return value
        box = [value]
        dist.broadcast_object_list(box, rank, self.control.group)
        return box[0]

    def check_same_plan(self, task: Task, hooks: Sequence[Hook]) -> None:
        by_event = names_by_event(order_hooks(hooks)).items()
        plan = {f"the hooks of {event}": names for event, names in by_event}
        own = {name: getattr(task.settings, name) for name in _SHARED_SETTINGS} | plan
        own |= {"meters": list(task.meters), "having test data": task.test_data is not None}
        first, *others = self.gather(own)
        for rank, other in enumerate(others, 1):
            for what in (what for what in first if first[what] != other[what]):
                raise ConfigError(
                    f"The ranks differ in {what}: rank 0 has {first[what]}, and rank {rank} has "
                    f"{other[what]}.\nGive all the same. A hook for rank 0 alone is primary_only."
                )


@contextmanager
def opened(task: Task, timeout: timedelta | None = NO_TIMEOUT) -> Iterator[Job]:
    if task.world_size == 1:
        yield Job(Collectives())
        return
    control = dist.new_group(backend="gloo", timeout=timeout)
    gradients = dist.new_group(timeout=timeout)
    yield Job(GroupCollectives(control, rng.CPU), gradients)
    # Not after a failure, when tearing a group down can wait for ranks that are gone.
    for group in (gradients, control):
        dist.destroy_process_group(group)
