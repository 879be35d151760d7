"""When a run is saved, which checkpoints are kept, and what the run resumes from."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookreg._internal.files import set_aside, supersede
from hookreg._internal.log import log
from hookreg._internal.pruning import match_pruning
from hookreg.checkpoint.background import BackgroundWriter
from hookreg.checkpoint.best import Best
from hookreg.checkpoint.finite_state import FiniteStateCheck
from hookreg.checkpoint.fitting import fitted
from hookreg.checkpoint.init_from import init_from
from hookreg.checkpoint.optimizer import differing
from hookreg.checkpoint.relaunch import Relaunch
from hookreg.checkpoint.state import State, TrainingState
from hookreg.checkpoint.store import (
    Checkpoint,
    CheckpointConfig,
    FileStore,
    is_checkpoint,
    iteration_of,
    peek,
)
from hookreg.checkpoint.tensor_files import CorruptFile
from hookreg.checkpoint.weight_files import default_checkpoint
from hookreg.checkpoint.weights import describe, misfits
from hookreg.core.config_record import ConfigRecord
from hookreg.core.errors import ConfigError
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.sections import CHECKPOINT
from hookreg.data.feed import BatchSource
from hookreg.distributed.base import Parallelism

if TYPE_CHECKING:
    from hookreg.engine.control import Control
    from hookreg.engine.dispatch import Dispatcher

define_kind(
    "corrupt_checkpoint",
    Topic.CRASH,
    "The newest checkpoint is damaged, so the run resumed from the one before",
    "Check the disk",
    why="The steps since the checkpoint before are done again",
    example="cp -r run copy  # onto a full disk",
)


class Checkpointer:
    """Saves, resumes and rolls back a run.

    All ranks call it together. Rank 0 writes, unless the store needs every rank to.
    """

    def __init__(
        self,
        hooks: Dispatcher,
        parallelism: Parallelism,
        control: Control,
        store: FileStore,
        feeds: Mapping[str, BatchSource],
    ) -> None:
        self.task = task = hooks.task
        self.store = store
        self.writer = BackgroundWriter()
        self.state = TrainingState(hooks, parallelism, feeds)
        self.can_save = False  # whether this is a safe point
        self.frozen = task.settings.test_only  # nothing more is saved
        self.saves_at_end = False
        self.may_write_in_background = False
        self._hooks, self._parallelism, self._control = hooks, parallelism, control
        self._config, self._progress = task.settings[CheckpointConfig], task.run_state.progress
        self._finite_state = FiniteStateCheck(task)
        self.best = Best(task, store)
        self._resumed: Checkpoint | None = None
        self._hosts_state: State | None = None
        self.relaunch: Relaunch | None = None
        self.resumed_record: ConfigRecord | None = None
        self.state.run_id = store.run_id = parallelism.broadcast(uuid.uuid4().hex)
        self._settings_before_start: list[dict[str, Any]] = []
        self.mark_saved()

    # Saving.

    def _position(self) -> tuple[int, int, bool]:
        return self._progress.phase_idx, self._progress.batches, self._progress.in_phase

    def mark_saved(self) -> None:
        self._saved_at, self.saved_time = self._position(), time.monotonic()

    def is_unsaved(self) -> bool:
        return any(self._parallelism.gather(self._saved_at != self._position()))

    def save_for_hook(self, *, best: bool) -> None:
        if not self.can_save:
            self.task.save_checkpoint()
            return
        # A later hook, or a host's own code, may rely on the file being written on return.
        is_last = self._hooks.is_firing_last() and self.may_write_in_background
        self.save(best=best, in_background=is_last)

    def save_if_best(self) -> bool:
        """Save if the phase that has ended is among the best so far, and return whether it is."""
        is_best = self.best.has_improved()
        if is_kept := is_best or self.best.is_runner_up():
            self.save_for_hook(best=is_best)
        return is_kept

    def save(
        self, *, best: bool = False, rewound: bool = False, in_background: bool = False
    ) -> None:
        control = self._control
        with self.task.sections.inside(CHECKPOINT):
            self.writer.wait()
            if not (self.frozen or control.abort) and (incident := self._finite_state.check()):
                control.report(incident)
            control.sync()
            requested, control.save = control.save, False
            if self.frozen and requested:
                log.warning("Not saving: the run is only tested, or was saved when it stopped.")
            if not (self.frozen or control.abort):
                self._save(self._parallelism, best, rewound, in_background and not requested)

    def _save(self, ranks: Parallelism, best: bool, rewound: bool, in_background: bool) -> None:
        if best:
            self.best.iteration = self.task.iteration
        parts = ranks.gather_on_primary(own := self.state.capture_own()) or [own]
        with self.task.run_state.optimization.evaluating(is_failing=rewound):
            if ranks.is_primary or self.store.is_collective:
                marks = self.best.state_dict() | {"is_best": best, "rewound": rewound}
                spared = self.best.iterations_to_keep() if self._config.KEEP_LAST else set()
                state = self.state.capture(parts) | marks
                self.writer.write(partial(self._write, spared), state, in_background=in_background)
        ranks.barrier()
        self.mark_saved()

    def _write(self, spared: set[int], state: State) -> None:
        log.debug("Saved %s.", self.store.write(state, state["iteration"]))
        if not self._parallelism.is_primary:
            return
        if state["is_best"]:
            self.store.mark_best(state["iteration"])
        if self._config.KEEP_LAST:
            self.store.prune(self._config.KEEP_LAST, spared)

    def rescue(self, *, together: bool) -> None:
        """Save a run that is failing. If the other ranks may be elsewhere, rank 0 does it alone."""
        task = self.task
        if self.store.is_collective and not together:
            return
        ranks = self._parallelism if together else Parallelism(task)
        with task.sections.inside(CHECKPOINT):
            ranks.barrier()
            # A file that is there already is better: its hooks have seen nothing of the bad step.
            is_new = task.updates > 0 and self.store.find(task.iteration) is None
            is_wanted = self.saves_at_end and not (self.frozen or self._control.state_is_suspect)
            if all(ranks.gather(is_new and is_wanted and not self._finite_state.check())):
                self._save(ranks, best=False, rewound=True, in_background=False)

    def wait(self) -> None:
        """Block all ranks until the newest checkpoint is completely written."""
        with self.task.sections.inside(CHECKPOINT):
            self.writer.wait()
            self._parallelism.barrier()

    @contextmanager
    def best_swapped_in(self) -> Iterator[None]:
        """Use the best checkpoint's weights, if there is one, inside the block.

        Nothing is saved meanwhile, and the progress counters are restored afterwards.
        """
        self.wait()
        run, counters, was_frozen = self.task.run_state, self._progress.state_dict(), self.frozen
        is_last = self.best.iteration in (None, self.task.iteration)
        best = None if is_last else self._load_best()
        self.frozen = True
        run.loaded = "best" if best or self.best.iteration == self.task.iteration else "last"
        log.info(
            "Testing the %s weights, of iteration %d.", run.loaded, (best or counters)["iteration"]
        )
        with self.state.weights_of(best) if best else nullcontext():
            yield
        self._progress.load_state_dict(counters)
        self.frozen, run.loaded = was_frozen, None

    def _load_best(self) -> State | None:
        problem, best = None, None
        try:
            with self.task.sections.inside(CHECKPOINT):
                best = fitted(self.store.load_best(), self.task.base_model)
            if problems := misfits(self.task.base_model, best["model"]):
                problem = f"the model has changed since: {describe(problems)}"
            elif best["iteration"] != self.best.iteration:
                problem = f"it is not of iteration {self.best.iteration}"
        except (CorruptFile, ConfigError, OSError) as error:
            problem = str(error)
        if problem := next(filter(None, self._parallelism.gather(problem)), None):
            log.warning("Notice: best.pt cannot be tested: %s.", problem.rstrip("."))
        return None if problem else best

    # Resuming.

    def load(self) -> None:
        """Resume from the folder's newest checkpoint, or else begin, when hookreg owns the run."""
        task, test_only = self.task, self.task.settings.test_only
        newest = None if task.run_state.loaded else self._load_newest()
        if newest and "host" in newest.state:
            raise ConfigError(
                f"{newest.path} is from {newest.state['host']}, and lacks what the loop needs "
                "to resume. Choose a new CHECKPOINT.DIR; INIT_FROM can bring the weights."
            )
        # The file that a run began from is not what its owner wants tested.
        if newest and test_only and Relaunch(task, newest.state).changes("CHECKPOINT.INIT_FROM"):
            newest = None
        if newest is not None:
            newest = self._restore(newest)
        elif task.phase_idx >= 0:
            raise ConfigError("This task has run and left no checkpoint. Build a new one.")
        elif self._config.INIT_FROM is not None:
            self._init_from(self._config.INIT_FROM)
        elif test_only:
            log.warning("There is no checkpoint, so the model is tested as it was built.")
        self._resumed, self._settings_before_start = newest, self.state.optimizer.settings()
        self._adopt(newest.state if newest else None)

    def _init_from(self, path: Path) -> None:
        run, test_only = self.task.run_state, self.task.settings.test_only
        try:
            path = path if is_checkpoint(path) or not path.exists() else default_checkpoint(path)
            content = init_from(self.task.base_model, path, need_all=test_only)
        except ConfigError as error:
            raise (error if run.loaded else ConfigError(f"CHECKPOINT.INIT_FROM: {error}")) from None
        self._compare_classes_with_source(content)
        if "format_version" not in content:
            self.state.note_base_model(path)
        elif self.state.base is not None:  # its own run may yet delete or replace it
            log.warning(
                "Notice: what is taken from %s is saved in full, despite TRAINABLE_ONLY. "
                "To leave it out, start from a file that hookreg export has written.",
                path,
            )
        if test_only:
            run.loaded = run.loaded or str(path)
            if "format_version" in content:
                self.state.restore_for_test(content)

    def _adopt(self, state: State | None) -> None:
        """Continue the run that saved `state`, if any: take its run id and its config record."""
        if state is not None:
            self.state.run_id = self.store.run_id = state.get("run_id") or self.store.run_id
            self.resumed_record = ConfigRecord.of(state) if "config" in state else None
            self.store.resume_at(self.task.iteration)
        self.mark_saved()

    def _compare_classes_with_source(self, content: State) -> None:
        try:
            self.state.compare_classes(content)
        except ConfigError as error:
            if self.task.settings.test_only:
                raise ConfigError(f"Cannot test {self._config.INIT_FROM}: {error}.") from None
            log.warning("Notice: since %s, %s at first.", self._config.INIT_FROM, error)

    def load_from_host(self, state: State | None) -> None:
        """Restore hookreg's state for a host loop that restores the model and optimizer itself."""
        if state is not None:
            self.state.restore_from_host(state)
        self._hosts_state = state
        self._adopt(state)
        if not self._parallelism.is_primary:
            return
        # An earlier run in this folder must neither be overwritten nor pass for this one.
        if newer := [x for x in self.store.paths() if iteration_of(x) > self.task.iteration]:
            if (newest := peek(self.store.paths()[-1])) and "host" not in newest:
                raise ConfigError(
                    f"{self.task.checkpoint_folder} holds a run of hookreg's own loop. Choose "
                    "another CHECKPOINT.DIR."
                )
            set_aside(newer)

    def _load_newest(self, up_to: int | None = None) -> Checkpoint | None:
        with self.task.sections.inside(CHECKPOINT):
            checkpoint = self.store.load_newest(up_to)
            # This also holds rank 0 back from renaming files until all have read theirs.
            found = self._parallelism.gather(checkpoint and checkpoint.path.name)
        if len(set(found)) > 1:
            raise ConfigError(
                f"The ranks find different checkpoints in {self.store.folder}: {found}"
            )
        return checkpoint

    def _restore(self, checkpoint: Checkpoint) -> Checkpoint:
        """Restore the run from a checkpoint, and return that with any omitted weights filled in."""
        task, state = self.task, checkpoint.state
        relaunch = Relaunch(task, state)
        if not task.settings.test_only:
            relaunch.refuse_other_job()
            relaunch.refuse_left_out()
        try:
            state = fitted(state, task.base_model)
            self.state.compare_classes(state)
            if task.settings.test_only:
                self.state.restore_model(state)
                self.state.restore_for_test(state)
                task.run_state.loaded = "last"
                log.info("Testing %s.", checkpoint.path)
                return replace(checkpoint, state=state)
            relaunch.refuse_spent_keys()
            sections = {"model": "MODEL.NET", "loss": "LOSS"}
            reconfigured = [part for part, key in sections.items() if relaunch.changes(key)]
            relaunch.from_code += self.state.constants.find_changes(state, reconfigured)
            state = self.state.constants.applied_to(state)
            relaunch.from_code += self.state.restore(state)
        except ConfigError as error:
            advice = "Undo that, or choose a new CHECKPOINT.DIR; INIT_FROM can bring the weights."
            verb = "test" if task.settings.test_only else "resume"
            lines = [f"Cannot {verb} {checkpoint.path}: {error}.", *relaunch.describe(), advice]
            raise ConfigError("\n".join(lines)) from error
        self.state.restore_hooks(state)
        self.best.load_state_dict(state)
        self.relaunch, self.state.record = relaunch, relaunch.record
        if self.state.base is not None:
            self.state.base.go_on_from(state)
        return replace(checkpoint, state=state)

    def compare_data(self) -> None:
        """Find what a resume changes in the data and the metrics, once its length is known."""
        if self.relaunch is not None and self._resumed is not None:
            state = self._resumed.state
            self.relaunch.data = self.state.data_changes(state)
            names = self.relaunch.redefined_metrics(bool(self.state.constants.changed.get("loss")))
            now = dict.fromkeys(names, self.task.iteration)
            self.task.run_state.redefined = state.get("redefined", {}) | now

    def accept_launch(self, *, trains: bool) -> None:
        """Refuse a resume that would relabel the run's results, or else say what it changes."""
        if (relaunch := self.relaunch) is None or self._resumed is None:
            return
        if not trains:
            relaunch.refuse_relabelling()
        log.info("Resuming %s at iteration %d.", self._resumed.path, self.task.iteration)
        if changes := [*map(str, relaunch.settings), *relaunch.from_code]:
            what = "The config has changed, and the new values apply to what is left:"
            log.info("%s", "\n".join([what, *changes]))
        self.state.warn_of_gaps(self._resumed.state)
        for change in relaunch.data.values():
            log.warning("Notice: %s", change)

    @contextmanager
    def resuming(self) -> Iterator[None]:
        """Put the run exactly where it was saved, around a block that opens its phase again.

        It is entered after `on_start`.
        """
        checkpoint, hosts_state = self._resumed, self._hosts_state
        self._resumed = self._hosts_state = None
        self.state.frozen.start()
        if checkpoint is not None:
            self._set_aside_corrupt(checkpoint)
        if checkpoint is None or self.task.settings.test_only:
            with self.state.reopening(hosts_state):
                yield
            return
        settings = zip(self._settings_before_start, self.state.optimizer.settings(), strict=False)
        set_in_on_start = [differing(before, after) for before, after in settings]
        with self.state.restoring(checkpoint.state):
            yield
        for group, changed in zip(self.task.optimizer.param_groups, set_in_on_start, strict=False):
            group.update(changed)
        # A kill can come between a file and its link, and a corrupt file may have been the best.
        self.best.settle(link_again=bool(checkpoint.corrupt))

    @contextmanager
    def rolling_back(self, incident: Incident) -> Iterator[None]:
        """Restore a checkpoint from before the bad steps, whose batches the run will then skip."""
        last_bad = self.task.iteration
        first_bad = min(incident.details.get("first_bad_iteration", last_bad), last_bad)
        self.wait()
        checkpoint = self._load_newest(up_to=first_bad)
        assert checkpoint is not None
        try:
            state = self.state.constants.applied_to(fitted(checkpoint.state, self.task.base_model))
            checkpoint = replace(checkpoint, state=state)
        except ConfigError as error:
            raise ConfigError(f"Cannot roll back to {checkpoint.path}: {error}.") from None
        match_pruning(self.task.base_model, checkpoint.state["model"])
        self.state.buffers.go_back_to(self.state.saved_buffers(checkpoint.state))
        self.state.restore(checkpoint.state)
        self.state.restore_hooks(checkpoint.state)
        self.best.load_state_dict(checkpoint.state)
        redefined = self.task.run_state.redefined
        redefined.update({name: min(x, self.task.iteration) for name, x in redefined.items()})
        if self._parallelism.is_primary:
            self.store.supersede_after(checkpoint)
        self.best.settle(link_again=True)
        if self.task.iteration > first_bad:
            advice = "Raise CHECKPOINT.KEEP_LAST."
            log.warning("No checkpoint is as old as iteration %d. %s", first_bad, advice)
            first_bad = self.task.iteration
        self._progress.roll_back(range(first_bad, last_bad + 1))
        passed_over = f"The batches of iterations {first_bad} to {last_bad} will be skipped."
        log.warning("Back at %s. %s", checkpoint.path, passed_over)
        self._set_aside_corrupt(checkpoint)
        with self.state.restoring(checkpoint.state):
            yield
        self.save()  # so that a resumed run passes over them too

    def _set_aside_corrupt(self, checkpoint: Checkpoint) -> None:
        for path, reason in checkpoint.corrupt.items() if self._parallelism.is_primary else ():
            # Under another name, so that it takes no healthy file's place among the newest.
            if (kept := path.with_name(f"{path.name}.corrupt")).exists():
                supersede(kept)
            path.replace(kept)
            message = f"{path} cannot be used: {reason}.\nIt is kept as {kept.name}."
            self._control.report(
                Incident("corrupt_checkpoint", f"{message} Using {checkpoint.path.name} instead.")
            )
