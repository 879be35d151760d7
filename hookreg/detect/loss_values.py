"""Checks the values that each of torch's losses is given against the domain that it documents."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hookreg._internal.graphs import first_input, operation
from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.core.trace import TracedCall
from hookreg.detect.detector import finding
from hookreg.detect.traces import (
    BINARY,
    DISTANCES,
    TraceDetector,
    before_reshapes,
    loss_calls,
    node_of,
    value_of,
)

KIND = "loss_wiring"
SLACK = 0.02  # for the rounding of 16-bit sums
OUT_OF_REACH = 0.05  # the share of targets that an activation cannot give
_RANGES: dict[str, tuple[float, float]] = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)}
_RANGES |= {"Relu": (0, torch.inf), "Softplus": (0, torch.inf), "LogSoftmax": (-torch.inf, 0)}
_SIGNED = ("cosine_embedding_loss", "hinge_embedding_loss", "margin_ranking_loss")

Fault = tuple[str, str]  # what is wrong, and the fix
Check = Callable[[TracedCall, Any], Fault | None]  # also given the node that made the input


@register_hook("loss_values")
class LossValues(TraceDetector):
    """Warns of a loss that is given other values than it is defined for."""

    config_switch = True

    def read(self, task: Task, batch: BatchRecord) -> None:
        for call in loss_calls(batch):
            source = before_reshapes(node_of(batch, call.input))
            for check in _CHECKS.get(call.name, ()):
                if fault := check(call, source):
                    what = f"{call.name} {fault[0]}."
                    self.warn(task, call.line or "", finding(KIND, what, call.line, fault[1]))
                    break


def _sum_to_one(values: Tensor, dim: int) -> bool:
    return bool(values.min() >= 0 and (values.sum(dim) - 1).abs().max() < SLACK)


def _log_probabilities(call: TracedCall, source: Any) -> Fault | None:
    """Return a fault if a loss such as `nll_loss` is not given log-probabilities.

    Values that are all negative pass, since a focal loss weighs its log-probabilities.
    """
    scores = value_of(call, next(iter(call.arguments)))
    # With no reduction, nll_loss also serves to pick one score from each row.
    is_lookup = call.name == "nll_loss" and call.arguments["reduction"] == "none"
    if scores is None or is_lookup or not scores.max() > SLACK:
        return None
    is_squashed = operation(source) in ("Softmax", "Sigmoid") or _sum_to_one(scores, -1)
    given = f"probabilities, from a {operation(source).lower()}" if is_squashed else "raw scores"
    given = "probabilities" if is_squashed and operation(source) not in _RANGES else given
    fix = "Give it log_softmax of the scores, in place of any softmax."
    return f"expects log-probabilities, and is given {given}, as high as {scores.max():.3g}", fix


def _kl_target(call: TracedCall, source: Any) -> Fault | None:
    if (target := value_of(call, "target")) is None:
        return None
    if call.arguments["log_target"] and target.max() > SLACK:
        return "has log_target=True, and a target that is not a logarithm", "Drop log_target."
    if not call.arguments["log_target"] and target.min() < -SLACK:
        fix = "Give it probabilities, or log-probabilities with log_target=True."
        what = f"expects a target of probabilities, and is given values down to {target.min():.3g}"
        return what, fix
    return None


def _clipped_logits(call: TracedCall, source: Any) -> Fault | None:
    """Return a fault if an activation has bounded the logits that a loss is given.

    A single softmax or sigmoid is left to `loss_wiring`.
    """
    if call.name == "binary_cross_entropy" and operation(source) == "Sigmoid":
        source = before_reshapes(first_input(source))
        if operation(source) in ("Sigmoid", "Softmax"):
            what = f"is given a sigmoid of a {operation(source).lower()}, which is at least 0.5"
            return what, "Apply one sigmoid only."
    if (name := operation(source)) in ("Relu", "Tanh"):
        limit = "are never negative" if name == "Relu" else "stay within -1 and 1"
        what = f"has logits that come out of a {name.lower()}, so they {limit}"
        return what, "Remove the activation after the last layer."
    return None


def _class_dimension(call: TracedCall, source: Any) -> Fault | None:
    target = value_of(call, "target")
    if target is None or not target.is_floating_point() or target.ndim < 3:
        return None
    if _sum_to_one(target, -1) and not _sum_to_one(target, 1):
        what = (
            f"takes dimension 1 of {list(target.shape)} for the classes, but they are in the last"
        )
        return what, "Move the classes to dimension 1, or flatten both to [samples, classes]."
    return None


def _swapped(call: TracedCall, source: Any) -> Fault | None:
    given, target = call.arguments["input"], call.arguments["target"]
    if getattr(target, "requires_grad", False) and not getattr(given, "requires_grad", True):
        return "has the model's output as its target", "Pass the output first, and then the target."
    return None


def _faint_targets(call: TracedCall, source: Any) -> Fault | None:
    target = value_of(call, "target")
    if target is not None and abs(float(target.max()) * 255 - 1) < 1e-3:
        fix = "A mask of 0 and 1 has been divided by 255, as ToTensor does. Use (mask > 0).float()."
        return "has no target above 1/255, so every label counts as negative", fix
    return None


def _signed_targets(call: TracedCall, source: Any) -> Fault | None:
    target = value_of(call, "target")
    if target is not None and target.min() == 0 and target.max() == 1:
        what = "expects targets of 1 and -1, and is given 1 and 0"
        return what, "Convert them with 2 * target - 1."
    return None


def _reachable_targets(call: TracedCall, source: Any) -> Fault | None:
    target = value_of(call, "target")
    if target is None or (name := operation(source)) not in _RANGES:
        return None
    low, high = _RANGES[name]
    margin = 0.25 * min(float(target.float().std(correction=0)), 1.0)
    share = float(((target < low - margin) | (target > high + margin)).float().mean())
    if share < OUT_OF_REACH or target.numel() < 16:
        return None
    return (
        f"compares the output of a {name.lower()}, which lies between {low:g} and {high:g}, with "
        f"targets from {target.min():.3g} to {target.max():.3g}. {share:.0%} are out of its reach",
        "Remove the last activation, or scale the targets to its range.",
    )


def _blank_in_targets(call: TracedCall, source: Any) -> Fault | None:
    targets, lengths = value_of(call, "targets"), value_of(call, "target_lengths")
    if targets is None or (targets.ndim == 2 and (lengths is None or len(lengths) != len(targets))):
        return None
    if targets.ndim == 2 and lengths is not None:
        targets = targets[torch.arange(targets.shape[1]) < lengths[:, None]]
    if (targets == (blank := call.arguments["blank"])).any():
        fix = "Keep that index for the blank alone, and give the lengths without padding."
        return f"has the blank, {blank}, among its targets", fix
    return None


_CHECKS: dict[str, tuple[Check, ...]] = {
    "nll_loss": (_log_probabilities,),
    "ctc_loss": (_log_probabilities, _blank_in_targets),
    "kl_div": (_log_probabilities, _kl_target),
    "cross_entropy": (_swapped, _clipped_logits, _class_dimension),
    "soft_margin_loss": (_signed_targets,),
    **dict.fromkeys(BINARY, (_swapped, _clipped_logits, _faint_targets)),
    **dict.fromkeys(_SIGNED, (_signed_targets,)),
    **dict.fromkeys(DISTANCES, (_reachable_targets,)),
}
