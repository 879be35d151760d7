"""What the engine's parts do for hooks, as `task.services`."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hookreg._internal.buffers import BufferSnapshot
from hookreg._internal.jsonl import jsonable
from hookreg._internal.media import Media
from hookreg.checkpoint.checkpointer import Checkpointer
from hookreg.core.hook import Hook
from hookreg.core.incident import Incident
from hookreg.core.monitor import Monitor
from hookreg.core.protocols import Samples
from hookreg.core.task import Task
from hookreg.data.indexed import IndexedSamples
from hookreg.distributed.base import Parallelism
from hookreg.engine.control import Control
from hookreg.engine.dispatch import Dispatcher
from hookreg.explain.rewind import rewound


@dataclass
class HookServices:
    """Implements `Services` by passing each call to the right part of the engine."""

    dispatcher: Dispatcher
    parallelism: Parallelism
    control: Control
    checkpointer: Checkpointer
    buffers: BufferSnapshot
    terminal_level: int

    @property
    def task(self) -> Task:
        return self.dispatcher.task

    def hooks(self) -> Sequence[Hook]:
        return self.dispatcher.active

    def pause(self, hook: Hook, until: float = math.inf) -> None:
        self.dispatcher.pause(hook, until)

    def spare_batches(self, hook: Hook, count: float = math.inf) -> None:
        self.dispatcher.spare_batches(hook, count)

    def attempt(self, hook: Hook, check: Callable[[], object]) -> None:
        self.dispatcher.attempt(hook, check)

    def has_terminal(self) -> bool:
        return self.terminal_level <= logging.INFO

    def report(self, incident: Incident) -> None:
        self.control.report(incident)

    def log_line(self, line: Mapping[str, Any]) -> None:
        values = {name: x if isinstance(x, float) else jsonable(x) for name, x in line.items()}
        self.dispatcher.fire("on_log", values)

    def log_media(self, media: Media) -> None:
        for hook in self.dispatcher.active:
            if write := getattr(hook, "write_media", None):
                write(self.task, media)

    def write_checkpoint(self) -> None:
        self.checkpointer.save_for_hook(best=False)

    def keep_best(self, monitor: Monitor) -> None:
        self.checkpointer.best.monitor = copy.copy(monitor)

    def write_if_best(self) -> bool:
        return self.checkpointer.save_if_best()

    def last_saved(self) -> float:
        return self.checkpointer.saved_time

    def save_when_finished(self) -> None:
        self.checkpointer.saves_at_end = True

    def step_is_open(self) -> bool:
        return self.task.run_state.step.is_open

    def step_is_vetoed(self) -> bool:
        step = self.task.run_state.step
        return (step.is_open and step.vetoes > 0) or self.control.abort is not None

    def skip_step(self) -> None:
        self.control.skip_step()

    @contextmanager
    def step_rewound(self) -> Iterator[None]:
        # A test step takes no snapshot if in eval mode it needs none.
        if not (self.task.train or self.buffers.change_in_eval_mode):
            self.buffers.take()
        with self.parallelism.running_again(), rewound(self.task, self.buffers):
            yield

    def is_model_sharded(self) -> bool:
        return self.parallelism.is_model_sharded

    def take_turns(self, work: Callable[[], object] | None) -> bool:
        return self.parallelism.take_turns(work)

    def whole(self, tensor: Any) -> Any:
        return self.parallelism.whole(tensor)

    def batch_size(self, split: str) -> int:
        return self.task.run_state.splits.batching_of(split).batch_size

    def samples(self, split: str, *, needed_by: str) -> Samples:
        return IndexedSamples(self.task, split, needed_by)
