"""Probe whether the loss on a few samples can fall at all. Many sound losses never reach 0."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from hookreg._internal.batch_parts import first_tensor
from hookreg._internal.trees import tensors_in
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.detect.probes.bench import Bench, NotApplicable, change, floats
from hookreg.explain.rerun import run_loss
from hookreg.explain.rows import Rows

RATES = (1e-3, 1e-2, 1e-4)
STEPS = 40  # at each rate
SECONDS = 10
SAMPLES = 8

define_kind(
    "cannot_overfit",
    Topic.CHECK,
    "The loss does not fall even on 8 samples",
    "Check that the output depends on the input, and the loss on the output",
    why="Such a model cannot learn a whole dataset either",
    example="logits = self.head(torch.zeros_like(features))",
)


def overfit(bench: Bench) -> Incident | None:
    if bench.found:
        raise NotApplicable("what was found above comes first")
    task, sample = bench.task, bench.batch.sample
    groups = task.optimizer.param_groups
    parameters = [p for group in groups for p in group["params"] if p.requires_grad]
    if any(p.dtype is torch.float16 for p in parameters):
        raise NotApplicable("Adam cannot train weights in float16")
    bench.set_mode(train=True)
    size = bench.batch.size or 0
    if bench.is_size_known and size > SAMPLES:
        with suppress(Exception):  # the model may need its batch whole
            _loss(bench, few := Rows(bench.batch).take(sample, slice(SAMPLES)))
            sample, size = few, SAMPLES
    first = lowest = _loss(bench, sample)[0].item()
    if not 0.1 < abs(first) < math.inf:
        raise NotApplicable(f"its loss is {first:.2g} already")
    start, deadline = [p.detach().clone() for p in parameters], time.monotonic() + SECONDS
    enough, is_blind = min(0.02 * abs(first), 0.05), True
    for rate in RATES:
        optimizer = torch.optim.Adam(parameters, rate)
        for _ in range(STEPS):
            loss, output = _loss(bench, sample)
            if not loss.isfinite():
                break
            lowest = min(lowest, loss.item())
            is_blind = is_blind and _ignores_input(bench, sample, output, size)
            if first - lowest > enough and not is_blind:
                return None
            if time.monotonic() > deadline:
                raise NotApplicable(
                    f"in {SECONDS} s the loss went from {first:.4g} to {lowest:.4g}"
                )
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = None if gradient is None else gradient.to_dense()
            optimizer.step()
        _load(parameters, start)
    if not is_blind and _is_solved(bench, sample):
        return None
    seen = (
        "The output is the same for all of them. Look for where the input is lost: a layer that "
        "is skipped, a product with zero, or units that are all dead."
        if is_blind
        else "Look for a detach, a clamp or a saturated activation before the loss, and for frozen "
        "layers that should train."
    )
    message = (
        f"the model cannot overfit {size} samples: their loss went from {first:.4g} to no less "
        f"than {lowest:.4g}, in {STEPS} steps of Adam at each of the rates "
        f"{', '.join(f'{rate:g}' for rate in sorted(RATES))}.\n{seen}"
    )
    return Incident("cannot_overfit", message, details={"first": first, "lowest": lowest})


def _loss(bench: Bench, sample: Any) -> tuple[Tensor, Any]:
    """Return the loss and the output of a forward pass with a fixed seed.

    Dropout and noise are then the same each time, so any fall in the loss is learning.
    """
    with torch.enable_grad():
        output, given = bench.forward(sample)
        return run_loss(bench.task, output, given), output


def _ignores_input(bench: Bench, sample: Any, output: Any, size: int) -> bool:
    """Whether samples that differ, and whose targets do, all get the same output."""
    outputs = [x for x in floats(output).values() if x.ndim]
    given = first_tensor(sample), first_tensor(bench.task.batch_target(sample))
    if size < 4 or not outputs or bench.batch.layout != "rows":
        return False
    differ = all(isinstance(x, Tensor) and len(x) == size and (x != x[:1]).any() for x in given)
    return differ and all(
        len(x) == size and not change(x, x[:1].expand_as(x)).any() for x in outputs
    )


def _is_solved(bench: Bench, sample: Any) -> bool:
    """Return whether the model's outputs already fit the targets.

    A trained classifier may be at the lowest loss that smoothed or soft labels allow.
    """
    target = next(iter(tensors_in(bench.task.batch_target(sample))), None)
    scores = [x for x in bench.outputs(sample).values() if x.ndim > 1]
    return target is not None and any(_fits(x, target) for x in scores)


def _fits(scores: Tensor, target: Tensor) -> bool:
    if scores.shape[:-1] == target.shape:
        return bool((scores.argmax(-1) == target).all())
    if scores.shape != target.shape or not target.is_floating_point():
        return False
    spread = (target - target.mean(0)).abs().mean()
    guesses = scores.softmax(-1), scores.sigmoid(), scores
    return any((guess - target).abs().mean() < spread / 2 for guess in guesses)


@torch.no_grad()
def _load(parameters: list[nn.Parameter], values: list[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)
