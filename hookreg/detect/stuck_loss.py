"""Names the cause of a loss that stays as high as a blind guess's, if the evidence shows one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import median

import torch
from torch import Tensor, nn

from hookreg._internal.finite import is_plain
from hookreg._internal.graphs import RESHAPES, graph_nodes, operation
from hookreg._internal.trees import tensors_in
from hookreg.core.errors import some
from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.core.trace import TracedCall
from hookreg.detect.detector import Detector, Fault, finding, has_cause
from hookreg.detect.sample_values import STANDARDISE, first_layer
from hookreg.detect.terms import chance_of, lone_loss, terms_of
from hookreg.detect.traces import (
    BINARY,
    CLASSES,
    DISTANCES,
    is_trained_on,
    label_of,
    layer_calls,
    value_of,
)

KIND = "not_learning"
MIN_UPDATES = 100
STUCK, BLIND = 0.85, 0.97  # of the loss of the best constant output
HUGE = 1000
SHRUNK, WIPED, UNMOVED = 0.3, 0.03, 0.003  # of the weights' first norm
_LINEAR = RESHAPES | {"AccumulateGrad", "Add", "Addmm", "Mm", "Mul", "Div", "Expand"}
_LINEAR |= {"NllLoss", "LogSoftmax", "MseLoss", "BinaryCrossEntropyWithLogits", "NativeDropout"}


@register_hook("stuck_loss")
class StuckLoss(Detector):
    """Warns of weights that decay has wiped out, and of the cause of a loss that never falls."""

    config_switch = True
    needs = ("trace",)
    before = ("not_learning", "dominant_params")
    first_look = 128

    def on_start(self, task: Task) -> None:
        self._targets: list[Tensor] = []  # some of each traced pass
        self._terms: set[tuple[str, float]] = set()  # the name and weight of the loss's one term
        self._suspects: list[Fault] = []  # in the latest traced pass
        self._first_suspects: list[Fault] = []
        self._linear: list[Fault] = []

    def see_trace(self, task: Task, batch: BatchRecord) -> None:
        if not is_trained_on(batch):
            return
        terms = terms_of(batch)
        if (call := lone_loss(terms)) is None or (targets := _targets(call)) is None:
            self._terms.add(("", 0))
        elif not math.isnan(terms[0].weight):
            if not self._targets:
                self._first_suspects = list(huge_inputs(batch))
            self._targets.append(targets)
            self._terms.add((call.name, terms[0].weight))
            found = (*_huge_targets(call), *_offset_inputs(task, batch))
            if len(self._targets) == 1:
                self._linear = list(_linear(task, batch))
            self._suspects = [*found] or self._first_suspects

    def on_backward(self, task: Task) -> None:
        if self.is_due(task):
            self._check_decay(task)

    def _check_decay(self, task: Task) -> None:
        for what, line, fix in () if self.reported or has_cause(task) else _wiped_weights(task):
            self.warn(task, "", finding(KIND, what, line, fix))

    def on_end(self, task: Task) -> None:
        history = task.run_state.history
        if history.updates < MIN_UPDATES or task.run_state.script.is_adversarial:
            return
        self._check_decay(task)
        if len(losses := history.losses()) < 16 or len(self._terms) != 1 or has_cause(task):
            return
        [(name, weight)] = self._terms
        # A script's loss is the sum over its backward passes.
        passes = history.batches / history.updates if task.last_batch.has_own_backward else 1
        guess = _guess(name, self._targets) * weight * passes if weight else math.nan
        last = median(losses[-len(losses) // 8 :])
        causes = [*self._suspects, *_unmoved(task), *_wiped_weights(task, SHRUNK)]
        causes += self._linear if last > BLIND * guess else ()  # a linear model may be meant
        # A critic's loss may well rise, as its targets do.
        causes[:0] = () if name in DISTANCES else _relapsed(task, guess)
        for cause, line, fix in causes[:1] if last > STUCK * guess > 0 else ():
            what = f"the loss stays at {last:.3g}, where a constant output has {guess:.3g}: {cause}"
            self.warn(task, "", finding(KIND, what, line, fix))


def _targets(call: TracedCall) -> Tensor | None:
    """Return some of a loss's targets in rows, or None if `_guess` cannot tell what they give."""
    target, is_distance = value_of(call, "target"), call.name in DISTANCES[:2]
    if target is None or not target.ndim or call.arguments.get("weight") is not None:
        return None
    if is_distance or (call.name in BINARY and chance_of(call)):
        return target.float().reshape(len(target), -1)[:256, :256].clone()
    if call.name not in CLASSES or target.is_floating_point():
        return None
    return target[target != call.arguments["ignore_index"]][:4096, None]


def _guess(name: str, batches: list[Tensor]) -> float:
    """Return the loss of the best output that ignores the input, or NaN if that is not known."""
    if len({x.shape[1] for x in batches}) > 1 or len(targets := torch.cat(batches)) < 32:
        return math.nan
    if name in DISTANCES:
        spread = targets - targets.mean(0)
        return float((spread.square() if name == "mse_loss" else spread.abs()).mean())
    if name in BINARY:
        shares = torch.stack([targets.mean(0), 1 - targets.mean(0)])
    else:
        shares = targets.unique(return_counts=True)[1][:, None] / len(targets)
    return float(torch.special.entr(shares).sum(0).mean())


