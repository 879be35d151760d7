"""One phase: its running results, and the training state that a test phase must restore."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hookreg._internal import rng
from hookreg._internal.deferred_scalars import DeferredScalars, Reading
from hookreg._internal.meters import load_meter, meter_state
from hookreg._internal.trees import to_device
from hookreg.core.protocols import Meter
from hookreg.core.records import BatchRecord, StepRecord

# The samples, and the weighted sum and the weight of each loss. A loss that is a sum has no weight.
Totals = dict[str, Any]
# Losses that no guard has read wait on the device, and are added up this many at a time.
_READ_EVERY = 256
_NO_LOSS = ""  # among the sums, if an evaluation had batches that gave none
FromLoss = Mapping[str, Callable[[float], float]]


class Phase:
    """Accumulates one phase's losses and meters, and switches to eval mode and back."""

    def __init__(
        self, own: Mapping[str, Meter] | None = None, of_hooks: Mapping[str, Meter] | None = None
    ) -> None:
        self.own_meters = own or {}  # the task's, which the engine feeds
        self.meters = {**self.own_meters, **(of_hooks or {})}
        for meter in self.meters.values():
            meter.reset()
        self.held_random: rng.RandomState | None = None  # training's, during a test phase
        self._train_modes: dict[nn.Module, bool] = {}
        self.measured: dict[str, Any] = {}  # its results, before any hook has logged
        self._samples = 0
        self._sums: dict[str, tuple[float, float]] = {}
        self._unread: list[tuple[DeferredScalars, Reading, Sequence[str], float, bool]] = []
        self._weighs_samples = False  # its sums are from a checkpoint that weighed batches by size

    def enter_eval(self, roots: Sequence[nn.Module], device: torch.device) -> None:
        self.held_random = rng.full_state(device)
        self._train_modes = {module: module.training for root in roots for module in root.modules()}
        for root in roots:
            root.eval()

    def leave_eval(self, device: torch.device) -> None:
        # Through train(), which some layers override, and parents first, since it recurses.
        for module, training in self._train_modes.items():
            if module.training != training:
                module.train(training)
        if self.held_random is not None:
            rng.set_state(self.held_random, device)
        self._train_modes, self.held_random = {}, None

    def trains(self, module: nn.Module, *, if_new: bool) -> bool:
        """Return whether the module is in training mode during train phases.

        `if_new` is the answer for a module that was added during this test phase.
        """
        return self._train_modes.get(module, if_new) if self._train_modes else module.training

    def meter_states(self) -> dict[str, Any]:
        return {name: meter_state(x) for name, x in self.meters.items()} if self.meters else {}

    def load_meter_states(self, states: Mapping[str, Any]) -> None:
        for name in self.meters.keys() & states.keys():
            load_meter(self.meters[name], states[name])

    def add(self, step: StepRecord) -> None:
        for turn in step.other_turns:
            self.add(turn)
        for batch in step.batches:
            if not batch.is_filler:
                self._samples += (batch.size or 0) * step.is_leading
                if batch.weight and batch.numbers is not None:
                    names = ("loss" if step.is_leading else _NO_LOSS, *batch.loss_parts)
                    if self._weighs_samples:
                        self._convert_sums(batch, step.is_summed)
                    entry = step.readings, batch.numbers, names, batch.weight, step.is_summed
                    self._unread.append(entry)
                elif batch.weight:
                    self._sums[_NO_LOSS] = 0.0, 1.0
        if len(self._unread) >= _READ_EVERY:
            self.totals()

    def _convert_sums(self, batch: BatchRecord, is_summed: bool) -> None:
        """Convert loss sums that releases 1 and 2 weighed by samples to this batch's unit."""
        self._weighs_samples, factor = False, batch.weight / (batch.size or batch.weight)
        for name, (total, weight) in self._sums.items():
            if weight == self._samples - (batch.size or 0):
                self._sums[name] = total * factor, 0.0 if is_summed else weight * factor

    def totals(self) -> Totals:
        for readings, numbers, names, weight, is_summed in self._unread:
            for name, value in zip(names, readings.arrived(numbers), strict=True):
                total, total_weight = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = total + value * weight, 0 if is_summed else total_weight + weight
        self._unread.clear()
        sums = dict(self._sums)
        return {"samples": self._samples, "sums": sums, "weighs_samples": self._weighs_samples}

    def results(self, totals: Totals, from_loss: FromLoss) -> dict[str, Any]:
        results: dict[str, Any] = {"samples": totals["samples"], "loss": float("nan")}
        if totals["sums"].keys() == {_NO_LOSS}:
            del results["loss"]
        for name, (total, weight) in totals["sums"].items():
            if name != _NO_LOSS:
                results[name] = total / (weight or 1)
        if "loss" in results:
            for name, function in from_loss.items():
                results[name] = function(results["loss"])
        for name, meter in self.meters.items():
            results.update(_flatten(name, meter.compute() if totals["sums"] else float("nan")))
        self.measured = results
        return results

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        self._samples, self._sums = state["samples"], dict(state["sums"])
        self._weighs_samples = state.get("weighs_samples", True)
        self.load_meter_states(to_device(state["meters"], device))


def _flatten(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(result, Mapping):
        for key, value in result.items():
            yield from _flatten(f"{name}.{key}", value)
    elif isinstance(result, list | tuple):
        yield name, [item.tolist() if hasattr(item, "tolist") else item for item in result]
    else:
        yield name, result.tolist() if hasattr(result, "tolist") else result
