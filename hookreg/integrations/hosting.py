"""Helpers for attach, watch, diff, Lightning and the Trainer, which run in a user's loop."""

from __future__ import annotations

import atexit
import multiprocessing.util
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from hookreg._internal.lines import is_users
from hookreg._internal.log import log
from hookreg.core.errors import ConfigError, TrainingAborted
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task
from hookreg.engine.engine import Engine
from hookreg.engine.logs import logging_for
from hookreg.explain.nan.alarms import Alarms
from hookreg.integrations.observer.recorder import Recorder

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StopRequested(BaseException):
    """Carries a hook's request to stop out of the user's loop, to the end of the block."""


def start_training(engine: Engine, state: Mapping[str, Any] | None) -> None:
    """Start an engine, from an earlier run's `state` if given, and prepare its first step."""
    engine.checkpointer.load_from_host(state)
    engine.start()
    if not engine.task.in_phase:
        engine.begin_phase()
    engine.checkpointer.mark_saved()  # until there is a step to save
    engine.before_forward()


def at_process_end(end: Callable[[], None]) -> None:
    """Have `end` called when this process ends. It may be called twice, and in a fork."""
    atexit.register(end)
    # A child of multiprocessing leaves without the exit handlers.
    multiprocessing.util.Finalize(None, end, exitpriority=0)


def with_wrapped_closure(
    args: tuple[Any, ...], kwargs: dict[str, Any], wrapper: Callable[..., Any], *first: Any
) -> Arguments | None:
    """Return an optimizer's `step` arguments, with `wrapper(*first, closure)` as their closure.

    It returns None if the step has no closure. `args` begins with the optimizer.
    """
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": partial(wrapper, *first, closure)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], partial(wrapper, *first, args[1]), *args[2:]), kwargs
    return None


def restore_statistics(engine: Engine, alarms: Alarms) -> None:
    """Restore the buffers, and report it, if a call outside any step has made one non-finite.

    No guard sees such a call.
    """
    alarms.watch_statistics()
    if (incident := alarms.check()) is not None:
        engine.buffers.restore()
        incident.message += "\nA call that was for no step of this model did it, and is undone."
        with logging_for(engine.task):
            engine.task.report(incident)


def report_untrained(task: Task, cause: str) -> None:
    """Warn that nothing was trained. Call it before the run ends, so its outcome says so too."""
    if task.stop_reason is None:
        log.warning("Nothing was trained under hookreg's guards: %s.", cause)
        task.stop(f"nothing was trained: {cause}")


def check_updates(task: Task) -> None:
    if task.iteration and not task.updates:
        report_untrained(task, "every step was skipped or had no weight")


def ends_script(error: Exception) -> bool:
    """Return whether an error is a guard's stop, or lies in the config or in a user's hook."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    is_hooks = any(note.startswith("In the hook ") for note in getattr(error, "__notes__", ()))
    return isinstance(error, TrainingAborted | ConfigError) or (
        is_hooks and any(map(is_users, files))
    )


def train_on(
    recorder: Recorder,
    engine: Engine,
    batch: BatchRecord,
    loss: Tensor,
    batches_in_step: int,
    divided_by: int = 1,
) -> None:
    """Fire the hooks for a batch whose loss the loop has computed, and run the backward pass."""
    recorder.release_earlier_batches()
    engine.add_batches([batch], batch.weight * batches_in_step)
    recorder.add_events()
    engine.after_forward(batch)
    trained = engine.before_backward(loss, divided_by)
    assert trained is not None
    recorder.limit_outputs(batch)
    engine.backward(trained, divided_by)