def _rms(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())


def _huge_targets(call: TracedCall) -> Iterator[Fault]:
    output, target = value_of(call, "input"), value_of(call, "target")
    if call.name not in DISTANCES or output is None or target is None:
        return
    if _rms(target) > max(100, 3 * _rms(output)):
        what = (
            f"the targets are not scaled. They are about {_rms(target):.3g}, and the first "
            f"outputs about {_rms(output):.3g}."
        )
        yield what, call.line, "Standardise the targets, and scale the predictions back."


def huge_inputs(batch: BatchRecord) -> Iterator[Fault]:
    """Yield the cause if a column of a table among the batch's inputs is in the thousands."""
    for tensor in tensors_in(batch.inputs):
        if is_plain(tensor) and tensor.ndim == 2 and not tensor.requires_grad:
            size, column = tensor[:256].abs().float().cpu().median(0).values.max(0)
            if HUGE <= size < math.inf and tensor is not batch.target:
                what = f"the inputs are not normalised. Column {column} is about {size:.3g}."
                yield what, None, STANDARDISE


def _offset_inputs(task: Task, batch: BatchRecord) -> Iterator[Fault]:
    first = first_layer(batch, trains=True)
    if first is not None and len(first[2]) >= 16:
        layer, call, values = first
        mean, spread = _rms(values.mean(0)), _rms(values - values.mean(0))
        if mean / 1e5 < spread < mean / 20:
            what = (
                f"the inputs of {label_of(task, layer)} are nearly the same for all samples. They "
                f"vary by {spread:.2g} around an offset of {mean:.2g}."
            )
            yield what, call.line, "Standardise each feature, or put a BatchNorm before that layer."


def _linear(task: Task, batch: BatchRecord) -> Iterator[Fault]:
    assert batch.loss_with_graph is not None
    layers = dict(layer_calls(batch, nn.Linear))
    inner = list(graph_nodes(batch.loss_with_graph))
    products = [x for x in inner if operation(x) == "Mul" and all(y for y, _ in x.next_functions)]
    first = next(iter(layers), None)
    widens = first is not None and first.out_features >= first.in_features  # unlike a factorisation
    if len(layers) > 1 and widens and not products and all(operation(x) in _LINEAR for x in inner):
        names = some((label_of(task, x) for x in layers), 3)
        what = f"there is no activation between {names}, so the model is only a linear one."
        yield what, list(layers.values())[1].line, "Put a ReLU or the like between the layers."


def _unmoved(task: Task) -> Iterator[Fault]:
    history = task.run_state.history
    moved, rates = history.movement(task.trained_parameters), [x.rate for x in history.points]
    is_warming_up = rates[-1] > rates[-len(rates) // 4]
    if moved and moved < UNMOVED and history.peak_rate and not is_warming_up:
        what = (
            f"the learning rate of {history.peak_rate:.3g} is too low. In {history.updates:,} "
            f"updates the weights have moved by {moved:.2%}."
        )
        yield what, None, "Raise it. SGD needs a much higher one than Adam."


def _relapsed(task: Task, guess: float) -> Iterator[Fault]:
    points = [x for x in task.run_state.history.points if math.isfinite(x.loss)]
    size = max(len(points) // 32, 4)
    parts = [points[n : n + size] for n in range(0, len(points) // 2, size)]
    best = min(parts, key=lambda part: median(x.loss for x in part))
    lowest, rate, later = median(x.loss for x in best), best[-1].rate, points[-size:]
    if lowest < 0.7 * guess and max(x.rate for x in later) >= rate:
        what = (
            f"it had fallen to {lowest:.3g} by iteration {best[-1].iteration}, and has climbed "
            f"back at a learning rate of {task.run_state.history.peak_rate:.3g}, which is likely "
            "too high."
        )
        yield what, None, "Lower the learning rate, or clip the gradients."


def _wiped_weights(task: Task, left: float = WIPED) -> Iterator[Fault]:
    """Yield the cause if weight decay has shrunk most weight matrices to this share or less."""
    matrices = [(name, p) for name, p in task.trained_parameters if p.ndim > 1]
    decay = max((x.get("weight_decay") or 0 for x in task.optimizer.param_groups), default=0)
    pairs = task.run_state.history.weights(matrices) if decay else {}
    gone = [name for name, (first, now) in pairs.items() if now.norm() < left * first.norm()]
    if len(gone) > max(len(pairs) / 2, 1):
        is_adams = type(task.optimizer) is torch.optim.Adam
        what = (
            f"weight_decay={decay:g} outweighs the loss's gradient, and has shrunk these weights "
            f"towards zero: {some(gone, 4)}."
        )
        yield what, None, "Lower weight_decay" + ", or use AdamW" * is_adams + "."
