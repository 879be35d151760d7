"""How the config differs from the one in a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from hookreg.core.errors import ConfigError


def config_changes(
    old: Mapping[str, Any], new: Mapping[str, Any], defaults: Mapping[str, Any]
) -> list[str]:
    now = dict(_leaves(new))
    # A key that a later hookreg has added is no change while it has its default.
    was = {key: x for key, x in _leaves(defaults) if now.get(key) == x} | dict(_leaves(old))
    return [
        f"{key}: {was.get(key, 'unset')} -> {now.get(key, 'unset')}"
        for key in sorted(was.keys() | now.keys())
        if was.get(key) != now.get(key) and key != "CHECKPOINT.DIR"
    ]


def refuse_spent_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """These act once, when a run begins, so a new value could only be ignored."""
    if old["SEED_VALUE"] != new["SEED_VALUE"]:
        raise ConfigError("SEED_VALUE cannot change in the middle of a run")
    if new["CHECKPOINT"]["INIT_FROM"] not in (None, old["CHECKPOINT"]["INIT_FROM"]):
        raise ConfigError("CHECKPOINT.INIT_FROM is read only when a run begins")


def _leaves(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", str(value)
