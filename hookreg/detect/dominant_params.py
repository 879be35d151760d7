"""Names the parameter behind a jump in the gradient, or one that holds nearly all of it for long.

As in icefall, a gradient is weighted by its parameter's root mean square, which makes it the change
in the loss for a given relative change in the parameter.
"""

from __future__ import annotations

import math
from collections import deque
from statistics import median_high
from typing import Any

import torch

from hookreg._internal.deferred_scalars import Reading
from hookreg._internal.gradients import norms
from hookreg._internal.modules import source_name
from hookreg.core.hook import Hook, Stage, Switch
from hookreg.core.incident import Incident, Topic, define_kind, is_cause
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.detect.detector import has_cause

WINDOW = 100  # steps in the running median, and between two reports of a jump
REFRESH = 10  # steps between measurements of the median, and at first of the parameters
LATE_REFRESH = 50  # of the parameters, after the first window
SCALAR_RMS = 0.1  # a scalar's own size says nothing of its scale
JUMP = 10  # times the median
RECORD = 5  # times the highest norm so far
NEARLY_ALL = 0.99
STREAK = 30


define_kind(
    "dominant_parameter",
    Topic.LEARNING,
    "One parameter has nearly all of the gradient",
    "Check that layer's initialisation and the scale of its input",
    why="Clipping and a shared learning rate then leave little for the other layers",
    example="logits = self.head(features * 1000)",
)


