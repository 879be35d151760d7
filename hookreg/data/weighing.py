"""Correcting a batch's default weight once it is known which target the loss is given.

A batch is first weighed as it was read, on the host. A batch transform, `Task.prepare`, a
subclass's `compute_loss` or a loss that wraps one of torch's may then use another target.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from hookreg._internal.batch_parts import target_of
from hookreg._internal.criteria import Criterion, criterion_of
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task, keeps_default, unknown_size
from hookreg.data.loss_calls import recording_loss_calls, version_of


def reweigh(task: Task, batch: BatchRecord, weight: float | None) -> None:
    """Replace the weight of a batch whose backward pass has not run yet."""
    batch.lacks_weight &= weight is None
    if weight is None or batch.is_filler or weight == batch.weight:
        return
    step = task.run_state.step
    # The step's other batches are likely to change alike. Several ranks have agreed on a value.
    is_first = step.batches and batch is step.batches[0]
    if is_first and not task.dist.is_distributed and weight * batch.weight:
        step.expected_weight = weight * step.weight / batch.weight
    batch.weight = float(weight)


def compute_weighed_loss(task: Task, batch: BatchRecord, sample: Any) -> Any:
    """Return `task.compute_loss` of the batch, and correct its weight by what the loss did."""
    if _is_weight_final(task):
        result = task.compute_loss(batch.model_output, sample)
    else:
        result = _loss_that_weighs(task, batch, sample)
    if batch.lacks_weight and result is not None:
        raise unknown_size(batch.sample, "override Task.batch_weight")
    return result


def _loss_that_weighs(task: Task, batch: BatchRecord, sample: Any) -> Any:
    with recording_loss_calls(task) as calls:
        result = task.compute_loss(batch.model_output, sample)
    loss = result.get("loss") if isinstance(result, Mapping) else result
    for call in (call for call in calls if call.gave(loss)):
        arguments = call.arguments()
        if criterion := criterion_of(partial(call.function, **arguments)):
            task.run_state.step.is_summed = is_summed = criterion.reduction == "sum"
            weight = 1.0 if is_summed else _divisor(criterion, arguments.get("target"), batch)
            reweigh(task, batch, weight)
            batch.has_labels = not batch.weight and criterion.has_labels(arguments.get("target"))
    return result


def _is_weight_final(task: Task) -> bool:
    if not (task.task_traits.follows_loss and keeps_default(task, "batch_weight")):
        return True
    criterion = criterion_of(task.loss) if keeps_default(task, "compute_loss") else None
    return criterion is not None and criterion.reduction != "sum"


def _divisor(criterion: Criterion, target: Any, batch: BatchRecord) -> float | None:
    if not isinstance(target, Tensor):
        return None
    own, as_read = target_of(batch.sample), target_of(batch.on_host)
    is_counted = criterion.unit == "labels" and not target.is_floating_point()
    if is_counted and batch.has_target_as_read and _is_reshaped(target, own):
        target = as_read  # counting on the device would wait for it
    return criterion.divisor(target)


def _is_reshaped(view: Tensor, tensor: Any) -> bool:
    """Return whether `view` has the very values that `tensor` came to the device with."""
    return (
        isinstance(tensor, Tensor)
        and (view.data_ptr(), view.numel()) == (tensor.data_ptr(), tensor.numel())
        and version_of(tensor) == 0
    )
