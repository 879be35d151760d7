"""Reads the loss's graph for a second softmax, broadcasting, bad targets and detached terms."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from hookreg._internal.criteria import loss_functions
from hookreg._internal.graphs import (
    BCE,
    SUMS,
    first_input,
    leaves,
    loss_terms,
    node_value,
    operation,
    walk,
)
from hookreg._internal.modules import all_parameters, named_modules
from hookreg._internal.torch_internals import node_saved, node_shape
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.detect.detector import Detector, Found, finding
from hookreg.detect.traces import before_reshapes, nearest_layer

KIND = "loss_wiring"
_ELEMENTWISE = frozenset(
    {"Abs", "Clamp", "Maximum", "Mean", "Minimum", "Neg", "Pow", "Sqrt", "Sum"}
)

define_kind(
    "loss_wiring",
    Topic.LEARNING,
    "The loss is given values outside its domain, has a second softmax, broadcasts by mistake, "
    "has a term with no gradient, or has no minimum",
    "The message names the layer or the term",
    why="The model is trained for something else than you meant, with no error",
    example="F.cross_entropy(logits.softmax(1), labels)",
    is_cause=True,
)


@register_hook("loss_wiring")
class LossWiring(Detector):
    """Warns of a second softmax, broadcasting, bad targets or detached terms in the loss."""

    config_switch = True
    needs = ("loss_with_graph",)

    def __init__(self) -> None:
        super().__init__()
        # For each logged term: its values, each with the part of the loss that has no gradient.
        self._terms: dict[str, list[tuple[float, float]]] = {}

    def on_loss_and_meter(self, task: Task) -> None:
        if not self.is_due(task):
            return
        if (loss := task.last_batch.loss_with_graph) is None or not task.last_batch.weight:
            return
        for check in (squashed_twice, broadcasts, targets_out_of_range, constant_terms):
            for place, incident in check(task, loss):
                self.warn(task, place, incident)
        if task.last_batch.loss_parts:
            self._check_terms(task, loss)

    def _check_terms(self, task: Task, loss: Tensor) -> None:
        """Warn of a logged loss term that is added to the loss without a gradient.

        A constant is harmless, so the term must change, in proportion to the loss's detached part.
        """
        if (addend := part_without_gradient(loss)) is None:
            return
        parts = task.last_batch.loss_parts
        total, rest, *values = task.readings.now([loss.detach(), addend, *parts.values()])
        for name, value in zip(parts, values, strict=True):
            if not (value * rest > 0 and abs(rest) > 1e-4 * abs(total)):
                continue
            seen = self._terms.setdefault(name, [])
            if all(abs(value / earlier - 1) > 0.01 for earlier, _ in seen):
                seen[:] = [*seen[-2:], (value, rest)]
            weights = [added / term for term, added in seen]
            if len(seen) == 3 and max(weights) < 1.002 * min(weights):
                message = (
                    f"the term {name} is added to the loss, but has no gradient.\nIt makes up "
                    f"{rest:.3g} of a loss of {total:.3g}, and has no effect on training.\n"
                    "Compute it from tensors that keep their graph: with no .detach(), .item(), "
                    ".data, torch.tensor(...) or no_grad on the way."
                )
                self.warn(task, name, Incident(KIND, message, details={"term": name}))


def squashed_twice(task: Task, loss: Tensor) -> Found:
    for term in loss_terms(loss):
        if operation(term) in ("NllLoss", "NllLoss2D"):
            term = before_reshapes(first_input(term))
        if operation(term) not in ("LogSoftmax", BCE):
            continue
        source = before_reshapes(first_input(term))
        if (squash := operation(source)) not in ("Softmax", "Sigmoid"):
            continue
        layer = nearest_layer(task, source)
        *_, (name, last) = (modules := named_modules(task.base_model)).items()
        # Only in a Sequential is it certain that the last module has run last.
        parent = name.rpartition(".")[0]
        follows = isinstance(modules[parent], nn.Sequential) and layer.startswith(parent)
        is_module = follows and type(last).__name__ == squash
        who = f"{name} ({squash})" if is_module else f"A {squash.lower()} after the layer {layer}"
        criterion, own = "cross-entropy", "softmax"
        if operation(term) == BCE:
            criterion, own = "binary cross-entropy with logits", "sigmoid"
        message = (
            f"{criterion} is given probabilities, and expects logits.\n{who} squeezes the "
            f"{node_shape(source)} scores into 0 to 1, and the loss applies a {own} of its own. So "
            "the loss cannot get near 0, and the gradients are weak.\n"
            f"Remove that {squash.lower()} in training, and apply it only to predictions."
        )
        yield f"{squash} {layer}", Incident(KIND, message, module=name if is_module else layer)


def broadcasts(task: Task, loss: Tensor) -> Found:
    def is_plain(node: Any) -> bool:  # pairs that are weighed or masked are meant
        name = operation(node)
        return name in _ELEMENTWISE or (name in SUMS and not node_shape(node))

    for node in walk(loss.grad_fn, is_plain):
        if operation(node) not in ("Sub", "MseLoss", "SmoothL1Loss", "HuberLoss"):
            continue
        inputs = [x for x, _ in node.next_functions if x is not None]
        if len(inputs) != 1:  # outputs that are compared with each other
            continue
        output, pairs = inputs[0], node_shape(node)
        output = first_input(output) if operation(output) == "ToCopy" else output  # autocast's
        if operation(output) == "Expand":
            output, pairs = first_input(output), node_shape(output)
        elif operation(output) == "Unsqueeze":  # as a table of distances is written
            continue
        if len(pairs) < 2 or not pairs[0] == pairs[1] > 1:
            continue
        if list(getattr(task.last_batch.target, "shape", ())) == pairs:  # as many as samples each
            continue
        rows, _, *rest = pairs
        shapes = [[rows, 1, *rest], [rows, *rest]]
        if (shape := node_shape(output)) not in shapes or rows % (task.last_batch.size or 1):
            continue
        if not _is_from_parameter(output):
            layer = nearest_layer(task, output)
            message = (
                f"the loss broadcasts outputs of shape {shape} against the targets, to {pairs}.\n"
                f"Each output of the layer {layer} is compared with the target of every sample, so "
                "the model can learn only their mean.\n"
                "Give both one shape, as with target.view_as(output)."
            )
            yield f"broadcast {layer}", Incident(KIND, message, module=layer)


def _is_from_parameter(node: Any) -> bool:
    """Return whether the node is an elementwise function of a parameter of the same shape.

    Its entries then stand for features, however many samples there are.
    """
    shape = node_shape(node)
    behind = leaves(node, lambda other: node_shape(other) == shape)
    return any(list(parameter.shape) == shape for parameter in behind)


def targets_out_of_range(task: Task, loss: Tensor) -> Found:
    for term in loss_terms(loss):
        # With weights or no reduction, such targets may mark entries that are left out.
        if operation(term) != BCE or not node_saved(term, "reduction"):
            continue
        target = node_saved(term, "target")
        if target is None or node_saved(term, "weight") is not None:
            continue
        low, high = task.readings.now([target.min().float(), target.max().float()])
        if low <= -0.5 or high >= 1.5:  # noisy labels and resized masks overshoot a little
            message = (
                f"binary cross-entropy has targets outside 0 to 1: from {low:g} to {high:g}.\n"
                "The loss then has no minimum, and drives the logits to infinity.\n"
                "Map the targets to 0 and 1, as with (target > 0).float(), and mask any that "
                "stand for no label."
            )
            yield "targets", Incident(KIND, message, details={"range": [low, high]})


def constant_terms(task: Task, loss: Tensor) -> Found:
    """Yield a fault for one of torch's losses that a script adds to its loss with no gradient."""
    operations = task.last_batch.loss_operations or []
    for each in (x for x in operations if x.name in ("add", "iadd", "radd")):
        term = next((x.source for x in each.operands if x.source and not x.requires_grad), None)
        while term is not None and term.name not in loss_functions():
            term = next((x.source for x in term.operands if x.source), None)
        # The term of a part that is frozen for now does no harm.
        if term is not None and all(p.requires_grad for p in all_parameters(task.base_model)):
            what = (
                f"this {term.name} is added to the loss, but neither of its arguments has a "
                "gradient, so it has no effect on training."
            )
            fix = "Compute it from the output of the model that trains, outside no_grad."
            yield term.line, finding(KIND, what, term.line, fix)


def part_without_gradient(loss: Tensor) -> Tensor | None:
    """Return how much is added to the loss from outside its graph, or None if none or unknown."""
    nodes = walk(loss.grad_fn, lambda node: operation(node) in ("Add", "Mul", "Div"))
    if not any(operation(x) == "Add" and not all(y for y, _ in x.next_functions) for x in nodes):
        return None
    value = node_value(loss.grad_fn)
    return None if value is None else (loss - value).float().reshape(())
