"""The runs of one setting, which differ only in their seed, as one row of a comparison."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hookreg.runs.folder.ranking import Criterion, Line

if TYPE_CHECKING:
    from hookreg.runs.report.comparison import Run

_FAILED = ("aborted", "crashed", "diverged")
_ENDED = ("finished", "stopped")


@dataclass
class Setting:
    """Holds the runs whose configs differ only in SEED_VALUE, and the metric that ranks them."""

    runs: Sequence[Run]
    criterion: Criterion | None

    @property
    def name(self) -> str:
        return ", ".join(run.name for run in self.runs)

    @property
    def split(self) -> str | None:
        return (self.counted or self.runs)[0].split

    @property
    def has_failed(self) -> bool:
        return any(self._status(run) in _FAILED for run in self.runs)

    @property
    def counted(self) -> list[Run]:
        """The runs in the mean: those that ended well, or until one has, those under way."""
        scored = [run for run in self.runs if self._score(run) > -math.inf]
        sound = [run for run in scored if self._status(run) not in _FAILED or len(self.runs) == 1]
        return [run for run in sound if self._status(run) in _ENDED] or sound

    @property
    def mean_score(self) -> float:
        """The mean of the last metric values, signed so that higher is better."""
        return statistics.fmean(map(self._score, self.counted)) if self.counted else -math.inf

    def cells(self) -> list[str]:
        """Return the count of seeds, their last and best metric, the worst one, and the outcome."""
        counted, total, judge = self.counted, len(self.runs), self.criterion
        count = str(total) if len(counted) == total else f"{len(counted)} of {total}"
        if judge is None or not counted:
            return [str(total), "-", "-", "-", ", ".join(self._outcomes())]
        worst = min(counted, key=self._score)
        return [
            count,
            _spread([run.deciding[-1] for run in counted], judge.metric),
            _spread([judge.best(run.deciding) or {} for run in counted], judge.metric),
            f"{worst.deciding[-1][judge.metric]:.5g} (seed {worst.seed})" if counted[1:] else "-",
            ", ".join(self._outcomes()),
        ]

    def incidents(self) -> Counter[str]:
        return sum((run.incidents for run in self.runs), Counter())

    def _score(self, run: Run) -> float:
        score = self.criterion.score(run.deciding[-1]) if self.criterion and run.deciding else None
        return -math.inf if score is None else score

    def _status(self, run: Run) -> str:
        """Return the run's outcome, or `diverged` if its last metric value is not finite."""
        is_measured = self.criterion and run.deciding and self.criterion.metric in run.deciding[-1]
        has_diverged = is_measured and self._score(run) == -math.inf
        return "diverged" if has_diverged and run.outcome.status in _ENDED else run.outcome.status

    def _outcomes(self) -> Iterator[str]:
        seeds = defaultdict[str, list[str]](list)
        for run in self.runs:
            seeds[self._status(run)].append(str(run.seed))
        for status, own in seeds.items():
            which = "" if status in _ENDED else f" (seed {', '.join(own)})"
            yield f"{len(own)} {status}{which}"


def _spread(lines: Sequence[Line], metric: str) -> str:
    """Return a metric's mean over the lines, with its sample standard deviation."""
    values = [line[metric] for line in lines]
    mean = f"{statistics.fmean(values):.5g}"
    return f"{mean} +/- {float(f'{statistics.stdev(values):.2g}'):g}" if values[1:] else mean
