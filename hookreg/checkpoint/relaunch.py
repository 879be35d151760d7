"""The rules for a run folder that is launched again: what may change, and what is refused."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hookreg._internal.jsonl import read_json
from hookreg.checkpoint.changes import (
    LENGTHS,
    UNSET,
    Change,
    config_changes,
    left_out,
    unset_variables,
    variables_advice,
)
from hookreg.core.config_record import ConfigRecord
from hookreg.core.errors import ConfigError
from hookreg.core.task import Task
from hookreg.runs.folder import launches, outcome

_INIT_FROM = "CHECKPOINT.INIT_FROM"
# No number of a run depends on these.
_NEUTRAL = ("SWEEP", "SANITY_CHECK", "CHECKPOINT.MIRROR", "OPTIMIZER.max_minutes")
# A sweep's job may be resumed with other values of these.
_NOT_SWEPT = ("CHECKPOINT", "MACHINE", "DDP.stall_timeout", "DATA.NUM_DATALOADER_WORKERS")
# These may still change after the last step, so that an evaluation that failed can be mended.
_AFTER_TRAINING = (
    *("DATA.TEST", "DATA.EXTRA", "DATA.VAL.DATASET", "DATA.VAL.BATCHSIZE_PER_REPLICA", "METERS"),
    *("DATA.MAX_BAD_SAMPLES", "DATA.ROOT", "TEST_MODEL", "DISTRIBUTED", "HOOKS", "IMPORTS"),
    *_NOT_SWEPT,
)


class Relaunch:
    """What this launch changes, compared with the checkpoint that it resumes."""

    def __init__(self, task: Task, state: Mapping[str, Any]) -> None:
        self._task = task
        self.earlier = ConfigRecord.of(state)
        self.record = _with_init_from(task.settings.record, self.earlier)
        self.settings = config_changes(self.earlier, self.record, task.settings.defaults)
        self.from_code: list[str] = []  # changes to the optimizer, and to constant buffers
        self.data: dict[str, str] = {}  # by split

    def describe(self) -> list[str]:
        return [*map(str, self.settings), *self.from_code, *self.data.values()]

    def changes(self, *sections: str) -> bool:
        return any(change.is_under(sections) for change in self.settings)

    def _changes_outside(self, *sections: str) -> list[Change]:
        """Return the changed settings that may affect a number, other than those in `sections`."""
        return [x for x in self.settings if not x.is_under([*_NEUTRAL, *sections])]

    def refuse_left_out(self) -> None:
        """Refuse a launch whose settings differ for lack of an earlier override or variable."""
        task, earlier = self._task, self.earlier.overrides
        if earlier is None:
            earlier = launches.last_overrides(task.checkpoint_folder)
        changes = self._changes_outside()
        missing = left_out(changes, earlier, self.record, task.settings.defaults)
        unset = unset_variables(changes, self.record)
        advice = [variables_advice(unset)] if unset else []
        if missing:
            advice.append("Give those again, or give new values for them.")
            if not task.built["given"] and launches.command()[:2] != ["hookreg", "resume"]:
                advice[-1] += " To continue the run with its own settings:"
                folder = shlex.quote(str(task.checkpoint_folder))
                advice.append(f"hookreg resume {folder} [OVERRIDES]")
        if advice:
            what = (
                f"The run in {task.checkpoint_folder} was given {' '.join([*unset, *missing])}, "
                "and this launch is not. Its settings would change:"
            )
            raise ConfigError("\n".join([what, *map(str, changes), *advice]))

    def refuse_other_job(self) -> None:
        """Refuse a sweep's job in the folder of a job that had other settings."""
        changes = self._changes_outside(*_NOT_SWEPT, *LENGTHS)
        if self.record.in_sweep and changes:
            what = f"{self._task.checkpoint_folder} holds an earlier job, with other settings:"
            advice = "Give this sweep another CHECKPOINT.DIR."
            raise ConfigError("\n".join([what, *map(str, changes), advice]))

    def refuse_spent_keys(self) -> None:
        """Refuse a new value of a key that acts only when a run begins."""
        if self.changes("SEED_VALUE"):
            raise ConfigError("SEED_VALUE cannot change in the middle of a run")
        if self.changes(_INIT_FROM):
            raise ConfigError(f"{_INIT_FROM} is read only when a run begins")

    def refuse_relabelling(self) -> None:
        """Refuse a launch that will train nothing, if its settings did not produce the results."""
        task = self._task
        ended = read_json(task.checkpoint_folder / outcome.FILE)
        has_ended = isinstance(ended, dict) and ended.get("status") in ("finished", "stopped")
        allowed = () if has_ended else _AFTER_TRAINING
        changes = [*map(str, self._changes_outside(*allowed)), *self.from_code]
        changes += [text for split, text in self.data.items() if has_ended or split == "train"]
        if changes := next(filter(None, task.dist.gather_objects(changes)), []):
            what = (
                f"The run in {task.checkpoint_folder} has nothing left to train, and its "
                "results came from other settings or data:"
            )
            advice = (
                "For a new run, choose another CHECKPOINT.DIR. To train on, raise its "
                "length or its patience. To evaluate it again, use hookreg test."
            )
            raise ConfigError("\n".join([what, *changes, advice]))

    def redefined_metrics(self, loss_has_changed: bool) -> list[str]:
        """Return the metrics whose earlier values do not compare with those to come."""
        task = self._task
        if any(task.dist.gather_objects(task.run_state.splits.deciding in self.data)):
            return ["*"]
        meters = (x for x in self.settings if x.is_under(["METERS"]) and x.was != UNSET)
        names = [change.key.split(".")[1] for change in meters]
        if loss_has_changed or self.changes("LOSS", "TASK"):
            names += ["loss", *task.task_traits.from_loss]
        return names


def _with_init_from(record: ConfigRecord, earlier: ConfigRecord) -> ConfigRecord:
    """Keep the file that the run began from in its record, since a resume need not name it."""
    section, began_from = record.config["CHECKPOINT"], earlier.config["CHECKPOINT"]["INIT_FROM"]
    if section["INIT_FROM"] is not None or began_from is None:
        return record
    reference = {key: x for key, x in earlier.references.items() if key == _INIT_FROM}
    config = record.config | {"CHECKPOINT": section | {"INIT_FROM": began_from}}
    return replace(record, config=config, references=record.references | reference)
