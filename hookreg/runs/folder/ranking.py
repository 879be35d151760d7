"""Which of a run's lines of metrics count when it is judged, and which of them is the best."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hookreg._internal.keys import leaves

Line = dict[str, Any]


class Criterion(NamedTuple):
    """Names the metric that ranks runs or phases, and whether to minimise or maximise it."""

    metric: str
    mode: str  # min or max

    def score(self, line: Mapping[str, Any]) -> float | None:
        """Return the line's metric, signed so that higher is better, or None if not finite."""
        value = line.get(self.metric)
        if not isinstance(value, int | float) or not math.isfinite(value):
            return None
        return value if self.mode == "max" else -value

    def best(self, lines: Iterable[Line]) -> Line | None:
        scored = (line for line in lines if self.score(line) is not None)
        return max(scored, key=lambda line: self.score(line) or 0, default=None)


def is_own(line: Line) -> bool:
    """Return whether the run wrote the line, and not a later `hookreg test` or `TEST_ONLY`."""
    return "test_only" not in line


def split_of(line: Line) -> str:
    return split_name(line.get("phase"), line.get("split"))


def split_name(phase: Any, split: Any) -> str:
    """Return the name of a metrics line's split, falling back on its phase.

    Older lines have no `split` field, or have a value that a hook logged under that name.
    """
    return split if phase == "test" and isinstance(split, str) else str(phase)


def deciding_lines(lines: Iterable[Line]) -> list[Line]:
    """Return the metrics lines that a run is judged by.

    They are those of the first split evaluated after a train phase, or else the train phases' own.
    """
    by_split: dict[str, list[Line]] = {}
    for line in lines:
        if is_own(line) and line.get("checkpoint") not in ("best", "last"):
            by_split.setdefault(split_of(line), []).append(line)
    return by_split[min(by_split, key=lambda split: split == "train")] if by_split else []


def criterion(
    config: Mapping[str, Any], modes: Mapping[str, Any], lines: Sequence[Line], *, for_sweep: bool
) -> Criterion | None:
    """Choose the metric to rank by: the one the config names, else the first meter, else the loss.

    `modes` has the better direction of each meter, where the run has recorded it.
    """
    keys = dict(leaves(config))
    meters = [name for name in keys if name.startswith("METERS.") and keys[name] == "accuracy"]
    modes = (
        {"loss": "min", "knn_top1": "max"} | {x.split(".")[1]: "max" for x in meters} | {**modes}
    )
    named = [
        ("CHECKPOINT.BEST_METRIC", "CHECKPOINT.BEST_MODE"),
        ("HOOKS.early_stopping.metric", "HOOKS.early_stopping.mode"),
    ]
    given = [("SWEEP.METRIC", "SWEEP.MODE"), *reversed(named)]
    chosen = {str(keys.get(x)): keys[mode] for x, mode in given if keys.get(mode) in ("min", "max")}
    wanted = [keys.get(metric) for metric, _ in named]
    wanted.insert(0 if for_sweep else 1, keys.get("SWEEP.METRIC"))
    defaults = sorted(modes, key=lambda name: (name == "loss", name == "knn_top1"))
    for metric in map(str, [*filter(None, wanted), *defaults]):
        plain = metric.partition(".")[0]
        guesses = chosen.get(metric), *map(modes.get, (metric, plain, plain.removesuffix("_ema")))
        mode = next((x for x in guesses if x in ("min", "max")), None)
        if mode and any(metric in line for line in lines):
            return Criterion(metric, mode)
        if for_sweep and metric == keys.get("SWEEP.METRIC"):  # no other metric stands in for it
            return None
    return None
