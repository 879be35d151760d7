"""Checks that layers, softmaxes and reshapes treat the right dimension as the batch's."""

from __future__ import annotations

from itertools import accumulate
from operator import mul
from typing import Any

from torch import nn

from hookreg._internal.graphs import first_input, graph_nodes, operation, walk
from hookreg._internal.torch_internals import node_number, node_saved, node_shape
from hookreg._internal.trees import tensors_in
from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.core.trace import RESHAPING, TensorRecord, TracedCall, describe
from hookreg.detect.detector import Found, finding
from hookreg.detect.traces import (
    TraceDetector,
    label_of,
    layer_calls,
    loss_calls,
    name_of,
    nearest_layer,
    node_of,
)

KIND = "samples_mix"
LOOKS = 2  # traced passes
_MIXING = ("Addmm", "Bmm", "Mm", "Convolution", "Linear")


@register_hook("dimensions")
class Dimensions(TraceDetector):
    """Warns of a layer, a softmax or a reshape that works along the wrong dimension."""

    config_switch = True
    _looks = 0

    def read(self, task: Task, batch: BatchRecord) -> None:
        self._looks += 1
        for check in (_reshapes, _sequence_layers, _softmaxes) if self._looks <= LOOKS else ():
            for place, incident in check(task, batch):
                if not self.reported:  # the others are likely to be its consequences
                    self.warn(task, place, incident)


def _is_shuffled(batch: BatchRecord) -> bool:
    """Return whether a batch's samples are known to have nothing to do with each other."""
    indices = list(batch.indices or ())
    return bool(batch.loader and batch.loader.is_shuffled) or indices != sorted(indices)


def _sequence_layers(task: Task, batch: BatchRecord) -> Found:
    if (size := batch.size or 0) < 2:
        return
    given = {tuple(x.shape[:2]) for x in tensors_in(batch.inputs) if not x.is_nested}
    for layer, call in layer_calls(batch, (nn.RNNBase, nn.MultiheadAttention)):
        if call.input is None or len(shape := call.input.shape) not in (2, 3):
            continue
        steps, samples = (shape[0], 1) if len(shape) == 2 else shape[:2]
        if len(shape) == 3 and layer.batch_first:
            steps, samples = samples, steps
        if steps != size or samples == size:
            continue
        # A script may fold other dimensions into the batch's, or give one sequence as its rows.
        is_folded = samples % size == 0 and shape[:2] not in given
        has_one_output = any(
            x.input and x.input.shape[:-1] in ((), (size,)) for x in loss_calls(batch)
        )
        if is_folded or not (
            _is_shuffled(batch) or (samples > 1 and (batch.loader or has_one_output))
        ):
            continue
        what = (
            f"{label_of(task, layer)} has batch_first={layer.batch_first} and is given "
            f"{list(shape)}, so it takes the batch's {size} samples for the steps of a sequence."
        )
        fix = f"Build it with batch_first={not layer.batch_first}, or transpose its input."
        if len(shape) == 2:
            fix = "Give it three dimensions: the batch's, the sequence's and the features'."
        yield "sequence", finding(KIND, what, call.line, fix, module=name_of(task, layer))


def _softmaxes(task: Task, batch: BatchRecord) -> Found:
    assert batch.loss_with_graph is not None
    nodes = [
        x for x in graph_nodes(batch.loss_with_graph) if operation(x) in ("Softmax", "LogSoftmax")
    ]
    if not nodes:
        return
    last = set(walk(batch.loss_with_graph.grad_fn, lambda x: operation(x) not in _MIXING))
    shapes = {node: node_shape(node) for node in nodes if node_shape(node)}
    # torch reports a negative dimension as an unsigned integer.
    dims = {x: ((node_saved(x, "dim") + 2**63) % 2**64 - 2**63) % len(shapes[x]) for x in shapes}
    inner = [node for node in shapes if node not in last]
    for node, shape in shapes.items():
        if operation(first_input(node)) == "AccumulateGrad":
            continue
        dim, layer = dims[node], nearest_layer(task, node)
        subject = f"the softmax of the {shape} scores of the layer {layer} is over dimension {dim}"
        line = _line_of(batch, node)
        # Attention over a single key is sound, if other attention has more.
        is_alone = node in last or all(
            shapes[x][dims[x]] == 1 and len(shapes[x]) < 4 for x in inner
        )
        has_attention = any(layer_calls(batch, nn.MultiheadAttention))
        if shape[dim] == 1 and is_alone and (node in last or not has_attention):
            what = f"{subject}, which has one entry. So it is always 1, and passes no gradient."
            fix = "Check the dim. For one logit, use a sigmoid and binary cross-entropy."
            yield "softmax", finding("loss_wiring", what, line, fix, module=layer)
        elif (
            shape[dim] == batch.size
            and shape.count(shape[dim]) == 1
            and _mixes(batch, shape, dim, node in last)
        ):
            what = f"{subject}, which is the batch's. So it is across samples, and not classes."
            fix = "Give it the dimension of the classes, such as dim=1."
            if len(shape) == 1:
                fix = "For one logit for each sample, use binary_cross_entropy_with_logits."
            yield "softmax", finding(KIND, what, line, fix, module=layer)


