"""From a batch to its loss."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hookreg.core import rng
from hookreg.core.batch import LastBatch, own_copy, to_device
from hookreg.core.losses import split_loss
from hookreg.core.sections import OTHER
from hookreg.engine.engine import Engine


def forward(engine: Engine, batch: LastBatch) -> Tensor:
    """Run the model, the loss and the meters, with their events."""
    task = engine.task
    task.sections.enter("data")
    if task.device != rng.CPU:
        batch.sample = to_device(batch.sample, task.device)
    batch.sample = task.prepare(batch)
    batch.target = task.batch_target(batch.sample)
    batch.random = rng.torch_state(task.device)
    task.last_batch = batch
    sample = own_copy(batch.sample)
    task.sections.enter("forward")
    with task.autocast():
        batch.model_output = task.forward(sample)
        engine.fire("on_forward")
        task.sections.enter("loss")
        loss = _loss(engine, batch, sample)
    task.note_loss(batch, loss)
    if task.meters and not (batch.is_filler or engine.incidents.vetoed()):
        task.sections.enter("meters")
        task.update_meters(task.meters, batch.model_output, batch.target)
    task.sections.enter(OTHER)
    noted, parts = batch.loss, len(batch.loss_parts)
    engine.fire("on_loss_and_meter")
    if batch.loss is not None and (batch.loss is not noted or len(batch.loss_parts) != parts):
        task.note_loss(batch, batch.loss)  # a hook has changed what is to be logged
    return loss


def _loss(engine: Engine, batch: LastBatch, sample: Any) -> Tensor:
    try:
        result = engine.task.compute_loss(batch.model_output, sample)
    except Exception:
        # A loss such as BCELoss raises on the very output for which the step is being skipped.
        if not engine.incidents.vetoed():
            raise
        return torch.tensor(math.nan)
    loss, batch.loss_parts = split_loss(result)
    return loss


def reevaluate(engine: Engine, batches: Sequence[LastBatch]) -> float:
    """The step's loss and gradients at the present weights, for optimizers such as L-BFGS."""
    task, total_weight, mean = engine.task, sum(batch.weight for batch in batches), 0.0
    engine.update.clear_gradients()
    for batch in (batch for batch in batches if batch.weight):
        with task.autocast():
            loss, _ = split_loss(task.compute_loss(task.forward(batch.sample), batch.sample))
        engine.update.backward(loss, batch)
        mean += loss.item() * batch.weight / total_weight
    engine.update.unscale()
    return mean
