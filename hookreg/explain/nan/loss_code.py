"""Finding the operation of a script's own loss code that has made a NaN, from its record."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from hookreg._internal import torch_internals
from hookreg._internal.finite import Health, health, largest_magnitude
from hookreg._internal.trees import map_members, tensors_in
from hookreg.core.records import BatchRecord, LossOperation, Operand
from hookreg.explain.nan.reasons import why_data, why_masked, why_slope, why_value
from hookreg.explain.rows import Rows

Fault = dict[str, Any]  # plain values, since an incident's folder stores it
_REORDER = {"cat", "flip", "gather", "index_select", "permute", "roll", "sort", "take", "topk"}
_REORDER |= {"get", "msort", "stack", "t", "take_along_dim", "transpose"}
_WRITE_CONSTANTS = ("fill", "where", "pad", "scatter", "setitem")


def loss_fault(batch: BatchRecord, *, in_backward: bool) -> Fault | None:
    """Return the operation behind a batch's bad loss or gradient, or None if it is uncertain."""
    if batch.calls is None:  # it is from an incident's folder
        stored: Fault | None = batch.sample.get("loss_fault")
        return stored
    if batch.loss_operations:
        batch.loss_fault = (_of_gradient if in_backward else _of_value)(batch)
    return batch.loss_fault


def first_fault(batch: BatchRecord) -> Fault | None:
    """Return the first operation of the loss's code that gave a NaN from finite operands."""
    for operation in batch.loss_operations or ():
        if Health.BROKEN in map(_health, operation.results):
            is_source = all(_health(x) is Health.FINITE for x in operation.operands)
            return _describe(batch, operation, operation.results) if is_source else None
    return None


def _value(operand: Operand) -> Tensor | None:
    """Return the operand's tensor, unless it was not kept or has been written over."""
    value = operand.value
    return None if value is None or torch_internals.version(value) != operand.version else value


def _health(operand: Operand) -> Health | None:
    return None if (value := _value(operand)) is None else health(value)


def _bad(operands: list[Operand]) -> list[Operand]:
    """Return the operands that hold a NaN or plus infinity, or else those with minus infinity."""
    broken = [x for x in operands if _health(x) is Health.BROKEN]
    return broken or [x for x in operands if _health(x) is Health.MASKED]


def _of_value(batch: BatchRecord) -> Fault | None:
    """Follow the values that are not finite back from the loss, to where they began."""
    assert batch.loss_operations
    chain = [batch.loss_operations[-1]]
    if not _bad(chain[0].results):
        return None
    while (given := _bad(chain[-1].operands)) and given[0].source is not None:
        chain.append(given[0].source)
    origin = chain[-1]
    # Minus infinity in data is a mask only if it is added or put in place.
    is_compared = any(part in origin.name for part in ("sub", "loss", "mul"))
    if given and (
        _health(given[0]) is Health.BROKEN or (is_compared and not given[0].requires_grad)
    ):
        if given[0].requires_grad:  # it is another model's output
            return None
        # Under no_grad, a model may have computed it.
        reason = why_data(cast(Tensor, _value(given[0]))) if batch.loader is not None else None
        return _describe(batch, origin, given) | {"was_given": True, "reason": reason}
    # Only a model's output, which a second run has shown to be finite, may be missing.
    if any(_value(x) is None and (x.source or not x.requires_grad) for x in origin.operands):
        return None
    # A mask was put there on purpose, so the first operation that breaks on it is to blame.
    if given or any(part in origin.name for part in _WRITE_CONSTANTS):
        breaks = (x for x in reversed(chain) if Health.BROKEN in map(_health, x.results))
        origin = next(breaks, origin)
    return _describe(batch, origin, _bad(origin.results))


def _of_gradient(batch: BatchRecord) -> Fault | None:
    """Run the loss's code again, and follow a bad gradient from a model's output to its source."""
    assert batch.loss_operations
    try:
        uses, results = _run_again(batch.loss_operations)
    except Exception:  # an operand was not kept, or has been written over
        return None
    bad = [x for x in uses if x.tensor.grad is not None and not x.tensor.grad.isfinite().all()]
    # A bad derivative that reaches no input is masked, as ReLU masks that of a later sqrt.
    use = next((x for x in bad if x.operand.source is None), None)
    while use is not None:
        gradients = (x.grad for x in results[use.operation] if x.grad is not None)
        if all(health(gradient) is Health.FINITE for gradient in gradients):
            return _describe(batch, use.operation, [], use.tensor.grad)
        source = use.operation
        use = next((x for x in bad if x.operand.source is source), None)
    return None


class _Use(NamedTuple):
    """One operand of one operation, with the tensor that stood for it in a second run."""

    operation: LossOperation
    operand: Operand
    tensor: Tensor


@torch.enable_grad()
def _run_again(
    operations: list[LossOperation],
) -> tuple[list[_Use], dict[LossOperation, list[Tensor]]]:
    """Run the operations and their backward pass, and return tensors that have their gradients."""
    uses: list[_Use] = []
    results: dict[LossOperation, list[Tensor]] = {}

    def fill(operation: LossOperation, value: Any) -> Any:
        if not isinstance(value, Operand):
            is_plain = type(value) in (list, tuple, dict)
            return map_members(partial(fill, operation), value) if is_plain else value
        if value.source is not None and value.requires_grad:
            tensor = results[value.source][value.place].clone()
        else:
            tensor = cast(Tensor, _value(value)).detach().requires_grad_(value.requires_grad)
        if tensor.requires_grad:
            tensor.retain_grad()
            uses.append(_Use(operation, value, tensor))
        return tensor.clone()  # which the operation may write to

    for operation in (x for x in operations if x.results[0].requires_grad):
        args, kwargs = fill(operation, operation.arguments)
        result = operation.function(*args, **kwargs)
        tensors = tensors_in(args[0] if result is None else result)
        results[operation] = [tensor for tensor in tensors if tensor.grad_fn is not None]
        for tensor in results[operation]:
            tensor.retain_grad()
    results[operations[-1]][0].sum().backward()
    return uses, results


def _keeps_rows(operation: LossOperation) -> bool:
    """Return whether no operation up to this one may have put the batch's rows in another order."""
    seen, pending = set(), [operation]
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            is_indexed = each.name in ("getitem", "setitem") and len(each.operands) > 1
            if is_indexed or each.name in _REORDER:
                return False
            pending += [x.source for x in each.operands if x.source is not None]
    return True


def _describe(
    batch: BatchRecord, operation: LossOperation, bad: list[Operand], gradient: Tensor | None = None
) -> Fault:
    values = [x for x in map(_value, operation.operands) if x is not None]
    are_finite = all(_health(x) is Health.FINITE for x in operation.operands)
    harmed = gradient if gradient is not None else next(map(_value, bad), None)
    largest = largest_magnitude(values) if are_finite else None
    result = _value(operation.results[0])
    reason = None
    if gradient is not None and _health(operation.results[0]) is Health.FINITE:
        reason = why_slope(operation.name, values)
    elif are_finite:
        given = [_value(x) if isinstance(x, Operand) else x for x in operation.arguments[0]]
        reason = why_value(operation.name, given, result)
        if reason and gradient is not None:
            reason += " A mask on its result hides that from the loss, but not from the gradient."
    elif Health.BROKEN not in map(_health, operation.operands):
        reason = why_masked(operation.name)
    return {
        "reason": reason,
        "operation": operation.name,
        "line": operation.line,
        "largest_operand": largest,
        "rows": [] if harmed is None or not _keeps_rows(operation) else Rows(batch).of(harmed),
    }
