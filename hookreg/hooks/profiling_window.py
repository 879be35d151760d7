"""The window of steps that the profiling hooks share."""

from __future__ import annotations

import glob
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from hookreg._internal.log import log
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook, Stage
from hookreg.core.task import Task

WINDOW_KEYS: Mapping[str, str] = {
    "start": "PROFILING.START_ITERATION",
    "warmup": "PROFILING.WARMUP_ITERATIONS",
    "steps": "PROFILING.NUM_ITERATIONS",
    "ranks": "PROFILING.PROFILED_RANKS",
    "folder": "PROFILING.OUTPUT_FOLDER",
    "stop_after": "PROFILING.STOP_TRAINING_AFTER_PROFILING",
}


class WindowHook(Hook):
    """The base class of the hooks that profile a window of steps.

    A run that is resumed past the window's start profiles from the iteration where it resumes.
    """

    stage = Stage.REPORT
    writes: ClassVar[Sequence[str]] = ()  # globs in its folder

    def __init__(
        self,
        start: NonNegativeInt = 0,
        warmup: NonNegativeInt = 0,
        steps: PositiveInt = 10,
        ranks: Sequence[NonNegativeInt] = (0, 1),
        folder: Path | None = None,
        stop_after: bool = False,
    ) -> None:
        self.start = start
        self.warmup = warmup
        self.steps = steps
        self.ranks = ranks
        self.named_folder = folder or Path("profile")
        self.output_files = [str(Path(glob.escape(str(self.named_folder)), x)) for x in self.writes]
        self.stop_after = stop_after
        self.is_done = False

    def on_start(self, task: Task) -> None:
        self.first = self.start if self.is_done else max(self.start, task.iteration)
        self.window = range(self.first + self.warmup, self.first + self.warmup + self.steps)
        self.is_active = task.rank in self.ranks and not self.is_done
        if self.is_done:
            log.info("%s: this window has been profiled. Move it to profile again.", self.name)
        elif task.max_iteration is not None and self.window.start >= task.max_iteration:
            log.warning("%s: the run ends before iteration %d.", self.name, self.window.start)
        elif not any(rank in task.dist.all_ranks for rank in self.ranks):
            raise ConfigError(f"{WINDOW_KEYS['ranks']} names none of this job's ranks.")
        elif self.is_active:
            try:
                self.folder(task)
            except OSError as error:
                raise ConfigError(f"{WINDOW_KEYS['folder']}: {error}") from error

    def folder(self, task: Task) -> Path:
        folder = task.checkpoint_folder / self.named_folder
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def on_step(self, task: Task) -> None:
        if task.train and not self.is_done and task.iteration >= self.window.stop:
            self.is_done = True
            if self.stop_after:
                task.stop("the profile is complete")

    def state_dict(self) -> dict[str, object]:
        return {"done": [self.start, self.warmup, self.steps] if self.is_done else None}

    def load_state_dict(self, state: dict[str, object]) -> None:
        self.is_done = state["done"] == [self.start, self.warmup, self.steps]
