"""The one measurement of where a loop's time goes: by section from a clock, and by line."""

from __future__ import annotations

from collections import defaultdict, deque
from time import perf_counter
from typing import Any

import torch

from hookreg._internal import devices, torch_internals
from hookreg.core.line_sampler import LineSampler

OTHER = "other"
DATA = "data"
WORKERS = "starting workers"
EVALUATION = "evaluation"
SAVING = "saving"
WARM_UP = 2  # steps, in which a loop compiles, allocates and fills its queues
_DRIVERS_EVERY = 256  # steps
Key = tuple[bool, str]  # whether it is in one of the runner's test phases, and the section


class Timeline:
    """Adds up the seconds of each section of a loop. Each lasts until the next is entered.

    On a device the host only queues the work. So the sections are also timed with the device's
    events, which are read once they have passed. The time that the device waits for the host counts
    for the section that it waits for.
    """

    def __init__(self) -> None:
        self.key: Key = False, OTHER
        self.is_testing = False
        self.steps = 0
        self.sampler = LineSampler(lambda: section_of(self.key))
        self._host, self._since = defaultdict[Key, float](float), perf_counter()
        self._device: _DeviceClock | None = None
        self._warm_up: dict[Key, float] = {}
        self._data_taken = 0.0

    def follow(self, device: torch.device) -> None:
        """Time the sections on this device from now on, if it has events."""
        if self._device is None and not self.steps and devices.has_events(device):
            self._device = _DeviceClock(device)

    def enter(self, section: str) -> None:
        now, key = perf_counter(), (self.is_testing, section)
        self._host[self.key] += now - self._since
        if self._device is not None and key != self.key:
            self._device.mark(key)
        self.key, self._since = key, now

    def end_step(self) -> None:
        self.steps += 1
        if self.steps % _DRIVERS_EVERY == WARM_UP:  # a script may go on to another loop
            self.sampler.note_drivers()
        if self.steps == WARM_UP:
            self._warm_up = self.totals()
            self.sampler.clear()

    @property
    def data_seconds(self) -> float:
        """How long the host has waited for training data."""
        return self._host[False, DATA]

    def take_data_seconds(self) -> float:
        """Return the `data_seconds` since the last such call."""
        before, self._data_taken = self._data_taken, self.data_seconds
        return self._data_taken - before

    def totals(self) -> dict[Key, float]:
        """Return the seconds of each section so far."""
        self.enter(self.key[1])
        return dict(self._host) if self._device is None else self._device.read(self.key)

    def after_warm_up(self) -> tuple[int, dict[str, float]]:
        """Return the number of steps since the first few, and each section's seconds in them."""
        seconds = defaultdict[str, float](float)
        for key, total in self.totals().items():
            seconds[section_of(key)] += total - self._warm_up.get(key, 0.0)
        return max(self.steps - WARM_UP, 0), dict(seconds)


def section_of(key: Key) -> str:
    """Return the name under which the summary counts a section."""
    is_testing, section = key
    if is_testing and section != SAVING:
        return EVALUATION
    return "forward" if section == "loss" else OTHER if section.startswith("hook ") else section


class _DeviceClock:
    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, devices.module_of(device)
        self._seconds = defaultdict[Key, float](float)
        self._marks: deque[tuple[Key, Any]] = deque()
        self._has_failed = False

    def mark(self, key: Key) -> None:
        try:
            # An event would spoil a graph's capture.
            if not self._has_failed and not torch_internals.is_transforming():
                event = self._module.Event(enable_timing=True)
                event.record(self._module.current_stream(self._device))
                self._marks.append((key, event))
                self._add_passed()
        except RuntimeError:  # the script is to meet the device's fault itself
            self._has_failed = True

    def _add_passed(self) -> None:
        marks = self._marks
        while len(marks) > 1 and marks[1][1].query() and marks[0][1].query():
            key, start = marks.popleft()
            self._seconds[key] += max(start.elapsed_time(marks[0][1]), 0.0) / 1000

    def read(self, key: Key) -> dict[Key, float]:
        self.mark(key)
        return dict(self._seconds)
