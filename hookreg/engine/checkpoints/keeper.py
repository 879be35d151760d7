"""When a run is saved, and how it is taken up."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookreg.core.errors import ConfigError
from hookreg.core.incident import Incident
from hookreg.core.log import log
from hookreg.diagnose.soundness import Soundness
from hookreg.engine.checkpoints.background import BackgroundWriter
from hookreg.engine.checkpoints.changes import config_changes, refuse_spent_keys
from hookreg.engine.checkpoints.files import Checkpoint, CheckpointFolder
from hookreg.engine.checkpoints.init_from import init_from
from hookreg.engine.checkpoints.optimizer import differing
from hookreg.engine.checkpoints.parts import without_repeats
from hookreg.engine.checkpoints.state import RunState

if TYPE_CHECKING:
    from hookreg.engine.engine import Engine


class CheckpointKeeper:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.task = engine.task
        self.job = engine.job
        self.folder = CheckpointFolder(engine.task.checkpoint_folder)
        self.writer = BackgroundWriter()
        self.state = RunState(engine)
        self.soundness = Soundness(engine.task)
        self.frozen = engine.task.settings.test_only
        self.save_when_finished = False
        self.best_iteration: int | None = None
        self.passed_over: set[int] = set()  # iterations whose batches a rollback has ruled out
        self._resumed: Checkpoint | None = None
        self._saved_at = self._moment()
        self._settings_before_start: list[dict[str, Any]] = []

    def _moment(self) -> tuple[int, int, bool]:
        return self.task.phase_idx, self.task.batches, self.task.in_phase

    def is_unsaved(self) -> bool:
        return any(self.job.gather(self._saved_at != self._moment()))

    @property
    def newest(self) -> Path | None:
        return next(reversed(self.folder.paths()), None)

    def save(self, *, best: bool = False, rewound: bool = False, may_lag: bool = False) -> None:
        """All ranks call it together, and rank 0 writes: if it `may_lag`, in the background."""
        task, agreement = self.task, self.engine.agreement
        self.writer.wait()
        if not (self.frozen or self.engine.incidents.vetoed()) and (
            unsound := self.soundness.check()
        ):
            self.engine.report(unsound)
        agreement.meet()
        requested, agreement.save = agreement.save, False
        if self.frozen and requested:
            log.warning("Not saving: the run is only being tested, or was saved when it stopped.")
        if self.frozen or self.engine.incidents.vetoed():
            return
        if best:
            self.best_iteration = task.iteration
        parts = self.job.gather_on_primary(self.state.capture_own())
        if self.job.is_primary:
            state = self.state.capture_shared() | {
                "ranks": without_repeats(parts),
                "best_iteration": self.best_iteration,
                "is_best": best,
                "rewound": rewound,
                "rollbacks": task.rollbacks,
                "passed_over": sorted(self.passed_over),
            }
            self.writer.write(self._write, state, may_lag=may_lag and not requested)
        self.job.control.barrier()
        self._saved_at = self._moment()

    def _write(self, state: dict[str, Any]) -> None:
        log.debug("Saved %s.", self.folder.write(state, state["iteration"]))
        if state["is_best"]:
            self.folder.mark_best(state["iteration"])
        self.folder.prune(self.task.settings.keep_last, state["best_iteration"])

    def wait_for_files(self) -> None:
        """On all ranks."""
        self.writer.wait()
        self.job.control.barrier()

    def _load_newest(self, up_to: int | None = None) -> Checkpoint | None:
        checkpoint = self.folder.load_newest(up_to)
        # This also holds rank 0 back from renaming files until all have read theirs.
        if len(set(found := self.job.gather(checkpoint and checkpoint.path.name))) > 1:
            raise ConfigError(
                f"The ranks find different checkpoints in {self.folder.folder}: {found}"
            )
        return checkpoint

    def load(self) -> None:
        """Before `on_start`: resume the run folder if it has a checkpoint, or begin."""
        task, settings = self.task, self.task.settings
        newest = self._load_newest()
        if newest and "host" in newest.state:
            raise ConfigError(
                f"{newest.path} is from {newest.state['host']}, and lacks what the loop needs "
                "to resume. Choose a new CHECKPOINT.DIR; INIT_FROM can bring the weights."
            )
        if newest and settings.test_only:
            # The file that a run began from is not what its owner wants tested.
            began_from = newest.state["config"]["CHECKPOINT"]["INIT_FROM"]
            if task.config["CHECKPOINT"]["INIT_FROM"] not in (None, began_from):
                newest = None
        if newest is not None:
            self._resumed = newest
            self._restore(newest)
            self._saved_at = self._moment()
        elif task.phase_idx >= 0:
            raise ConfigError("This task has run and left no checkpoint. Build a new one.")
        elif settings.init_from is not None:
            content = init_from(task.base_model, settings.init_from, need_all=settings.test_only)
            if settings.test_only and "ranks" in content:
                self.state.restore_loss(dict(content))
                self.state.restore_hooks(self.state.shared_hook_states(content))
        elif settings.test_only:
            log.warning("There is no checkpoint, so the model is tested as it was built.")
        self._settings_before_start = self.state.optimizer.settings()

    def _restore(self, checkpoint: Checkpoint) -> None:
        task, state = self.task, checkpoint.state
        changes = config_changes(state["config"], task.config, task.settings.defaults)
        try:
            if task.settings.test_only:
                self.state.restore_model(state)
                self.state.restore_loss(state)
                self.state.restore_hooks(self.state.shared_hook_states(state))
                task.in_phase = False
                log.info("Testing %s.", checkpoint.path)
                return
            refuse_spent_keys(state["config"], task.config)
            changes += self.state.restore(state)
        except ConfigError as error:
            advice = "Undo that, or choose a new CHECKPOINT.DIR; INIT_FROM can bring the weights."
            lines = [f"Cannot resume {checkpoint.path}: {error}.", *changes, advice]
            raise ConfigError("\n".join(lines)) from error
        self.state.restore_hooks(self.state.own_part(state)["hooks"])
        self.best_iteration = state["best_iteration"]
        task.rollbacks, self.passed_over = state["rollbacks"], set(state["passed_over"])
        log.info("Resuming %s at iteration %d.", checkpoint.path, task.iteration)
        if changes:
            log.info(
                "The config has changed, and the new values apply to what is left:\n%s",
                "\n".join(changes),
            )
        self.state.warn_of_gaps(state)

    def finish_loading(self) -> None:
        """After `on_start`: put the run exactly where it was."""
        checkpoint, self._resumed = self._resumed, None
        self.state.flags.start()
        if checkpoint is None:
            return
        self._set_aside_corrupt(checkpoint)
        if self.task.settings.test_only:
            return
        settings = zip(self._settings_before_start, self.state.optimizer.settings(), strict=False)
        set_in_on_start = [differing(before, after) for before, after in settings]
        self._take_up(checkpoint.state)
        for group, changed in zip(self.task.optimizer.param_groups, set_in_on_start, strict=False):
            group.update(changed)
        # A kill can come between a file and its link, and a corrupt file may have been the best.
        if self.job.is_primary and (checkpoint.state["is_best"] or checkpoint.corrupt):
            self.folder.mark_best(self.best_iteration)

    def _take_up(self, state: dict[str, Any]) -> None:
        """Hooks set an open phase up again, and whatever that does to saved state is taken back."""
        self.state.flags.restore(state["flags"])
        if self.task.in_phase:
            hook_states = copy.deepcopy(self.state.capture_hooks(shared_too=True))
            self.engine.phases.enter()
            self.state.optimizer.add_groups(state)
            self.state.restore(state)
            self.state.restore_hooks(hook_states)
            self.task.logged.clear()
        else:
            self.state.optimizer.add_groups(state)
            self.state.optimizer.restore(state)
        self.state.restore_random(state)

    def _set_aside_corrupt(self, checkpoint: Checkpoint) -> None:
        for path, reason in checkpoint.corrupt.items() if self.job.is_primary else ():
            # Under another name, so that it takes no healthy file's place among the newest.
            kept = path.replace(path.with_name(f"{path.name}.corrupt"))
            message = f"{path} cannot be used: {reason}.\nIt is kept as {kept.name}."
            self.task.report(
                Incident("corrupt_checkpoint", f"{message} Using {checkpoint.path.name} instead.")
            )

    def roll_back(self, incident: Incident) -> None:
        """Go back to before the bad steps, which are left out when the run reaches them again."""
        task, last_bad = self.task, self.task.iteration
        first_bad = min(incident.details.get("first_bad_iteration", last_bad), last_bad)
        self.wait_for_files()
        checkpoint = self._load_newest(up_to=first_bad)
        assert checkpoint is not None
        state = checkpoint.state
        self.state.restore(state)
        self.state.restore_hooks(self.state.own_part(state)["hooks"])
        self.best_iteration = state["best_iteration"]
        if self.job.is_primary:
            self.folder.supersede_after(checkpoint)
            self.folder.mark_best(self.best_iteration)
        task.rollbacks += 1
        if task.iteration > first_bad:
            log.warning(
                "No checkpoint is as old as iteration %d. Raise CHECKPOINT.KEEP_LAST.", first_bad
            )
            first_bad = task.iteration
        self.passed_over.update(range(first_bad, last_bad + 1))
        log.warning(
            "Back at %s. The batches of iterations %d to %d will be passed over.",
            *(checkpoint.path, first_bad, last_bad),
        )
        self._set_aside_corrupt(checkpoint)
        self._take_up(state)
        self.save()  # so that a resumed run passes over them too
