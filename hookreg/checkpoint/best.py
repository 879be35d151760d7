"""Which evaluation is a run's best, and so which checkpoints must stay on disk."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hookreg._internal.jsonl import read_lines
from hookreg.checkpoint.store import CheckpointConfig, FileStore, iteration_of
from hookreg.core.monitor import Monitor, comparable_since, known_metrics
from hookreg.core.task import Task
from hookreg.runs.folder.ranking import Criterion, Line, criterion, deciding_lines


class Best:
    """Tracks a run's best evaluation, and the checkpoint that has its weights.

    With a `monitor`, each new best is saved and linked as best.pt. Without one, the run is judged
    by its first metric, and the best of its checkpoints is spared. CHECKPOINT.KEEP_BEST says how
    many are spared in all.
    """

    def __init__(self, task: Task, store: FileStore) -> None:
        self._task, self._store = task, store
        self._count = task.settings[CheckpointConfig].KEEP_BEST
        self.monitor: Monitor | None = None
        self.iteration: int | None = None  # of best.pt
        self._saved: dict[str, Any] = {}  # the monitor's state in the checkpoint
        self._lines: list[Line] = []  # of the split that decides

    def state_dict(self) -> dict[str, Any]:
        monitor = {} if self.monitor is None else self.monitor.state_dict()
        redefined = dict(self._task.run_state.redefined)
        return {"best_iteration": self.iteration, "best": monitor, "redefined": redefined}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.iteration = state["best_iteration"]
        # Releases 1 and 2 kept it as the state of the hook.
        self._saved = state.get("best", state["ranks"][0]["hooks"].get("checkpoint", {}))

    def settle(self, *, link_again: bool = False) -> None:
        """Make best.pt the best by the current metric. All ranks call it on resume or rollback."""
        task, monitor, was = self._task, self.monitor, self.iteration
        if task.rank == 0:
            lines = read_lines(task.checkpoint_folder / "metrics.jsonl")
            if task.run_state.splits.deciding != "train":  # even if it is yet to be evaluated
                lines = [line for line in lines if line.get("phase") != "train"]
            self._lines = [x for x in deciding_lines(lines) if x["iteration"] <= task.iteration]
        is_outdated = bool(self._saved)
        if monitor is not None:
            monitor.load_state_dict(self._saved or {"best": None})
            is_outdated = monitor.forget_if_redefined(task)
            is_there = was is not None and was in (*self._on_disk(), self._store.best_iteration())
            if not task.dist.gather_objects(is_there)[0] or monitor.best is None:
                line = self._best_of(Criterion(monitor.metric, monitor.mode), self._on_disk())
                line = task.dist.gather_objects(line)[0] or {}
                self.iteration, monitor.best = line.get("iteration"), line.get(monitor.metric)
        elif is_outdated:
            self.iteration = None
        if task.rank == 0:
            # Even if the same step is the best today, since the next best takes its name.
            if is_outdated and (was, self.iteration) != (None, None):
                self._store.set_aside_best()
            self._store.adopt_best(self.iteration, link_again=link_again)

    def has_improved(self) -> bool:
        """Return whether the phase that has just ended is the best so far, by the monitor."""
        monitor = self.monitor
        return monitor is not None and monitor.watches(self._task) and monitor.improved(self._task)

    def is_runner_up(self) -> bool:
        """Return whether the phase that has just ended is among the best few, by the monitor."""
        task = self._task
        if self._count == 1 or self.monitor is None or not self.monitor.watches(task):
            return False
        leaders = self._leaders({*self._on_disk(), task.iteration})
        return bool(task.dist.gather_objects(task.iteration in leaders)[0])

    def note(self, line: Line) -> None:
        """Add one evaluation's metrics to those that the best is chosen from."""
        if self._task.rank == 0:
            self._lines.append(line)

    def iterations_to_keep(self) -> set[int]:
        """Return the iterations that outcome.json, best.pt or a table of runs call the best.

        The next best are among them, up to CHECKPOINT.KEEP_BEST.
        """
        kept = {*self._on_disk(), self._task.iteration}
        self._lines = [line for line in self._lines if line["iteration"] in kept]
        lines = (self._best_of(self._criterion(for_sweep=x), kept) for x in (False, True))
        best = {line["iteration"] for line in lines if line} | {self.iteration or -1}
        return best | self._leaders(kept)

    def _leaders(self, iterations: set[int]) -> set[int]:
        """Return the best CHECKPOINT.KEEP_BEST of these iterations."""
        monitor, leaders = self.monitor, set[int]()
        judge = self._criterion(for_sweep=False)
        if monitor is not None:
            judge = Criterion(monitor.metric, monitor.mode)
        while len(leaders) < self._count and (line := self._best_of(judge, iterations - leaders)):
            leaders.add(line["iteration"])
        return leaders

    def line(self) -> Line | None:
        """Return the best metrics whose weights are on disk."""
        if self.monitor is None or self.iteration is None:
            return self._best_of(self._criterion(for_sweep=False), self._on_disk())
        return next((x for x in reversed(self._lines) if x["iteration"] == self.iteration), None)

    def _on_disk(self) -> set[int]:
        return set(map(iteration_of, self._store.paths()))

    def _criterion(self, *, for_sweep: bool) -> Criterion | None:
        task = self._task
        return criterion(task.config, known_metrics(task), self._lines, for_sweep=for_sweep)

    def _best_of(self, judge: Criterion | None, iterations: set[int]) -> Line | None:
        if judge is None:
            return None
        since = comparable_since(self._task, judge.metric)
        return judge.best(x for x in self._lines if since < x["iteration"] in iterations)