def _mixes(batch: BatchRecord, shape: list[int], dim: int, is_last: bool) -> bool:
    """Return whether a softmax over as many entries as the batch has samples is over those."""
    if dim != 0 or batch.layout != "rows" or shape[0] < 2:
        return False
    if len(shape) == 1 or shape[1:] == [1]:  # as in listwise ranking, or attention over a bag
        return is_last and _is_shuffled(batch) and bool(loss_calls(batch))
    return _is_shuffled(batch) or is_last


def _line_of(batch: BatchRecord, node: Any) -> str | None:
    """Return the line of the function that has made a node: a softmax, or a loss with its own."""
    number = node_number(node)
    for call in batch.trace or ():
        given, result = call.input, call.result
        first, last = (given and given.node) or number, (result and result.node) or 0
        if call.name != "forward" and first < number <= last:
            return call.line
    operations = batch.loss_operations or ()
    return next((x.line for x in operations if "softmax" in x.name), None)


def _reshapes(task: Task, batch: BatchRecord) -> Found:
    """Yield a fault for a view that swaps dimensions, and whose result a layer or a loss takes."""
    views: dict[Any, TracedCall] = {}  # the latest of each storage
    for loaded in filter(None, map(describe, tensors_in(batch.on_host))):  # before the trace began
        if loaded.is_contiguous:
            views[loaded.storage] = TracedCall("a view", lambda: None, type, {"": loaded}, None)
    for call in batch.trace or ():
        if (given := call.input) is None or not given.is_contiguous:
            continue
        if call.name in RESHAPING:
            views[given.storage] = call
        elif (view := views.pop(given.storage, None)) and view.input is not None:
            is_used = call.result is not None and node_of(batch, call.result) is not None
            if _swaps(view.input, given) and is_used and not _has_twin(batch, view):
                layer = call.layer() if call.name == "forward" else None
                user = call.name if layer is None else label_of(task, layer)
                what = (
                    f"{view.name} turns {list(view.input.shape)} into {list(given.shape)} for "
                    f"{user}. That moves no data, so it scrambles the dimensions that it seems to "
                    "swap."
                )
                fix = "Use permute or transpose to reorder dimensions, and reshape only after that."
                line = view.line or call.line
                yield "reshape", finding(KIND, what, line, fix, module=name_of(task, layer))


def _has_twin(batch: BatchRecord, view: TracedCall) -> bool:
    """Return whether data of the same shape is reshaped too, as a target that must match is."""
    if view.name not in RESHAPING:
        return False
    others = (x.input for x in batch.trace or () if x.name in RESHAPING and x is not view)
    shape, has_graph = (view.input.shape, view.input.requires_grad) if view.input else ((), False)
    return any(x and x.shape == shape and x.requires_grad != has_graph for x in others)


def _swaps(before: TensorRecord, after: TensorRecord) -> bool:
    """Return whether a reshape moves a size past others, and is no plain merge or split."""
    if len(after.shape) == 2 and before.shape and before.shape[-1] % (after.shape[-1] or 1) == 0:
        return False  # it splits the last dimension and merges the rest, whatever their sizes
    if len(before.shape) == len(after.shape) == 2 and after.shape[1] % (before.shape[1] or 1) == 0:
        return False  # the reverse
    spans = []  # for each side: each dimension's size, and the product of the sizes up to it
    for tensor in (before, after):
        sizes = [size for size in tensor.shape if size > 1]
        spans.append(list(zip(sizes, accumulate(sizes, mul), strict=True)))
    if not all(spans) or spans[0][-1][1] != spans[1][-1][1]:
        return False
    start = 1
    for end in sorted({x for _, x in spans[0]} & {x for _, x in spans[1]}):
        first, second = ([size for size, x in side if start < x <= end] for side in spans)
        if min(len(first), len(second)) > 1 and set(first) & set(second):
            return True
        start = end
    return False
