"""The config for `hookreg resume`: a run's own, with the new overrides."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from hookreg.checkpoint.changes import LENGTHS, UNSET, config_changes
from hookreg.config.config_file import read_written_config
from hookreg.config.overrides import parse
from hookreg.config.recording import as_written, keep_overrides, literal, masked_keys
from hookreg.core.config_record import ConfigRecord, override_key
from hookreg.core.errors import ConfigError, some
from hookreg.runs.commands.group_choices import choices_in, values_to_keep
from hookreg.runs.commands.run import SavedRun
from hookreg.runs.commands.saved_config import compose_over, fitted_config, unresolved
from hookreg.runs.folder import launches
from hookreg.runs.folder.location import fork_of


def config_to_resume(saved: SavedRun, into: Path) -> DictConfig:
    """Return the config that continues a run in the folder `into`."""
    _refuse_parts_from_code(saved)
    for key in filter(saved.overrides_key, ("TEST_ONLY", "CHECKPOINT.DIR")):
        advice = "Use hookreg test." if key == "TEST_ONLY" else "--into names a new folder."
        raise ConfigError(f"{key} cannot be overridden here. {advice}")
    written = _settings_to_start_from(saved, into)
    written = written | {"CHECKPOINT": written["CHECKPOINT"] | {"MIRROR": _mirror(saved, into)}}
    masked = masked_keys(written, saved.record)
    if lost := [key for key in masked if not _is_given(key, saved.overrides)]:
        raise ConfigError(
            f"The run's secrets were not stored: {some(lost)}. Give each again, as in "
            f"{lost[0]}='${{oc.env:NAME}}'."
        )
    choices = choices_in(saved.overrides, saved.config_dir)
    same = [x.group for x in choices if x.names_the_component_of(written)]
    tree = fitted_config(written, saved.folder, saved.overrides, (), unchanged=same)
    earlier = _overrides_so_far(saved, tree)
    tree.CHECKPOINT.DIR = literal(into)
    overrides = _repeatable(saved.overrides, tree)
    cfg = compose_over(tree, overrides, saved.config_dir, values_to_keep(written, choices))
    kept = [x for x in earlier or () if not _is_given(override_key(x), saved.overrides)]
    keep_overrides(cfg, None if earlier is None else [*kept, *saved.overrides])
    return cfg


def _settings_to_start_from(saved: SavedRun, into: Path) -> dict[str, Any]:
    """Return the folder's config, or for a fork the config of its checkpoint.

    A checkpoint that was the end of its launch gets the length that the run has today.
    """
    if into != saved.folder and saved.record.config:
        written, latest = as_written(saved.record), saved.written
    elif (source := fork_of(into).get("source")) and not (into / "log.txt").exists():
        # A fork that was killed before its first launch was accepted.
        written, latest = saved.written, read_written_config(Path(source)) or saved.written
    else:
        return saved.written
    if not _has_reached_its_length(saved.state, written["OPTIMIZER"]):
        return written
    lengths = {key: x for key, x in latest["OPTIMIZER"].items() if f"OPTIMIZER.{key}" in LENGTHS}
    return written | {"OPTIMIZER": written["OPTIMIZER"] | lengths}


def _mirror(saved: SavedRun, into: Path) -> str | None:
    """Return the mirror of the run in `into`. A fork does not inherit its source's."""
    url: str | None = saved.written["CHECKPOINT"].get("MIRROR")
    is_new_fork = into != saved.folder or (fork_of(into) and not (into / "log.txt").exists())
    if url is None or is_new_fork:
        return None
    # A sweep's job has recorded the mirror of the whole sweep.
    if saved.record.in_sweep and url == as_written(saved.record)["CHECKPOINT"].get("MIRROR"):
        return f"{url.rstrip('/')}/{literal(into.resolve().name)}"
    return url


def _has_reached_its_length(state: dict[str, Any], optimizer: dict[str, Any]) -> bool:
    length, done = optimizer.get("max_iterations"), state.get("iteration", 0)
    if length is None:
        feeds = state.get("ranks", [{}])[0].get("data", {})
        length, done = optimizer["num_epochs"], feeds.get("train", {}).get("epoch", 0)
    return isinstance(length, int) and done >= length


def _refuse_parts_from_code(saved: SavedRun) -> None:
    # Release 2 counted the config among these parts, and did not count hooks.
    given = [x.replace("_", " ") for x in saved.built["given"] if x != "cfg" and " " not in x]
    if "overrides" not in saved.state and (earlier := launches.read(saved.folder)):
        given = given or ["hooks"] * (earlier[-1].get("command", [""])[0] != "hookreg")
    if given:
        raise ConfigError(
            f"This run was started by a script, and its config cannot build its {some(given)}. "
            f"To resume it, run the script again with CHECKPOINT.DIR={saved.folder}."
        )


def _is_given(key: str, overrides: Sequence[str]) -> bool:
    """Return whether an override sets this key, or a list or section that holds it."""
    names = (override_key(text) for text in overrides)
    return any(key == name or (key.startswith(f"{name}.") and "." in name) for name in names)


def _overrides_so_far(saved: SavedRun, tree: DictConfig) -> list[str] | None:
    """Return the checkpoint's overrides, and one for each value of `tree` that is newer."""
    record, earlier = saved.record, saved.record.overrides
    if earlier is None and (earlier := launches.last_overrides(saved.folder)) is None:
        return None
    changes = config_changes(ConfigRecord(as_written(record)), ConfigRecord(unresolved(tree)), {})
    return [*earlier, *(f"{change.key}={change.now}" for change in changes if change.now != UNSET)]


def _repeatable(overrides: Sequence[str], tree: DictConfig) -> list[str]:
    """Adapt `+key` and `~key` overrides, so they still work if the same command ran before."""
    kept = []
    for text in overrides:
        parsed = parse(text)
        assert parsed is not None
        key = parsed.key_or_group
        is_there = _has_key(tree, key) if "." in key else None
        if parsed.is_add() and is_there:
            kept.append(f"+{text}")
        elif not (parsed.is_delete() and is_there is False):
            kept.append(text)
    return kept


def _has_key(tree: DictConfig, key: str) -> bool:
    absent = object()
    try:
        return OmegaConf.select(tree, key, default=absent) is not absent
    except InterpolationResolutionError:  # its variable is no longer set
        return True
