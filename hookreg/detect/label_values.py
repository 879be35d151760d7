"""Checks which classes a model is trained on: more than one, and those that it is evaluated on."""

from __future__ import annotations

import math
from collections import Counter

import torch
from torch import Tensor

from hookreg._internal.batch_parts import target_of
from hookreg.core.errors import some
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.core.trace import TracedCall
from hookreg.detect.batches import Batch, DataDetector
from hookreg.detect.detector import finding
from hookreg.detect.traces import BINARY, CLASSES, is_trained_on, loss_calls, value_of

KIND = "unseen_classes"
MIN_SHARE, MIN_SAMPLES = 0.5, 32  # of the evaluated samples
MANY = 20_000  # samples, which stand for a larger training set
PER_CLASS = 10  # training labels that must have been read

define_kind(
    KIND,
    Topic.DATA,
    "Most evaluated samples are of classes that the training data lacks",
    "Shuffle the data before it is split, or split each class",
    why="The model cannot get those samples right, however well it trains",
    example="train, test = samples[:800], samples[800:]  # sorted by class",
    is_cause=True,
)


@register_hook("label_values")
class LabelValues(DataDetector):
    """Warns when all labels are the same, or most evaluated ones are new to the model."""

    config_switch = True
    needs = ("inputs", "trace")
    reads_checkpoints = False

    def begin(self) -> None:
        self._trained, self._tested = Counter[int](), Counter[int]()
        self._classes = 0  # that the loss scores, if it takes the loader's labels as they are
        self._unread = 0  # samples of the training set
        self._given: set[float] = set()  # a few of the values that the loss has had as labels
        self._loaded: set[float] = set()  # the same for the loader's targets
        self._samples, self._wiped = 0, 0
        self._datasets: set[int] = set()  # the first two that are trained on
        self._suspected: Incident | None = None
        self._loss: tuple[str, str | None] = "", None  # its name and line

    def see_batch(self, task: Task, batch: BatchRecord) -> None:
        if batch.split == "train" and batch.loader is not None:
            if len(self._datasets) < 2:
                self._datasets.add(batch.loader.dataset_id)
            # Labels that differ, and that have shown every class or are no classes, say no more.
            if len(self._loaded) > 1 and len(self._trained) >= self._classes:
                task.services.spare_batches(self, 16)  # a later trace may show more classes
                return
        super().see_batch(task, batch)

    def see_trace(self, task: Task, batch: BatchRecord) -> None:
        calls = loss_calls(batch) if is_trained_on(batch) else []
        if len(calls) == 1 and calls[0].name in (*CLASSES, *BINARY):
            self._note_labels(task, batch, calls[0])
        for call in calls:
            labels = value_of(call, "target") if call.name in CLASSES else None
            target = batch.target
            if call.input and labels is not None and isinstance(target, Tensor):
                is_loaded = labels.shape == target.shape and bool((labels == target.cpu()).all())
                self._classes = call.input.shape[-1] * is_loaded

    def _note_labels(self, task: Task, batch: BatchRecord, call: TracedCall) -> None:
        labels, target = value_of(call, "target"), batch.target
        # A generator's labels are all "real", and a contrastive loss may put its positive first.
        if labels is None or not isinstance(target, Tensor) or task.run_state.script.is_adversarial:
            return
        if target.numel() == math.prod(call.arguments["target"].shape):
            self._given.update(_ends(labels))
            self._loss = call.name, call.line
            is_cast = target.is_floating_point() and not labels.is_floating_point()
            self._wiped += is_cast and len(self._given) == 1 and len(_ends(target)) > 1
            if self._wiped == 3:
                self._warn_of_constant(task, "A cast to integers has rounded its targets away.")

    def _warn_of_constant(self, task: Task, fix: str) -> None:
        what = f"every label that {self._loss[0]} is given is {min(self._given):g}."
        self.warn(task, "labels", finding("constant_data", what, self._loss[1], fix))

    def look(self, task: Task, batch: Batch, number: int) -> None:
        record = batch.record
        if record.split == "train":
            self._trained.update(batch.labels())
            if len(self._loaded) < 2 and isinstance(target := target_of(batch.sample), Tensor):
                self._loaded.update(_ends(target))
                self._samples += len(target) if target.ndim else 0
            # Data that is sorted has to be read to its end.
            is_drawn = record.loader is not None and record.loader.is_shuffled
            size = (record.loader and record.loader.size) or 0
            self._unread = 0 if is_drawn else max(size - self._trained.total(), not size)
        elif getattr(record.model_output, "shape", ())[-1:] == (self._classes,):
            self._tested.update(batch.labels())

    def conclude(self, task: Task, last: BatchRecord) -> None:
        size = (last.loader and last.loader.size) or math.inf
        is_whole = self._samples >= max(min(size, MANY), MIN_SAMPLES) and last.split == "train"
        if is_whole and len(self._given) == len(self._loaded) == 1:
            self._warn_of_constant(task, "Check how the labels are read, scaled and cast.")
        tested, self._tested = self._tested, Counter()
        is_known = self._trained.total() >= PER_CLASS * self._classes and not self._unread
        if tested.total() < MIN_SAMPLES or not is_known:
            return
        unseen = sorted(x for x in tested if x not in self._trained and 0 <= x < self._classes)
        if (share := sum(tested[x] for x in unseen) / tested.total()) >= MIN_SHARE:
            what = (
                f"{share:.0%} of the evaluated samples are of classes that none of "
                f"{self._trained.total():,} training samples has: {some(map(str, unseen))}."
            )
            fix = "Data that is sorted by class has to be shuffled before it is split."
            self._suspected = finding(KIND, what, None, fix)

    def on_end(self, task: Task) -> None:
        super().on_end(task)
        # In continual learning, a later task has those classes.
        is_whole = len(self._datasets) == 1 and len(task.run_state.script.optimizers) <= 1
        if self._suspected is not None and is_whole:
            self.warn(task, "", self._suspected)


def _ends(values: Tensor) -> set[float]:
    """Return the lowest and the highest of the values, or none if they cannot be read."""
    if values.layout is not torch.strided or values.is_nested or not values.numel():
        return set()
    return {float(x) for x in values.detach().float().aminmax()}
