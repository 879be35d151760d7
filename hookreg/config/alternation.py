"""Validate OPTIMIZER.alternate, the optimizers that take turns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt

from hookreg.config.components import Component
from hookreg.config.values import convert

KEY = "OPTIMIZER.alternate"


@dataclass(frozen=True)
class Turn:
    """One of the optimizers that take turns: its parameters, how often it steps, and its kind."""

    match: list[str] | str | None
    every: int
    optimizer: Component | None


def check_turns(
    entries: Mapping[str, Mapping[str, Any] | None],
    shared: Mapping[str, Any],
    check_optimizer: Callable[[str, Mapping[str, Any]], Component | None],
) -> dict[str, Turn]:
    """Validate each entry. It inherits the `shared` arguments, or only `lr` if of another kind."""
    turns = {}
    for name, entry in entries.items():
        if entry is None:
            continue
        key, own = f"{KEY}.{name}", dict(entry)
        match = convert(f"{key}.match", own.pop("match", None), list[str] | str | None)
        every = convert(f"{key}.every", own.pop("every", 1), PositiveInt)
        is_same_kind = all(own.get(x, shared.get(x)) == shared.get(x) for x in ("name", "_target_"))
        inherited = {x: value for x, value in shared.items() if is_same_kind or x == "lr"}
        turns[name] = Turn(match, every, check_optimizer(key, inherited | own))
    return turns
