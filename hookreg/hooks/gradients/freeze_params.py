"""Holds parameters still for the first steps of a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import ClassVar

from pydantic import NonNegativeInt

from hookreg.core.errors import ConfigError, did_you_mean
from hookreg.core.hook import Hook, Switch
from hookreg.core.registry import register_hook
from hookreg.core.task import Task

KEY = "MODEL.TEMP_FROZEN_PARAMS_ITER_MAP"


@register_hook("freeze_params")
class FreezeParams(Hook):
    config_switch = Switch(KEY)
    config_keys: ClassVar[Mapping[str, str]] = {"entries": KEY}

    def __init__(self, entries: Sequence[tuple[str, NonNegativeInt]] = ()) -> None:
        self.entries = entries
        self._thaws_at: dict[str, int] = {}

    def on_start(self, task: Task) -> None:
        names = [name for name, _ in task.trained_parameters]
        for pattern, steps in self.entries:
            # VISSL's configs name parameters as they are under DDP.
            patterns = (pattern, pattern.removeprefix("module."))
            matches = [name for name in names if any(fnmatchcase(name, p) for p in patterns)]
            if not matches:
                hint = did_you_mean(pattern, names)
                raise ConfigError(f"{KEY}: no parameter matches {pattern}.{hint}")
            for name in matches:
                self._thaws_at[name] = max(steps, self._thaws_at.get(name, 0))

    def on_backward(self, task: Task) -> None:
        for name, parameter in task.trained_parameters:
            if task.iteration < self._thaws_at.get(name, 0):
                # Not zero, with which weight decay and momentum would still move it.
                parameter.grad = None
