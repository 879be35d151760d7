"""Checks that a model's layers are built once, initialised apart, and set up for their use."""

from __future__ import annotations

import math

from torch import Tensor, nn

from hookreg._internal.finite import largest_magnitude
from hookreg._internal.graphs import first_input, leaves, operation
from hookreg._internal.modules import all_parameters
from hookreg._internal.torch_internals import NormBase
from hookreg._internal.trees import tensors_in
from hookreg.core.errors import some
from hookreg.core.history import can_sample
from hookreg.core.incident import Topic, define_kind
from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.detect.detector import Found, finding, has_cause
from hookreg.detect.traces import (
    TraceDetector,
    before_reshapes,
    label_of,
    layer_calls,
    loss_calls,
    name_of,
    nearest_layer,
    node_of,
    value_of,
)

KIND = "layer_settings"
KERAS_LIKE = 0.9  # a momentum or a dropout rate that was meant as its complement
UPDATES = 8  # after which units that began alike have had time to differ

define_kind(
    KIND,
    Topic.LEARNING,
    "A norm or dropout layer's settings or place contradict its use, or all units of a model "
    "start with the same weights",
    "The message names the layer and the setting",
    why="The layer then destroys its input, or computes something else in evaluation",
    example="nn.BatchNorm2d(64, momentum=0.99)  # Keras's 0.99 is torch's 0.01",
    is_cause=True,
)


@register_hook("layer_settings")
class LayerSettings(TraceDetector):
    """Warns of layers that are built anew in each pass, start alike, or have unfit settings."""

    config_switch = True
    _has_looked = _has_compared = False

    def read(self, task: Task, batch: BatchRecord) -> None:
        found = [] if self._has_looked else [_norms, _dropouts, _temporary_layers, _first_logits]
        if not self._has_compared and task.run_state.history.updates >= UPDATES:
            self._has_compared = True
            found.append(_identical_units)
        self._has_looked = True
        for check in found:
            for place, incident in check(task, batch):
                self.warn(task, place, incident)


def _norms(task: Task, batch: BatchRecord) -> Found:
    feeder, feeders = None, dict[nn.Module, nn.Module | None]()
    for layer, call in layer_calls(batch):
        fault = None
        if isinstance(layer, nn.LayerNorm) and math.prod(layer.normalized_shape) == 1:
            fault = "normalises over one value, so its output is constant", "Remove it."
        elif isinstance(layer, NormBase) and layer.track_running_stats and layer.training:
            if KERAS_LIKE <= (layer.momentum or 0) < 1:
                fault = (
                    f"has momentum={layer.momentum}, so its running statistics are nearly those "
                    "of the last batch alone",
                    f"In torch, momentum is the new batch's share: use {1 - layer.momentum:.3g}.",  # type: ignore[operator]
                )
            elif (first := feeders.setdefault(layer, feeder)) is not feeder and first and feeder:
                fault = (
                    f"is used after both {label_of(task, first)} and {label_of(task, feeder)}, so "
                    "its running statistics mix the two, and fit neither in evaluation",
                    "Give each place a norm layer of its own.",
                )
        elif call.has_parameters and any(p.ndim > 1 for p in all_parameters(layer)):
            feeder = layer
        if fault and (name := name_of(task, layer)) is not None:
            what = f"{label_of(task, layer)} {fault[0]}."
            yield fault[1], finding(KIND, what, call.line, fault[1], module=name)


def _dropouts(task: Task, batch: BatchRecord) -> Found:
    outputs = []
    for loss in loss_calls(batch):
        outputs.append(node := before_reshapes(node_of(batch, loss.input)))
        if operation(node) in ("LogSoftmax", "Sigmoid", "Softmax"):
            outputs.append(before_reshapes(first_input(node)))
    for call in batch.trace or ():
        if "dropout" not in call.name or not call.arguments.get("training"):
            continue
        if (rate := call.arguments["p"]) is ... or not rate:
            continue
        name = name_of(task, call.layer())
        who = f"the dropout{f' {name}' if name else ''}"
        if rate >= KERAS_LIKE:
            what = f"{who} has p={rate}, so it drops {rate:.0%} of its input."
            fix = "In torch, p is the chance to drop a value, and not to keep it."
            yield "rate", finding(KIND, what, call.line, fix, module=name)
        elif (node := node_of(batch, call.result)) is not None and node in outputs:
            what = f"{who} comes after the last layer, so it zeroes {rate:.0%} of the predictions."
            fix = "Move it before the last layer."
            yield "output", finding(KIND, what, call.line, fix, module=name)


