"""Make the `ConfigRecord` that a run stores: its config and overrides, without their secrets."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hookreg._internal import secrets
from hookreg.core.config_record import ConfigRecord, override_key, short_digest
from hookreg.core.errors import some
from hookreg.runs.folder import launches

Place = tuple[Any, ...]  # the keys and list indices that lead to a value

# A config's cache survives a copy, and is no part of its keys.
_CACHE_KEY = "hookreg.record"
_VARIABLE = re.compile(r"""(?<!\\)\$\{\s*oc\.env\s*:\s*['"]?(\w*)""")
_DEFAULT = re.compile(r"(\$\{\s*oc\.env\s*:[^,{}]*),(?!\s*(null|''|\"\")\s*\})[^{}]*\}")
_MASKED = re.compile(r"^\*{3}$|[:/]\*{3}@|=\*{3}")
_MARKER = "\0from the environment\0"


def keep_overrides(
    cfg: DictConfig, overrides: Sequence[str] | None, config_name: str = "hookreg"
) -> None:
    """Note in the config the overrides and the primary file that it was composed from."""
    recorded = None if overrides is None else _as_recorded(overrides, config_name)
    OmegaConf.get_cache(cfg)[_CACHE_KEY] = {"overrides": recorded}


def _as_recorded(overrides: Sequence[str], config_name: str) -> list[str]:
    own = [text for text in overrides if not re.match(r"hydra[./]", override_key(text))]
    primary = [f"--config-name={config_name}"] * (config_name != "hookreg")
    return secrets.mask_arguments([*primary, *own])


def keep_record(cfg: DictConfig, record: ConfigRecord) -> None:
    """Give a resolved config the record of the config that it was resolved from."""
    OmegaConf.get_cache(cfg)[_CACHE_KEY] = {"record": record}


def _overrides_of(cfg: DictConfig) -> list[str] | None:
    if kept := OmegaConf.get_cache(cfg).get(_CACHE_KEY):
        overrides: list[str] | None = kept.get("overrides")
        return overrides
    if not HydraConfig.initialized():
        return None
    return _as_recorded(overrides_of_job(), str(HydraConfig.get().job.config_name))


def in_sweep() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def overrides_of_job() -> list[str]:
    """Return the running Hydra job's overrides as they were typed, with nothing resolved."""
    return [str(text) for text in OmegaConf.to_container(HydraConfig.get().overrides.task) or ()]


def remember_secrets(cfg: DictConfig, resolved: dict[str, Any]) -> None:
    """Learn a config's secrets, before any message about the config can show one."""
    launches.command()
    secrets.mask_tree(resolved)
    record = OmegaConf.get_cache(cfg).get(_CACHE_KEY, {}).get("record")
    needed = "\n".join([str(Path.cwd()), *_paths_and_metrics(resolved)])
    for _, text in _values(record.config if record else OmegaConf.to_container(cfg)):
        for name in _VARIABLE.findall(str(text)):
            secrets.remember_variable(name, needed, is_a_secret=_is_secret_variable(name))
    secrets.remember_environment(f"{needed}\n{resolved}")


def _paths_and_metrics(resolved: dict[str, Any]) -> Iterator[str]:
    """Yield the values of a config that the user, or a later command, must be able to read."""
    for place, value in _values(resolved):
        if isinstance(value, str) and (
            place[0] == "CHECKPOINT"
            or str(place[-1]).endswith("metric")
            or value.startswith(("/", "~/", "./", "../"))
            or os.path.exists(value)  # noqa: PTH110 (never raises)
        ):
            yield value


def record_of(cfg: DictConfig, tree: dict[str, Any]) -> ConfigRecord:
    """Return the record of `tree`, which is `cfg` resolved and checked."""
    if record := OmegaConf.get_cache(cfg).get(_CACHE_KEY, {}).get("record"):
        assert isinstance(record, ConfigRecord)
        return record
    config, references = secrets.mask_tree(tree), dict[str, str | None]()
    given = dict(_values(tree))
    for place, text in _from_environment(cfg).items():
        if (value := _value_at(tree, place)) is not _MARKER:
            is_secret = _reads_a_secret(text) or _value_at(config, place) == secrets.MASK
            text = _DEFAULT.sub(r"\1}", text) if is_secret else text
            given[place] = text
            _set_at(config, place, secrets.mask_value(text))
            digest = short_digest(secrets.mask_tree(value))
            references[dotted(place)] = None if is_secret else digest
    masked = [dotted(place) for place, x in _with_mask(config) if x != given.get(place)]
    overrides = _overrides_of(cfg)
    overrides = overrides and secrets.mask_arguments(overrides)
    return ConfigRecord(config, references, overrides, in_sweep(), masked)


def _from_environment(cfg: DictConfig) -> dict[Place, str]:
    """Return the text of each value that reads the environment, itself or through other keys."""
    written = {key: x for key, x in _container(cfg).items() if key != "hydra"}
    texts = {place: x for place, x in _values(written) if isinstance(x, str) and "${" in x}
    direct = {place for place, text in texts.items() if _VARIABLE.search(text)}
    if not direct:
        return {}
    for place in direct:
        _set_at(written, place, _MARKER)
    marked = OmegaConf.create(written)
    OmegaConf.set_cache(marked, OmegaConf.get_cache(cfg))

    def is_marked(place: Place) -> bool:
        try:
            return _MARKER[1:-1] in str(_plain(_value_at(marked, place)))
        except OmegaConfBaseException:  # a resolver was given the marker in place of a number
            return True

    return {place: text for place, text in texts.items() if is_marked(place)}


def _reads_a_secret(text: str) -> bool:
    return any(map(_is_secret_variable, _VARIABLE.findall(text)))


def _is_secret_variable(name: str) -> bool:
    return secrets.is_secret_name(name) or name.upper().endswith("KEY")


def _container(cfg: DictConfig) -> dict[Any, Any]:
    container = OmegaConf.to_container(cfg)
    assert isinstance(container, dict)
    return container


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _values(node: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if not isinstance(node, dict | list):
        yield place, node
        return
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _values(item, (*place, key))


def _value_at(tree: Any, place: Place) -> Any:
    """Return the value at a place, or the marker if checking the config has removed the place."""
    for key in place:
        try:
            tree = tree[key]
        except (LookupError, TypeError):
            return _MARKER
    return tree


def _set_at(tree: Any, place: Place, value: Any) -> None:
    _value_at(tree, place[:-1])[place[-1]] = value


def dotted(place: Place) -> str:
    return ".".join(map(str, place))


def as_written(record: ConfigRecord) -> dict[str, Any]:
    """Return the config as OmegaConf is to read it: only a reference is an interpolation."""
    tree = copy.deepcopy(record.config)
    for place, value in _values(record.config):
        if isinstance(value, str) and dotted(place) not in record.references:
            _set_at(tree, place, re.sub(r"(\\*)\$\{", r"\1\1\\${", value))
    return tree


def _with_mask(tree: dict[str, Any]) -> list[tuple[Place, str]]:
    return [(place, x) for place, x in _values(tree) if isinstance(x, str) and secrets.MASK in x]


def masked_keys(written: dict[str, Any], record: ConfigRecord) -> list[str]:
    """Return the keys of a stored config whose secret was not stored.

    The checkpoint's `record` tells a mask from asterisks that the user typed.
    """
    typed = [x for x in _with_mask(as_written(record)) if dotted(x[0]) not in record.masked_keys]
    return [dotted(place) for place, x in _with_mask(written) if (place, x) not in typed]


def masked_notices(tree: dict[str, Any]) -> list[str]:
    """Return a notice for a config that was copied from a run folder with its secrets masked."""
    keys = [dotted(place) for place, x in _values(tree) if _MASKED.search(str(x))]
    notice = f"{some(keys)}: {secrets.MASK} stands for a secret that was not stored."
    return [f"{notice} If it is needed, give it again."] if keys else []


def without_missing_secrets(written: dict[str, Any]) -> dict[str, Any]:
    """Mask each reference to a secret that this environment lacks, for a job that may need none."""
    tree, cfg = copy.deepcopy(written), OmegaConf.create(written)
    for place, text in _values(written):
        if isinstance(text, str) and _VARIABLE.search(text):
            try:
                _value_at(cfg, place)
            except OmegaConfBaseException:
                if _reads_a_secret(text) or secrets.is_secret_name(place[-1]):
                    _set_at(tree, place, secrets.MASK)
    return tree


def literal(path: Path | str) -> str:
    """Return a path as a config's value, in which OmegaConf sees no interpolation."""
    return str(path).replace("${", r"\${")
