"""Copies of an object's attributes, to run its code on without changing what it holds."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from torch import Tensor, nn

from hookreg.core.task import Task, own_attributes
from hookreg.data.rereading import parts_of

_MAX_COPIED = 1 << 16  # elements. A larger tensor or array is data, and no running state


class Scratch:
    """Deep copies of some of an object's attributes, which can stand in for the originals."""

    def __init__(self, owner: object, copies: dict[str, Any]) -> None:
        self._owner, self._copies = owner, copies

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the object the copies inside the block, and its own attributes afterwards."""
        attributes = vars(self._owner)
        originals = dict(attributes)
        attributes.update(self._copies)
        try:
            yield
        finally:
            self._copies |= {k: x for k, x in attributes.items() if x is not originals.get(k)}
            attributes.clear()
            attributes.update(originals)


def scratch_of(
    owner: object, attributes: Mapping[str, Any], shared: Iterable[object] = ()
) -> Scratch | None:
    """Copy an object's attributes. Return None if one, such as an open file, cannot be copied."""
    kept = [owner, *shared, *filter(_is_shared, parts_of(dict(attributes)))]
    with suppress(Exception):
        return Scratch(owner, copy.deepcopy(dict(attributes), {id(x): x for x in kept}))
    return None


def scratch_of_task(task: Task) -> Scratch | None:
    """Copy the attributes that a subclass or a hook has given to the task."""
    modules = (module for root in task.root_modules() for module in root.modules())
    parts = task.model, task.run_state, task.optimizer, task.scheduler, *task.meters.values()
    others = *task.services.hooks(), *task.run_state.splits.by_name.values()
    return scratch_of(task, own_attributes(task), [*parts, *modules, *others])


def _is_shared(part: Any) -> bool:
    if issubclass(kind := type(part), Tensor):
        return issubclass(kind, nn.Parameter) or not part.is_leaf or part.numel() > _MAX_COPIED
    return issubclass(kind, np.ndarray) and part.size > _MAX_COPIED
