"""Loss, learning rate, speed and time left: a bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import PositiveInt

from hookreg.core.hook import Hook, Stage
from hookreg.core.log import Terminal, log
from hookreg.core.registry import register_hook
from hookreg.core.task import Task

if TYPE_CHECKING:
    import rich.progress


@register_hook("progress")
class Progress(Hook):
    """
    Config:
        every: Log every n iterations.
        rolling_steps: If positive, also give speed and ETA over the last n iterations.
    """

    stage = Stage.REPORT
    primary_only = True
    config_switch = True
    config_keys: ClassVar[Mapping[str, str]] = {
        "every": "LOG_FREQUENCY",
        "rolling_steps": "HOOKS.PERF_STATS.ROLLING_BTIME_FREQ",
    }

    def __init__(self, every: PositiveInt = 10, rolling_steps: int = -1) -> None:
        self.every = every
        self._recent: deque[float] = deque(maxlen=max(rolling_steps, 0))
        self._steps = 0
        self._seconds = 0.0
        self._bar: rich.progress.Progress | None = None

    def on_start(self, task: Task) -> None:
        if sys.stdout.isatty() and task.settings.host.owns_run and not task.settings.test_only:
            self._bar = _start_bar(task)

    def on_backward(self, task: Task) -> None:
        # A hook that clips has logged the norm from before it did.
        if (task.iteration + 1) % self.every == 0 and "grad_norm" not in task.logged:
            task.log(grad_norm=math.hypot(*task.grad_norms.values()))

    def on_step(self, task: Task) -> None:
        if not task.train or task.accumulating:
            return
        self._steps += 1
        self._seconds += task.step_seconds
        self._recent.append(task.step_seconds)
        if task.iteration % self.every == 0:
            self._report(task)

    def _report(self, task: Task) -> None:
        steps_left = None if task.max_iteration is None else task.max_iteration - task.iteration
        seconds = self._seconds / self._steps
        eta = None if steps_left is None else max(steps_left, 0) * seconds
        samples = sum(batch.size or 0 for batch in task.step_batches)
        task.log(step_seconds=seconds, eta_seconds=eta)
        if self._recent and len(self._recent) == self._recent.maxlen:
            seconds = sum(self._recent) / len(self._recent)
            eta = None if steps_left is None else max(steps_left, 0) * seconds
            task.log(rolling_step_seconds=seconds, rolling_eta_seconds=eta)
        speed = samples * task.world_size / seconds
        task.log(samples_per_second=speed, **_loss_parts(task))
        traits, rates = task.task_traits, task.run_state.optimization.group_lrs
        more = {f"lr.{name}": rate for name, rate in rates.items()}
        more |= {name: function(task.step_loss) for name, function in traits.from_loss.items()}
        if unit := traits.weight_unit:
            weight = task.run_state.step.weight * task.world_size
            more[f"{unit}_per_second"] = speed = weight / seconds
        task.log(**{name: value for name, value in more.items() if name not in task.logged})

        status = [f"loss {task.step_loss:.4g}", f"{speed:,.0f} {unit or 'samples'}/s"]
        if task.step_lr is not None:
            status.insert(1, f"lr {task.step_lr:.3g}")
        if eta is not None:
            status.append(f"ETA {timedelta(seconds=round(eta))}")
        total = "" if task.max_iteration is None else f"/{task.max_iteration}"
        line = f"iteration {task.iteration}{total}: {', '.join(status)}"
        if self._bar is None:
            log.info("%s", line)
        else:
            log.debug("%s", line)
            self._bar.update(self._bar.task_ids[0], completed=task.iteration, description=line)

    def on_end(self, task: Task) -> None:
        self._stop_bar()

    def on_exception(self, task: Task, error: BaseException) -> None:
        self._stop_bar()

    def _stop_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def _loss_parts(task: Task) -> dict[str, float]:
    batches = [batch for batch in task.step_batches if batch.weight]
    total_weight = sum(batch.weight for batch in batches)
    parts: dict[str, float] = {}
    for batch in batches:
        values = task.readings.arrived(batch.numbers or [])[1:]
        for name, value in zip(batch.loss_parts, values, strict=True):
            parts[name] = parts.get(name, 0.0) + value * batch.weight / total_weight
    return parts


def _start_bar(task: Task) -> rich.progress.Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    terminal: Any = Terminal(sys.stdout)
    bar = Progress(
        BarColumn(bar_width=None),
        TextColumn("{task.description}", markup=False),
        console=Console(file=terminal, markup=False, highlight=False, emoji=False, soft_wrap=True),
        transient=True,
        expand=True,
        refresh_per_second=4,
        redirect_stderr=sys.stderr.isatty(),
    )
    bar.add_task("starting", total=task.max_iteration, completed=task.iteration)
    bar.start()
    return bar
