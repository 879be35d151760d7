"""What torch's own losses divide by, which labels they ignore, and what their targets mean."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakTensorKeyDictionary

from hookreg._internal import torch_internals
from hookreg._internal.modules import unwrap

IGNORED = -100  # torch's default for a label that is not predicted

# What a loss's mean is over. `labels` are class numbers or class probabilities, and `rows` lie
# along all dimensions but the last. A loss with more than two arguments is a mean over `samples`.
Unit = Literal["labels", "elements", "rows", "samples"]
# Each module with its function, its unit, and whether it chooses one class among several.
_LOSSES: list[tuple[str, str, Unit, bool]] = [
    ("CrossEntropyLoss", "cross_entropy", "labels", True),
    ("LinearCrossEntropyLoss", "linear_cross_entropy", "labels", True),
    ("NLLLoss", "nll_loss", "labels", True),
    ("MultiMarginLoss", "multi_margin_loss", "elements", True),
    ("KLDivLoss", "kl_div", "elements", True),
    ("CTCLoss", "ctc_loss", "samples", True),
    ("MSELoss", "mse_loss", "elements", False),
    ("L1Loss", "l1_loss", "elements", False),
    ("SmoothL1Loss", "smooth_l1_loss", "elements", False),
    ("HuberLoss", "huber_loss", "elements", False),
    ("PoissonNLLLoss", "poisson_nll_loss", "elements", False),
    ("GaussianNLLLoss", "gaussian_nll_loss", "elements", False),
    ("BCELoss", "binary_cross_entropy", "elements", False),
    ("BCEWithLogitsLoss", "binary_cross_entropy_with_logits", "elements", False),
    ("SoftMarginLoss", "soft_margin_loss", "elements", False),
    ("HingeEmbeddingLoss", "hinge_embedding_loss", "elements", False),
    ("MultiLabelSoftMarginLoss", "multilabel_soft_margin_loss", "rows", False),
    ("MultiLabelMarginLoss", "multilabel_margin_loss", "rows", False),
    ("CosineEmbeddingLoss", "cosine_embedding_loss", "samples", False),
    ("MarginRankingLoss", "margin_ranking_loss", "samples", False),
    ("TripletMarginLoss", "triplet_margin_loss", "samples", False),
    ("TripletMarginWithDistanceLoss", "triplet_margin_with_distance_loss", "samples", False),
]


@cache
def loss_functions() -> dict[str, Callable[..., Any]]:
    """Return the losses of `torch.nn.functional` by name. One is missing in older versions."""
    return {name: getattr(F, name) for _, name, _, _ in _LOSSES if hasattr(F, name)}


@cache
def _by_code() -> dict[object, tuple[Unit, bool]]:
    """Index the losses by their function, and by their module's `forward`."""
    functions = loss_functions()
    return {
        code: (unit, picks_class)
        for module, function, unit, picks_class in _LOSSES
        if function in functions
        for code in (getattr(nn, module).forward, functions[function])
    }


@dataclass(slots=True)
class Criterion:
    """One of torch's losses, with the options that it has now."""

    unit: Unit
    picks_class: bool  # False for regression and for several labels in a sample
    reduction: str = "mean"
    class_weights: Tensor | None = None
    ignore_index: int = IGNORED
    element_weights: Tensor | None = None  # `mse_loss` and `l1_loss` divide by their sum

    def divisor(self, target: object) -> float | None:
        """Return what the mean divides by for this target, or None if that cannot be told."""
        if not isinstance(target, Tensor) or target.is_nested or self.unit == "samples":
            return None
        if self.reduction == "batchmean":
            return len(target) if target.ndim else 1
        if self.reduction != "mean":
            return None
        if self.element_weights is not None:
            return float(self.element_weights.detach().sum(dtype=torch.float32))
        if self.unit == "elements":
            return target.numel()
        if self.unit == "rows":
            return math.prod(target.shape[:-1])
        if target.is_floating_point():  # probabilities: torch does not divide by class weights
            return math.prod(target.shape[:1] + target.shape[2:]) if target.ndim > 1 else None
        if self.class_weights is None:
            return count_labels(target, self.ignore_index)
        labels, weights = target.cpu().long(), _on_host(self.class_weights)
        labels = labels[labels != self.ignore_index]
        # A label that is out of range is left for the loss to raise on.
        is_valid = (labels >= 0) & (labels < len(weights))
        return float(weights[labels].sum()) if is_valid.all() else len(labels)

    def has_labels(self, target: object) -> bool:
        """Return whether a target has labels that count, even if their classes weigh 0."""
        has_weights = self.class_weights is not None and isinstance(target, Tensor)
        return has_weights and count_labels(cast(Tensor, target), self.ignore_index) > 0


