"""The verdict on ranks that keep each other waiting in every step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean, median

from hookreg.core.incident import Incident
from hookreg.explain.ranks.records import Facts, Step, replicas

KIND = "straggler"
WARM_UP, MIN_STEPS = 8, 32
MIN_SECONDS = 0.02  # that a slow rank adds to a step
WAITING = 0.2  # the share of their work that ranks with uneven batches must lose


def find_bad_pace(facts: Mapping[int, Facts]) -> Incident | None:
    """Return the fault of one replica that is slow, or of batches of very different sizes."""
    for group in replicas(facts):
        steps = list(zip(*(x.steps[WARM_UP:] for x in group.values()), strict=False))
        is_enough = len(steps) >= MIN_STEPS and len({x.steps_from for x in group.values()}) == 1
        if is_enough and (found := find_slow_rank(list(group), steps) or _uneven(steps)):
            return found
    return None


def find_slow_rank(ranks: Sequence[int], steps: Sequence[Sequence[Step]]) -> Incident | None:
    """Return the fault of a rank that is slow in nearly all steps. Each has a part by each rank."""
    times = [median(step[n].seconds for step in steps) for n in range(len(ranks))]
    slowest = times.index(max(times))
    usual = median(x for n, x in enumerate(times) if n != slowest)
    own = [step[slowest] for step in steps]
    if fmean(x.seconds > max(1.5 * usual, usual + MIN_SECONDS) for x in own) < 0.9:
        return None
    others = [x for step in steps for n, x in enumerate(step) if n != slowest]
    data, usual_data = (median(x.data_seconds for x in parts) for parts in (own, others))
    size, usual_size = (median(x.elements for x in parts) for parts in (own, others))
    cause = (
        "Its loader is no slower. Look for longer samples, code that only this rank runs, or a "
        "busy or throttled device."
    )
    if data - usual_data > (times[slowest] - usual) / 2:
        cause = f"It waits {1000 * data:.0f} ms for its loader."
    elif size > 1.25 * usual_size:
        cause = "Its batches are larger than the others'."
    what = (
        f"rank {ranks[slowest]} keeps the others waiting: its own part of a step takes "
        f"{1000 * times[slowest]:.0f} ms, and theirs {1000 * usual:.0f} ms.\n{cause}"
    )
    details = {"seconds": times[slowest], "others_seconds": usual}
    return Incident(KIND, what, rank=ranks[slowest], details=details)


def _uneven(steps: list[tuple[Step, ...]]) -> Incident | None:
    largest = [max(step, key=lambda x: x.elements) for step in steps]
    parts = [x for step in steps for x in step]
    by_size = 1 - fmean(x.elements for x in parts) / (fmean(x.elements for x in largest) or 1)
    by_time = 1 - fmean(x.seconds for x in parts) / (fmean(x.seconds for x in largest) or 1)
    if by_size < WAITING or by_time < WAITING / 2:
        return None
    what = (
        f"the ranks wait for each other, because their batches differ in size: on average a rank's "
        f"input is {by_size:.0%} smaller than its step's largest, and takes {by_time:.0%} less "
        "time.\nGive the ranks batches of like length in each step, as by sorting into buckets."
    )
    return Incident(KIND, what)
