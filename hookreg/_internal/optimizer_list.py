"""Several optimizers as one: those that serve one loss, and those that take turns."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hookreg.core.errors import ConfigError


class OptimizerList(Optimizer):
    """An optimizer that steps several optimizers together.

    Its `param_groups` are theirs, in order, and its state dict has the usual layout.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        first, *others = (optimizer.defaults for optimizer in optimizers)
        common = {key: x for key, x in first.items() if all(key in other for other in others)}
        # Optimizer.__init__ would make groups and a state of its own.
        self.__setstate__({"optimizers": list(optimizers), "defaults": common})

    optimizers: list[Optimizer]

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    def count_shared(self) -> int:
        """Return how many times a parameter is in a further optimizer."""
        parameters = [p for group in self.param_groups for p in group["params"]]
        return len(parameters) - len(set(parameters))

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> ChainMap[Any, Any]:  # type: ignore[override]
        return _States(*(optimizer.state for optimizer in self.optimizers))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizers[-1].add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        state: dict[int, Any] = {}
        groups, numbers = [], count()
        for own in (optimizer.state_dict() for optimizer in self.optimizers):
            new = {old: next(numbers) for group in own["param_groups"] for old in group["params"]}
            state |= {new[old]: value for old, value in own["state"].items()}
            groups += [
                x | {"params": [new[old] for old in x["params"]]} for x in own["param_groups"]
            ]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        remaining = iter(state_dict["param_groups"])
        for optimizer in self.optimizers:
            groups = [next(remaining) for _ in optimizer.param_groups]
            own = {number for group in groups for number in group["params"]}
            state = {number: x for number, x in state_dict["state"].items() if number in own}
            optimizer.load_state_dict({"state": state, "param_groups": groups})


class Alternating(OptimizerList):
    """An optimizer of named optimizers that take turns, each with a loss of its own."""

    def __init__(self, named: Mapping[str, Optimizer], every: Mapping[str, int]) -> None:
        """An optimizer has a turn in one of `every` updates, and by default in all."""
        super().__init__(list(named.values()))
        self.named, self.every = dict(named), {name: every.get(name, 1) for name in named}
        if 1 not in self.every.values():
            raise ConfigError("OPTIMIZER.alternate: at least one optimizer needs every: 1.")
        # The first that has a turn in each step.
        self.leading = self.current = next(name for name, n in self.every.items() if n == 1)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("named", "every", "leading", "current")}
        return super().__getstate__() | own

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.named[self.current].step()


class _States(ChainMap[Any, Any]):
    """A view of several optimizers' `state`, which finds the one that has a parameter.

    Each is a defaultdict, so a plain ChainMap would always answer from the first.
    """

    def __getitem__(self, parameter: Any) -> Any:
        return next((state[parameter] for state in self.maps if parameter in state), {})


def members(optimizer: Optimizer) -> list[Optimizer]:
    if not isinstance(optimizer, OptimizerList):
        return [optimizer]
    return [member for each in optimizer.optimizers for member in members(each)]


def class_names(optimizer: Optimizer) -> str:
    return " and ".join(type(each).__name__ for each in members(optimizer))


def parameters_of(optimizer: Optimizer) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def closure_error(optimizer: Optimizer) -> ConfigError:
    """Make the error for an optimizer that needs a closure where hookreg can give it none."""
    return ConfigError(
        f"{type(optimizer).__name__} needs a closure, and so hookreg.run and one rank."
    )
