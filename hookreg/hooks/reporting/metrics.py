"""Writes metrics.jsonl, a line for each phase, and steps.jsonl, a line for each logged step.

Logged images and text get a line in media.jsonl.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hookreg._internal.files import write_file
from hookreg._internal.jsonl import append_bytes, append_line
from hookreg._internal.log import log
from hookreg._internal.media import Media
from hookreg.core.hook import Hook, Stage, handles
from hookreg.core.records import POSITION_FIELDS
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.runs.folder.ranking import is_own


class LogLines(Hook):
    """Builds the line of each logged step and of each phase, and passes it to `on_log`.

    It writes no file. A run has it in place of `metrics` if that hook is turned off.
    """

    # After the hooks that log. A line is on disk before the checkpoint that counts on it.
    stage = Stage.SAVE
    reads_checkpoints = False
    before = ("checkpoint",)
    primary_only = True
    optional_events = ("on_phase_start", "on_phase_end")

    def on_step(self, task: Task) -> None:
        if task.logged and not task.accumulating:
            step = {"loss": task.step_loss, "lr": task.step_lr} if task.train else {}
            self._emit(task, "steps.jsonl", task.position | step | task.logged | _marks(task))

    def on_phase_end(self, task: Task) -> None:
        self._emit(task, "metrics.jsonl", task.metrics | _marks(task))

    def on_end(self, task: Task) -> None:
        if task.logged:
            self._emit(task, "steps.jsonl", task.position | task.logged | _marks(task))

    def _emit(self, task: Task, file: str, line: dict[str, Any]) -> None:
        task.services.log_line(line)


def with_log_lines(hooks: list[Hook]) -> list[Hook]:
    """Add `LogLines` to the hooks if one of them has `on_log` and none would fire that event."""
    is_fired = any(isinstance(hook, LogLines) for hook in hooks)
    is_needed = not is_fired and any(handles(hook, "on_log") for hook in hooks)
    return [*hooks, LogLines()] if is_needed else hooks


@register_hook("metrics")
class Metrics(LogLines):
    """Writes phase metrics, logged steps and logged media to JSONL files in the run folder."""

    reads_checkpoints = False
    config_switch = True
    output_files = ("media",)

    def __init__(self) -> None:
        self._rollbacks: int | None = None  # when it last dropped lines
        self._media: list[dict[str, Any]] = []

    def on_start(self, task: Task) -> None:
        self._rollbacks = task.rollbacks
        if not task.settings.test_only:
            self._drop_lines_ahead(task)
        self._write_media_lines(task)

    def on_phase_start(self, task: Task) -> None:
        if task.rollbacks != self._rollbacks:
            self.on_start(task)

    def _drop_lines_ahead(self, task: Task) -> None:
        def is_done(line: Any) -> bool:
            return (line["phase_idx"], line["batches"]) <= (task.phase_idx, task.batches)

        phases_done = task.phase_idx + (not task.in_phase)
        is_new_run = task.run_state.progress.is_new_run
        rules: dict[str, Callable[[Any], bool]] = {
            "metrics.jsonl": lambda line: line["phase_idx"] < phases_done or not is_own(line),
            "steps.jsonl": is_done,
            "media.jsonl": lambda line: is_done(line) and not is_new_run,
        }
        for file, is_past in rules.items():
            _keep_lines(task.checkpoint_folder / file, is_past, is_new_run=is_new_run)

    def write_media(self, task: Task, media: Media) -> None:
        line = task.position | {"split": task.split, "name": media.name} | _marks(task)
        if media.text is not None:
            line["text"] = media.text
        else:
            png, words = media.png(), re.sub(r"[^\w-]+", "_", media.name, flags=re.ASCII)
            digest = hashlib.blake2b(png, digest_size=4).hexdigest()
            line["image"] = f"media/{words:.60}-{task.iteration}-{digest}.png"
            (task.checkpoint_folder / "media").mkdir(exist_ok=True)
            write_file(task.checkpoint_folder / line["image"], png)
        if task.run_state.step.is_open or task.run_state.step.is_updating:
            line["batches"] = task.batches + 1  # as the step's own line will have it
        self._media.append(line)
        if self._rollbacks == task.rollbacks:  # else lines are still to be dropped
            self._write_media_lines(task)

    def _write_media_lines(self, task: Task) -> None:
        while self._media:
            append_line(task.checkpoint_folder / "media.jsonl", self._media.pop(0))

    def _emit(self, task: Task, file: str, line: dict[str, Any]) -> None:
        append_line(task.checkpoint_folder / file, line, durable=file == "metrics.jsonl")
        super()._emit(task, file, line)

    def on_phase_end(self, task: Task) -> None:
        super().on_phase_end(task)
        results = ", ".join(
            f"{name} {value:.5g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in task.metrics.items()
            if name not in POSITION_FIELDS and isinstance(value, int | float)
        )
        split = task.split
        log.info("%-5s epoch %d, iteration %d: %s", split, task.epoch, task.iteration, results)


def _marks(task: Task) -> dict[str, Any]:
    """Return the fields that tell a later evaluation's lines from the run's own."""
    if not task.settings.test_only:
        return {}
    return {"test_only": True, "overrides": task.built.get("overrides", [])}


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
        append_bytes(path.with_name(f"{path.name}.superseded"), b"".join(superseded), durable=True)
        if is_new_run:
            log.warning(
                "Notice: the earlier lines of %s are kept in %s.superseded.", path, path.name
            )
        write_file(path, b"".join(kept))
