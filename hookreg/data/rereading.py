"""Help for a hook that runs a batch or reads a dataset a second time, and must leave no trace."""

from __future__ import annotations

import gc
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from hookreg._internal.trees import map_tensors
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task

_MAX_ITEMS = 256  # of a container. A longer one is an index of samples.
_MAX_OBJECTS = 100_000


class SampleBeforeForward:
    """Keeps a copy of each batch from before the forward pass, which may change it in place."""

    def __init__(self, task: Task, is_wanted: Callable[[], bool]) -> None:
        self._task, self._is_wanted = task, is_wanted
        self._batch: BatchRecord | None = None
        self._sample: Any = None
        task.sections.listeners.append(self._copy)

    def _copy(self, section: str) -> None:
        if section == "forward" and self._task.last_batch is not self._batch and self._is_wanted():
            self._batch = self._task.last_batch
            self._sample = map_tensors(torch.clone, self._batch.sample)

    def take(self) -> Any:
        """Return a copy of the current batch that the caller may change."""
        batch, self._batch = self._batch, None
        sample, self._sample = self._sample, None
        if batch is self._task.last_batch:
            return sample
        return map_tensors(torch.clone, self._task.last_batch.sample)


@contextmanager
def generators_preserved(data: object) -> Iterator[None]:
    """Put back the random generators that a dataset, a loader or their transforms own."""
    with ExitStack() as stack:
        for part in parts_of(data):
            if issubclass(kind := type(part), torch.Generator):
                stack.callback(part.set_state, part.get_state())
            elif issubclass(kind, np.random.RandomState):
                stack.callback(part.set_state, part.get_state(legacy=False))
            elif issubclass(kind, np.random.Generator):
                stack.callback(setattr, part.bit_generator, "state", part.bit_generator.state)
            elif issubclass(kind, random.Random) and kind is not random.SystemRandom:
                stack.callback(part.setstate, part.getstate())
        yield


def parts_of(root: object) -> list[Any]:
    """List `root` and the objects that it holds, the nearest first."""
    found, seen = [root], {id(root)}
    for value in islice(found, _MAX_OBJECTS):
        for part in _held_by(value):
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found


def _held_by(value: Any) -> list[object]:
    kind = type(value)  # isinstance would wake a lazy object
    if issubclass(kind, type | ModuleType | torch.Tensor):
        return []
    if kind is FunctionType:  # without its globals, which lead to the whole program
        return [value.__closure__, value.__defaults__]
    if kind in (dict, list, tuple):
        return list(islice(value.values() if kind is dict else value, _MAX_ITEMS))
    return gc.get_referents(value)[:_MAX_ITEMS]
