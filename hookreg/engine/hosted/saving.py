"""Checkpoints of a hosted run. The data and the loop's position in it are the host's to save."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from hookreg.core.errors import ConfigError
from hookreg.core.files import supersede
from hookreg.core.hook import handles
from hookreg.core.log import log
from hookreg.core.portable import portable
from hookreg.core.weights import plain_state_dict
from hookreg.engine.checkpoints.files import CheckpointFolder
from hookreg.engine.dispatch import Dispatcher

_COUNTERS = ("iteration", "updates", "batches", "phase_idx", "train_phase_idx", "epoch", "in_phase")


def capture(hooks: Dispatcher) -> dict[str, Any]:
    """What is hookreg's own in the run: its counters, and the hooks' state."""
    state: dict[str, Any] = {name: getattr(hooks.task, name) for name in _COUNTERS} | {"hooks": {}}
    for hook in hooks.hooks:
        if handles(hook, "state_dict"):
            own = copy.deepcopy(portable(hook.state_dict(), f"The hook {hook.name}"))
            entry = hook.checkpoint_entry
            (state if entry else state["hooks"])[entry or hook.name] = own
    return state


def restore(hooks: Dispatcher, state: Mapping[str, Any]) -> None:
    if not (isinstance(state, Mapping) and {"hooks", *_COUNTERS} <= state.keys()):
        raise ConfigError("state is what run.state_dict() gave, or a checkpoint that attach wrote.")
    for name in _COUNTERS:
        setattr(hooks.task, name, state[name])
    for hook in hooks.hooks:
        own = state.get(hook.checkpoint_entry or "", state["hooks"].get(hook.name))
        if own is not None:
            hook.load_state_dict(copy.deepcopy(own))


def write(hooks: Dispatcher) -> None:
    task = hooks.task
    folder = CheckpointFolder(task.checkpoint_folder)
    state = capture(hooks) | {
        "host": task.built["host"],
        "model": portable(plain_state_dict(task.base_model), "The model"),
        "optimizer": portable(task.optimizer.state_dict(), "The optimizer"),
        "scheduler": portable(task.scheduler and task.scheduler.state_dict(), "The scheduler"),
        "config": task.config,
    }
    log.debug("Saved %s.", folder.write(state, task.iteration))
    folder.prune(task.settings.keep_last, None)


def set_aside_newer(hooks: Dispatcher) -> None:
    """An earlier attempt in this folder must neither be overwritten nor outrank this one."""
    task = hooks.task
    folder = CheckpointFolder(task.checkpoint_folder)
    if not (newer := [path for path in folder.paths() if path > folder.path(task.iteration)]):
        return
    newest = folder.load_newest()
    if newest is not None and "host" not in newest.state:
        raise ConfigError(
            f"{task.checkpoint_folder} holds a run of hookreg's own loop. Choose another "
            "CHECKPOINT.DIR."
        )
    for path in newer:
        supersede(path)
    log.warning("%s has checkpoints of an earlier run. They are now *.superseded.", folder.folder)
