"""The likely reason for a difference, from the settings that were recorded beside the tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from hookreg.core.errors import some
from hookreg.explain.diff import sketches
from hookreg.explain.diff.alignment import Pair, Side
from hookreg.explain.diff.differences import Difference, UpdatePair, differing
from hookreg.explain.diff.names import owner_of
from hookreg.explain.diff.recording import Pass, Recording, Settings, Update
from hookreg.explain.diff.states import KERNEL_SETTINGS

_SHOWN = 4
_REARRANGING = ("contiguous", "flatten", "float", "getitem", "reshape", "view")


def likely_reason(found: Difference, update: UpdatePair, a: Recording, b: Recording) -> str | None:
    """Return the sentence on why a tensor differs, or None if nothing that was recorded says so."""
    unseeded = [x for x in a[0].unseeded if x in b[0].unseeded and _is_random(x, a, b)]
    return next(_Reasons(found, update, unseeded).of_stage(a, b), None)


def _is_random(generator: str, a: Recording, b: Recording) -> bool:
    return " at " in generator or not (a[0].is_seeded and b[0].is_seeded)


def changes(a: Settings | None, b: Settings | None) -> str:
    """Return a phrase such as `eps is 1e-05 in A and 1e-06 in B`, or nothing."""
    pairs = differing(a, b).items()
    return "; ".join([f"{key} is {x} in A and {y} in B" for key, (x, y) in pairs][:_SHOWN])


def split_of(ranks: Sequence[Sequence[Pass]]) -> str:
    """Return how an update's samples are split, as `32 (8 x 2 batches x 2 ranks)`."""
    sizes = [x.samples for rank in ranks for x in rank]
    parts = [" or ".join(map(str, sorted(set(sizes), reverse=True)[:_SHOWN]))]
    parts += [f"{len(ranks[0])} batches"] * (len(ranks[0]) > 1)
    parts += [f"{len(ranks)} ranks"] * (len(ranks) > 1)
    return f"{sum(sizes):,}" + f" ({' x '.join(parts)})" * (len(parts) > 1)


