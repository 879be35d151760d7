"""The checks that are cheap enough for every step. They tell that something is wrong, not why."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hookreg._internal.buffers import buffer_slots
from hookreg._internal.deferred_scalars import DeferredScalars, Reading
from hookreg._internal.finite import Health, health, is_plain, real_values
from hookreg._internal.gradients import norms
from hookreg._internal.quantization import is_unobserved, quantizer_buffers
from hookreg._internal.structure import Structure
from hookreg._internal.trees import named_tensors
from hookreg.core.errors import some
from hookreg.core.incident import Incident
from hookreg.core.task import Task

_Judge = Callable[[Reading, Any], Incident | None]


class Alarms:
    """Checks outputs, losses and running statistics for NaN and infinity.

    Each tensor is reduced to one number on its device. `check` needs those numbers on the CPU.
    """

    def __init__(self, readings: DeferredScalars, *roots: object) -> None:
        self._readings = readings
        self._roots, self._structure = roots, Structure(*roots)
        self._sound: set[str] = set()
        self._list_statistics()
        self._watched: list[tuple[Reading, _Judge, Any]] = []

    def _list_statistics(self) -> None:
        """List the buffers to check: those finite or lazy when first seen, and quantizers'."""
        modules = (root for root in self._roots if isinstance(root, nn.Module))
        self._of_quantizers = {name for root in modules for name in quantizer_buffers(root)}
        self._statistics: list[tuple[str, dict[str, Tensor | None], str]] = []
        for name, owner, key in buffer_slots(*self._roots):
            if (buffer := owner[key]) is None or not buffer.is_floating_point():
                continue
            is_known = name in self._sound or name in self._of_quantizers
            if is_known or health(buffer) is Health.FINITE:
                self._sound.add(name)
                if not nn.parameter.is_lazy(buffer):
                    self._statistics.append((name, owner, key))

    def watch_output(self, output: Any) -> None:
        # The maximum carries a NaN, cannot overflow, and passes over a mask.
        if type(output) is Tensor and is_plain(output):
            paths, highest = [""], [output.detach().max()]
        else:
            named = ((path, real_values(tensor)) for path, tensor in named_tensors(output))
            found = {path: values.max() for path, values in named if values is not None}
            paths, highest = list(found), list(found.values())
        self._watched.append((self._readings.later(highest), _judge_output, paths))

    def watch_loss(self, numbers: Reading, terms: Iterable[str] = ()) -> None:
        """Watch a loss. `terms` names the numbers that follow it."""
        self._watched.append((numbers, _judge_loss, terms))

    def watch_statistics(self) -> None:
        if self._structure.has_changed():
            self._list_statistics()
        if self._statistics:
            buffers = {
                name: values
                for name, owner, key in self._statistics
                if (buffer := owner.get(key)) is not None
                and (values := buffer if is_plain(buffer) else real_values(buffer)) is not None
            }
            with torch.no_grad():
                reading = self._readings.later(norms(list(buffers.values())))
            self._watched.append((reading, _judge_statistics, (buffers, self._of_quantizers)))

    def pending_sum(self) -> Tensor:
        """Sum the unchecked numbers on the device. If that is finite, `check` finds nothing."""
        scalars = [x for reading, _, _ in self._watched for x in self._readings.scalars_of(reading)]
        zero = torch.zeros((), device=self._readings.device)
        return torch.stack([zero, *scalars]).float().sum()

    def clear(self) -> None:
        self._watched = []

    def check(self) -> Incident | None:
        watched, self._watched = self._watched, []
        for reading, judge, subject in watched:
            values = reading or self._readings.arrived(reading)
            if not math.isfinite(sum(values)) and (alarm := judge(values, subject)):
                return alarm
        return None


def _judge_output(highest: Reading, paths: list[str]) -> Incident | None:
    for path, value in zip(paths, highest, strict=True):
        if not value < math.inf:
            return Incident("nonfinite_output", f"the model's output{path} is not finite.")
    return None


def _judge_loss(numbers: Reading, terms: Iterable[str]) -> Incident | None:
    loss, *values = numbers
    bad = [name for name, x in zip(terms, values, strict=False) if not math.isfinite(x)]
    message = f"the loss is {loss}" + f", in {some(bad)}" * bool(bad)
    return None if math.isfinite(loss) else Incident("nonfinite_loss", f"{message}.")


def _judge_statistics(
    sizes: Reading, subject: tuple[dict[str, Tensor], set[str]]
) -> Incident | None:
    buffers, of_quantizers = subject
    for (name, buffer), norm in zip(buffers.items(), sizes, strict=True):
        # A norm can overflow on finite values.
        if not math.isfinite(norm) and health(buffer) is Health.BROKEN:
            if name in of_quantizers and is_unobserved(name, buffer):
                continue
            message = f"the running statistic {name} is not finite."
            return Incident("nonfinite_state", message, module=name.rpartition(".")[0])
    return None


def nonfinite_gradients(task: Task) -> list[str]:
    if math.isfinite(sum(task.grad_norms.values())):
        return []
    return [name for name, norm in task.grad_norms.items() if not math.isfinite(norm)]


def check_gradients(task: Task) -> Incident | None:
    if not (names := nonfinite_gradients(task)):
        return None
    message = f"these gradients are not finite: {some(names)}."
    return Incident("nonfinite_gradient", message, parameters=names)
