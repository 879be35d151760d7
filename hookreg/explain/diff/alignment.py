"""Pairing the tensors of two runs' forward passes, however each has split its samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hookreg.explain.diff import sketches
from hookreg.explain.diff.recording import Entry, Pass, Sketch

_MAX_MATCHED = 8192  # samples, whose order is searched for


@dataclass
class Side:
    """One run's tensor in a pair, with the entries that have led up to it."""

    entry: Entry
    sketch: Sketch
    between: Sequence[Entry] = ()  # since the entry of the pair before, which is the first


@dataclass
class Pair:
    """The same tensor in the first run (`a`) and in the second (`b`)."""

    a: Side
    b: Side
    where: str = ""  # the batch and the rank, if there are several


@dataclass
class Alignment:
    """The paired tensors of one update, in the order in which the first run has made them."""

    pairs: list[list[Pair]] = field(default_factory=list)  # for each pass, or for all as one
    is_regrouped: bool = False  # the runs split or order the samples in different ways
    shared: float | None = None  # the share of A's samples that B has too, where that is known


def align(
    a: Sequence[Sequence[Pass]], b: Sequence[Sequence[Pass]], modules: Mapping[str, str]
) -> Alignment:
    """Pair the tensors of two runs, given each run's backward passes by rank.

    `modules` maps the first run's module names to the second's.
    """
    first, second = ([x for rank in side for x in rank] for side in (a, b))
    if not (first and second):
        return Alignment()
    back = {twin: name for name, twin in modules.items()}
    keyed = [_keyed(x, {name: name for name in modules}) for x in first]
    twins = [_keyed(x, back) for x in second]
    keys = [key for key in keyed[0] if key in twins[0]]
    order, shared = _order_of_samples(first, second, keyed, twins, keys)
    splits = [[[x.samples for x in own] for own in side] for side in (a, b)]
    if splits[0] == splits[1] and (order is None or order == sorted(order)):
        places = [_place(n, rank, a) for rank, own in enumerate(a) for n in range(len(own))]
        passes = zip(first, second, keyed, twins, places, strict=True)
        pairs = [list(_pairs([x], [y], [i], [j], where)) for x, y, i, j, where in passes]
        return Alignment(pairs, shared=shared)
    joined = list(_pairs(first, second, keyed, twins, "", order, joins=True))
    return Alignment([joined], is_regrouped=True, shared=shared)


def _place(number: int, rank: int, passes: Sequence[Sequence[Pass]]) -> str:
    parts = [f"batch {number + 1}"] * (len(passes[rank]) > 1) + [f"rank {rank}"] * (len(passes) > 1)
    return ", ".join(parts)


Keyed = dict[Hashable, int]  # the number of an entry in its pass, by what both runs call it


def _keyed(each: Pass, names: Mapping[str, str]) -> Keyed:
    keyed: Keyed = {}
    seen = Counter[Hashable]()
    for number, entry in enumerate(each.entries):
        # What the script calls is matched by its turn, since a wrapper may lie around it.
        name = "" if entry.is_outer or entry.role == "target" else names.get(entry.module)
        if name is not None:
            seen[key := (name, entry.role, entry.place)] += 1
            keyed[*key, seen[key]] = number
    return keyed


def _parts(passes: Sequence[Pass], keyed: Sequence[Keyed], key: Hashable) -> list[Sketch] | None:
    """Return one tensor's `Sketch` from each pass, if all have an equally long row per sample."""
    if any(key not in own for own in keyed):
        return None
    parts = [x.sketches[x.entries[own[key]].sketch] for x, own in zip(passes, keyed, strict=True)]
    has_rows = all(len(x.sums) == y.samples and x.shape for x, y in zip(parts, passes, strict=True))
    return parts if has_rows and len(set(map(_row_length, parts))) == 1 else None


def _row_length(sketch: Sketch) -> int:
    return sketches.elements_of(sketch) // len(sketch.sums)


def _pairs(
    first: Sequence[Pass],
    second: Sequence[Pass],
    keyed: Sequence[Keyed],
    twins: Sequence[Keyed],
    where: str,
    order: Sequence[int] | None = None,
    *,
    joins: bool = False,
) -> Iterator[Pair]:
    last = [0, 0]
    for key in (key for key in keyed[0] if key in twins[0]):
        numbers, passes = (keyed[0][key], twins[0][key]), (first[0], second[0])
        entries = [x.entries[n] for x, n in zip(passes, numbers, strict=True)]
        found = [x.sketches[entry.sketch] for x, entry in zip(passes, entries, strict=True)]
        if joins:
            ours, theirs = _parts(first, keyed, key), _parts(second, twins, key)
            if not (ours and theirs) or _row_length(ours[0]) != _row_length(theirs[0]):
                continue
            if order is None and entries[0].role != "batch":
                continue
            found = [sketches.joined(ours), sketches.joined(theirs, order)]
        spans = (x.entries[start:n] for x, start, n in zip(passes, last, numbers, strict=True))
        a, b = map(Side, entries, found, spans)
        yield Pair(a, b, where)
        last = list(numbers)


def _order_of_samples(
    first: Sequence[Pass],
    second: Sequence[Pass],
    keyed: Sequence[Keyed],
    twins: Sequence[Keyed],
    keys: Sequence[Any],
) -> tuple[list[int] | None, float | None]:
    """Return where each of the first run's samples is in the second, and the share that is there.

    The order is None unless both runs have the very same samples.
    """
    columns: list[list[Any]] = []
    for key in (key for key in keys if key[1] == "batch" and key[-1] == 1):
        ours, theirs = _parts(first, keyed, key), _parts(second, twins, key)
        if ours and theirs and _row_length(ours[0]) == _row_length(theirs[0]):
            columns.append(sketches.sums_of(sketches.joined(ours), sketches.joined(theirs)))
    if not columns or max(map(len, columns[0])) > _MAX_MATCHED:
        return None, None
    rows, others = (np.nan_to_num(np.hstack(side)) for side in zip(*columns, strict=True))
    limit = 0.02 * float(np.median(np.linalg.norm(rows - rows.mean(0), axis=1))) + 1e-12
    if rows.shape == others.shape and (np.linalg.norm(rows - others, axis=1) <= limit).all():
        return list(range(len(rows))), 1.0
    order, taken = [], np.zeros(len(others))
    for row in rows:
        gaps = np.linalg.norm(others - row, axis=1) + taken
        if gaps[nearest := int(gaps.argmin())] <= limit:
            order.append(nearest)
            taken[nearest] = np.inf
    return order if len(order) == len(rows) == len(others) else None, len(order) / len(rows)
