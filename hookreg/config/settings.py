"""The engine's settings, the device and the run folder, from a checked config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from torch import nn

from hookreg.config.schema import default_tree
from hookreg.config.validation import ranks_asked_for
from hookreg.core.errors import ConfigError
from hookreg.core.settings import Settings
from hookreg.engine.ranks.group import world_size

_AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def read_settings(
    values: Mapping[str, Any], *, untrained: bool, is_hosted: bool = False
) -> Settings:
    if (asked := ranks_asked_for(values)) not in (1, world_size()):
        raise ConfigError(
            f"DISTRIBUTED asks for {asked} ranks, and this job has {world_size()}. `hookreg train` "
            "starts them itself; a script of yours needs torchrun."
        )
    folder, init_from = run_folder(values["CHECKPOINT.DIR"]), values["CHECKPOINT.INIT_FROM"]
    # A run that is resumed no longer needs the file that it began from.
    may_resume = folder is not None and (folder / "checkpoints").is_dir()
    if init_from is not None and not init_from.is_file() and not may_resume:
        raise ConfigError(f"CHECKPOINT.INIT_FROM: there is no file {init_from}.")
    if values["TEST_ONLY"] and untrained and init_from is None and not may_resume:
        raise ConfigError(
            "TEST_ONLY has no weights to test. Give a file as CHECKPOINT.INIT_FROM, or a run "
            "folder that has checkpoints as CHECKPOINT.DIR."
        )
    batch_size = values["DATA.TRAIN.BATCHSIZE_PER_REPLICA"]
    return Settings(
        seed=values["SEED_VALUE"],
        autocast_dtype=_AUTOCAST[values["AMP.dtype"]],
        num_epochs=values["OPTIMIZER.num_epochs"],
        max_iterations=values["OPTIMIZER.max_iterations"],
        accumulate_steps=values["OPTIMIZER.accumulate_steps"],
        train_batch_size=batch_size,
        test_batch_size=values["DATA.TEST.BATCHSIZE_PER_REPLICA"] or batch_size,
        drop_last=values["DATA.TRAIN.DROP_LAST"],
        num_workers=values["DATA.NUM_DATALOADER_WORKERS"],
        test_every_epochs=values["TEST_EVERY_NUM_EPOCH"],
        test_every_iterations=values["TEST_EVERY_NUM_ITERS"],
        test_only=values["TEST_ONLY"] and not is_hosted,
        is_hosted=is_hosted,
        uneven_inputs=values["DDP.uneven_inputs"],
        find_unused_parameters=values["DDP.find_unused_parameters"],
        stall_timeout=values["DDP.stall_timeout"],
        run_folder=folder,
        init_from=init_from,
        keep_last=values["CHECKPOINT.KEEP_LAST"],
        defaults=default_tree(),
    )


def in_sweep() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def run_folder(named: Path | None) -> Path | None:
    if not in_sweep():
        return named
    job = HydraConfig.get()
    return Path(job.runtime.output_dir) if named is None else named / str(job.sweep.subdir)


def choose_device(name: str, model: nn.Module | None) -> torch.device:
    if name == "auto":
        placed = next(model.parameters(), None) if model is not None else None
        if placed is not None and not placed.is_cpu:
            return placed.device
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(
            f"MACHINE.DEVICE: {name} cannot be used here ({str(error).splitlines()[0]:.120}). "
            "Choose auto, cpu, cuda or cuda:N."
        ) from None
