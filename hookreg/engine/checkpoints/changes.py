"""How the config differs from the one in a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hookreg.core.errors import ConfigError
from hookreg.core.keys import leaves


def config_changes(
    old: Mapping[str, Any], new: Mapping[str, Any], defaults: Mapping[str, Any]
) -> list[str]:
    now = _as_text(new)
    # A key that a later hookreg has added is no change while it has its default.
    was = {key: x for key, x in _as_text(defaults).items() if now.get(key) == x} | _as_text(old)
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


def _as_text(config: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(value) for key, value in leaves(config) if value != {}}
