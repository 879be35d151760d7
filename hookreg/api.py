"""The entry points `run` and `replay`, which put the config and the engine together."""

from __future__ import annotations

import pdb
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from hookreg._internal import rng
from hookreg._internal.buffers import BufferSnapshot
from hookreg._internal.log import as_plain_text
from hookreg.config.config_file import save_config
from hookreg.config.evaluation import record_overrides
from hookreg.config.hook_entries import with_passed
from hookreg.config.replay import task_for_dump
from hookreg.core.hook import Hook
from hookreg.core.incident import Incident
from hookreg.core.task import Task
from hookreg.engine.launch import launch
from hookreg.explain.crash import explain_crash
from hookreg.explain.crash.scene import Crash
from hookreg.explain.crash.second_run import error_again
from hookreg.explain.debugger import debug_at
from hookreg.explain.dump import load_dump, read_dump
from hookreg.explain.nan.inquiry import explain
from hookreg.explain.nan.wording import to_incident
from hookreg.explain.rewind import rewound
from hookreg.hooks.reporting.metrics import with_log_lines


def run(task: Task, hooks: Iterable[Hook] = ()) -> dict[str, Any]:
    """Train, or resume the task's run folder, and return the metrics of the last test.

    `hooks` run beside the configured ones, and replace any of the same name.
    """
    plan = with_passed(task.configured_hooks, hooks, task.config["HOOKS"])
    if set(map(id, plan)) - set(map(id, task.configured_hooks)):
        task.built["given"] = sorted({*task.built["given"], "hooks"})
    record_overrides(task)
    launch(task, with_log_lines(plan), save_config)
    return dict(task.run_state.result)


def replay(
    incident_dir: str | Path,
    *,
    model: nn.Module | None = None,
    loss: Callable[..., Any] | None = None,
    task_class: type[Task] | None = None,
    debug: bool = False,
) -> Incident | None:
    """Run an incident's step again, and return what breaks in it, or None if nothing does.

    Pass any model, loss or task class that the run was given in code. The model and the loss are
    left with the incident's weights.
    """
    dump = read_dump(Path(incident_dir).expanduser())
    with rng.preserved():
        task = task_for_dump(dump, model=model, loss=loss, task_class=task_class)
        load_dump(task, dump)
        if dump.get("crash"):
            return _replay_crash(task, dump["crash"], debug=debug)
        try:
            finding = explain(task)
        except (AttributeError, TypeError) as error:
            error.add_note("A replayed batch is plain lists, tuples and dicts, whatever it was.")
            raise
        if finding is None:
            return None
        incident = to_incident(task, finding).placed(task)
        load_dump(task, dump)
        if debug:
            print(as_plain_text(incident.message))
            debug_at(task, finding)
    return incident


def _replay_crash(task: Task, details: dict[str, Any], *, debug: bool) -> Incident | None:
    buffers = BufferSnapshot(*task.root_modules())
    buffers.take()
    batch = task.step_batches[min(details.get("batch", 0), len(task.step_batches) - 1)]
    scene = details["stage"], partial(rewound, task, buffers), batch
    if (error := error_again(Crash(task, RuntimeError(), *scene))) is None:
        return None
    incident = explain_crash(Crash(task, error, *scene))
    if debug:
        print(as_plain_text(incident.message))
        pdb.post_mortem(error.__traceback__)
    return incident
