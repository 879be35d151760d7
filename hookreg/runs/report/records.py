"""Reading what a run has written, whether it has finished, crashed or is still running."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from hookreg.core.records import POSITION_FIELDS
from hookreg.runs.folder.ranking import is_own, split_name

Series = tuple[NDArray[np.float64], NDArray[np.float64]]
Record = dict[str, Any]

_CHUNK_BYTES = 1 << 17
_NOT_DRAWN = {*POSITION_FIELDS, "samples"} | {
    f"{rolling}{name}_seconds" for rolling in ("", "rolling_") for name in ("eta", "step")
}


class JsonLines:
    """Iterates over the records of a JSONL file, and counts the unreadable lines.

    A killed run, or one that is still writing, can leave half a line.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unreadable = 0

    def __iter__(self) -> Iterator[Record]:
        return chain.from_iterable(self.chunks())

    def chunks(self) -> Iterator[list[Record]]:
        """Yield the records in lists, each parsed in one call, to be fast on a million lines."""
        if not self.path.is_file():
            return
        with self.path.open("rb") as file:
            while lines := file.readlines(_CHUNK_BYTES):
                parsed = _parsed(b"[%b]" % b",".join(lines)) or list(map(_parsed, lines))
                records = [x for x in parsed if type(x) is dict and type(x.get("iteration")) is int]
                if len(records) < len(lines):
                    self.unreadable += sum(not line.isspace() for line in lines) - len(records)
                yield records


def _parsed(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except ValueError:
        return None


def series_of(chunks: Iterable[list[Record]]) -> dict[str, dict[str, Series]]:
    """Return the run's own curves, by name and then by split. A null is a NaN."""
    parts: dict[str, dict[str, list[Series]]] = {}
    for records in chunks:
        # Lines with the same fields are turned into columns together.
        tables: dict[tuple[str, ...], list[Any]] = {}
        for names, alike in groupby(filter(is_own, records), tuple):
            tables.setdefault(names, []).extend(chain.from_iterable(map(dict.values, alike)))
        for names, values in tables.items():
            wanted = {*names} - _NOT_DRAWN | {"iteration", "phase", "split"}
            columns = {
                n: values[place :: len(names)] for place, n in enumerate(names) if n in wanted
            }
            for name, phase, series in _numeric(columns):
                parts.setdefault(name, {}).setdefault(phase, []).append(series)
    return {name: {phase: joined(x) for phase, x in own.items()} for name, own in parts.items()}


def _numeric(columns: dict[str, list[Any]]) -> Iterator[tuple[str, str, Series]]:
    iterations = np.array(columns["iteration"], dtype=float)
    is_test = np.array([phase == "test" for phase in columns.get("phase", iterations)])
    by_split = {"train": ~is_test, "test": is_test}
    if "split" in columns:
        phases = np.where(is_test, "test", "train")
        splits = np.array(list(map(split_name, phases, columns["split"])))
        by_split = {str(split): splits == split for split in dict.fromkeys(splits)}
    for name, column in columns.items():
        if name not in _NOT_DRAWN and set(map(type, column)) <= {int, float, bool, type(None)}:
            values = np.array(column, dtype=float)
            for split, rows in by_split.items():
                if rows.any():
                    yield name, split, (iterations[rows], values[rows])


def is_curve(lines: dict[str, Series]) -> bool:
    """Return whether any of a chart's lines has finite values at two iterations or more."""
    places = (iterations[np.isfinite(values)] for iterations, values in lines.values())
    return any(len(x) and x[0] != x[-1] for x in places)


def joined(parts: list[Series]) -> Series:
    iterations, values = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(iterations, kind="stable")
    return iterations[order], values[order]
