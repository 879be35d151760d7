"""What a run folder says of its latest launch: its hooks, its incidents, and how it ended."""

from __future__ import annotations

import glob
import json
import logging
import traceback
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hookreg._internal.files import set_aside
from hookreg._internal.jsonl import append_line, jsonable, read_json, write_json
from hookreg._internal.log import log
from hookreg.core.collectives import Alone
from hookreg.core.errors import TrainingAborted
from hookreg.core.hook import Hook, names_by_event
from hookreg.core.incident import Incident
from hookreg.core.monitor import known_metrics
from hookreg.core.settings import HooksConfig
from hookreg.core.task import Task
from hookreg.runs.folder import launches
from hookreg.runs.folder.ranking import Line

FILE = "outcome.json"  # a kill leaves none


class Unfinished(str):
    """A reason to stop that ends only this launch, and leaves the run to be resumed."""


def begin(task: Task, plan: Sequence[Hook]) -> None:
    if not _is_recorded(task):
        return
    folder, hooks = task.checkpoint_folder, names_by_event(plan)
    if task.run_state.progress.is_new_run:
        names = [
            FILE,
            launches.FILE,
            "incidents.jsonl",
            "incidents",
            *(x for hook in plan for x in hook.output_files),
        ]
        names += ["hooks.json"] * (read_json(folder / "hooks.json") != hooks)
        found = (x for name in names for x in glob.glob(name, root_dir=folder))  # noqa: PTH207
        set_aside(folder / name for name in sorted(set(found)) if not name.endswith(".superseded"))
    (folder / FILE).unlink(missing_ok=True)
    write_json(folder / "hooks.json", hooks)


def record_launch(task: Task, devices: Sequence[str], changes: Sequence[str]) -> None:
    """Add to run.json, after `on_start`, when the hooks have added their meters."""
    if _is_recorded(task):
        # A finished job keeps its config.yaml, so a sweep that is repeated gives its mode here.
        sweep = task.config["SWEEP"]
        given = {sweep["METRIC"]: sweep["MODE"]} if sweep["MODE"] != "auto" else {}
        modes = known_metrics(task) | (given if sweep["METRIC"] else {})
        facts = {"iteration": task.iteration, "changes": changes, "metric_modes": modes}
        launches.add(task.checkpoint_folder, devices, facts)


def record(
    task: Task,
    best: Line | None = None,
    *,
    error: BaseException | None = None,
    stop_reason: str | None = None,
) -> None:
    if _is_recorded(task):
        state = task.run_state
        position = {"iteration": task.iteration, "metrics": state.result, "best": best}
        if state.splits.val is not None:
            position["val"] = state.latest.get(state.splits.deciding, {})
        write_json(task.checkpoint_folder / FILE, _describe(error, stop_reason) | position)


class IncidentLog:
    """Writes incidents to the log and to incidents.jsonl.

    A run that returns to a checkpoint meets some incidents again, and the file gets them only once.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._ahead: Counter[str] = Counter()

    def expect_repeats(self) -> None:
        self._ahead.clear()
        with (
            suppress(OSError),
            (self._task.checkpoint_folder / "incidents.jsonl").open("rb") as file,
        ):
            for line in file:
                with suppress(ValueError, KeyError, TypeError):  # cut short by a kill
                    record = json.loads(line)
                    self._ahead[_identity(record)] += record["iteration"] >= self._task.iteration

    def is_ignored(self, incident: Incident) -> bool:
        ignored = self._task.settings[HooksConfig].IGNORE_INCIDENTS
        return incident.action == "warn" and incident.is_listed(ignored)

    def record(self, incident: Incident, *, write: bool = True) -> None:
        """Log the incident unless it is ignored, and with `write`, add it to incidents.jsonl."""
        if self.is_ignored(incident):
            return
        if incident.action == "warn":
            log.warning("%s\nSilence:   add HOOKS.IGNORE_INCIDENTS=[%s]", incident, incident.kind)
        elif incident.kind == "exception":  # the terminal gets it with the traceback
            log.debug("%s", incident)
        else:
            log.log(logging.ERROR if incident.action == "stop" else logging.WARNING, "%s", incident)
        if write and self._task.run_state.folder is not None:
            self.write(incident)

    def write(self, incident: Incident) -> None:
        record = jsonable(incident.record())
        if self._ahead[identity := _identity(record)] > 0:
            self._ahead[identity] -= 1
        else:
            append_line(self._task.checkpoint_folder / "incidents.jsonl", record, durable=True)


def _identity(record: dict[str, Any]) -> str:
    """Return a key that matches a repeat of the incident, whatever files were on disk then."""
    headline = {"message": record["message"].partition("\n")[0], "path": None, "details": None}
    return json.dumps(record | headline, sort_keys=True)


def _is_recorded(task: Task) -> bool:
    # A rank that cannot count on the others has a folder of its own.
    return (task.rank == 0 or isinstance(task.dist, Alone)) and not task.settings.test_only


def _describe(error: BaseException | None, stop_reason: str | None) -> dict[str, Any]:
    if error is None and isinstance(stop_reason, Unfinished):
        return {"status": "interrupted", "reason": stop_reason}
    if error is None:
        return {"status": "finished" if stop_reason is None else "stopped", "reason": stop_reason}
    if isinstance(error, TrainingAborted):
        return {"status": "aborted", "reason": str(error.incident), "kind": error.incident.kind}
    if not isinstance(error, Exception):
        return {"status": "interrupted", "reason": repr(error)}
    return {"status": "crashed", "reason": "".join(traceback.format_exception(error))}
