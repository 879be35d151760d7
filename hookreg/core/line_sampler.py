"""A thread that looks at the training thread's stack now and then, to find the costly lines."""

from __future__ import annotations

import inspect
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from time import perf_counter
from typing import Any, NamedTuple

from hookreg._internal.lines import call_from, is_hookregs, is_users, stack_of

_INTERVAL, _LATER_INTERVAL, _EARLY_SAMPLES = 0.02, 0.1, 100
_GOLDEN = 0.618034  # its multiples vary the interval, so that it never keeps in step with the loop
_MAX_DEPTH, _MAX_STACKS = 8, 2000
OWN_WORK = "hookreg's checks"  # in place of a line


class CostlyLine(NamedTuple):
    """A line of the user's, with its share of one section's time."""

    line: str  # file:number, or OWN_WORK
    share: float
    samples: int
    caller: str | None  # the user's line that leads to it, unless that drives the loop


class LineSampler:
    """Adds up the seconds of each stack of the user's lines, by the section that is running."""

    def __init__(self, section: Callable[[], str]) -> None:
        self._section = section
        self._users = 0
        self._done = threading.Event()
        self._drivers: set[str] = set()  # the user's lines that lead to the end of a step
        self.clear()

    def note_drivers(self) -> None:
        """Mark the caller's stack as the lines that lead to the loop. Call it after a step."""
        frames = traceback.walk_stack(inspect.currentframe())
        self._drivers.update(f"{x.f_code.co_filename}:{number}" for x, number in frames)

    def clear(self) -> None:
        # By section and by the user's lines, innermost first: the seconds, and the samples.
        self._stacks: dict[tuple[str, tuple[str, ...]], tuple[float, int]] = {}

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Sample the calling thread for the length of the block, which may overlap with others."""
        self._users += 1
        if self._users == 1:
            self._done.clear()
            self._thread = threading.Thread(
                target=self._run, args=[threading.get_ident()], name="hookreg-time", daemon=True
            )
            self._thread.start()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._done.set()
                self._thread.join()

    def _run(self, thread: int) -> None:
        before = perf_counter()
        for number in count():
            interval = _INTERVAL if number < _EARLY_SAMPLES else _LATER_INTERVAL
            if self._done.wait(interval * (0.5 + number * _GOLDEN % 1)):
                return
            # A call that holds the interpreter's lock delays a sample, which so weighs more.
            key, now, stacks = (self._section(), _lines_of(thread)), perf_counter(), self._stacks
            if key in stacks or len(stacks) < _MAX_STACKS:
                seconds, samples = stacks.get(key, (0.0, 0))
                stacks[key] = seconds + now - before, samples + 1
            before = now

    def costly_lines(self, section: str) -> list[CostlyLine]:
        """Return the lines that take most of a section, the costliest first.

        If most of a line's time is spent in a line that it calls, that inner line is reported. A
        line that leads to the whole loop, such as a call of `main`, is left out.
        """
        stacks = self._stacks.copy()
        own = {lines: x for (name, lines), x in stacks.items() if name == section}
        drivers = self._drivers
        total = sum(seconds for seconds, _ in own.values())
        found: list[CostlyLine] = []
        while own and len(found) < 4:
            seconds: Any = Counter()
            for lines, (spent, _) in own.items():
                seconds.update(dict.fromkeys(set(lines) - drivers, spent))
            if not seconds:
                break
            best = _innermost(seconds, own)
            taken = {lines: own.pop(lines) for lines in list(own) if best in lines}
            usual = max(taken, key=taken.__getitem__)
            callers = (x for x in usual[usual.index(best) :] if x != best and x not in drivers)
            caller = next(callers, None)
            samples = sum(count for _, count in taken.values())
            found.append(CostlyLine(best, seconds[best] / total, samples, caller))
        return sorted(found, key=lambda x: -x.share)


def _innermost(seconds: Any, stacks: dict[tuple[str, ...], tuple[float, int]]) -> str:
    """Return the costliest line, or the innermost line below it that has most of its time."""
    top, most = seconds.most_common(1)[0]
    depths = {
        line: depth
        for lines in stacks
        if top in lines
        for depth, line in enumerate(reversed(lines))
        if seconds[line] > 0.5 * most
    }
    return max(depths, key=depths.__getitem__)


def _lines_of(thread: int) -> tuple[str, ...]:
    """Return the user's lines on a thread's stack, innermost first."""
    lines: list[str] = []
    inner = None
    for frame, number in stack_of(thread):
        code, is_passing_on = frame.f_code, inner is call_from.__code__  # as a wrapper does
        inner = code
        if not (lines or is_passing_on) and is_hookregs(code):
            return (OWN_WORK,)
        if is_users(code.co_filename):
            lines.append(f"{code.co_filename}:{number}")
    return tuple(lines[:_MAX_DEPTH])
