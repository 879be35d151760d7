"""The keys under DATA."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt


@dataclass(frozen=True)
class DataConfig:
    ROOT: Path | None = None
    NUM_DATALOADER_WORKERS: NonNegativeInt = 0
    MAX_BAD_SAMPLES: NonNegativeInt = 0


@dataclass(frozen=True)
class TrainDataConfig:
    DATASET: dict[str, Any] = field(default_factory=dict)
    BATCHSIZE_PER_REPLICA: PositiveInt = 32
    DROP_LAST: bool = False


@dataclass(frozen=True)
class TestDataConfig:
    DATASET: dict[str, Any] | None = field(default_factory=dict)
    BATCHSIZE_PER_REPLICA: PositiveInt | None = None
