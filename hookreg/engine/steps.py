"""Fetching each step's batches, and the books that are kept around a step."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from hookreg.core import rng
from hookreg.core.batch import LastBatch
from hookreg.core.sections import OTHER
from hookreg.engine.data.feed import Feed
from hookreg.engine.ranks.sharing import LoaderLost, StepSharing

if TYPE_CHECKING:
    from hookreg.engine.engine import Engine


class Steps:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.task = engine.task
        replicas = engine.update.replicas
        self._sharing: StepSharing | None = None
        if replicas is not None:
            self._sharing = StepSharing(engine.feeds["train"], engine.agreement, replicas)
        self._random_before: rng.RandomState = {}
        self._batches_before = 0
        self._began = 0.0

    def of_phase(self) -> Iterator[list[LastBatch]]:
        """The batches of each step, fetched together so that their weights are known."""
        engine, task = self.engine, self.task
        feed = engine.feeds[task.phase]
        engine.agreement.meet()  # for what hooks have asked at the phase's start
        engine.incidents.raise_if_stopped()
        if task.train and self._sharing:
            self._sharing.start_phase()
        while not (is_interrupted := self._is_interrupted()):
            self._began = time.perf_counter()
            self._random_before = rng.torch_state(task.device)
            self._batches_before = task.batches
            if not (batches := self._fetch(feed)):
                break
            if task.train and task.iteration in engine.checkpoints.passed_over:
                feed.advance(batches)
                task.iteration += 1
                task.batches += len(batches)
                continue
            task.step_batches = batches
            engine.tally.mark()
            engine.incidents.step_is_open, engine.safe_to_save = True, False
            yield batches
        if not task.train:
            # Here ranks wait for each other. One that was interrupted brings the end of the run.
            engine.safe_point()
        if not is_interrupted:
            feed.next_epoch()

    def _is_interrupted(self) -> bool:
        engine = self.engine
        if self.task.train:
            return engine.agreement.stop_reason is not None or engine.plan.train_phase_is_over()
        return engine.signals.received is not None or engine.incidents.holds_a_stop

    def _fetch(self, feed: Feed) -> list[LastBatch]:
        engine, task = self.engine, self.task
        sharing = self._sharing if task.train else None
        task.sections.enter("data")
        try:
            batches = feed.take(task.settings.accumulate_steps if task.train else 1)
        except Exception:
            if not engine.signals.received:
                raise
            # The signal has killed the loader's workers.
            if not task.train:
                return []
            self._give_up_step(sharing)
        task.sections.enter(OTHER)
        for batch in batches:
            batch.weight = float(task.batch_weight(batch.sample))
        return sharing.share(batches) if sharing else batches

    def _give_up_step(self, sharing: StepSharing | None) -> NoReturn:
        if sharing and sharing.others_go_ahead:
            self.engine.update.stand_by()
        elif sharing:
            sharing.share([], lost_its_loader=True)
        raise LoaderLost

    def end_step(self, *, stands: bool) -> None:
        """After the step's last batch."""
        engine, task = self.engine, self.task
        if stands:
            engine.tally.count(task.step_batches)
        else:
            engine.tally.undo()
        engine.feeds[task.phase].advance(task.step_batches)
        task.iteration += task.train
        task.step_seconds = time.perf_counter() - self._began
        # In a test phase the ranks are at different batches.
        engine.safe_to_save = task.train or task.world_size == 1

    def end_batch(self) -> None:
        engine, task = self.engine, self.task
        task.batches += 1
        task.accumulating = engine.incidents.step_is_open
        engine.fire("on_step")
        if task.accumulating:
            task.last_batch.model_output = None  # or a step would hold all its outputs at once
        else:
            task.logged.clear()

    def abandon(self) -> None:
        """Go back to the start of the step, as far as that can be done."""
        engine, task = self.engine, self.task
        if engine.incidents.step_is_open:
            if task.train:
                engine.update.undo()
            engine.tally.undo()
        task.batches = self._batches_before
        rng.set_state(self._random_before, task.device)
        engine.incidents.reset()
