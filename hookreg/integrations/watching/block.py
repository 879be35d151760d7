"""The block `with hookreg.watch() as run`, and what `run` gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from hookreg.core.errors import ConfigError
from hookreg.core.incident import Incident
from hookreg.integrations.hosted_task import observer_config
from hookreg.integrations.hosting import StopRequested
from hookreg.integrations.hosts import WATCH
from hookreg.integrations.watching.folders import CommandFolder
from hookreg.integrations.watching.messages import say_what_is_watched
from hookreg.integrations.watching.runs import Runs
from hookreg.integrations.watching.watch import ACTIVE, Watcher
from hookreg.runs.folder.summary import Line


class _Results(NamedTuple):
    incidents: list[Incident]
    folder: Path | None
    steps: int
    unchecked: list[str]
    lines: Callable[[], list[Line]]


def _results_of(runs: Runs) -> _Results:
    folder = runs.folder.path if runs.count else None
    steps = runs.steps + sum(run.task.iteration for run in runs.open)
    return _Results(list(runs.incidents), folder, steps, list(runs.unchecked), runs.summary)


class WatchedRun:
    """What `watch` has found so far. It is complete once the block has ended."""

    def __init__(self, read: Callable[[], _Results]) -> None:
        self._read = read

    @property
    def incidents(self) -> list[Incident]:
        """The incidents of all models and optimizers, in order."""
        return self._read().incidents

    @property
    def folder(self) -> Path | None:
        """The run folder, or None if nothing has been written."""
        return self._read().folder

    @property
    def summary(self) -> dict[str, Any]:
        """The summary's `lines`, the number of `steps` and `incidents`, and what is `unchecked`."""
        results = self._read()
        counts = {"steps": results.steps, "incidents": len(results.incidents)}
        return counts | {"unchecked": results.unchecked, "lines": results.lines()}


@contextmanager
def watch(overrides: Sequence[str] | DictConfig = ()) -> Iterator[WatchedRun]:
    """Guard whatever is trained inside the block, with no change to that code."""
    if ACTIVE and type(ACTIVE[0]) is Watcher:
        raise ConfigError("This code is being watched already.")
    cfg = observer_config(overrides, WATCH, ())
    while ACTIVE:  # the script's own block takes over from the command that runs it
        ACTIVE.pop().end(None)
    ACTIVE.append(watcher := Watcher(cfg, CommandFolder.new(cfg.CHECKPOINT.DIR)))
    say_what_is_watched(cfg)
    read: Callable[[], _Results] = partial(_results_of, watcher.runs)
    try:
        yield WatchedRun(lambda: read())
    except StopRequested:
        watcher.end(None)
    except BaseException as error:
        watcher.end(error)
        raise
    else:
        watcher.end(None)
    finally:
        ACTIVE.clear()
        # The script may keep `run`, and must not keep its models with it.
        read = partial(copy, read()._replace(lines=watcher.runs.last_summary.copy))
