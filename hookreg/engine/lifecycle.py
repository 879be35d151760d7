"""The part of the engine that starts and ends a run and its phases."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from hookreg._internal import devices
from hookreg._internal.buffers import BufferSnapshot
from hookreg._internal.files import optional_write
from hookreg._internal.log import log
from hookreg._internal.optimizer_list import Alternating, closure_error
from hookreg._internal.signals import SignalWatch, exit_for
from hookreg._internal.structure import Structure, watching_registrations
from hookreg.checkpoint.checkpointer import Checkpointer
from hookreg.checkpoint.parts import add_up
from hookreg.checkpoint.sharded_store import open_store
from hookreg.checkpoint.store import CheckpointConfig
from hookreg.core.config_record import ConfigRecord
from hookreg.core.errors import ConfigError, TrainingAborted
from hookreg.core.history import History
from hookreg.core.hook import Hook
from hookreg.core.incident import Incident
from hookreg.core.monitor import check_scheduler_metric, meters_of
from hookreg.core.records import StepRecord
from hookreg.core.sections import OTHER
from hookreg.core.task import Task
from hookreg.core.timeline import DATA, Timeline
from hookreg.data.feed import BatchSource
from hookreg.engine import logs
from hookreg.engine.alternation import Alternation
from hookreg.engine.control import Control
from hookreg.engine.dispatch import Dispatcher
from hookreg.engine.host import Host
from hookreg.engine.services import HookServices
from hookreg.engine.state import FromHooks
from hookreg.engine.state.phase import Phase
from hookreg.runs.folder import outcome

SaveConfig = Callable[[Task, ConfigRecord, ConfigRecord | None], None]


class Lifecycle:
    """Owns a run's parts, and starts and ends the run and its phases. `Engine` adds the steps."""

    def __init__(
        self,
        task: Task,
        hooks: Sequence[Hook],
        save_config: SaveConfig,
        host: Host,
        *,
        feeds: Mapping[str, BatchSource] | None = None,
        signals: SignalWatch | None = None,
    ) -> None:
        self.task, self.host = task, host
        self.state = state = task.run_state
        self.progress, self.optimization = state.progress, state.optimization
        state.from_hooks, state.step = FromHooks(), StepRecord(state.step.readings, [])
        state.history, state.unchecked = History(), []
        state.sections.reset()
        for hook in hooks:
            host.check_hook(hook)
        self._unchecked = [hook for hook in hooks if not host.fields.issuperset(hook.needs)]
        self.hooks = Dispatcher(task, [x for x in hooks if host.fields.issuperset(x.needs)])
        self.parallelism = parallelism = host.parallelism(task)
        if self.optimization.needs_closure and parallelism.is_distributed:
            raise closure_error(task.optimizer)
        parallelism.check_same_plan(self.hooks.plan)
        self.buffers = BufferSnapshot(max_bytes=host.snapshot_bytes(task))
        optimizer = task.optimizer
        self._turns = Alternation(task, optimizer) if isinstance(optimizer, Alternating) else None
        self._structure = Structure(*task.root_modules())
        self._survey_model()
        self._save_config: SaveConfig | None = save_config
        self._has_started = self.is_accepted = self._has_lost_folder = self._has_failed_write = (
            False
        )
        self._step_began = 0.0
        with ExitStack() as resources:
            requested = state.folder.path if state.folder else task.settings[CheckpointConfig].DIR
            self._folder, self._log = resources.enter_context(
                logs.opened(requested, task, parallelism, host, self._on_folder_lost)
            )
            state.folder, store = self._folder, open_store(self._folder, parallelism, resources)
            resources.enter_context(watching_registrations())
            self.control = Control(
                self.hooks,
                parallelism,
                signals or SignalWatch(),
                store.paths,
                host.rollback_obstacle,
            )
            parts = self.hooks, parallelism, self.control
            self.checkpointer = Checkpointer(*parts, store, feeds or {})
            self.failures = host.failure_handler(*parts, self.checkpointer, feeds or {})
            state.services = HookServices(
                *parts, self.checkpointer, self.buffers, host.terminal_level
            )
            self._resources: ExitStack | None = resources.pop_all()

    def _on_folder_lost(self, reason: str) -> None:
        self._has_lost_folder = self.host.on_folder_lost(self.task, reason)

    def note_failed_write(self, error: OSError) -> None:
        """Log a notice the first time that a record cannot be written to the run folder."""
        if not self._has_failed_write:
            self._has_failed_write = True
            log.warning("Notice: the run folder lacks some records: %s.", error.strerror or error)

    # The run.

    @property
    def is_open(self) -> bool:
        return self._resources is not None

    @property
    def has_run_a_phase(self) -> bool:
        return self._save_config is None

    def start(self, *, trains: bool = True) -> None:
        """Start the hooks. A resumed run's folder is not written to until the launch is accepted.

        The host must have loaded any checkpoint by now. `trains` says whether any step is left.
        """
        task, checkpointer = self.task, self.checkpointer
        self._has_started = True
        self._start_timing()
        if checkpointer.relaunch is None and not task.settings.test_only:
            self._accept()
        self.control.incident_log.expect_repeats()
        in_use = self.parallelism.gather(devices.describe(task.device))
        checkpointer.compare_data()
        self.hooks.fire_start(savers=False)
        self.hooks.check_start()
        if not task.settings.test_only:
            check_scheduler_metric(task)
        is_stopped = any(self.parallelism.gather(task.stop_reason is not None))
        checkpointer.accept_launch(trains=trains and not is_stopped)
        self._accept()
        self.hooks.fire_start(savers=True)
        self.control.raise_if_aborted()
        self.parallelism.reshard()
        changes = checkpointer.relaunch.describe() if checkpointer.relaunch else []
        outcome.record_launch(task, in_use, changes)
        with self.checkpointer.resuming():
            if self.progress.in_phase:
                self._enter_phase()
        self.safe_point()
        self._await_step()

    def _start_timing(self) -> None:
        state, script = self.state, self.state.script
        if self.host.reads_data:  # otherwise an observer times the loop too, for all its optimizers
            script.timeline = Timeline()
        state.sections.timeline = script.timeline
        state.sections.between_steps = DATA if self.host.reads_data else OTHER
        script.timeline.follow(self.task.device)
        if self.task.rank == 0 and self._resources is not None:
            self._resources.enter_context(script.timeline.sampler.sampling())

    def _accept(self) -> None:
        """Begin to write this launch's records."""
        if not self.is_accepted:
            self.is_accepted = True
            self._log.begin()
            outcome.begin(self.task, self.hooks.plan)
            for hook in (x for x in self._unchecked if x.name not in self.host.own_checks):
                missing = ", ".join(sorted(set(hook.needs) - self.host.fields))
                reason = f"{hook.name} needs {missing}, which {self.host.name} lacks"
                self.state.unchecked.append(reason)
                log.info("Unchecked: %s.", reason)

    def state_dict(self, *, all_ranks: bool = False) -> dict[str, Any]:
        """Return the state for a host's own checkpoint. With `all_ranks`, all ranks must call."""
        return self.checkpointer.state.capture_for_host(all_ranks=all_ranks)

    def safe_point(self, *, sync: bool = True) -> None:
        """Act on requests to save or exit. Call it between steps, where neither loses work."""
        control, checkpointer = self.control, self.checkpointer
        checkpointer.writer.raise_if_failed()
        if sync:
            control.sync()
        control.raise_if_aborted()
        if control.save or (control.signal and checkpointer.is_unsaved()):
            checkpointer.save()
            control.raise_if_aborted()
            if control.owes_handlers:
                checkpointer.writer.wait()
                control.call_handlers()
        if control.signal:
            checkpointer.wait()
            log.warning("Stopped by %s at iteration %d.", control.signal.name, self.task.iteration)
            raise exit_for(control.signal)

    def save_if_unsaved(self) -> None:
        checkpointer = self.checkpointer
        if checkpointer.saves_at_end and not checkpointer.frozen and checkpointer.is_unsaved():
            self.task.save_checkpoint()
        self.safe_point()

    def roll_back(self, incident: Incident) -> None:
        self.optimization.zero_grad()
        self.state.logged.clear()
        with self.checkpointer.rolling_back(incident):
            self.control.incident_log.expect_repeats()
            if self.progress.in_phase:
                self._enter_phase()

    @contextmanager
    def testing_best(self) -> Iterator[None]:
        """Swap in the best weights for the final test, which leaves no trace in the state."""
        self.save_if_unsaved()
        self.optimization.eval()
        assert self._resources is not None
        # After an error the weights stay until it has been explained.
        undo = self._resources.enter_context(ExitStack())
        undo.enter_context(self.checkpointer.best_swapped_in())
        yield
        undo.close()

    def finish(self, *, save_first: bool = False) -> None:
        """End a run that has not failed. With `save_first`, save before `on_end` is fired."""
        self.optimization.eval()
        if (reason := self.control.stop_reason) is not None:
            log.log(
                self.host.terminal_level, "Stopped at iteration %d: %s", self.task.iteration, reason
            )
        if self.progress.iteration and not self.progress.updates:
            log.warning("No step changed the weights: each was skipped, or had a weight of 0.")
        if save_first:
            self.save_if_unsaved()
            self.checkpointer.wait()
        self.fire("on_end")
        self.save_if_unsaved()
        lost = self._folder.lost if self._has_lost_folder else None
        for problem in filter(None, self.parallelism.gather(lost)):
            self.checkpointer.save()
            raise ConfigError(problem)
        outcome.record(
            self.task, self.checkpointer.best.line(), stop_reason=self.control.stop_reason
        )
        self._close(failed=False)

    def _close(self, *, failed: bool) -> None:
        resources, self._resources = self._resources, None
        with resources or ExitStack():
            self.parallelism.close(failed=failed)
            with suppress(RuntimeError):  # a device that has failed takes no random state
                self.state.phase.leave_eval(self.task.device)

    def fire(self, event: str) -> None:
        """Call the hooks of an event, and raise if one has stopped the run."""
        self.hooks.fire(event)
        if self.control.abort:
            raise TrainingAborted(self.control.abort)

    # A phase.

    def begin_phase(self, split: str = "train", epoch: int | None = None) -> None:
        epoch = self.progress.train_phase_idx + 1 if epoch is None else epoch
        self.progress.begin_phase(split, epoch)
        self._enter_phase()
        self.control.sync()  # for what hooks have just asked
        self.control.raise_if_aborted()
        self._await_step()

    def _enter_phase(self) -> None:
        task = self.task
        # Only now is it certain that this config will be used.
        if self._save_config is not None and self.parallelism.is_primary:
            checkpointer = self.checkpointer
            with optional_write():
                self._save_config(task, checkpointer.state.record, checkpointer.resumed_record)
        self._save_config = None
        own, of_hooks = meters_of(task, self.progress.split)
        if clashes := of_hooks.keys() & task.meters.keys():
            raise ConfigError(f"A hook logs {min(clashes)}. Give your meter another name.")
        self.parallelism.prepare_meters(own | of_hooks)
        self.state.phase = Phase(own, of_hooks)
        self.state.script.timeline.is_testing = not task.train
        self.checkpointer.can_save = False
        self.hooks.unpause_all()
        if task.train:
            self.optimization.train()
        else:
            self.optimization.eval()
            self.state.phase.enter_eval(task.root_modules(), task.device)
        self._fire_between_phases("on_phase_start")
        self._survey_model()

    def _survey_model(self) -> None:
        """List the model's parameters and buffers again, since a hook may have changed them."""
        self.parallelism.reshard()
        self.task.list_parameters()
        self.buffers.follow(*self.task.root_modules())
        if self._turns is not None:
            self._turns.buffers.follow(*self.task.root_modules())

    def _fire_between_phases(self, event: str) -> None:
        if any(hook.reads_checkpoints for hook in self.hooks.handling(event)):
            self.checkpointer.wait()
        self.fire(event)
        self.parallelism.reshard()  # a hook may have run the model

    def end_phase(self, *, can_save: bool = True) -> None:
        """Compute the phase's metrics over all ranks, and fire `on_phase_end`.

        Without `can_save`, a checkpoint that is due now is written after `on_end`.
        """
        task, state, parallelism = self.task, self.state, self.parallelism
        state.sections.enter(OTHER)
        if state.step.is_open:  # the host has dropped its batches
            state.step.is_open = state.step.accumulating = False
            self.optimization.zero_grad()
        batches = task.batches
        if not task.train:  # the ranks have evaluated without syncing
            batches = max(parallelism.gather(batches))
            parallelism.broadcast_buffers()
        self.progress.end_phase(batches)
        with state.sections.inside("the meters"):
            totals = add_up(parallelism.gather(state.phase.totals()))
            parallelism.combine_meters(state.phase.meters)
            results = state.phase.results(totals, task.task_traits.from_loss)
        split = self.progress.split
        is_deciding = split == state.splits.deciding and not task.settings.test_only
        if is_deciding:
            self.optimization.after_metrics(results, self.progress)
        source = {"split": split} | ({"checkpoint": state.loaded} if state.loaded else {})
        # One dict for the length of this event: what hooks log now is among the phase's results.
        state.logged = task.position | source | results | state.logged
        state.metrics = state.latest[split] = state.logged
        self.checkpointer.can_save = can_save
        if is_deciding and not state.loaded:
            self.checkpointer.best.note(state.metrics)
        self._fire_between_phases("on_phase_end")
        state.logged = {}
        state.phase.leave_eval(task.device)

    def _await_step(self) -> None:
        self.state.sections.enter("data")  # and whatever else the host does before its batch
        self.failures.between_steps()
        self._step_began = time.perf_counter()
