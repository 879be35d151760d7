"""Composing a run's config.yaml again, on this machine and with new overrides."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from hookreg._internal.keys import leaves
from hookreg.config.composition import compose
from hookreg.config.overrides import parse
from hookreg.config.recording import literal
from hookreg.config.schema import default_tree
from hookreg.runs.folder import launches

_GROUPS = ("MODEL", "DATA", "LOSS", "AMP", "DDP", "FSDP", "OPTIMIZER", "OPTIMIZER/lr_schedule")
_PATHS = (".ROOT", ".DATASET.root")


def fitted_config(
    written: dict[str, Any],
    folder: Path,
    overrides: Sequence[str],
    given: Collection[str],
    unchanged: Collection[str] = (),
) -> DictConfig:
    """Return a run's config with its files found, and without what the overrides replace.

    `given` names the parts that the run got from Python code. `unchanged` names the groups whose
    new option has the component that the run has.
    """
    tree = DictConfig(written)
    _find_files(tree, written, folder)
    chosen = {x.key_or_group for x in map(parse, overrides) if x}
    _drop_replaced(tree, chosen.difference(unchanged), set(given))
    return tree


def compose_over(
    tree: DictConfig,
    overrides: Sequence[str],
    config_dir: Path | None,
    kept: dict[str, Any] | None = None,
) -> DictConfig:
    """Apply overrides, of keys or of groups, to a whole config. `kept` overrules the groups."""
    groups = [*({group: None} for group in _GROUPS), {"HOOKS": []}]
    node = {"defaults": ["hookreg_defaults", "_self_", *groups, "hookreg_kept"]} | unresolved(tree)
    _clear_replaced_references(node, overrides)
    ConfigStore.instance().store("hookreg_kept", kept or {}, provider="hookreg")
    ConfigStore.instance().store("hookreg_saved_run", node, provider="hookreg")
    return compose(overrides, config_dir=config_dir, config_name="hookreg_saved_run")


def _clear_replaced_references(node: dict[str, Any], overrides: Sequence[str]) -> None:
    """Empty each reference that an override replaces, because Hydra would resolve it first."""
    for override in filter(None, map(parse, overrides)):
        *parents, last = override.key_or_group.split(".")
        section: Any = node
        for parent in parents:
            section = section.get(parent) if isinstance(section, dict) else None
        if isinstance(section, dict) and isinstance(x := section.get(last), str) and "${" in x:
            section[last] = ""


def _find_files(tree: DictConfig, written: dict[str, Any], folder: Path) -> None:
    """Look for relative paths and modules where the run was started, and then here."""
    starts = [Path(x["cwd"]) for x in reversed(launches.read(folder)) if "cwd" in x]
    starts = [start for start in starts if start.is_dir() and start != Path.cwd()]
    sys.path += [str(start) for start in starts if str(start) not in sys.path]

    def found(path: str) -> str:
        places = (start / path for start in starts)
        return next((literal(place) for place in places if place.exists()), path)

    tree.IMPORTS = [found(x) if x.endswith(".py") else x for x in written["IMPORTS"]]
    for key, value in leaves(written["DATA"], "DATA"):
        if key.endswith(_PATHS) and isinstance(value, str) and found(value) != value:
            OmegaConf.update(tree, key, found(value))


def _drop_replaced(tree: DictConfig, chosen: set[str], given: set[str]) -> None:
    """Empty the saved sections that an override replaces, or that the run was given in Python."""
    if "MODEL" in chosen or "model" in given:
        tree.MODEL.NET = {}
    if "LOSS" in chosen:
        tree.LOSS = {}
    if "OPTIMIZER" in chosen:
        for argument in set(tree.OPTIMIZER) - default_tree()["OPTIMIZER"].keys():
            del tree.OPTIMIZER[argument]
    if "OPTIMIZER/lr_schedule" in chosen:
        tree.OPTIMIZER.lr_schedule = {}
    if "DATA" in chosen or "train_data" in given:
        tree.DATA.TRAIN.DATASET, tree.DATA.TEST.DATASET = {}, {}
        tree.DATA.TRAIN.SAMPLER, tree.DATA.VAL, tree.DATA.EXTRA = None, {}, {}
    if chosen & {"DATA", "DATA.ROOT"} and tree.TEST_ONLY:  # a limit was for the run's own data
        OmegaConf.update(tree, "DATA.TEST.DATA_LIMIT", -1)
    if given & {"meters", "loss"}:
        tree.METERS = {}
        tree.CHECKPOINT.BEST_METRIC = None


def unresolved(tree: DictConfig) -> dict[Any, Any]:
    container = OmegaConf.to_container(tree)
    assert isinstance(container, dict)
    return container
