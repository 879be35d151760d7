"""The engine for a host's loop: it is told of phases and batches, instead of fetching them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

from torch import Tensor

from hookreg.core.batch import LastBatch
from hookreg.core.errors import ConfigError, TrainingAborted
from hookreg.core.hook import Hook, handles
from hookreg.core.log import log
from hookreg.core.sections import OTHER
from hookreg.core.task import Task
from hookreg.diagnose.soundness import Soundness
from hookreg.engine import outcome
from hookreg.engine.dispatch import Dispatcher
from hookreg.engine.hosted import folders, saving
from hookreg.engine.hosted.update import HostedUpdate
from hookreg.engine.incidents import IncidentDesk
from hookreg.engine.ranks import job as jobs
from hookreg.engine.ranks.agreement import Agreement
from hookreg.engine.rewind import rewound
from hookreg.engine.services import StepServices
from hookreg.engine.signals import SignalWatch
from hookreg.engine.tally import Tally


def check_needs(hooks: Sequence[Hook], host: str, lacking: Mapping[str, str]) -> None:
    """`lacking` has the events that the host cannot supply, each with the reason."""
    for hook in hooks:
        if hook.needs_runner:
            raise ConfigError(
                f"The hook {hook.name} needs test phases, the data or a rollback, which {host} "
                "cannot supply. Use hookreg.run for it."
            )
        for event, why in lacking.items():
            if handles(hook, event) and event not in hook.optional_events:
                raise ConfigError(
                    f"The hook {hook.name} needs {event}, which {host} cannot supply: {why}. If it "
                    f"can do without, list {event} in its optional_events."
                )


class HostedEngine(StepServices):
    def __init__(
        self,
        task: Task,
        hooks: Sequence[Hook],
        state: Mapping[str, Any] | None,
        save_config: Callable[[], None],
    ) -> None:
        self.task = task
        self.hooks = Dispatcher(task, hooks)
        self.incidents = IncidentDesk(self.hooks, can_roll_back=False)
        self.is_open = False
        self._saves_at_end = False
        self._began = time.perf_counter()
        task.services = self
        with ExitStack() as self._stack, self.speaking():
            self.job = self._stack.enter_context(jobs.opened(task, timeout=None))
            self.job.check_same_plan(task, hooks)
            self.agreement = Agreement(task, self.job, self.incidents, SignalWatch())
            self.update = HostedUpdate(self.hooks, self.incidents, self.agreement)
            self.tally = Tally(task, self.job)
            self.soundness = Soundness(task)
            if state is not None:
                saving.restore(self.hooks, state)
            self._saved_at = task.iteration
            self._stack.enter_context(folders.opened(task, self.job))
            if self.job.is_primary:
                saving.set_aside_newer(self.hooks)
                if task.iteration == 0:
                    folders.set_aside_incidents(task.checkpoint_folder)
                save_config()
            outcome.begin(task, self.hooks.plan)
            for notice in task.notices:
                log.warning("Notice: %s", notice)
            self._stack, self.is_open = self._stack.pop_all(), True
        with self.closing_on_failure():
            self.fire("on_start")

    # The services that hooks see.

    def write_checkpoint(self, *, best: bool = False) -> None:
        self.task.save_checkpoint()

    def save_when_finished(self) -> None:
        self._saves_at_end = True

    def step_rewound(self) -> AbstractContextManager[None]:
        return rewound(self.task, self.update.buffers)

    def samples(self, split: str, *, needed_by: str) -> NoReturn:
        raise ConfigError(f"The hook {needed_by} reads the data, which only hookreg.run has.")

    # What the host calls.

    @contextmanager
    def speaking(self) -> Iterator[None]:
        token = folders.speaker.set(self.task)
        try:
            yield
        finally:
            folders.speaker.reset(token)

    @contextmanager
    def closing_on_failure(self) -> Iterator[None]:
        try:
            with self.speaking():
                yield
        except BaseException as error:
            self.fail(error)
            raise

    def begin_phase(self) -> None:
        """One that was open when the state was saved goes on."""
        task = self.task
        if not task.in_phase:
            task.in_phase, task.batches = True, 0
            task.epoch = task.phase_idx = task.train_phase_idx = task.phase_idx + 1
        self.tally.reset()
        self.fire("on_phase_start")
        self.update.survey()
        self.update.buffers.take()
        self._began = time.perf_counter()
        task.sections.enter("data")

    def take_batch(
        self, batch: LastBatch, loss: Tensor, batches_in_step: int, *, divided_by: int = 1
    ) -> None:
        """From the events of a batch that the model has run, to its backward pass.

        `divided_by` is what the host has divided the batch's mean loss by.
        """
        task = self.task
        if not self.incidents.step_is_open:
            self.incidents.step_is_open, task.step_batches = True, []
            self.update.begin()
            self.update.expect(batch, batches_in_step)
        task.step_batches.append(batch)
        task.last_batch = batch
        self.fire("on_forward")
        task.note_loss(batch, loss if divided_by == 1 else loss.detach() * divided_by)
        self.fire("on_loss_and_meter")
        self.update.backward(loss, batch, divided_by)
        task.sections.enter(OTHER)

    def settle(self, before_update: Callable[[], object] = tuple) -> bool:
        """After a step's last batch. True if the optimizer has stepped."""
        task = self.task
        if stands := self.update.settle():
            before_update()
            self.update.apply()
            self.tally.count(task.step_batches)
        else:
            self.update.undo()
        task.iteration += 1
        now = time.perf_counter()
        task.step_seconds, self._began = now - self._began, now
        return stands

    def end_batch(self) -> None:
        task = self.task
        task.batches += 1
        task.accumulating = self.incidents.step_is_open
        self.fire("on_step")
        if task.accumulating:
            task.last_batch.model_output = None
        else:
            task.logged.clear()
            self.safe_point(meet=task.world_size == 1 and self.agreement.has_news())
        task.sections.enter("data")  # and whatever else the loop does before its next batch

    def end_phase(self) -> None:
        task = self.task
        if self.incidents.step_is_open:  # the host has dropped these batches
            self.incidents.reset()
            self.update.clear_gradients()
        task.in_phase = task.accumulating = False
        task.logged = task.metrics = task.position | self.tally.results() | task.logged
        self.fire("on_phase_end")
        task.logged = {}

    def safe_point(self, *, meet: bool) -> None:
        if meet:
            self.agreement.meet()
        self.incidents.raise_if_stopped()
        if self.agreement.save:
            self.agreement.save = False
            if unsound := self.soundness.check():
                self.report(unsound)
            self.agreement.meet()
            self.incidents.raise_if_stopped()
            self._save()

    def _save(self) -> None:
        self.agreement.save, self._saved_at = False, self.task.iteration
        if self.job.is_primary:
            saving.write(self.hooks)

    def finish(self) -> None:
        if self._saves_at_end and self._saved_at != self.task.iteration:
            self.task.save_checkpoint()
        self.fire("on_end")
        self.safe_point(meet=True)
        outcome.record(self.task, stop_reason=self.agreement.stop_reason)
        self.is_open = False
        self._stack.close()

    def fail(self, error: BaseException, *, save: bool = False) -> None:
        """A step that was still open is undone, so the model is left fit to train on."""
        if not self.is_open:
            return
        self.is_open = False
        with self.speaking():
            try:
                self.hooks.fire_exception(error)
                if self.incidents.step_is_open:
                    self.update.undo()
                    save |= isinstance(error, TrainingAborted)
                if save:
                    self._rescue()
                self.incidents.record_undelivered()
                outcome.record(self.task, error=error)
            finally:
                self._stack.__exit__(type(error), error, None)

    def _rescue(self) -> None:
        is_new = self._saves_at_end and self._saved_at != self.task.iteration
        if is_new and not (self.incidents.state_is_suspect or self.soundness.check()):
            try:
                self._save()
            except Exception:
                log.exception("The state before the bad step could not be saved.")
