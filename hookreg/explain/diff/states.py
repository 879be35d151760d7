"""Judging the weights and the buffers of two runs, before and after an update."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hookreg.explain.diff import sketches, tolerance
from hookreg.explain.diff.differences import Difference, UpdatePair, differing, largest_by_module
from hookreg.explain.diff.recording import Settings
from hookreg.explain.diff.sketches import combined, distance, is_same, rms_of
from hookreg.explain.diff.tolerance import LARGE, Noise, coarsest

# An optimizer's settings that choose a kernel, and not a result.
KERNEL_SETTINGS = frozenset({"foreach", "fused", "capturable", "differentiable"})
# How far an update may move when its gradient differs by rounding. An adaptive optimizer turns the
# rounding in a tiny element into a whole step, and one such as Muon computes in half precision.
_UPDATE_NOISE, _OTHER_UPDATE_NOISE = {"SGD": 1e-3, "Adam": 0.05, "AdamW": 0.05}, 0.5


class StateJudge:
    """Compares what one update begins and ends with, and adds rounding to the noise."""

    def __init__(self, pair: UpdatePair, noise: Noise, *, is_first: bool, is_last: bool) -> None:
        self.pair, self.noise, self.is_first, self.is_last = pair, noise, is_first, is_last

    def of_weights(self) -> Iterator[Difference]:
        noise, number = self.noise, self.pair.a.number
        for side, extra in enumerate(self.pair.names.unmatched()):
            for name, state in (x for x in extra.items() if x[1].gradient):
                ours, theirs = (None, state.before) if side else (state.before, None)
                yield Difference("weights", (name, name), ours, theirs, math.inf, 0)
        known = max(noise.weights, noise.forward)
        typical = rms_of(*(x.before for x, _ in self.pair.parameters.values()))
        for names, (a, b) in (self.pair.parameters | self.pair.buffers).items():
            is_judged = noise.judged.get(names[0]) == (a.before.checksum, b.before.checksum)
            if a.after is not None and b.after is not None:
                noise.judged[names[0]] = a.after.checksum, b.after.checksum
            if is_judged or (is_same(a.before, b.before) and a.before.shape == b.before.shape):
                continue
            precision = coarsest([a.before.dtype, b.before.dtype])
            allowed = 2 * tolerance.of_storing(precision)
            found = distance(a.before, b.before, 0 if number == 1 else typical)
            if a.before.shape != b.before.shape:
                if names in self.pair.buffers:  # such as a mask for the longest sequence
                    continue
                found = math.inf
            if self.is_first and number > 1:  # rounding has had time to grow
                allowed = max(min(number * 1e-3, 0.05), allowed)
            elif not self.is_first:  # code has changed it since the update before
                allowed += tolerance.GROWTH * known
            if found <= allowed and names in self.pair.parameters:
                noise.weights = max(noise.weights, found)
            if self.is_first or found > allowed:
                yield Difference(
                    "weights", names, a.before, b.before, found, allowed, precision=precision
                )

    def of_updates(self, is_noisy: bool) -> Iterator[Difference]:
        typical = rms_of(*(x.before for x, _ in self.pair.parameters.values()))
        for names, (a, b) in self.pair.parameters.items():
            if a.after is None or b.after is None or is_same(a.after, b.after):
                continue
            if not sketches.are_comparable(a.before, b.before):
                continue
            self.noise.weights = max(self.noise.weights, distance(a.after, b.after, typical))
            moves = (
                combined(a.before, (1, a.after), (-1, a.before)),
                combined(b.before, (1, b.after), (-1, b.before)),
            )
            size, longest = distance(*moves), max(x.norm for x in moves) or 1.0
            precision = coarsest([a.after.dtype, b.after.dtype])
            stored = 2 * tolerance.of_storing(precision) * a.after.norm / longest
            allowed = stored + (self._noisy_allowance(names) if is_noisy else 2e-4)
            found = Difference(
                "update",
                names,
                *moves,
                size,
                allowed,
                (self.pair.a.line, self.pair.b.line),
                precision=precision,
            )
            # A setting such as Adam's betas acts only from the second update on.
            shows = size > (0 if self.is_last and not is_noisy else stored)
            is_held_alike = (a.group is None) == (b.group is None)
            found.is_certain = not is_held_alike or (
                shows and _differ_in_result(a.group, b.group, is_noisy)
            )
            yield found

    def _noisy_allowance(self, names: tuple[str, str]) -> float:
        """Return the allowance for an update, once the gradients have differed by rounding."""
        (a, b), worst = self.pair.parameters[names], self.noise.gradients
        if a.gradient is not None and b.gradient is not None:
            worst[names[0]] = max(distance(a.gradient, b.gradient), worst.get(names[0], 0.0))
        if len(a.before.shape) < 2 or names[0] not in worst:  # a part of a bias may be all rounding
            return math.inf
        kinds = (str((x.group or {}).get("class")) for x in (a, b))
        # At worst the small elements of the gradient all change their signs.
        flipped = 4 * math.sqrt(worst[names[0]])
        return max(_UPDATE_NOISE.get(x, _OTHER_UPDATE_NOISE) for x in kinds) + flipped

    def of_buffers(self) -> Iterator[Difference]:
        sizes = {key: rms_of(x.after) for key, (x, _) in self.pair.buffers.items() if x.after}
        floats = {
            key: x for key, x in sizes.items() if "float" in self.pair.buffers[key][0].before.dtype
        }
        floors = largest_by_module(floats)
        for names, (a, b) in self.pair.buffers.items():
            if a.after is None or b.after is None or is_same(a.after, b.after):
                continue
            if a.after.shape == b.after.shape:
                size = distance(a.after, b.after, LARGE * floors.get(names, 0))
                allowed = self.noise.for_output() if names in floats else 0
                yield Difference(
                    "buffer", names, a.after, b.after, size, allowed, precision=self.noise.precision
                )


def _differ_in_result(a: Settings | None, b: Settings | None, is_noisy: bool) -> bool:
    """Return whether two optimizers' settings differ by more than a float32's rounding.

    A switch may have no effect, so it does not count for an update that would differ without it.
    """
    pairs = (x for key, x in differing(a, b).items() if key not in KERNEL_SETTINGS | {"class"})
    return any(
        not (is_noisy and isinstance(x, bool))
        and not (isinstance(x, float) and isinstance(y, float) and math.isclose(x, y, rel_tol=1e-6))
        for x, y in pairs
    )
