"""Making the record of one backward pass: its calls of models, its loss and its targets."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from hookreg._internal import graphs
from hookreg._internal.lines import quoted
from hookreg.core.records import LossOperation
from hookreg.explain.diff.recording import Entry, Operation, Pass
from hookreg.explain.diff.sketches import can_sketch, sketch_of
from hookreg.integrations.diffing import settings
from hookreg.integrations.diffing.calls import CallRecorder, Room

_MAX_OPERATIONS, _MAX_TARGETS = 64, 8
# The autograd nodes of functions whose gradient jumps.
_KINKS = frozenset(
    {"Abs", "AdaptiveMaxPool2D", "Amax", "Amin", "Clamp", "ClampMax", "ClampMin", "Hardtanh"}
    | {"Hardswish", "Hardsigmoid", "LeakyRelu", "Max", "MaxPool2DWithIndices", "Maximum", "Min"}
    | {"MaxPool3DWithIndices", "Minimum", "PreluKernel", "Relu", "Sort", "Threshold", "Topk"}
    | {"Where", "CompiledFunction", "CheckpointFunction"}  # these may hide any
)


def new_pass(loss: Tensor, line: str) -> Pass:
    """Return the record of a backward pass from `loss`, which the script starts at `line`."""
    kinds = map(graphs.operation, graphs.graph_nodes(loss))
    return Pass(loss=float(loss.detach()), line=line, has_kinks=not _KINKS.isdisjoint(kinds))


def add_calls(record: Pass, calls: Iterable[CallRecorder], room: Room, *, is_first: bool) -> None:
    """Add the calls that fit in `room` to a pass. An update's first pass gets them all."""
    for call in calls:
        room.was_short |= call.room.was_short
        fits = [room.take_for(sketch) for sketch in call.record.sketches]
        if all(fits) or is_first:
            offset = len(record.sketches)
            record.samples = record.samples or call.record.samples
            record.sketches += call.record.sketches
            for entry in call.record.entries:
                record.entries.append(entry.model_copy(update={"sketch": entry.sketch + offset}))


def add_loss(record: Pass, operations: list[LossOperation], room: Room) -> None:
    """Add the loss's last operations to a pass, and the data that they read as its targets."""
    targets = 0
    for operation in operations[-_MAX_OPERATIONS:] if room.take(64) else ():
        line, own = quoted(operation.line), settings.of_operation(operation)
        record.operations.append(Operation(name=operation.name, line=line, settings=own))
        data = (x.value for x in operation.operands if not (x.requires_grad or x.source))
        for value in (x for x in data if x is not None and x.ndim and can_sketch(x)):
            sketch, targets = sketch_of(value, record.samples), targets + 1
            if targets <= _MAX_TARGETS and room.take_for(sketch):
                number, dtype = len(record.sketches), sketch.dtype
                entry = Entry(
                    role="target", module="", place="", line=line, sketch=number, precision=dtype
                )
                record.entries.append(entry)
                record.sketches.append(sketch)
