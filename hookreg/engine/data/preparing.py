"""From a batch as it was read to the one that is run."""

from __future__ import annotations

from torch import Tensor

from hookreg.core import rng
from hookreg.core.batch import LastBatch, own_copy, to_device
from hookreg.core.task import Task


def prepare_batch(task: Task, batch: LastBatch) -> None:
    if batch.arriving is not None:
        batch.sample, batch.arriving = batch.arriving(), None
    elif task.device != rng.CPU:
        batch.sample = to_device(batch.sample, task.device)
    labels = None
    if task.train and (transform := task.run_state.splits.batching["train"].transform):
        labels = task.batch_target(batch.sample)
        batch.sample = transform(own_copy(batch.sample))
    batch.sample = task.prepare(batch)
    batch.target = target = task.batch_target(batch.sample)
    # Mixup has turned class numbers into probabilities. Meters get the class with the most.
    if isinstance(labels, Tensor) and isinstance(target, Tensor) and target.ndim > labels.ndim > 0:
        is_mixed = target.is_floating_point() and not labels.is_floating_point()
        batch.target = target.argmax(1) if is_mixed else target