class _Reasons:
    """Yields the reasons that the evidence shows for one difference, the likeliest first."""

    def __init__(self, found: Difference, update: UpdatePair, unseeded: list[str]) -> None:
        self.found, self.update, self.unseeded = found, update, unseeded
        self.sides = {"A": update.a, "B": update.b}

    def of_stage(self, a: Recording, b: Recording) -> Iterator[str]:
        found = self.found
        if found.stage == "weights":
            yield from self._weights(a, b)
        elif found.stage in ("batch", "target"):
            yield from self._data()
        elif found.pair is not None:
            yield from self._module(found.pair)
        elif found.stage in ("loss", "gradient"):
            yield from self._loss() if found.stage == "loss" else self._gradient()
        elif found.stage == "update":
            yield from self._optimizer()
        else:
            yield from self._settings(*map(owner_of, found.names))

    def _settings(self, name: str, twin: str) -> Iterator[str]:
        if text := changes(self.update.a.modules.get(name), self.update.b.modules.get(twin)):
            yield f"{text}."

    def _not_seeded(self) -> Iterator[str]:
        if self.unseeded:
            yield f"the script draws from {some(self.unseeded)}, and never seeds that."

    def _weights(self, a: Recording, b: Recording) -> Iterator[str]:
        found, number = self.found, self.update.a.number
        if found.a is None or found.b is None:
            yield f"only {'B' if found.a is None else 'A'} has this parameter."
            return
        loads = [x.events.get("loads of a state dict") for x in self.sides.values()]
        if loads[0] != loads[1]:
            yield "A has loaded {} state dicts, and B {}. Has one resumed a run?".format(*loads)
        if number > max(x[0].updates[0].number for x in (a, b)):
            yield "code outside the optimizer's step has changed it since the update before."
        if number > 1:
            yield "the runs have come apart before the close look."
        if found.a.shape != found.b.shape:
            yield from self._settings(*map(owner_of, found.names))
        if any(x.stage == "weights" and x.is_real for x in self.update.differences[1:]):
            yield from self._not_seeded()
        seeds = [x[0].environment.get("torch's seed") for x in (a, b)]
        if seeds[0] != seeds[1]:
            yield "torch's seed is {} in A and {} in B.".format(*seeds)
        ours, theirs = sketches.rms_of(found.a), sketches.rms_of(found.b)
        margin = 3 / math.sqrt(sketches.elements_of(found.a))
        gap = sketches.gap(found.a, found.b)
        rescaled_gap = sketches.gap(found.a, found.b, theirs / (ours or 1))
        if not math.isclose(ours, theirs, rel_tol=margin) or rescaled_gap < 0.01 * gap:
            yield f"it is initialised or loaded at another scale: {ours:.4g} against {theirs:.4g}."
        if found.distance > 1:
            yield (
                "it has other random values of the same scale. Look for another order of building "
                "the layers, or an earlier draw. To see past this, load the same weights in both."
            )

    def _data(self) -> Iterator[str]:
        update, shared = self.update, self.update.alignment.shared
        splits = [split_of(x) for x in update.passes]
        for name, side in self.sides.items():
            if skipped := side.events.get("updates that a scaler has skipped"):
                yield f"the scaler of {name} has skipped {skipped} batches. Lower its init_scale."
        for name, ranks in zip("AB", update.passes, strict=True):
            firsts = [own[0].sketches[0].checksum for own in ranks if own and own[0].sketches]
            if len(set(firsts)) < len(firsts):
                yield f"the ranks of {name} read the same samples. Give each its share."
        if len({x.partition(" ")[0] for x in splits}) > 1:
            yield "an update has {} samples in A and {} in B.".format(*splits)
        yield from self._not_seeded()
        found = self.found
        if found.stage == "batch" and found.a and found.b:
            sizes = [sketches.rms_of(x) for x in (found.a, found.b)]
            if shared is not None and 0 < shared < 1:
                yield f"B has only {shared:.0%} of A's samples, value for value."
            if found.distance < 0.5 or not math.isclose(*sizes, rel_tol=0.3):
                yield "the samples are prepared in another way."
            yield "the runs read other samples, or augment them with other random numbers."

    def _module(self, pair: Pair) -> Iterator[str]:
        a, b = pair.a, pair.b
        if a.entry.role == "output":
            yield from self._settings(a.entry.module, b.entry.module)
        own = [_unpaired(side, update) for side, update in ((a, self.update.a), (b, self.update.b))]
        has_inner_calls = all(_has_inner_calls(ranks[0][0]) for ranks in self.update.passes)
        if own[0] != own[1] and has_inner_calls:
            yield "just before it, A runs {} and B runs {}.".format(
                *(some(x) or "no module" for x in own)
            )
        yield from self._draws(a, b)
        kind = str(self.update.a.modules.get(a.entry.module, {}).get("class"))
        if self.update.alignment.is_regrouped and "BatchNorm" in kind and a.entry.role == "output":
            splits = map(split_of, self.update.passes)
            yield "BatchNorm's statistics depend on the split: {} against {}.".format(*splits)
        names = self.update.names.modules
        scope = a.entry.module if a.entry.role == "output" else owner_of(a.entry.module)
        # A compiled model's layers are not recorded, and a module may read its parent's settings.
        inner = [] if has_inner_calls else [x for x in names if x.startswith(f"{scope}.")]
        for name in (*inner, *(x for x in reversed(names) if f"{scope}.".startswith(f"{x}."))):
            for text in self._settings(name, names[name]):
                yield f"in {name}, {text}"
        given = [
            {x.place.removesuffix(" 0") for x in ranks[0][0].entries if x.role == "batch"}
            for ranks in self.update.passes
        ]
        if given[0] < given[1] or given[1] < given[0]:
            side, extra = "AB"[len(given[1]) > len(given[0])], sorted(given[0] ^ given[1])
            yield f"only {side}'s model is given the argument {some(extra)}."
        if a.sketch.dtype != b.sketch.dtype:
            yield f"it is {a.sketch.dtype} in A and {b.sketch.dtype} in B."
        if a.between and not a.between[-1].is_outer and a.between[-1].role == "output":
            yield f"the code that runs after {a.between[-1].module}, whose output agrees."

    def _draws(self, a: Side, b: Side) -> Iterator[str]:
        draws = [bool(x.between) and x.between[0].random != x.entry.random for x in (a, b)]
        if draws[0] != draws[1]:
            yield f"only {'A' if draws[0] else 'B'} draws random numbers here, as dropout does."
        if all(draws) and self.update.alignment.is_regrouped:
            yield (
                "it draws random numbers, which fall on other samples when a batch is split or "
                "ordered otherwise. To see past this, set the dropout to 0 in both."
            )
        if all(draws) and a.between[0].random != b.between[0].random:
            yield from self._not_seeded()
            yield "it draws random numbers, and torch's generator is in another state by then."

    def _loss(self) -> Iterator[str]:
        first, second = (ranks[0][0].operations for ranks in self.update.passes)
        is_regrouped = self.update.alignment.is_regrouped
        splits = " against ".join(map(split_of, self.update.passes))
        for ours, theirs in zip(first, second, strict=False):
            if ours.name != theirs.name or (
                is_regrouped and ours.name in ("div", "truediv", "mul")
            ):
                break
            if text := changes(ours.settings, theirs.settings):
                yield f"in {ours.name} at {theirs.line.partition(': ')[0]}, {text}."
        if (scale := self.update.scale) is not None and is_regrouped:
            yield (
                f"B's loss and gradients are {scale:.6g} times A's, and the samples are split "
                f"{splits}. Look at what each batch's loss is divided by."
            )
        steps = [_steps(ranks[0][0]) for ranks in self.update.passes]
        if is_regrouped and {*steps[0]} ^ {*steps[1]} <= {"div", "truediv", "mul"}:
            yield (
                f"the samples are split {splits}, and do not weigh the same in both. A mean of the "
                "batches' means differs from the whole mean if their counts of targets differ."
            )
        if all(steps) and steps[0] != steps[1]:
            yield "A computes it with {}, and B with {}.".format(*(some(x, 8) for x in steps))
        if scale is not None:
            yield f"B's loss and gradients are {scale:.6g} times A's."

    def _gradient(self) -> Iterator[str]:
        update, names = self.update, self.found.names
        states = update.a.parameters[names[0]], update.b.parameters[names[1]]
        for name, state in zip("AB", states, strict=True):
            if state.gradient is None:
                yield f"it gets no gradient in {name}: it is frozen, unused or behind a detach."
        events = [
            _without(x.events, "loss scaling", "loads of a state dict", "precision")
            for x in self.sides.values()
        ]
        if text := changes(*events):
            yield f"{text}."
        for name, ranks in zip("AB", update.by_rank, strict=True):
            if len({x.gradients for x in ranks}) > 1:
                yield f"the ranks of {name} have different gradients, so they do not average them."
        if update.scale is not None:
            yield f"all of B's gradients are {update.scale:.6g} times A's, while the loss agrees."
        yield "the forward pass agrees, so look for a detach, a hook or a custom backward."

    def _optimizer(self) -> Iterator[str]:
        names = self.found.names
        groups = self.update.a.parameters[names[0]].group, self.update.b.parameters[names[1]].group
        if None in groups and any(groups):
            yield f"no optimizer of {'A' if groups[0] is None else 'B'} holds this parameter."
        if text := changes(*(_without(x or {}, *KERNEL_SETTINGS) for x in groups)):
            yield f"the optimizer's {text}."
        yield "the gradients and the settings agree, so look at the optimizer's state or its code."


def _has_inner_calls(each: Pass) -> bool:
    """Return whether the calls inside a pass's model were recorded."""
    return any(not x.is_outer and x.module for x in each.entries)


def _without(settings: Mapping[str, object], *keys: str) -> Settings:
    return {key: x for key, x in settings.items() if key not in keys}  # type: ignore[misc]


def _unpaired(side: Side, update: Update) -> list[str]:
    """Return the classes of the modules that a run has called since the last compared tensor."""
    names = (x.module for x in side.between[1:] if x.role == "output")
    return [str(update.modules.get(name, {}).get("class")) for name in names]


def _steps(each: Pass) -> list[str]:
    """Return the names of the functions that make a pass's loss."""
    is_models = any(x.is_outer and x.place.startswith("scalar") for x in each.entries)
    names = [x.name for x in each.operations if x.name not in _REARRANGING]
    return ["the model's own loss"] * is_models + names
