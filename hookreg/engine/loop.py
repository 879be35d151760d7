"""hookreg's own loop: the host that fetches the data and runs the model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hookreg._internal import devices, rng
from hookreg._internal.log import log
from hookreg._internal.losses import split_loss
from hookreg._internal.signals import SignalWatch
from hookreg._internal.trees import map_tensors, own_copy
from hookreg.core.records import BatchRecord
from hookreg.core.sections import OTHER
from hookreg.core.settings import HooksConfig, OptimizerConfig, RunConfig
from hookreg.core.trace import TRACED_PASSES, Tracer
from hookreg.data.bad_samples import BadSamples
from hookreg.data.batch_size import loader_sizes
from hookreg.data.feed import BatchSource
from hookreg.data.loader_records import record_of_split
from hookreg.data.preparing import change_batch, prepare_batch
from hookreg.data.transfer import start_copy
from hookreg.data.weighing import compute_weighed_loss
from hookreg.distributed.ddp import DdpConfig
from hookreg.distributed.flags import LoaderFailed
from hookreg.engine.engine import Engine, Rollback
from hookreg.engine.norm_statistics import NormStatistics
from hookreg.engine.plan import Plan
from hookreg.engine.sanity_check import check_sanity
from hookreg.runs.folder.outcome import Unfinished


class Runner:
    """Runs hookreg's own training loop: fetches batches, runs the model, and calls the engine."""

    def __init__(
        self, engine: Engine, feeds: Mapping[str, BatchSource], signals: SignalWatch
    ) -> None:
        self.engine, self.task, self.control = engine, engine.task, engine.control
        self.feeds, self.signals = feeds, signals
        self.plan = Plan(engine.task, feeds["train"], engine.parallelism)
        self._step_size = engine.task.settings[OptimizerConfig].accumulate_steps
        self._evaluate = self._forward if engine.optimization.needs_closure else None
        has_changers = engine.hooks.handling("on_batch_start")
        self._start_batch = partial(engine.fire, "on_batch_start") if has_changers else None
        self._sizer, self._loader_size = engine.state.sizer, loader_sizes(None)
        self._copies_aside = devices.has_streams(engine.task.device)
        self._spares_loss = engine.task.readings.are_deferred
        self._tracer = Tracer(engine.task.settings[HooksConfig].EVIDENCE_MB)
        self._passes = {True: 0, False: 0}  # in this launch, by whether they train
        self._bad_samples = BadSamples(engine.task, feeds)
        engine.control.listeners.append(self._bad_samples.hear)
        engine.checkpointer.may_write_in_background = True
        self._loaders = {split: record_of_split(self.task, split) for split in feeds}
        self._statistics = NormStatistics(engine.parallelism)
        engine.optimization.measure_statistics = self._statistics.measure

    def run(self) -> None:
        """Run all the phases that are left, and finish the run."""
        engine = self.engine
        engine.checkpointer.load()
        engine.progress.max_iteration = self.plan.count_iterations()
        engine.parallelism.wrap_model()
        engine.start(trains=self.plan.has_steps_left())
        settings = self.task.settings
        begins_training = engine.progress.is_new_run and not settings.test_only
        if begins_training and settings[RunConfig].SANITY_CHECK:
            check_sanity(engine, self.feeds, self._try_batch)
        while self.task.in_phase or self._begin_phase():
            try:
                self._run_phase(self.feeds[engine.progress.split])
            except Rollback as rollback:
                engine.roll_back(rollback.incident)
            except LoaderFailed:
                is_rewound = any(engine.parallelism.gather(engine.undo_step()))
                if engine.checkpointer.is_unsaved():
                    engine.checkpointer.save(rewound=is_rewound)
            engine.safe_point()
        if not engine.has_run_a_phase and self.control.stop_reason is None:
            log.info("This run is finished already. To train on, raise its length.")
        if self.plan.final and not isinstance(self.control.stop_reason, Unfinished):
            self._run_final_test()
        engine.finish(save_first=True)

    def _try_batch(self, feed: BatchSource, runs_model: bool) -> None:
        """Read the first batch of an evaluated set, and evaluate it if `runs_model`."""
        engine, task = self.engine, self.task
        self._loader_size = loader_sizes(getattr(feed, "loader", None))
        batches = self._fetch(feed, rng.torch_state(task.device), is_trial=True)
        for batch in batches if runs_model else ():
            engine.before_forward()
            engine.add_batches(batches, batch.weight)
            batch.on_host = batch.sample
            batch.sample = map_tensors(torch.clone, batch.sample)  # the model may write to it
            prepare_batch(task, batch)
            batch.inputs, batch.random = batch.sample, rng.torch_state(task.device)
            engine.before_backward(self._forward(batch))
            engine.state.step.is_open = False

    def _run_final_test(self) -> None:
        with self.engine.testing_best():
            for split in self.plan.final:
                self.engine.begin_phase(split)
                self._run_phase(self.feeds[split])
                self.engine.safe_point()

    def _run_phase(self, feed: BatchSource) -> None:
        engine, task = self.engine, self.task
        self._loader_size = loader_sizes(getattr(feed, "loader", None))
        if task.train:
            engine.parallelism.begin_train_phase(feed)
        while not (is_interrupted := self._is_interrupted()):
            random = rng.torch_state(task.device)
            if not (batches := self._fetch(feed, random)):
                break
            if task.train and task.iteration in engine.progress.passed_over:
                feed.advance(batches)
                engine.progress.pass_over(len(batches))
            elif task.train:
                self._run_step(feed, batches, random)
            else:
                with torch.no_grad():
                    self._run_step(feed, batches, random)
        if not task.train:
            # Here ranks wait for each other. One that was interrupted brings the end of the run.
            engine.safe_point()
        if not is_interrupted:
            self.plan.end_epoch(feed)
        elif task.train and self.control.stop_reason is not None:
            # Saved while still open, so that the run can go on as if it had never stopped.
            engine.save_if_unsaved()
            engine.checkpointer.frozen = True
        engine.end_phase()

    def _run_step(
        self, feed: BatchSource, batches: list[BatchRecord], random: rng.RandomState
    ) -> None:
        """Run one attempt at an update. Its batches, on all ranks, count as one large batch."""
        engine, task = self.engine, self.task
        engine.before_forward()
        engine.add_batches(batches, sum([batch.weight for batch in batches]), random)
        for batch in batches:
            task.sections.enter("data")
            engine.state.step.last_batch, batch.on_host = batch, batch.sample
            self._statistics.note(batch)
            prepare_batch(task, batch)
            if self._start_batch is not None:
                change_batch(task, batch, self._start_batch)
            self._run_batch(batch)
            if batch is batches[-1]:
                engine.update(evaluate=self._evaluate)
                while engine.next_turn():
                    self._run_turn()
                feed.advance(batches)
            engine.end_batch()

    def _run_turn(self) -> None:
        """Run the step's batches again, and update, for the next of several optimizers."""
        for batch in self.task.step_batches:
            self.task.last_batch.model_output = None  # or a turn would hold all its outputs
            self._run_batch(batch)
        self.engine.update()

    def _run_batch(self, batch: BatchRecord) -> None:
        engine, task, step = self.engine, self.task, self.engine.state.step
        batch.inputs, batch.random = batch.sample, rng.torch_state(task.device)
        loss = self._traced_forward(batch) if step.is_leading else self._forward(batch)
        loss = engine.before_backward(loss)
        # Even in a vetoed step, other ranks wait for gradients.
        is_needed = not step.vetoes or engine.parallelism.is_distributed
        if loss is not None and task.train and is_needed:
            engine.backward(loss)

    def _traced_forward(self, batch: BatchRecord) -> Any:
        """Return `_forward`'s loss, with a trace of a few passes and of the first evaluation."""
        is_training = self.task.train
        number, self._passes[is_training] = self._passes[is_training], self._passes[is_training] + 1
        if number in TRACED_PASSES if is_training else number == 0:
            with self._tracer.recording(batch):
                return self._forward(batch)
        return self._forward(batch)

    def _forward(self, batch: BatchRecord) -> Any:
        """Run the model on the batch, and return the loss. In evaluation it may be None."""
        engine, task = self.engine, self.task
        # A batch that is run many times must be whole each time, whatever the model does to it.
        whole = partial(map_tensors, torch.clone) if self._evaluate else own_copy
        sample = whole(batch.sample)
        engine.state.step.last_batch = batch
        engine.parallelism.begin_batch()
        task.sections.enter("forward")
        with task.autocast():
            batch.model_output = task.forward(sample)
            engine.after_forward(batch)
            if self._spares_loss and task.services.step_is_vetoed():
                batch.model_output = map_tensors(_finite, batch.model_output)
            try:
                result = compute_weighed_loss(task, batch, sample)
            except Exception:
                # A loss such as BCELoss raises on the very output that the step is skipped for.
                for check in engine.state.from_hooks.deferred_checks:
                    check()
                if not task.services.step_is_vetoed():
                    raise
                return torch.full((), math.nan, device=task.device)
            if result is None and not task.train:
                return None
            loss, batch.loss_parts = split_loss(result)
        return loss

    def _begin_phase(self) -> bool:
        """Begin the next phase. Return False if there is none left."""
        try:
            split = self.plan.next_split(is_stopping=self.control.stop_reason is not None)
        except Exception:
            # The signal may have killed the loader's workers.
            if self.signals.received and not self.engine.parallelism.is_distributed:
                self.engine.safe_point()
            raise
        if split is not None:
            self.engine.begin_phase(split, self.feeds["train"].epoch)
        return split is not None

    def _is_interrupted(self) -> bool:
        if self.task.train:
            return self.control.stop_reason is not None or self.plan.train_phase_is_over()
        if self.engine.parallelism.is_model_sharded:
            return self.control.signal is not None or self.control.abort is not None
        return self.signals.received is not None or self.control.stop_incident() is not None

    def _fetch(
        self, feed: BatchSource, random: rng.RandomState, *, is_trial: bool = False
    ) -> list[BatchRecord]:
        """Fetch all of a step's batches at once, so that their total weight is known."""
        task = self.task
        try:
            batches = feed.take(self._step_size if task.train else 1)
            for number, batch in enumerate(batches, feed.position):
                batch.loader, batch.split = self._loaders[task.split], task.split
                batch.epoch, batch.number = task.epoch, number
                if batch.unreadable and not is_trial:
                    self._bad_samples.check(batch, feed)
                known = self._loader_size(number) if batch.indices is None else len(batch.indices)
                self._sizer.measure(batch, batch.sample, known or None)
                if not batch.is_filler:
                    task.weigh_batch(batch)
                if self._copies_aside and batch.arriving is None:
                    start_copy(batch, task.device)
            task.sections.enter(OTHER)
            ranks = self.engine.parallelism
            return ranks.balance(feed, batches) if task.train else ranks.balance_test(batches)
        except Exception:
            rng.set_state(random, task.device)
            if not (feed.has_failed and self.signals.received):
                raise
        # The signal has killed the loader's workers.
        if task.train:
            self.control.drop_out(task.settings[DdpConfig].stall_timeout)
            raise LoaderFailed
        return []


def _finite(tensor: Tensor) -> Tensor:
    """Replace NaN and infinity with 0 in the output of a step that is vetoed already.

    On a GPU, BCELoss would assert, which nothing survives.
    """
    return tensor.nan_to_num(0, 0, 0) if tensor.is_floating_point() else tensor
