"""Checks the values that reach a model's first layer, column by column."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hookreg.core.errors import some
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.core.trace import TracedCall
from hookreg.detect.detector import finding, findings
from hookreg.detect.traces import (
    BINARY,
    CLASSES,
    DISTANCES,
    TraceDetector,
    label_of,
    layer_calls,
    loss_calls,
    name_of,
    value_of,
)

LARGE = 100  # a column's median magnitude
FAINT = 0.006  # the inputs' spread. Pixels that are divided by 255 twice have at most 0.002
MIN_ROWS = 8
STANDARDISE = "Subtract each column's mean, and divide by its standard deviation."
_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)
Found = Iterator[tuple[str, int, Incident]]  # a place, and how many traced passes must show it

define_kind(
    "target_leak",
    Topic.DATA,
    "A column of the inputs is the target",
    "Drop that column, or take the target from a later step",
    why="The model learns to copy it. Its scores look perfect, and it is of no use on new data",
    example="x, y = table[:, :], table[:, -1]",
)
define_kind(
    "constant_data",
    Topic.DATA,
    "All samples have the same input, or all have the same label",
    "Check that `__getitem__` uses its index, and that no cast rounds the values away",
    why="There is nothing to learn but a constant",
    example="mask = to_tensor(mask).long()  # 1/255 becomes 0",
    is_cause=True,
)


@register_hook("sample_values")
class SampleValues(TraceDetector):
    """Warns of input columns that are huge, faint, constant or the target itself."""

    config_switch = True

    def on_start(self, task: Task) -> None:
        self._looks, self._seen = 0, Counter[str]()

    def read(self, task: Task, batch: BatchRecord) -> None:
        self._looks += 1
        losses = loss_calls(batch)
        loss = losses[0] if len(losses) == 1 else None
        first = first_layer(batch)
        for place, needed, incident in _of_inputs(task, batch, *first, loss) if first else ():
            self._seen[place] += 1
            is_known = any(kind == incident.kind for kind, _ in findings(task))
            if self._seen[place] == self._looks == needed and not is_known:
                self.warn(task, place, incident)


def first_layer(
    batch: BatchRecord, *, trains: bool = False
) -> tuple[nn.Module, TracedCall, Tensor] | None:
    """Return the first layer with weights, its call, and its input with features in dimension 1.

    With `trains`, frozen layers are passed over.
    """
    for layer, call in layer_calls(batch):
        if trains and not (call.result and call.result.requires_grad):
            continue
        if isinstance(layer, _WEIGHTED):
            values = value_of(call, "input")
            if values is None or values.ndim < 2 or not values.is_floating_point():
                return None
            is_last = isinstance(layer, nn.Linear | nn.RNNBase)
            values = values.flatten(0, -2) if is_last else values
            return (layer, call, values) if values.isfinite().all() else None
        if call.has_parameters:  # such as an embedding, or a norm layer
            return None
    return None


def _of_inputs(
    task: Task,
    batch: BatchRecord,
    layer: nn.Module,
    call: TracedCall,
    values: Tensor,
    loss: TracedCall | None,
) -> Found:
    if len(values) < MIN_ROWS:
        return
    label, name = label_of(task, layer), name_of(task, layer)
    columns = values.transpose(0, 1).flatten(1)
    sizes, spread = columns.abs().median(1).values, float(columns.std(1).max())
    layers = [x for x, _ in layer_calls(batch) if not any(x.children())]
    following = layers[layers.index(layer) + 1 :] if layer in layers else []
    is_normalised = any("Norm" in type(x).__name__ for x in following[:1])
    if (values == values[0]).all():
        if (
            batch.loader is not None
            and batch.loader.is_shuffled
            and (batch.loader.size or 0) > len(values) == batch.size
            and _is_only_input(batch)
        ):
            what = f"all {len(values)} samples of a batch reach {label} with the same values."
            fix = "Check that __getitem__ uses its index, and that no cast rounds the inputs away."
            yield "inputs", 3, finding("constant_data", what, call.line, fix, module=name)
    elif sizes.max() >= LARGE and not is_normalised:
        large = [
            f"{n} (about {sizes[n]:.3g})"
            for n in sizes.argsort(descending=True).tolist()
            if sizes[n] >= LARGE
        ]
        what = (
            f"the inputs are not normalised: column{'s' * (len(large) > 1)} {some(large, 3)} "
            f"reach{'es' * (len(large) == 1)} {label} on that scale."
        )
        yield "columns", 1, finding("input_scale", what, call.line, STANDARDISE, module=name)
    elif spread < FAINT * max(1, float(sizes.max())) and values.ndim == 4 and not is_normalised:
        what = (
            f"the images hardly vary where they reach {label}: their standard deviation is "
            f"{spread:.2g}, as when pixels are divided by 255 twice."
        )
        yield "faint", 3, finding("input_scale", what, call.line, "Scale them once.", module=name)
    elif loss is not None and (column := _leaked_column(values, loss)) is not None:
        what = f"column {column} of the inputs is the target itself, but for its scale."
        yield "leak", 3, finding("target_leak", what, call.line, "Drop that column.", module=name)


def _is_only_input(batch: BatchRecord) -> bool:
    calls = batch.calls
    return calls is None or (len(calls) == 1 and len(calls[0].args) + len(calls[0].kwargs) == 1)


def _leaked_column(values: Tensor, loss: TracedCall) -> int | None:
    """Return the column that is an affine function of a target of one number for each sample."""
    is_plain = loss.name in (*CLASSES, *BINARY, *DISTANCES) and values.ndim == 2
    target = value_of(loss, "target") if is_plain else None
    if target is None or not target.numel() > 0 or len(values) % target.numel():
        return None
    values = values.reshape(target.numel(), -1, values.shape[1]).flatten(1)
    if len(values) < 16 or values.shape[1] < 3 or len(target) != target.numel():
        return None
    both = torch.cat([target.reshape(-1, 1), values], 1).double()
    both = torch.nn.functional.normalize(both - both.mean(0), dim=0)
    likeness = (both[:, 0] @ both[:, 1:]).abs()
    return int(likeness.argmax()) if likeness.max() > 1 - 1e-7 else None
