"""Writes metrics.jsonl, a line for each phase, and steps.jsonl, a line for each logged step."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hookreg.core.files import replacing
from hookreg.core.hook import Hook, Stage
from hookreg.core.jsonl import append_line
from hookreg.core.log import log
from hookreg.core.registry import register_hook
from hookreg.core.state.progress import POSITION_FIELDS
from hookreg.core.task import Task


@register_hook("metrics")
class Metrics(Hook):
    # After the hooks that log. A line is on disk before the checkpoint that counts on it.
    stage = Stage.SAVE
    reads_checkpoints = False
    before = ("checkpoint",)
    primary_only = True
    optional_events = ("on_phase_start", "on_phase_end")
    config_switch = True

    def on_start(self, task: Task) -> None:
        self._rollbacks = task.rollbacks
        if not task.settings.test_only:
            self._drop_lines_ahead(task)

    def on_phase_start(self, task: Task) -> None:
        if task.rollbacks != self._rollbacks:
            self.on_start(task)

    def _drop_lines_ahead(self, task: Task) -> None:
        phases_done = task.phase_idx + (not task.in_phase)
        _keep_lines(
            task.checkpoint_folder / "metrics.jsonl",
            lambda line: line["phase_idx"] < phases_done or "test_only" in line,
            is_new_run=task.run_state.progress.is_new_run,
        )
        _keep_lines(
            task.checkpoint_folder / "steps.jsonl",
            lambda line: (line["phase_idx"], line["batches"]) <= (task.phase_idx, task.batches),
            is_new_run=task.run_state.progress.is_new_run,
        )

    def on_step(self, task: Task) -> None:
        if task.logged and not task.accumulating:
            step = {"loss": task.step_loss, "lr": task.step_lr} if task.train else {}
            self._write_step(task, step)

    def on_end(self, task: Task) -> None:
        if task.logged:
            self._write_step(task, {})

    def _write_step(self, task: Task, step: dict[str, Any]) -> None:
        append_line(task.checkpoint_folder / "steps.jsonl", task.position | step | task.logged)

    def on_phase_end(self, task: Task) -> None:
        line = task.metrics | ({"test_only": True} if task.settings.test_only else {})
        append_line(task.checkpoint_folder / "metrics.jsonl", line, durable=True)
        results = ", ".join(
            f"{name} {value:.5g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in task.metrics.items()
            if name not in POSITION_FIELDS and isinstance(value, int | float)
        )
        split = task.run_state.progress.split
        log.info("%-5s epoch %d, iteration %d: %s", split, task.epoch, task.iteration, results)


def _keep_lines(path: Path, is_past: Callable[[Any], bool], *, is_new_run: bool) -> None:
    """Move aside the lines written after the checkpoint, which the run will write anew."""
    if not path.exists():
        return
    kept: list[bytes] = []
    superseded: list[bytes] = []
    for line in path.read_bytes().splitlines():
        try:
            keep = is_past(json.loads(line))
        except (ValueError, KeyError, TypeError):  # cut short by a kill
            keep = False
        (kept if keep else superseded).append(line + b"\n")
    if superseded:
        with path.with_name(f"{path.name}.superseded").open("ab") as aside:
            aside.writelines(superseded)
        if is_new_run:
            log.warning(
                "Notice: the earlier lines of %s are kept in %s.superseded.", path, path.name
            )
        with replacing(path) as file:
            file.writelines(kept)