def _temporary_layers(task: Task, batch: BatchRecord) -> Found:
    assert batch.loss_with_graph is not None
    for call in batch.trace or ():
        if call.name != "forward" or call.layer() is not None or not call.has_parameters:
            continue
        known = set(all_parameters(task.base_model)).union(p for _, p in task.trained_parameters)
        nearest = next(leaves(node_of(batch, call.result)), None)
        if isinstance(nearest, nn.Parameter) and nearest not in known:
            what = (
                f"a new {call.layer_type.__name__} is built in each forward pass, so it has new "
                "random weights each time, and never trains."
            )
            fix = "Build it once, in __init__."
            yield call.line or "", finding("unregistered_parameters", what, call.line, fix)


def _first_logits(task: Task, batch: BatchRecord) -> Found:
    """Yield a fault if a new model's last layer is far surer of its classes than chance allows."""
    # Large inputs give large logits too, and have a finding of their own.
    if task.iteration or has_cause(task) or (largest_magnitude(tensors_in(batch.inputs)) or 0) > 10:
        return
    for call in loss_calls(batch):
        logits = value_of(call, "input") if call.name == "cross_entropy" else None
        # A margin or contrastive loss multiplies its scores on purpose.
        source = before_reshapes(node_of(batch, call.input))
        if logits is None or logits.ndim < 2 or operation(source) not in ("Addmm", "Mm"):
            continue
        chance, expected = math.log(logits.shape[1]), -float(logits.log_softmax(1).mean())
        loss = 0.0 if batch.loss is None else task.readings.now([batch.loss.float()])[0]
        if min(expected, loss) > max(5 * chance, 10):
            layer = nearest_layer(task, source)
            what = (
                f"the first logits of the layer {layer} are far too large: their std is "
                f"{logits.std():.3g}, and the loss starts at {loss:.3g}, where chance is "
                f"{chance:.3g}."
            )
            fix = (
                "Initialise that layer with smaller weights. An embedding that it is tied to "
                "starts with std 1, where about 0.02 is usual."
            )
            yield "logits", finding(KIND, what, call.line, fix, module=layer)


def _identical_units(task: Task, batch: BatchRecord) -> Found:
    """Yield a fault if most hidden layers still have one unit many times over."""
    called = dict(layer_calls(batch, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)))
    trained = {p for _, p in task.trained_parameters if p.requires_grad and can_sample(p)}
    weights = {x: dict(x.named_parameters(recurse=False)).get("weight") for x in list(called)[:-1]}
    hidden = {
        x: w.detach() for x, w in weights.items() if w in trained and w is not None and len(w) > 1
    }
    if not hidden or not any(x.rate for x in task.run_state.history.recent):
        return
    if not _has_equal_rows(next(iter(hidden.values()))):  # an adapter's second half starts at zero
        return
    alike = [x for x, weight in hidden.items() if _has_equal_rows(weight)]
    if 2 * len(alike) > len(hidden):
        what = (
            f"all units of {some((label_of(task, x) for x in alike), 4)} have the same weights, as "
            "after an initialisation with zeros or a constant. They get the same gradient, and "
            "so never come to differ."
        )
        fix = "Initialise the weights at random, as torch does by default."
        yield "symmetry", finding(KIND, what, None, fix, module=name_of(task, alike[0]))


def _has_equal_rows(weight: Tensor) -> bool:
    return bool(weight[:16].isclose(weight[0], rtol=1e-4, atol=0).all())
