"""Finds a large share of a run's time that goes to a known waste."""

from __future__ import annotations

import re

from hookreg._internal.lines import code_at
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.timeline import DATA, EVALUATION, OTHER, WORKERS, Timeline
from hookreg.detect.detector import finding
from hookreg.explain.memory.footprint import duration_text

KIND = "wasted_time"
_SHARE, _LEAST_SECONDS, _LEAST_SAMPLES = 0.3, 1.0, 8
_CLEARING = re.compile(r"\b(gc\.collect|empty_cache)\(")
_FOR_CLEARING = "Remove it. A tensor is freed with its last reference, and torch reuses the memory."

define_kind(
    KIND,
    Topic.SPEED,
    "Much of the time goes to forced garbage collections, or to workers that start in each epoch",
    "Remove the line that it names, or set `persistent_workers=True`",
    why="The run takes longer, and gains nothing",
    example="optimizer.step()\ngc.collect()",
)


def find_waste(timeline: Timeline, epochs: int) -> Incident | None:
    """Return an incident if a waste with a known fix has taken much of the time so far."""
    steps, seconds = timeline.after_warm_up()
    least = max(_LEAST_SECONDS, _SHARE * (total := sum(seconds.values())))
    for section in (x for x in (OTHER, "forward", EVALUATION) if seconds.get(x, 0) >= least):
        for line, share, samples, _ in timeline.sampler.costly_lines(section):
            call = _CLEARING.search(code_at(line).partition("#")[0])
            spent = share * seconds[section]
            if call and spent >= least and samples >= _LEAST_SAMPLES:
                each = duration_text(spent / steps)
                what = f"{spent / total:.0%} of the time goes to {call[1]}: {each} a step."
                return finding(KIND, what, line, _FOR_CLEARING)
    # Where every batch is slow, so is the first, however old the workers are.
    if (spent := seconds.get(WORKERS, 0)) >= max(least, 2 * seconds.get(DATA, 0)) and epochs >= 2:
        lines = timeline.sampler.costly_lines(WORKERS)
        what = (
            f"{spent / total:.0%} of the time goes to starting the loader's workers for each pass, "
            "and to waiting for their first batch."
        )
        fix = "Give the DataLoader persistent_workers=True, and make it only once."
        return finding(KIND, what, lines[0].line if lines else None, fix)
    return None
