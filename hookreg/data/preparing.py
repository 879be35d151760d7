"""Preparing a batch for the model: moving it to the device, transforming and reweighing it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor

from hookreg._internal import rng
from hookreg._internal.batch_parts import target_of
from hookreg._internal.criteria import is_not_distribution
from hookreg._internal.trees import own_copy, to_device
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task, keeps_default
from hookreg.data.loss_calls import version_of
from hookreg.data.weighing import reweigh


def prepare_batch(task: Task, batch: BatchRecord) -> None:
    if batch.arriving is not None:
        batch.sample, batch.arriving = batch.arriving(), None
    elif task.device != rng.CPU:
        batch.sample = to_device(batch.sample, task.device)
    transform = task.run_state.splits.batching["train"].transform if task.train else None
    if not transform and keeps_default(task, "prepare"):
        batch.target = task.batch_target(batch.sample)
        return
    labels = task.batch_target(batch.sample) if transform else None
    as_read = target_of(batch.sample)
    version = version_of(as_read)
    if transform:
        batch.sample = transform(own_copy(batch.sample))
    batch.sample = task.prepare(batch)
    batch.target = task.batch_target(batch.sample)
    if target_of(batch.sample) is not as_read or version_of(as_read) != version:
        batch.has_target_as_read = False
        if keeps_default(task, "batch_weight"):
            reweigh(task, batch, task.loss_divisor(batch.sample))
    if _are_mixed_labels(task, labels, batch.target):
        batch.target = batch.target.argmax(1)  # meters get the class with the most


def change_batch(task: Task, batch: BatchRecord, change: Callable[[], object]) -> None:
    """Let `change` replace a prepared batch's sample, and update its size, weight and target."""
    before = target_of(batch.sample)
    version, labels, size = version_of(before), task.batch_target(batch.sample), batch.size
    batch.sample = own_copy(batch.sample)
    change()
    task.run_state.sizer.measure(batch, batch.sample, size)
    if batch.size != size:
        batch.indices = None
    is_same = target_of(batch.sample) is before and version_of(before) == version
    batch.has_target_as_read &= is_same
    if not (is_same and batch.size == size and keeps_default(task, "batch_weight")):
        changed = copy.copy(batch)
        task.weigh_batch(changed)
        reweigh(task, batch, changed.weight)
    if (target := task.batch_target(batch.sample)) is not labels:
        batch.target = target.argmax(1) if _are_mixed_labels(task, labels, target) else target


def _are_mixed_labels(task: Task, labels: Any, target: Any) -> bool:
    """Return whether a transform such as mixup has turned class numbers into probabilities."""
    if not (isinstance(labels, Tensor) and isinstance(target, Tensor)):
        return False
    if labels.is_floating_point() or not target.is_floating_point():
        return False
    if not (target.ndim - 1 == labels.ndim > 0 and target.shape[1] > 1):
        return False
    if task.mixes_labels is None:  # looking at every batch would wait for the device
        task.mixes_labels = not is_not_distribution(target)
    return task.mixes_labels