def is_torch_loss(function: object) -> bool:
    """Return whether a function is one of torch's losses, or the `forward` of one."""
    return type(function).__hash__ is not None and function in _by_code()


def criterion_of(loss: object) -> Criterion | None:
    """Describe a torch loss, a subclass that keeps its `forward`, its function or a partial."""
    return _of_function(loss) if is_torch_loss(loss) else _describe(loss)


def _describe(loss: object) -> Criterion | None:
    options: dict[str, Any] = {}
    if isinstance(loss, partial) and not loss.args:
        options, loss = loss.keywords, loss.func
    if isinstance(loss, nn.Module):
        if type(loss).forward not in _by_code():
            loss = unwrap(loss)
        code = vars(loss).get("forward", type(loss).forward)
        options = vars(loss) | torch_internals.buffer_dict(loss)
    else:
        code = loss
    if not is_torch_loss(code):
        return None
    entry = _by_code()[code]
    reduction = "sum" if options.get("size_average") is False else options.get("reduction", "mean")
    if code in (loss_functions()["mse_loss"], loss_functions()["l1_loss"]):
        return Criterion(*entry, reduction, element_weights=options.get("weight"))
    if entry[0] != "labels":
        return Criterion(*entry, reduction)
    weights = getattr(loss, "weight", options.get("weight"))
    ignored = options.get("ignore_index")
    return Criterion(*entry, reduction, weights, IGNORED if ignored is None else ignored)


def ignored_label(loss: object) -> int | None:
    """Return the `ignore_index` of any loss that has one, or of the losses inside it."""
    if isinstance(loss, partial):
        found = [loss.keywords.get("ignore_index")]
    else:
        parts = loss.modules() if isinstance(loss, nn.Module) else [loss]
        found = [getattr(part, "ignore_index", None) for part in parts]
    labels = {label for label in found if isinstance(label, int) and label != IGNORED}
    return labels.pop() if len(labels) == 1 else None


_of_function = cache(_describe)  # a function has no options that could change


def count_labels(labels: Tensor, ignore_index: int = IGNORED) -> int:
    """Count the labels that are not ignored."""
    if type(labels) is Tensor and labels.is_cpu and labels.dtype is torch.int64:
        return int(np.count_nonzero(labels.numpy() != ignore_index))  # quicker on a small batch
    return int((labels.long() != ignore_index).sum())


def is_not_distribution(target: Tensor) -> Tensor:
    """Return whether some sample's values along dimension 1 cannot be class probabilities."""
    # Loose enough for 16-bit floats. A NaN passes, so that the guards can report it.
    return ((target.sum(1, dtype=torch.float32) - 1).abs() > 0.02).any() | (target < 0).any()


_host_copies: Any = WeakTensorKeyDictionary()


def _on_host(weights: Tensor) -> Tensor:
    """Return class weights on the CPU, waiting for a device only when they have changed."""
    if weights.is_cpu:
        return weights.detach().double()
    version = torch_internals.version(weights)
    if _host_copies.get(weights, (None,))[0] != version:
        _host_copies[weights] = version, weights.detach().cpu().double()
    copy: Tensor = _host_copies[weights][1]
    return copy
