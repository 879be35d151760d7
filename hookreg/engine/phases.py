"""Beginning and ending phases."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch.optim.lr_scheduler import ReduceLROnPlateau

from hookreg.core import rng
from hookreg.core.hook import handles

if TYPE_CHECKING:
    from hookreg.engine.engine import Engine


class Phases:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.task = engine.task
        # Training's random state, set aside while a test phase runs.
        self.held_random: rng.RandomState | None = None

    def begin(self) -> bool:
        """False when there is none left."""
        engine, task = self.engine, self.task
        is_resumed = task.in_phase
        phase = None
        if engine.agreement.stop_reason is None or is_resumed:
            phase = task.phase if is_resumed else self._next()
        if phase is None:
            return False
        engine.commit_to_config()
        if not is_resumed:
            task.train, task.in_phase, task.batches = phase == "train", True, 0
            task.phase_idx += 1
            if task.train:
                task.train_phase_idx += 1
                task.epoch = engine.feeds["train"].epoch
            self.enter()
        return True

    def _next(self) -> str | None:
        try:
            return self.engine.plan.next_phase()
        except Exception:
            # The signal may have killed the loader's workers.
            if self.engine.signals.received and self.task.world_size == 1:
                self.engine.safe_point()
            raise

    def enter(self) -> None:
        engine = self.engine
        engine.tally.reset()
        engine.safe_to_save = False
        if not self.task.train:
            self.held_random = rng.full_state(self.task.device)
            engine.modes.enter_test()
        self._fire("on_phase_start")
        engine.update.survey()

    def _fire(self, event: str) -> None:
        """Between phases is where users' hooks upload or evaluate the newest checkpoint."""
        engine = self.engine
        modules = (type(hook).__module__ for hook in engine.hooks.plan if handles(hook, event))
        if not all(module.startswith("hookreg.hooks.") for module in modules):
            engine.checkpoints.wait_for_files()
        engine.fire(event)

    def end(self) -> None:
        engine, task = self.engine, self.task
        pass_is_over = engine.feeds["train"].epoch > task.epoch
        if task.train and engine.agreement.stop_reason is not None and not pass_is_over:
            # Saved while still open, so that the run can go on as if it had never stopped.
            engine.save_if_unsaved()
            engine.checkpoints.frozen = True
        task.in_phase = False
        if engine.update.replicas is not None and not task.train:  # each rank has gone its own way
            task.batches = max(engine.job.gather(task.batches))
            engine.update.replicas.share_buffers(0)
        task.metrics = {**task.position, **engine.tally.results()}
        if isinstance(task.scheduler, ReduceLROnPlateau) and task.train == (task.test_data is None):
            task.scheduler.step(task.metrics["loss"])
        # One dict for the length of this event: what hooks log now is among the phase's results.
        task.metrics.update(task.logged)
        task.logged = task.metrics
        engine.safe_to_save = True
        self._fire("on_phase_end")
        task.logged = {}
        if self.held_random is not None:
            engine.modes.leave_test()
            rng.set_state(self.held_random, task.device)
            self.held_random = None
