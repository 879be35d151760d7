"""Reading what a run has written, whether it has finished, crashed or is still running."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from pydantic_core import from_json

from hookreg.core.jsonl import read_json
from hookreg.core.task import POSITION_FIELDS

Series = tuple[NDArray[np.float64], NDArray[np.float64]]

_NOT_VALUES = {*POSITION_FIELDS, "test_only"}
_HEADLINES = {
    "finished": "Finished",
    "stopped": "Stopped on request",
    "aborted": "Stopped by a guard",
    "interrupted": "Interrupted",
    "crashed": "Crashed",
    "running": "Running",
    "unknown": "Ended without a word",
}


class JsonLines:
    """A kill, or a run that is still writing, can leave half a line. Those are counted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unreadable = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self.path.is_file():
            return
        with self.path.open("rb") as file:
            for line in file:
                try:
                    record = from_json(line)
                except ValueError:
                    record = None
                if isinstance(record, dict) and isinstance(record.get("iteration"), int):
                    yield record
                else:
                    self.unreadable += not line.isspace()


def series_of(lines: JsonLines | list[dict[str, Any]]) -> dict[str, dict[str, Series]]:
    """Each number's iterations and values, by its name and then by phase. A null is a NaN."""
    # Lines with the same fields are turned into columns together, which a million of them need.
    tables: dict[tuple[Any, ...], list[Any]] = {}
    for line in lines:
        tables.setdefault((line.get("phase"), *line), []).extend(line.values())
    parts: dict[str, dict[str, list[Series]]] = {}
    for (phase, *names), values in tables.items():
        columns = {name: values[place :: len(names)] for place, name in enumerate(names)}
        iterations = np.array(columns["iteration"], dtype=float)
        for name in (name for name in names if name not in _NOT_VALUES):
            if set(map(type, columns[name])) <= {int, float, bool, type(None)}:
                column = np.array(columns[name], dtype=float)
                parts.setdefault(name, {}).setdefault(str(phase), []).append((iterations, column))
    return {name: {phase: joined(x) for phase, x in own.items()} for name, own in parts.items()}


def joined(parts: list[Series]) -> Series:
    iterations, values = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(iterations, kind="stable")
    return iterations[order], values[order]


@dataclass(frozen=True)
class Outcome:
    status: str
    reason: str | None = None
    iteration: int | None = None

    @property
    def headline(self) -> str:
        return _HEADLINES.get(self.status, self.status)


def outcome_of(folder: Path, incidents: list[dict[str, Any]], last_iteration: int) -> Outcome:
    if isinstance(recorded := read_json(folder / "outcome.json"), dict):
        return Outcome(
            str(recorded.get("status")), recorded.get("reason"), recorded.get("iteration")
        )
    if _is_in_use(folder):
        return Outcome("running", iteration=last_iteration)
    last = incidents[-1] if incidents else {}
    if last.get("action") == "stop" and last["iteration"] >= last_iteration:
        return Outcome("aborted", f"{last.get('kind')}: {last.get('message')}", last["iteration"])
    reason = "It was killed, or it is from a hookreg that did not record how a run ends."
    return Outcome("unknown", reason, last_iteration)


def _is_in_use(folder: Path) -> bool:
    if not (folder / ".lock").exists():
        return False
    try:
        with FileLock(folder / ".lock", blocking=False):
            return False
    except Timeout:
        return True
    except OSError:
        return False
