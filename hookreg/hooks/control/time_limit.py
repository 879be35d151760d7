"""Ends a launch that has used up its time."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import ClassVar

from pydantic import PositiveFloat

from hookreg.core.hook import Hook, Stage, Switch
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.runs.folder.outcome import Unfinished

KEY = "OPTIMIZER.max_minutes"


@register_hook("time_limit")
class TimeLimit(Hook):
    """Saves and stops the run once this launch has trained for `max_minutes`.

    Config:
        max_minutes: Save and stop when a launch has trained for this long. The same command
            continues the run.
    """

    # After the other hooks, since the first reason to stop counts, and theirs ends the run.
    stage = Stage.SAVE
    before = ("checkpoint",)
    reads_checkpoints = False
    needs_runner = True
    config_switch = Switch(KEY)
    config_keys: ClassVar[Mapping[str, str]] = {"max_minutes": KEY}

    def __init__(self, max_minutes: PositiveFloat | None = None) -> None:
        self.max_minutes = max_minutes

    def on_start(self, task: Task) -> None:
        self._began = time.monotonic()
        task.services.save_when_finished()

    def on_step(self, task: Task) -> None:
        # The ranks' clocks differ, so rank 0 asks for all. They stop after the next step.
        if task.rank or task.accumulating or not task.train or self.max_minutes is None:
            return
        is_late = time.monotonic() - self._began >= 60 * self.max_minutes
        if is_late and task.iteration != task.max_iteration:
            reason = f"{KEY}={self.max_minutes:g} has passed. The same command continues the run."
            task.stop(Unfinished(reason))
