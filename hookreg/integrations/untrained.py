"""A run in another loop can end without that loop ever having come to hookreg."""

from __future__ import annotations

from hookreg.core.log import log
from hookreg.core.task import Task


def report_untrained(task: Task, cause: str) -> None:
    """Before the run is finished, so that its outcome says so too."""
    if task.stop_reason is None:
        log.warning("Nothing was trained under hookreg's guards: %s.", cause)
        task.stop(f"nothing was trained: {cause}")


def check_updates(task: Task) -> None:
    if task.iteration and not task.updates:
        report_untrained(task, "every step was skipped or had no weight")
