"""The text of the verdict on two runs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hookreg.core.errors import some
from hookreg.explain.diff import sketches
from hookreg.explain.diff.differences import Difference, UpdatePair, differing
from hookreg.explain.diff.judging import compare
from hookreg.explain.diff.reasons import likely_reason, split_of
from hookreg.explain.diff.recording import Recording, Sketch

_MAX_SETTINGS = 12
_COARSE = 0.5  # an allowance
_SUBJECTS = {
    "weights": "the weights in {}",
    "batch": "the batch that {} is given",
    "input": "the input of {}",
    "output": "the output of {}",
    "target": "the targets of the loss",
    "loss": "the loss",
    "gradient": "the gradient of {}",
    "update": "the update of {}",
    "buffer": "the buffer {}",
}


class Verdict(NamedTuple):
    """The result of a comparison."""

    word: str  # identical, rounding or different
    lines: list[str]


def verdict_on(a: Recording, b: Recording) -> Verdict:
    """Compare two recordings, and return what to tell the user."""
    updates = compare(a, b)
    found = [(update, x) for update in updates for x in update.differences]
    first, last = updates[0].a.number, updates[-1].a.number
    span = f"update {first}" if first == last else f"updates {first} to {last}"
    if real := next((pair for pair in found if pair[1].is_real), None):
        update, difference = real
        word, lines = "different", [f"first in {_subject(*real)}.", *_details(difference)]
        earlier = (
            "differs only by rounding" if found[0][1] is not difference else "has the same bits"
        )
        lines += [f"All that was compared before it {earlier}."] * (
            difference.stage != "weights" or update is not updates[0]
        )
        if reason := likely_reason(difference, update, a, b):
            lines.append(f"Likely reason: {reason}")
    elif found:
        word, lines = "rounding", [f"the runs agree in {span}, as far as their precision allows."]
        lines += [f"The bits first differ in {_subject(*found[0])}.", *_details(found[0][1])]
    else:
        word, lines = "identical", [f"the runs agree bit for bit in {span}."]
    return Verdict(word, [*lines, *_notes(updates, a, b), *_settings(updates, a, b)])


def _subject(update: UpdatePair, found: Difference) -> str:
    name, twin = found.names
    kind = update.a.modules.get(name, {}).get("class")
    extras = [str(kind)] * bool(kind and found.pair) + [f"{twin} in B"] * (twin != name)
    subject = _SUBJECTS[found.stage].format(name + f" ({'; '.join(extras)})" * bool(extras))
    if found.stage == "weights" and update.a.number == 1:
        return subject.replace("the weights in", "the initial weights,")
    where = found.pair.where if found.pair else ""
    time = "before" if found.stage == "weights" else "in"
    return f"{subject}, {time} update {update.a.number}" + f" ({where})" * bool(where)


def _details(found: Difference) -> Iterator[str]:
    for side, value, line in zip("AB", _values(found.a, found.b), found.lines, strict=True):
        yield f"{side}: {value}" + f", at {line}" * bool(line)
    if math.isfinite(found.distance):
        size = f"They are {found.distance:.2g} of their size apart."
        if found.precision != "exact" and math.isfinite(found.allowed) and not found.is_certain:
            size += f" Rounding in {found.precision} explains up to {found.allowed:.1g}."
        yield size


def _values(a: Sketch | None, b: Sketch | None) -> list[str]:
    """Return a phrase on each tensor that shows the difference: an element, or else the whole."""
    if a is None or b is None or a.shape != b.shape:
        return ["none" if x is None else f"{x.dtype} {x.shape}" for x in (a, b)]
    if a.nonfinite != b.nonfinite and a.shape:
        return [f"{x.nonfinite:,} elements that are not finite" for x in (a, b)]
    if (place := _furthest(a.values, b.values)) is not None:
        flat = place * sketches.stride_of(elements := sketches.elements_of(a)) % elements
        at = f" in element {list(map(int, np.unravel_index(flat, a.shape)))}" if a.shape else ""
        return [text + at for text in _apart(a.values[place], b.values[place])]
    if (place := _furthest(a.by_sample, b.by_sample)) is not None:
        texts = _apart(a.by_sample[place], b.by_sample[place])
        return [f"{text} in the middle of sample {place}" for text in texts]
    return [f"a root mean square of {x}" for x in _apart(sketches.rms_of(a), sketches.rms_of(b))]


def _furthest(a: list[float], b: list[float]) -> int | None:
    """Return the place where two lists differ most, or None if they are equal."""
    gaps = np.nan_to_num([abs(x - y) for x, y in zip(a, b, strict=False)])
    return int(gaps.argmax()) if gaps.any() else None


def _apart(a: float, b: float) -> list[str]:
    """Return two numbers with enough digits to tell them apart."""
    share = abs(a - b) / (max(abs(a), abs(b)) or 1)
    digits = min(max(2 - math.floor(math.log10(share)), 4), 12) if 0 < share < math.inf else 4
    return [f"{x:.{digits}g}" for x in (a, b)]


def _notes(updates: list[UpdatePair], a: Recording, b: Recording) -> Iterator[str]:
    """Yield what the comparison has left out, or has made equal by itself."""
    if a[0].is_seeded and (unseeded := [x for x in a[0].unseeded if " at " not in x]):
        yield (
            f"A never seeds {some(unseeded)}, so hookreg has. With --no-seed you see what that "
            "changes."
        )
    earlier = enumerate(zip(a[0].earlier, b[0].earlier, strict=False), 1)
    if first := next((number for number, (x, y) in earlier if x != y), None):
        yield f"The weights' bits differ from update {first} on. To see why, use --from {first}."
    gradients = (x for x in updates[0].differences if x.stage == "gradient")
    if any(x.allowed > _COARSE and not x.is_real for x in gradients):
        yield "Rounding moves these gradients so far that only a gross change in them would show."
    counts = [len(side[0].updates) for side in (a, b)]
    if counts[0] != counts[1]:
        yield "Updates that were recorded: {} of A, and {} of B.".format(*counts)
    if updates[0].harmless:
        subject = _subject(updates[0], updates[0].harmless[0])
        yield f"There is a large difference in {subject}, which changes no gradient."
    if not any(pairs for x in updates for pairs in x.alignment.pairs):
        yield "No tensor of the forward passes could be paired, so those were not compared."
    if any(x.is_cut for update in updates for side in update.by_rank for x in side):
        yield "Some tensors had no room in the recordings, and were not compared."
    for side, extra in zip("AB", updates[0].names.unmatched(), strict=True):
        if extra:
            yield f"Only {side} has {some(extra, 3)}."


def _settings(updates: list[UpdatePair], a: Recording, b: Recording) -> list[str]:
    update = updates[-1]
    rows = differing(a[0].environment, b[0].environment)
    rows |= differing(update.a.events, update.b.events)
    splits = tuple(map(split_of, update.passes))
    if len(set(splits)) > 1 and any(update.alignment.pairs):  # or the samples were not found
        rows["samples in an update"] = splits[0], splits[1]
    elif update.alignment.is_regrouped and any(update.alignment.pairs):
        rows["the order of an update's samples"] = "one", "another"
    # Many layers have one change in common, and the first stands for them.
    seen = set()
    parts = [
        (name, update.a.modules.get(name), update.b.modules.get(twin))
        for name in update.a.modules
        if (twin := update.names.modules.get(name))
    ]
    parts += [("optimizer", x.group, y.group) for x, y in update.parameters.values()]
    for name, ours, theirs in parts:
        for key, values in differing(ours, theirs).items():
            if (key, values) not in seen:
                seen.add((key, values))
                rows.setdefault(f"{name}.{key}", values)
    lines = [f"  {key}: {x} in A, {y} in B" for key, (x, y) in rows.items()]
    more = [f"  and {len(lines) - _MAX_SETTINGS} more"] * (len(lines) > _MAX_SETTINGS)
    return ["Settings and versions that differ:", *lines[:_MAX_SETTINGS], *more] if lines else []
