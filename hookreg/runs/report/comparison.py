"""Several runs side by side: what differs, how each did, and in what order."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hookreg._internal.jsonl import read_lines
from hookreg._internal.keys import leaves
from hookreg.config.config_file import read_config
from hookreg.config.schema import default_tree
from hookreg.core.errors import ConfigError
from hookreg.runs.folder import launches
from hookreg.runs.folder.ranking import Criterion, Line, criterion, deciding_lines, is_own, split_of
from hookreg.runs.report.outcomes import Outcome
from hookreg.runs.report.parts import Command, natural_order, parts_of
from hookreg.runs.report.seeds import Setting

MAX_RUNS = 1000


def runs_in(folder: Path) -> list[Path]:
    """Return `folder` if it is one command's, or else the runs inside it (2 before 10)."""
    if parts_of(folder):
        return [folder]
    if inside := sorted(filter(parts_of, folder.glob("*/")), key=natural_order):
        return inside
    why = "it has no log.txt, and no runs in it" if folder.is_dir() else "there is no such folder"
    raise ConfigError(f"{folder} is not a run folder: {why}.")


@dataclass
class Run:
    """Holds what a comparison needs from one run folder: config, metrics, outcome and incidents."""

    folder: Path
    name: str
    config: dict[str, Any]
    lines: list[Line]  # the run's own in metrics.jsonl
    deciding: list[Line]
    outcome: Outcome
    incidents: Counter[str]
    criterion: Criterion | None

    @classmethod
    def read(cls, folder: Path, name: str) -> Run:
        command = Command.read(folder)
        folder = command.parts[0].folder
        config = read_config(folder) or {}
        lines = list(filter(is_own, read_lines(folder / "metrics.jsonl")))
        deciding = deciding_lines(lines)
        modes = [{}, *launches.read(folder)][-1].get("metric_modes", {})
        kinds = Counter(str(finding.incident.get("kind")) for finding in command.findings)
        judge = criterion(config, modes, deciding, for_sweep=True)
        return cls(folder, name, config, lines, deciding, command.outcome, kinds, judge)

    @property
    def split(self) -> str | None:
        return split_of(self.deciding[0]) if self.deciding else None

    @property
    def seed(self) -> int | None:
        return self.config.get("SEED_VALUE")


class Comparison:
    """Ranks several runs, and finds the config keys in which they differ.

    `settings` is sorted best first by the mean of its seeds' last metric values, because a noisy
    run's best value flatters it. `runs` follows that order.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        folders = list({folder.resolve(): folder for folder in folders}.values())
        if len(folders) > MAX_RUNS:
            raise ConfigError(
                f"Up to {MAX_RUNS} runs can be compared, and these are {len(folders)}."
            )
        paths = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100 (keeps links)
        common = os.path.commonpath([path.parent for path in paths])
        runs = [
            Run.read(x, str(path.relative_to(common)))
            for x, path in zip(folders, paths, strict=True)
        ]
        criteria = Counter((run.criterion, run.split) for run in runs if run.criterion)
        self.criterion: Criterion | None
        self.split: str | None
        self.criterion, self.split = criteria.most_common(1)[0][0] if criteria else (None, None)
        # A key that a later hookreg has added counts as its default in an older run.
        defaults = dict(leaves(default_tree()))
        self._values = {run.name: defaults | dict(leaves(run.config)) for run in runs if run.config}
        keys = dict.fromkeys(key for own in self._values.values() for key in own)
        self.keys = [
            key
            for key in keys
            if key != "CHECKPOINT.DIR" and len({self._text(x, key) for x in self._values}) > 1
        ]
        self.settings = sorted(self._settings(runs), key=self._place)
        self.runs = [run for setting in self.settings for run in setting.runs]
        self._has_seeds = len(self.settings) < len(runs)

    def _text(self, name: str, key: str) -> str:
        value = self._values.get(name, {}).get(key)
        return repr(None if value == {} else value)

    def _settings(self, runs: Sequence[Run]) -> list[Setting]:
        """Group the runs that differ only in their seed. A repeated seed begins another group."""
        groups, repeats = defaultdict[object, list[Run]](list), Counter[object]()
        for run in runs:
            values = tuple(self._text(run.name, key) for key in self.keys if key != "SEED_VALUE")
            repeats[values, run.seed] += 1
            groups[run.name if run.seed is None else (values, repeats[values, run.seed])] += [run]
        return [Setting(group, self.criterion) for group in groups.values()]

    def _place(self, setting: Setting) -> tuple[bool, bool, float]:
        return setting.has_failed, setting.split != self.split, -setting.mean_score

    @property
    def title(self) -> str:
        return "1 run" if len(self.runs) == 1 else f"{len(self.runs)} runs compared"

    @property
    def caption(self) -> str:
        if len(self.runs) == 1:
            return "There is no other run to compare this run with."
        if self.criterion is None:
            return f"{len(self.runs)} runs. None has a metric to rank them by."
        best = "highest" if self.criterion.mode == "max" else "lowest"
        by = f"{self.criterion.metric} on {self.split}"
        if self._has_seeds:
            return (
                f"{len(self.runs)} runs, by the mean of each setting's last {by}, {best} first. "
                "+/- is the standard deviation over its seeds."
            )
        return f"{len(self.runs)} runs, by their last {by}, {best} first."

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Return the comparison table's header, and a row for each setting."""
        metric = self.criterion.metric if self.criterion else "metric"
        results = [f"last {metric}", f"best {metric}"]
        first = ["runs", "seeds", *results, "worst"] if self._has_seeds else ["run", *results, "at"]
        keys = [key for key in self.keys if key != "SEED_VALUE" or not self._has_seeds]
        header = [*first, "outcome", "incidents", *keys]
        return header, [self._row(setting, metric, keys) for setting in self.settings]

    def _row(self, setting: Setting, metric: str, keys: Sequence[str]) -> list[str]:
        run = setting.runs[0]
        cells = setting.cells() if self._has_seeds else self._cells(run, metric)
        if setting.split not in (None, self.split):
            cells[1 if self._has_seeds else 0] += f" (on {setting.split})"
        kinds = ", ".join(f"{count} {kind}" for kind, count in setting.incidents().most_common(4))
        own = self._values.get(run.name, {})
        values = [as_cell(own[key]) if key in own else "-" for key in keys]
        return [setting.name, *cells, kinds or "none", *values]

    def _cells(self, run: Run, metric: str) -> list[str]:
        best = (self.criterion and self.criterion.best(run.deciding)) or {}
        last = run.deciding[-1] if run.deciding else {}
        numbers = last.get(metric), best.get(metric), best.get("iteration")
        return [*("-" if x is None else as_cell(x) for x in numbers), run.outcome.status]


def as_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    return f"{value:,}" if isinstance(value, int) else f"{value!s:.300}"