@register_hook("dominant_params")
class DominantParams(Hook):
    """Warns of a parameter that causes a jump in the gradient norm, or has nearly all of it.

    Config:
        OPTIMIZER.show_dominant_parameters: Name a parameter that dominates the gradient.
    """

    stage = Stage.CHECK
    follows_one_loss = True
    needs = ("grad_norms",)
    after = ("check_nan", "loss_scale")
    config_switch = Switch("OPTIMIZER.show_dominant_parameters", default=True)

    def __init__(self) -> None:
        self.rms_sq: dict[str, float] = {}
        self.recent: deque[tuple[float, float]] = deque(maxlen=WINDOW)  # norm, top proportion
        self.usual = (math.inf, 1.0)  # their medians
        self.peak = 0.0
        self.steps = 0
        self.quiet_until = 0
        self.streak = ("", 0)
        self.reported: set[str] = set()
        self.is_explained = False
        self._sizes: tuple[dict[str, int], Reading] | None = None

    def on_backward(self, task: Task) -> None:
        grad_norms = task.grad_norms
        if self._is_due() or not grad_norms.keys() <= self.rms_sq.keys():
            self._refresh(task)
        if self.steps % REFRESH == 0 and len(self.recent) >= REFRESH:
            norms_seen, proportions = zip(*self.recent, strict=True)
            self.usual = median_high(norms_seen), median_high(proportions)
        rms_sq = self.rms_sq
        weighted = {name: rms_sq[name] * norm * norm for name, norm in grad_norms.items()}
        total = sum(weighted.values())
        if not 0 < total < math.inf:
            return
        name = max(weighted, key=weighted.__getitem__)
        norm, proportion = math.sqrt(total), weighted[name] / total
        if self._is_jump(norm, proportion) and self.steps >= self.quiet_until:
            self.quiet_until = self.steps + WINDOW
            what = f"the gradient norm jumped to {norm / self.usual[0]:.3g} times its median"
            if _is_bias(name) and proportion <= NEARLY_ALL:
                self._report_symptom(task, f"{what}, in no single layer.")
            else:
                self._report(task, name, proportion, f"{what}. {name} has the largest share of it.")
        # In these cases no layer's weight and bias can have nearly all of the gradient.
        if proportion < NEARLY_ALL / 2 or sum(sorted(weighted.values())[-2:]) <= NEARLY_ALL * total:
            self.streak = ("", 0)
        elif self._completes_streak(task, name, weighted):
            self.reported.add(_layer(name))
            what = f"{name} and its layer have had over 99% of the gradient for {STREAK} steps."
            # A bias leads by right while a model learns how common each class is.
            if not (_is_bias(name) and proportion > NEARLY_ALL):
                self._report(task, name, proportion, what)
        if norm > self.peak:
            self.peak = norm
        self.recent.append((norm, proportion))
        self.steps += 1

    def on_update(self, task: Task) -> None:
        """Queue the parameter norms on a GPU, so that they arrive with the next gradient norms."""
        if task.readings.are_deferred and self._is_due():
            self._sizes = _measure(task)

    def on_incident(self, task: Task, incident: Incident) -> None:
        self.is_explained |= is_cause(incident.kind)

    def _is_due(self) -> bool:
        return self.steps % (REFRESH if self.steps < WINDOW else LATE_REFRESH) == 0

    def _refresh(self, task: Task) -> None:
        if not task.grad_norms.keys() <= self.rms_sq.keys():
            self._forget_if_renamed(task)
        ahead, self._sizes = self._sizes, None
        is_complete = ahead is not None and task.grad_norms.keys() <= ahead[0].keys()
        counts, reading = ahead if ahead and is_complete else _measure(task)
        for (name, count), norm in zip(counts.items(), task.readings.arrived(reading), strict=True):
            self.rms_sq[name] = norm * norm / count if count > 1 else SCALAR_RMS**2

    def _forget_if_renamed(self, task: Task) -> None:
        """Reset the history if parameters were renamed, as by pruning or a parametrization.

        Those change the scale of the gradients, which must not count as a jump.
        """
        if self.rms_sq.keys() - {name for name, _ in task.trained_parameters}:
            self.rms_sq, self.usual, self.streak = {}, (math.inf, 1.0), ("", 0)
            self.recent.clear()

    def _is_jump(self, norm: float, proportion: float) -> bool:
        """Return whether the norm is far above its median, and lopsided or far above its peak.

        Once a model fits its data, one hard batch is far above the median, and that is no fault.
        But such a batch lifts all gradients together, and not far above the run's earlier peak.
        """
        usual_norm, usual_proportion = self.usual
        is_lopsided = proportion > NEARLY_ALL and usual_proportion < 0.9
        return norm > JUMP * usual_norm and (is_lopsided or norm > RECORD * self.peak)

    def _completes_streak(self, task: Task, name: str, weighted: dict[str, float]) -> bool:
        layer = _layer(name)
        # The weighting alone favours small tensors, so the plain norm has to agree.
        holds_all = _holds_nearly_all(layer, weighted) and _holds_nearly_all(
            layer, {key: x * x for key, x in task.grad_norms.items()}
        )
        leader, length = self.streak
        self.streak = (layer, length + 1 if layer == leader else 1) if holds_all else ("", 0)
        if self.streak[1] != STREAK or layer in self.reported:
            return False
        # Beside mere biases and scales, a model's only weight matrix holds all by right. So does
        # the only one that any gradient reaches, and then the fault lies before it.
        matrices = (n for n, p in task.trained_parameters if task.grad_norms.get(n) and p.ndim > 1)
        return any(_layer(source_name(matrix)) != _layer(source_name(name)) for matrix in matrices)

    def _report_symptom(self, task: Task, what: str) -> None:
        """Warn without naming a parameter, since the one that leads is likely a healthy one."""
        if not (self.is_explained or has_cause(task)):
            task.report(Incident("dominant_parameter", what))

    def _report(self, task: Task, name: str, proportion: float, what: str) -> None:
        if self.is_explained or has_cause(task):  # this is its symptom
            return
        grad_sumsq = task.grad_norms[name] * task.grad_norms[name]
        figures = {
            "proportion": proportion,
            "dominant_sumsq": grad_sumsq * self.rms_sq[name],
            "grad_sumsq": grad_sumsq,
            "orig_rms_sq": self.rms_sq[name],
        }
        listed = ", ".join(f"{key}={value:.4g}" for key, value in figures.items())
        task.report(
            Incident(
                "dominant_parameter",
                f"{what}\n{listed}",
                module=name.rpartition(".")[0],
                parameters=[name],
                details=figures,
            )
        )

    def state_dict(self) -> dict[str, Any]:
        state = {key: getattr(self, key) for key in _STATE}
        return state | {"recent": list(self.recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, recent=deque(state["recent"], maxlen=WINDOW), _sizes=None)


@torch.no_grad()
def _measure(task: Task) -> tuple[dict[str, int], Reading]:
    """Return the `numel` and the deferred norm of each parameter that has a gradient."""
    tensors = {name: p for name, p in task.trained_parameters if p.grad is not None}
    counts = {name: parameter.numel() for name, parameter in tensors.items()}
    return counts, task.readings.later(norms(list(tensors.values())))


def _layer(name: str) -> str:
    """Return the layer's name for a weight or a bias, and `name` for any other parameter.

    The gradients of a weight and its bias rise together, so the two count as one.
    """
    owner, _, last = name.rpartition(".")
    return owner if last in ("weight", "bias") else name


def _holds_nearly_all(layer: str, shares: dict[str, float]) -> bool:
    prefix = f"{layer}." if layer else ""
    own = shares.get(layer) or shares.get(f"{prefix}weight", 0) + shares.get(f"{prefix}bias", 0)
    return own > NEARLY_ALL * sum(shares.values())


_STATE = ("rms_sq", "usual", "peak", "steps", "quiet_until", "streak", "reported", "is_explained")


def _is_bias(name: str) -> bool:
    """Return whether a parameter is a bias, which gets a gradient whatever the other layers do."""
    return name.rpartition(".")[2] == "bias"
