"""Derive the engine's settings and the run folder from a validated config."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from hookreg.checkpoint.store import CheckpointConfig
from hookreg.config.recording import in_sweep
from hookreg.config.schema import default_tree
from hookreg.config.validation import Config
from hookreg.core.errors import ConfigError
from hookreg.core.settings import AmpConfig, HooksConfig, OptimizerConfig, RunConfig, Settings
from hookreg.data.config import DataConfig, TrainDataConfig
from hookreg.distributed.ddp import DdpConfig
from hookreg.distributed.group import DistributedConfig, check_rank_count

_FOR_THE_RUN = (
    *(RunConfig, DataConfig, TrainDataConfig),
    *(OptimizerConfig, AmpConfig, HooksConfig, DdpConfig),
)


def read_settings(config: Config, *, untrained: bool) -> Settings:
    check_rank_count(config[DistributedConfig])
    folder, init_from = _folder_of_task(config), config[CheckpointConfig].INIT_FROM
    mirror = None if config[RunConfig].TEST_ONLY else mirror_url(config, folder)
    # A run that is resumed no longer needs the file that it began from.
    may_resume = bool(mirror) or (folder is not None and (folder / "checkpoints").is_dir())
    if init_from is not None and not init_from.exists() and not may_resume:
        raise ConfigError(f"CHECKPOINT.INIT_FROM: there is no file {init_from}.")
    if config[RunConfig].TEST_ONLY and untrained and init_from is None and not may_resume:
        raise ConfigError(
            "TEST_ONLY has no weights to test. Give a file as CHECKPOINT.INIT_FROM, or a run "
            "folder that has checkpoints as CHECKPOINT.DIR."
        )
    sections: dict[type, object] = {section: config[section] for section in _FOR_THE_RUN}
    sections[CheckpointConfig] = replace(config[CheckpointConfig], DIR=folder, MIRROR=mirror)
    return Settings(sections, default_tree(), config.record)


def _folder_of_task(config: Config) -> Path | None:
    """Return the run folder. A sweep's job has one, so its further tasks get subfolders of it."""
    folder = run_folder(config)
    if folder is None or config[CheckpointConfig].DIR is not None:
        return folder
    job = HydraConfig.instance().cfg
    assert isinstance(job, DictConfig)
    counts = OmegaConf.get_cache(job)["hookreg.tasks"]
    # A task that only tests is to find the weights of the latest that trains.
    number = counts["trained"] = counts.get("trained", 0) + (not config[RunConfig].TEST_ONLY)
    return folder / str(number) if number > 1 else folder


def mirror_url(config: Config, folder: Path | None) -> str | None:
    """Return the mirror of the run in `folder`. In a sweep, each run has a subfolder of MIRROR."""
    url, job_folder = config[CheckpointConfig].MIRROR, run_folder(config)
    if url is None or not in_sweep():
        return url
    # A job's further tasks lie beside its first, because a mirror holds nothing but its run.
    task = f".{folder.name}" if folder and folder != job_folder else ""
    return f"{url.rstrip('/')}/{HydraConfig.get().sweep.subdir}{task}"


def run_folder(config: Config) -> Path | None:
    named = config[CheckpointConfig].DIR
    if not in_sweep():
        return named
    job = HydraConfig.get()
    return Path(job.runtime.output_dir) if named is None else named / str(job.sweep.subdir)
