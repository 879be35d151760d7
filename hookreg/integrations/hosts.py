"""What each training loop that is not hookreg's supplies to the engine."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from hookreg._internal import torch_internals
from hookreg._internal.log import log
from hookreg._internal.shards import is_sharded
from hookreg.core.collectives import Alone
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook, handles
from hookreg.core.records import FIELDS
from hookreg.core.task import Task
from hookreg.distributed.base import Independent, Parallelism
from hookreg.distributed.ddp import DataParallel
from hookreg.distributed.sharded import ShardedByScript
from hookreg.engine.failure import FailureHandler
from hookreg.engine.host import Host
from hookreg.engine.state.optimization import HostsOptimization, Optimization


class ScriptFailures(FailureHandler):
    """Handles an error in a loop that has code of its own between the steps."""

    can_tell_other_ranks = False
    saves_alone = True
    _stamp: object = None

    def between_steps(self) -> None:
        self._stamp = self._stamp_of_weights()

    def _stamp_of_weights(self) -> object:
        """Return one parameter's version counter, which shows a swap of all the weights.

        A swap through `.data` does not change it.
        """
        parameters = self.task.trained_parameters
        return torch_internals.version(parameters[-1][1]) if parameters else None

    def _stage(self) -> str:
        return "loop" if (stage := super()._stage()) == "data" else stage

    def _is_evaluating_unseen(self) -> bool:
        task = self.task
        if task.run_state.step.is_open or task.sections.current != "data":
            return not task.train
        is_swapped = self._stamp != self._stamp_of_weights()
        return is_swapped or not (task.train and task.base_model.training)

    def _say_how_to_resume(self) -> None:
        """Say nothing, because resuming is the loop's business."""


@dataclass
class ScriptHost(Host):
    """A loop that reads its own data, shares the process, and lets hookreg make the updates."""

    name: str
    fields: frozenset[str] = FIELDS - {"batches_by_rank"}
    missing_events: Mapping[str, str] = field(default_factory=dict)  # each with the reason
    own_checks: tuple[str, ...] = ()
    ignored_keys: tuple[str, ...] = ("DDP.stall_timeout",)  # beside those that no such loop reads

    reads_data = False
    optimization = Optimization
    failure_handler = ScriptFailures
    terminal_level = logging.WARNING
    rollback_obstacle = "Only hookreg's own loop can roll back."

    def check_hook(self, hook: Hook) -> None:
        if hook.needs_runner:
            raise ConfigError(
                f"The hook {hook.name} needs test phases, the data or a rollback, which "
                f"{self.name} cannot supply. Use hookreg.run for it."
            )
        for event, why in {**_NO_BATCH, **self.missing_events}.items():
            if handles(hook, event) and event not in hook.optional_events:
                raise ConfigError(
                    f"The hook {hook.name} needs {event}, which {self.name} cannot supply: {why}. "
                    f"If it can do without, list {event} in its optional_events."
                )

    def parallelism(self, task: Task) -> Parallelism:
        if is_sharded(task.base_model):
            return ShardedByScript(task)
        if isinstance(task.dist, Alone):
            return Independent(task)
        return DataParallel(task) if task.dist.is_distributed else Parallelism(task)

    def log_owner(self, task: Task) -> Task | None:
        return task

    def choose_folder(self, requested: Path | None, in_use: Collection[Path]) -> Path | None:
        if requested is None or requested.resolve() not in in_use:
            return requested
        subfolders = (requested / str(number) for number in count(2))
        return next(folder for folder in subfolders if folder.resolve() not in in_use)


class UpdatingHost(ScriptHost):
    """A loop that also runs the backward pass and steps the optimizer itself."""

    optimization = HostsOptimization

    def snapshot_bytes(self, task: Task) -> float:
        return snapshot_bytes(task.config["HOOKS"])

    def on_folder_lost(self, task: Task, reason: str) -> bool:
        log.warning("Notice: this run writes to a new folder, *.rescued, because %s.", reason)
        return False


def snapshot_bytes(hooks: Any) -> float:
    """Return the size of the largest buffer to copy, given HOOKS. A skip needs them all."""
    return math.inf if hooks["NAN"]["ACTION"] == "skip" else float(hooks["EVIDENCE_MB"] * 2**20)


_NO_EPOCHS = dict.fromkeys(("on_phase_start", "on_phase_end"), "it does not see your loop's epochs")
_NO_BATCH = {"on_batch_start": "that loop gives the batch to the model itself"}
ATTACH = ScriptHost("attach", missing_events=_NO_EPOCHS)
WATCH = UpdatingHost(
    "watch",
    ATTACH.fields - {"other_ranks"},
    missing_events=_NO_EPOCHS,
    ignored_keys=(),
    own_checks=("rank_divergence", "straggler"),
)
TRAINER = UpdatingHost("Trainer")
LIGHTNING = ScriptHost(
    "Lightning",
    fields=ATTACH.fields - {"model_output", "calls", "loss_operations"},
    missing_events={"on_forward": "training_step does not show the model's output"},
)
