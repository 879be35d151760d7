"""The summary's lines on where the time and the memory go."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from hookreg._internal.lines import quoted, short
from hookreg.core.line_sampler import OWN_WORK, CostlyLine
from hookreg.core.task import Task
from hookreg.core.timeline import DATA, OTHER, Timeline
from hookreg.explain.memory.footprint import (
    duration_text,
    growth_text,
    parts_of,
    peak_of,
    size_text,
)
from hookreg.runs.folder.summary import Line

_USUAL = (DATA, "forward", "backward", "optimizer")
_LARGE, _NOTED, _LEAST_SAMPLES = 0.2, 0.02, 5


def time_lines(timeline: Timeline) -> Iterator[Line]:
    """Yield the line with each section's share, and one for each costly line outside the model."""
    steps, seconds = timeline.after_warm_up()
    if not steps or (total := sum(seconds.values())) <= 0:
        return
    further = sorted(seconds.keys() - {*_USUAL, OTHER}, key=lambda x: -seconds[x])
    shares = {x: seconds.get(x, 0.0) / total for x in (*_USUAL, *further, OTHER)}
    found = ((name, x) for name in shares for x in timeline.sampler.costly_lines(name))
    costs = [(name, x._replace(share=x.share * shares[name])) for name, x in found]
    costs = [(name, x) for name, x in costs if x.share >= _NOTED and x.samples >= _LEAST_SAMPLES]
    # That the backward pass takes its time at the line that calls it is no news.
    large = [(name, x) for name, x in costs if x.share >= _LARGE and not _is_call_of(name, x.line)]
    places = {name: f" ({Path(x.line).name})" for name, x in reversed(large)}
    shown = (x for x, share in shares.items() if share >= 0.005 or x in _USUAL[1:])
    parts = ", ".join(f"{x} {shares[x]:.0%}{places.get(x, '')}" for x in shown)
    yield {
        "topic": "Time",
        "text": f"{duration_text(total / steps)} a step: {parts}",
        "seconds": total / steps,
        "shares": shares,
        "lines": [{"section": name, "line": _described(x), "share": x.share} for name, x in costs],
    }
    lines = sorted((x for _, x in large if x.line != OWN_WORK), key=lambda x: -x.share)
    for cost in lines[:2]:
        yield {"topic": "Time", "text": f"{cost.share:.0%} at {_described(cost)}"}


def _described(cost: CostlyLine) -> str:
    caller = f", called at {quoted(cost.caller):.100}" if cost.caller else ""
    return f"{quoted(cost.line) or cost.line:.140}{caller}"


def _is_call_of(section: str, line: str) -> bool:
    return {"backward": "backward(", "optimizer": "step("}.get(section, "\n") in quoted(line)


def memory_lines(task: Task) -> Iterator[Line]:
    """Yield the line with the peak and its parts, and one for each memory that grows."""
    (peak, where), parts = peak_of(task), parts_of(task)
    text = ", ".join(f"{name} {size_text(size)}" for name, size in parts.items())
    text = f"peak {size_text(peak)} {where}: {text}"
    yield {"topic": "Memory", "text": text, "peak": peak} | parts
    for growth in task.run_state.script.memory.growth:
        keeper = f"; kept by {growth.keeper}{short(growth.line)}" if growth.keeper else ""
        yield {"topic": "Memory", "text": growth_text(growth) + keeper}
