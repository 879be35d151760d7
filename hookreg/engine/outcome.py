"""What a run folder says of its latest launch: its hooks, its incidents, and how it ended."""

from __future__ import annotations

import json
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hookreg.core.errors import TrainingAborted
from hookreg.core.files import replacing
from hookreg.core.hook import Hook, names_by_event
from hookreg.core.incident import Incident
from hookreg.core.jsonl import append_line, jsonable
from hookreg.core.task import Task

FILE = "outcome.json"  # a kill leaves none


def begin(task: Task, plan: Sequence[Hook]) -> None:
    if _is_recorded(task):
        (task.checkpoint_folder / FILE).unlink(missing_ok=True)
        _write(task.checkpoint_folder / "hooks.json", names_by_event(plan))


def record(
    task: Task, *, error: BaseException | None = None, stop_reason: str | None = None
) -> None:
    if _is_recorded(task):
        position = {"iteration": task.iteration, "metrics": task.metrics}
        _write(task.checkpoint_folder / FILE, _describe(error, stop_reason) | position)


def write_incident(task: Task, incident: Incident) -> None:
    append_line(task.checkpoint_folder / "incidents.jsonl", incident.record(), durable=True)


def _write(path: Path, content: dict[str, Any]) -> None:
    # The disk may be what has failed.
    with suppress(OSError), replacing(path) as file:
        file.write(json.dumps(jsonable(content), indent=1).encode())


def _is_recorded(task: Task) -> bool:
    return task.rank == 0 and not task.settings.test_only


def _describe(error: BaseException | None, stop_reason: str | None) -> dict[str, Any]:
    if error is None:
        return {"status": "finished" if stop_reason is None else "stopped", "reason": stop_reason}
    if isinstance(error, TrainingAborted):
        return {"status": "aborted", "reason": str(error.incident), "kind": error.incident.kind}
    if not isinstance(error, Exception):
        return {"status": "interrupted", "reason": repr(error)}
    return {"status": "crashed", "reason": "".join(traceback.format_exception(error))}
