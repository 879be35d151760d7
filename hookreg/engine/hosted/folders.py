"""Run folders and logs for hosted runs, several of which may be open in one process."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import count
from pathlib import Path

from hookreg.core.files import supersede
from hookreg.core.log import log
from hookreg.core.task import Task
from hookreg.engine import run_folder
from hookreg.engine.ranks.job import Job

_in_use: set[Path] = set()
speaker: ContextVar[Task | None] = ContextVar("speaker", default=None)


@contextmanager
def opened(task: Task, job: Job) -> Iterator[None]:
    """The log takes what is said while `speaker` is this task. The terminal gets only warnings."""
    asked = folder = task.settings.run_folder
    if asked is not None and asked.resolve() in _in_use:
        others = (asked / str(number) for number in count(2))
        folder = next(other for other in others if other.resolve() not in _in_use)
    with ExitStack() as stack:
        task.checkpoint_folder = stack.enter_context(run_folder.shared(folder, job))
        _in_use.add(taken := task.checkpoint_folder.resolve())
        stack.callback(_in_use.discard, taken)
        stack.enter_context(
            run_folder.logging_to(
                task.checkpoint_folder, job.rank, logging.WARNING, lambda _: speaker.get() is task
            )
        )
        if folder != asked:
            log.warning("Another attached model has %s, so this one writes to %s.", asked, folder)
        yield


def set_aside_incidents(folder: Path) -> None:
    """Those of an earlier run, which would pass for this one's."""
    for path in (folder / "incidents.jsonl", folder / "incidents"):
        if path.exists():
            supersede(path)
