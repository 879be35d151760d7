"""The parts of a run put together, its safe points, and the services that hooks see."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook
from hookreg.core.log import log
from hookreg.core.protocols import Samples
from hookreg.core.sections import Sections
from hookreg.core.task import Task
from hookreg.engine.checkpoints.keeper import CheckpointKeeper
from hookreg.engine.data import make_feed
from hookreg.engine.data.indexed import IndexedSamples
from hookreg.engine.dispatch import Dispatcher
from hookreg.engine.incidents import IncidentDesk, RollbackRequested
from hookreg.engine.modes import Modes
from hookreg.engine.phases import Phases
from hookreg.engine.plan import Plan
from hookreg.engine.ranks.agreement import Agreement
from hookreg.engine.ranks.job import Job
from hookreg.engine.ranks.replicas import Replicas
from hookreg.engine.ranks.sharing import LoaderLost
from hookreg.engine.rewind import rewound
from hookreg.engine.services import StepServices
from hookreg.engine.signals import SignalWatch
from hookreg.engine.steps import Steps
from hookreg.engine.tally import Tally
from hookreg.engine.update import GuardedUpdate


class Engine(StepServices):
    def __init__(
        self,
        task: Task,
        hooks: Sequence[Hook],
        job: Job,
        signals: SignalWatch,
        save_config: Callable[[], None],
    ) -> None:
        self.task = task
        self.job = job
        self.signals = signals
        self.hooks = Dispatcher(task, hooks)
        self.incidents = IncidentDesk(self.hooks)
        self.agreement = Agreement(task, job, self.incidents, signals)
        replicas = Replicas(task, self.agreement) if task.world_size > 1 else None
        self.update = GuardedUpdate(self.hooks, self.incidents, self.agreement, replicas)
        self.tally = Tally(task, job)
        self.modes = Modes(task.base_model, task.loss)
        self.feeds = {"train": make_feed(task, task.train_data, train=True)}
        if task.test_data is not None:
            self.feeds["test"] = make_feed(task, task.test_data, train=False)
        self.plan = Plan(task, self.feeds["train"], job)
        self.phases = Phases(self)
        self.steps = Steps(self)
        self.checkpoints = CheckpointKeeper(self)
        self.safe_to_save = False
        self._save_config: Callable[[], None] | None = save_config
        task.services = self
        task.stop_reason = None
        task.hook_meters, task.meter_filters, task.sections = {}, [], Sections()
        task.ema_model, task.ema_meters = None, {}

    # The services that hooks see.

    def write_checkpoint(self, *, best: bool = False) -> None:
        if self.safe_to_save:
            # A hook that comes after the one that asks is promised the file.
            self.checkpoints.save(best=best, may_lag=self.hooks.firing is self.hooks.plan[-1])
        else:
            self.task.save_checkpoint()

    def save_when_finished(self) -> None:
        self.checkpoints.save_when_finished = True

    def samples(self, split: Literal["train", "test"], *, needed_by: str) -> Samples:
        return IndexedSamples(self.task, split, needed_by)

    def step_rewound(self) -> AbstractContextManager[None]:
        # A test step takes no snapshot, and in eval mode needs none.
        buffers = self.update.buffers
        if not self.task.train:
            buffers.take()
        return rewound(self.task, buffers)

    # The run.

    def restore(self) -> None:
        task = self.task
        self.checkpoints.load()
        task.max_iteration = self.plan.count_iterations()
        if task.max_iteration is None and getattr(task.lr_factor, "needs_length", False):
            raise ConfigError(
                "OPTIMIZER.lr_schedule needs the length of the run, and the training data has "
                "none. Set OPTIMIZER.max_iterations."
            )
        if self.update.replicas is not None:
            self.update.replicas.wrap()

    def start(self) -> None:
        self.fire("on_start")
        self.checkpoints.finish_loading()
        self.safe_point()

    def commit_to_config(self) -> None:
        """Only when a phase begins is it certain that this config will be used."""
        if self._save_config is not None and self.job.is_primary:
            self._save_config()
        self._save_config = None

    def safe_point(self, *, after_step: bool = False) -> None:
        """Between steps, where saving and leaving lose nothing.

        After a step, several ranks act on what they agreed during it, and do not meet again.
        """
        agreement = self.agreement
        self.checkpoints.writer.raise_if_failed()
        if not after_step or (self.job.world_size == 1 and agreement.has_news()):
            agreement.meet()
        elif not self.task.train and self.job.world_size > 1:
            return
        self.incidents.raise_if_stopped()
        if agreement.save or (agreement.signal and self.checkpoints.is_unsaved()):
            self.checkpoints.save()
            self.incidents.raise_if_stopped()
        if agreement.signal:
            self.checkpoints.wait_for_files()
            log.warning(
                "Stopped by %s at iteration %d.", agreement.signal.name, self.task.iteration
            )
            raise SystemExit(128 + agreement.signal)

    def save_if_unsaved(self) -> None:
        checkpoints = self.checkpoints
        if checkpoints.save_when_finished and not checkpoints.frozen and checkpoints.is_unsaved():
            self.task.save_checkpoint()
        self.safe_point()

    @contextmanager
    def leaving_phase_on_request(self) -> Iterator[None]:
        try:
            yield
        except RollbackRequested as request:
            self.update.clear_gradients()
            self.task.accumulating = False
            self.task.logged.clear()
            self.checkpoints.roll_back(request.incident)
        except LoaderLost:
            had_begun = any(self.job.gather(self.incidents.step_is_open))
            self.steps.abandon()
            if self.checkpoints.is_unsaved():
                self.checkpoints.save(rewound=had_begun)

    def rescue(self) -> None:
        """After a stop before the update: go back to the start of that step, and save it."""
        task, checkpoints = self.task, self.checkpoints
        if not self.incidents.step_is_open or self.incidents.state_is_suspect:
            return
        self.steps.abandon()
        checkpoints.wait_for_files()
        # A file that is there already is better: its hooks have seen nothing of the bad step.
        is_new = task.updates > 0 and not checkpoints.folder.path(task.iteration).exists()
        is_worth_it = (
            checkpoints.save_when_finished and is_new and not checkpoints.soundness.check()
        )
        if all(self.job.gather(is_worth_it)):
            checkpoints.save(rewound=True)

    def finish(self) -> None:
        if (reason := self.agreement.stop_reason) is not None:
            log.info("Stopped at iteration %d: %s", self.task.iteration, reason)
        elif self._save_config is not None:
            log.info("This run is finished already. To train on, raise its length.")
        self.save_if_unsaved()
        self.checkpoints.wait_for_files()
        self.fire("on_end")
        self.safe_point()

    def close(self) -> None:
        self.modes.leave_test()
        for feed in self.feeds.values():
            feed.close()
        if self.update.replicas is not None:
            self.update.replicas.unwrap()
