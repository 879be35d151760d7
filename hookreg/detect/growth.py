"""Detect a step time or memory use that keeps growing, and the line that keeps what grows."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from hookreg._internal.lines import at
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.memory import Growth
from hookreg.core.task import Task
from hookreg.explain.memory.census import PROCESS, WORKERS, Census, room_left
from hookreg.explain.memory.footprint import growth_text, size_text
from hookreg.explain.memory.holders import files_of
from hookreg.explain.memory.keepers import keeper_of, storing_line
from hookreg.explain.memory.sizes import Size

CENSUSES = 6  # in a row, through which something must have grown
_LEAST_BYTES, _LEAST_TOLD = 64 << 20, 16 << 20
_LEAST_SECONDS = 0.005
_LEAST_STEPS = 100  # in which a small cache fills

define_kind(
    "growth",
    Topic.SPEED,
    "Memory or the time of a step keeps growing",
    "Detach or limit what the line that it names keeps",
    why="The run slows down, or dies of memory late",
    example="self.history.append(loss)",
)


class Trend:
    """Finds what has grown over several measurements of memory. `is_last` ends the series."""

    def __init__(self, task: Task, censuses: Sequence[Census], *, is_last: bool) -> None:
        self._task, self._censuses = task, censuses
        self._first, self._last = first, last = censuses[0], censuses[-1]
        self._is_long = is_last or last.iteration >= _LEAST_STEPS
        self._span = f"from iteration {first.iteration} to {last.iteration}"
        self._growing = {
            name: size
            for name, size in last.sizes.items()
            if self._is_rising([x.sizes[name].count if name in x.sizes else 0 for x in censuses])
            and name in first.sizes
        }

    def _is_rising(self, values: Sequence[float]) -> bool:
        return _is_steady([x.iteration for x in self._censuses], values)

    def _rises(self) -> Iterator[tuple[str, int, list[str]]]:
        """Yield each memory that has risen steadily, by how much, and what has grown to match."""
        for where, now in self._last.memory.items():
            values = [x.memory.get(where, 0) for x in self._censuses]
            is_same = where != WORKERS or self._first.workers == self._last.workers
            # The process may be filling memory that it has freed before.
            if where == PROCESS and self._task.device.type == "cpu" and not self._is_rising(values):
                values = [
                    sum(x.sizes[name].bytes for name in self._growing) for x in self._censuses
                ]
                now = values[-1]
            if is_same and (rise := now - values[0]) >= _LEAST_TOLD and self._is_rising(values):
                added = {n: x.bytes - self._first.sizes[n].bytes for n, x in self._growing.items()}
                graphs = [name for name, size in self._growing.items() if size.has_graph]
                largest = sorted(added, key=lambda name: -added[name])
                suspects = [x for x in largest if x in graphs or added[x] > rise / 10]
                yield where, rise, [] if where == WORKERS else self._keepers(suspects)

    def _line_of(self, name: str) -> str | None:
        """Return the line of code that adds to a growing variable, if the source shows one."""
        return keeper_of(name, self._growing[name].origin).line

    def _keepers(self, names: list[str]) -> list[str]:
        """Return those of the growing variables that the source appends to, if there are any.

        A graph that any other variable holds is only reached through those.
        """
        kept = [name for name in names if self._line_of(name)]
        return kept or [name for name in names if "." in name or not self._growing[name].has_graph]

    def growths(self) -> list[Growth]:
        return [self._growth(*rise) for rise in self._rises()]

    def _growth(self, where: str, rise: int, suspects: list[str]) -> Growth:
        rate = rise / (self._last.iteration - self._first.iteration)
        name, room = next(iter(suspects), None), room_left(self._task, where)
        line = None if name is None else self._line_of(name)
        if name is not None and not self._is_kept(name):  # it has an end in sight
            room = None
        if where == WORKERS and (stored := _storing_line_of_dataset(self._task)):
            name, line, room = "the dataset", stored[0], None if stored[1] else room
        return Growth(where, rate, name, line, room and room / rate, self._last.seconds)

    def incident(self) -> Incident | None:
        """Return the incident for growth that has no end in sight."""
        for where, rise, suspects in self._rises():
            growth = self._growth(where, rise, suspects)
            if rise >= _LEAST_BYTES and self._is_endless(growth, suspects):
                headline = f"{growth_text(growth)}. It has grown by {size_text(rise)} {self._span}."
                return self._incident(headline, suspects, growth.line)
        first, last = self._first, self._last
        is_slower = last.seconds >= max(2 * first.seconds, first.seconds + _LEAST_SECONDS)
        # If nothing grows, the cause may be a busy machine, or batches that grow by design.
        sizes = self._growing.items()
        suspects = self._keepers(
            [n for n, x in sizes if x.has_graph or x.bytes or n.endswith("hooks")]
        )
        suspects = list(filter(self._is_kept, suspects))
        keeps_slowing = all(a.seconds < b.seconds for a, b in pairwise(self._censuses))
        if is_slower and suspects and keeps_slowing:
            times = f"{1000 * first.seconds:.3g} ms to {1000 * last.seconds:.3g} ms"
            return self._incident(f"steps keep getting slower: {times}, {self._span}.", suspects)
        graphs = [x for x in suspects if self._growing[x].has_graph]
        if graphs and self._is_long:
            return self._incident("the graph of every step is kept, so memory grows.", graphs)
        return None

    def _is_endless(self, growth: Growth, suspects: list[str]) -> bool:
        """Return whether memory grows by a leak, and not by a cache or a buffer that will fill."""
        if any(self._growing[name].has_graph and self._is_kept(name) for name in suspects):
            return True
        if not self._is_long:
            return False
        if growth.where == WORKERS:  # they fill their queues, and then any cache
            stored = _storing_line_of_dataset(self._task)
            return stored is not None and not stored[1]
        if suspects:
            return any(map(self._is_kept, suspects))
        # An array that was made empty takes its memory as it is filled.
        arrays = (x.bytes for x in self._last.sizes.values() if x.unit == "values")
        rise = growth.bytes_a_step * (self._last.iteration - self._first.iteration)
        return self._first.has_read_all and sum(arrays) < rise

    def _is_kept(self, name: str) -> bool:
        """Return whether the code lets a variable grow for good, as far as its source shows."""
        size = self._growing[name]
        keeper = keeper_of(name, size.origin)
        is_cache = size.is_keyed and not size.has_graph and not self._first.has_read_all
        # A graph may be waiting for its backward pass, as an episode's does.
        is_needed = not size.is_spent if size.has_graph else self._first.epoch == self._last.epoch
        has_end = size.is_bounded or keeper.is_limited or (keeper.is_renewed and is_needed)
        return not (has_end or is_cache)

    def _incident(self, headline: str, suspects: list[str], line: str | None = None) -> Incident:
        lines = [headline]
        for name in suspects[:3]:
            size, before = self._growing[name], self._first.sizes[name].count
            graph = ", and holds autograd's graph" * (size.has_graph and size.unit == "entries")
            lines.append(f"{name} has grown from {before} to {size.count} {size.unit}{graph}.")
        line = line or next(filter(None, map(self._line_of, suspects)), None)
        lines += [at(line)] if line else []
        lines.append(_advice([self._growing[name] for name in suspects], line))
        details = {"attributes": suspects} | ({"line": line} if line else {})
        return Incident("growth", "\n".join(lines), details=details)


def _advice(sizes: list[Size], line: str | None) -> str:
    if any(size.has_graph for size in sizes):
        return "Keep such a value with .detach() or .item(), so that each step's graph is freed."
    if sizes or line:
        return "Empty it now and then, or give it a limit."
    return (
        "No variable of the loop, and no attribute of the model or the dataset, grows to match. "
        "Look for a list or a cache in another module."
    )


def _storing_line_of_dataset(task: Task) -> tuple[str, bool] | None:
    """Return the line at which reading a sample stores something, and whether under a key."""
    dataset = None if (loader := task.last_batch.loader) is None else loader.dataset()
    read = getattr(
        type(dataset), "__getitem__" if loader and not loader.is_stream else "__iter__", None
    )
    with suppress(OSError, TypeError):
        if read is not None and files_of(dataset):
            source, first = inspect.getsourcelines(read)
            return storing_line(inspect.getfile(read), first, first + len(source) - 1)
    return None


def _is_steady(iterations: Sequence[int], values: Sequence[float]) -> bool:
    """Return whether the values rose in every interval, at a third of their mean rate or more."""
    steps = [b - a for a, b in pairwise(iterations)]
    rises = [b - a for a, b in pairwise(values)]
    if min(steps) <= 0 or min(rises) <= 0:
        return False
    return all(
        3 * rise / n >= sum(rises) / sum(steps) for rise, n in zip(rises, steps, strict=True)
    )
