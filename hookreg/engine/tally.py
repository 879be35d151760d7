"""The running results of a phase: its mean losses and its meters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hookreg.core.batch import LastBatch, count_samples, to_device
from hookreg.core.errors import ConfigError
from hookreg.core.readings import Reading
from hookreg.core.task import Task
from hookreg.engine.meter_state import load_meter, meter_state
from hookreg.engine.ranks.job import Job
from hookreg.engine.ranks.meters import combine, prepare_for_ranks

# Losses that no guard has read wait on the device, and are added up this many at a time.
_READ_EVERY = 256


class Tally:
    def __init__(self, task: Task, job: Job) -> None:
        self.task = task
        self.job = job
        self._marked: dict[str, Any] = {}
        self.reset()

    def reset(self) -> None:
        task = self.task
        of_hooks = {n: meter for n, (meter, when) in task.hook_meters.items() if task.phase in when}
        if clashes := of_hooks.keys() & task.meters.keys():
            raise ConfigError(f"A hook logs {min(clashes)}. Give your meter another name.")
        self.meters = task.meters | of_hooks
        self.samples = 0
        self._sums: dict[str, tuple[float, float]] = {}
        self._unread: list[tuple[Reading, Sequence[str], float]] = []
        for name, meter in self.meters.items():
            if self.job.world_size > 1:
                prepare_for_ranks(name, meter)
            meter.reset()

    def mark(self) -> None:
        """Remember the meters, in case the step is skipped."""
        self._marked = {name: meter_state(meter) for name, meter in self.meters.items()}

    def undo(self) -> None:
        for name, state in self._marked.items():
            load_meter(self.meters[name], state)

    def count(self, batches: Sequence[LastBatch]) -> None:
        """Add the losses of a step that stands."""
        for batch in batches:
            if not batch.is_filler:
                self.samples += count_samples(batch.sample) or 0
                if batch.weight and batch.numbers is not None:
                    self._unread.append((batch.numbers, tuple(batch.loss_parts), batch.weight))
        if len(self._unread) >= _READ_EVERY:
            self._read_losses()

    def _read_losses(self) -> None:
        for numbers, parts, weight in self._unread:
            for name, value in zip(
                ("loss", *parts), self.task.readings.arrived(numbers), strict=True
            ):
                total, total_weight = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = total + value * weight, total_weight + weight
        self._unread.clear()

    def results(self) -> dict[str, Any]:
        """Over all ranks. The meters are left global too."""
        self._read_losses()
        totals = add_up(self.job.gather({"samples": self.samples, "sums": self._sums}))
        results: dict[str, Any] = {"samples": totals["samples"], "loss": float("nan")}
        results.update((name, total / weight) for name, (total, weight) in totals["sums"].items())
        for name, meter in self.meters.items():
            if self.job.world_size > 1:
                combine(meter, self.job, self.task.device)
            results.update(_flatten(name, meter.compute() if totals["sums"] else float("nan")))
        return results

    def state_dict(self) -> dict[str, Any]:
        self._read_losses()
        meters = {name: meter_state(meter) for name, meter in self.meters.items()}
        return {"samples": self.samples, "sums": dict(self._sums), "meters": meters}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.samples, self._sums = state["samples"], dict(state["sums"])
        for name in self.meters.keys() & state["meters"].keys():
            load_meter(self.meters[name], to_device(state["meters"][name], self.task.device))


def add_up(tallies: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    sums: dict[str, tuple[float, float]] = {}
    for tally in tallies:
        for name, (total, weight) in tally["sums"].items():
            so_far = sums.get(name, (0.0, 0.0))
            sums[name] = so_far[0] + total, so_far[1] + weight
    return {"samples": sum(tally["samples"] for tally in tallies), "sums": sums}


def _flatten(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(result, Mapping):
        for key, value in result.items():
            yield from _flatten(f"{name}.{key}", value)
    elif isinstance(result, list | tuple):
        yield name, [item.tolist() if hasattr(item, "tolist") else item for item in result]
    else:
        yield name, result.tolist() if hasattr(result, "tolist") else result
