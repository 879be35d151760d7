"""Notices of chosen files that hold nothing, carried from composing to the run."""

from __future__ import annotations

from contextvars import ContextVar
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

# Those of the latest composition, which is the job's own when Hydra starts one.
_empty: ContextVar[tuple[Path, ...]] = ContextVar("empty_files", default=())
_CACHE_KEY = "hookreg.empty_files"


def forget_empty_files() -> None:
    _empty.set(())


def note_empty_file(path: Path) -> None:
    _empty.set((*_empty.get(), path))


def keep_empty_files(cfg: DictConfig) -> None:
    """A config's cache survives a copy, and is no part of its keys."""
    OmegaConf.get_cache(cfg)[_CACHE_KEY] = {"paths": _empty.get()}


def empty_file_notices(cfg: DictConfig) -> list[str]:
    of_job = _empty.get() if HydraConfig.initialized() else ()
    paths = OmegaConf.get_cache(cfg).get(_CACHE_KEY, {}).get("paths", of_job)
    return [f"{path} is empty, so it sets nothing." for path in dict.fromkeys(paths)]
