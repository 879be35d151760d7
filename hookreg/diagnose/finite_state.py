"""Whether the weights, the buffers and the optimizer's state are all finite."""

from __future__ import annotations

from torch import Tensor

from hookreg.core.errors import some
from hookreg.core.finite import Health, health
from hookreg.core.incident import Incident
from hookreg.core.modules import named_buffers
from hookreg.core.task import Task


class FiniteStateCheck:
    """Infinity that a tensor held from the start, or minus infinity in a buffer, is by design."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._masked = {n for n, p in task.trained_parameters if health(p) is Health.MASKED}
        self._placeholders = {
            n for n, b in named_buffers(task.base_model).items() if health(b) is Health.BROKEN
        }

    def check(self) -> Incident | None:
        parameters = self.task.trained_parameters
        weights = [
            name
            for name, parameter in parameters
            if health(parameter) not in (Health.FINITE, name in self._masked and Health.MASKED)
        ]
        buffers = [
            name
            for name, buffer in named_buffers(self.task.base_model).items()
            if name not in self._placeholders and health(buffer) is Health.BROKEN
        ]
        states = {
            f"the optimizer's {key} for {name}": name
            for name, parameter in parameters
            for key, value in self.task.optimizer.state.get(parameter, {}).items()
            if isinstance(value, Tensor) and health(value) is not Health.FINITE
        }
        if not (weights or buffers or states):
            return None
        return Incident(
            "nonfinite_state",
            f"not finite: {some([*weights, *buffers] or states)}.\nThis state is not saved.",
            "stop",
            parameters=weights or list(dict.fromkeys(states.values())) or None,
            module=None if weights or not buffers else buffers[0].rpartition(".")[0],
        )
