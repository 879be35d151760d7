"""What the engine needs from the config, as plain values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True, kw_only=True)
class Settings:
    seed: int
    autocast_dtype: torch.dtype | None
    num_epochs: int
    max_iterations: int | None
    accumulate_steps: int
    train_batch_size: int
    test_batch_size: int
    drop_last: bool
    num_workers: int
    test_every_epochs: int
    test_every_iterations: int | None
    test_only: bool
    is_hosted: bool  # in a loop that is not hookreg's
    uneven_inputs: str
    find_unused_parameters: bool
    stall_timeout: float
    run_folder: Path | None
    init_from: Path | None
    keep_last: int | None
    defaults: Mapping[str, Any]  # of the config
