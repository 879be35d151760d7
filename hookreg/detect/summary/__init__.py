"""Summarises what a run really did: its models, data, loss, updates, time and memory."""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from itertools import chain

from hookreg._internal.log import log
from hookreg.core.hook import Stage
from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.detect.detector import Detector
from hookreg.detect.summary.costs import memory_lines, time_lines
from hookreg.detect.summary.data import DataFacts
from hookreg.detect.summary.loss import LossFacts
from hookreg.detect.summary.models import model_lines
from hookreg.detect.summary.updates import update_line
from hookreg.detect.traces import is_trained_on
from hookreg.explain.memory.footprint import note_activations
from hookreg.runs.folder import summary

FIRST_WRITE, MAX_GAP = 64, 4096  # in steps
_SHARED = ("Time", "Memory")  # which each run gives for the whole script


@register_hook("summary")
class Summary(Detector):
    """Writes `summary.json` ever more seldom, and prints the same facts when the run ends."""

    stage = Stage.REPORT
    after = ("progress",)
    before = ("warning_summary",)
    config_switch = True
    output_files = (summary.FILE,)
    _due: float = math.inf  # the iteration of the next write

    def on_start(self, task: Task) -> None:
        self._data, self._loss = DataFacts(), LossFacts()
        self._began = task.iteration
        self._due = task.iteration + FIRST_WRITE

    def next_look(self, task: Task) -> float:
        return self._due

    def see_trace(self, task: Task, batch: BatchRecord) -> None:
        if is_trained_on(batch):
            self._loss.read(task, batch)
            if task.run_state.script.memory.activations is None:
                note_activations(task, batch)

    def see_batch(self, task: Task, batch: BatchRecord) -> None:
        self._data.count(task, batch)

    def on_update(self, task: Task) -> None:
        if task.iteration >= self._due:
            self._due = task.iteration + min(15 * (task.iteration - self._began), MAX_GAP)
            self._write(task, task.iteration + 1)

    def on_end(self, task: Task) -> None:
        self._due = math.inf
        lines = self._write(task, task.iteration)
        if lines and not task.run_state.script.has_several_runs:
            level = logging.INFO if task.services.has_terminal() else logging.WARNING
            log.log(level, "%s", summary.as_text(lines))

    def on_exception(self, task: Task, error: BaseException) -> None:
        with suppress(RuntimeError):  # a device that has failed gives no values
            if self._due < math.inf:
                self.on_end(task)

    def _write(self, task: Task, iteration: int) -> list[summary.Line]:
        """Write and return the lines of all the script's runs, unless this one has not trained."""
        state = task.run_state
        if not state.history.updates and (self._began or not state.script.has_several_runs):
            return []
        own = [
            *model_lines(task),
            *self._data.lines(task),
            *self._loss.lines(task),
            *update_line(task, self._began, iteration),
            *time_lines(state.script.timeline),
            *memory_lines(task),
            *({"topic": "Unchecked", "text": reason} for reason in state.unchecked),
        ]
        folder, shared = task.checkpoint_folder, state.script.summaries
        # A later run knows more of a model that the runs share.
        newer = {x["model"] for x in own if "model" in x}
        for lines in shared.values():
            lines[:] = [
                x for x in lines if x.get("model") not in newer and x["topic"] not in _SHARED
            ]
        shared[folder] = own
        summary.write(next(iter(shared)), merged := summary.in_order(chain(*shared.values())))
        return merged
