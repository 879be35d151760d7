"""Shared code of the detectors that read a traced pass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from hookreg._internal.criteria import loss_functions
from hookreg._internal.graphs import RESHAPES, first_input, leaves, operation, walk
from hookreg._internal.modules import named_modules
from hookreg._internal.torch_internals import node_number
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task
from hookreg.core.trace import TensorRecord, TracedCall
from hookreg.detect.detector import Detector

DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
CLASSES = ("cross_entropy", "nll_loss")


class TraceDetector(Detector):
    """A detector that reads the few passes that are traced, and gets no other step's events."""

    needs: tuple[str, ...] = ("trace",)
    first_look = math.inf

    def see_trace(self, task: Task, batch: BatchRecord) -> None:
        if is_trained_on(batch):
            self.read(task, batch)

    def read(self, task: Task, batch: BatchRecord) -> None:
        """Check a training batch, which has its `trace` and its `loss_with_graph`."""


def is_trained_on(batch: BatchRecord) -> bool:
    """Return whether a batch is one of training, has labels, and still has its loss's graph."""
    has_graph = getattr(batch.loss_with_graph, "grad_fn", None) is not None
    return batch.split == "train" and has_graph and batch.weight > 0


def loss_calls(batch: BatchRecord) -> list[TracedCall]:
    """Return the traced calls of torch's losses that the batch's loss depends on."""
    calls = (x for x in batch.trace or () if x.name in loss_functions())
    return [x for x in calls if node_of(batch, x.result) is not None]


def layer_calls(batch: BatchRecord, kind: Any = nn.Module) -> Iterator[tuple[Any, TracedCall]]:
    """Yield each traced call of a layer of this kind, with the layer."""
    for call in batch.trace or ():
        if call.name == "forward" and isinstance(layer := call.layer(), kind):
            yield layer, call


def node_of(batch: BatchRecord, tensor: TensorRecord | None) -> Any:
    """Return the autograd node that has computed a tensor, or None if the loss does not use it."""
    if tensor is None or (number := tensor.node) is None or batch.loss_with_graph is None:
        return None
    # Autograd numbers its nodes in order, so an earlier one cannot lead to this.
    nodes = walk(batch.loss_with_graph.grad_fn, lambda node: node_number(node) > number)
    return next((node for node in nodes if node_number(node) == number), None)


def before_reshapes(node: Any) -> Any:
    """Return the first node, from this one back, that changes values and not only their layout."""
    while operation(node) in RESHAPES:
        node = first_input(node)
    return node


def value_of(call: TracedCall, argument: str) -> Tensor | None:
    """Return the copy of a call's argument, on the CPU, or None if there is none or it is empty."""
    record = call.arguments.get(argument)
    value = record.value if isinstance(record, TensorRecord) else None
    if value is None or not value.numel() or value.is_complex():
        return None
    return value.cpu().float() if value.is_floating_point() else value.cpu()


def name_of(task: Task, layer: nn.Module | None) -> str | None:
    """Return a layer's name in the task's model, or None if it is no part of that."""
    return next((n for n, x in named_modules(task.base_model).items() if x is layer), None)


def label_of(task: Task, layer: nn.Module) -> str:
    """Return a layer's name with its class, as in `body.2 (LSTM)`, or its class alone."""
    name, kind = name_of(task, layer), type(layer).__name__
    return f"{name} ({kind})" if name else kind


def nearest_layer(task: Task, node: Any) -> str:
    """Return the name of the last layer with parameters that feeds an autograd node."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in task.trained_parameters}
    name = next((names[leaf] for leaf in leaves(node) if leaf in names), "")
    return name.rpartition(".")[0] or name
