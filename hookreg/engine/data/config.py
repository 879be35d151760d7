"""The keys under DATA."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

ComponentSpec = dict[str, Any] | str | None  # text is short for {name: text}


@dataclass(frozen=True)
class DataConfig:
    ROOT: Path | None = None
    NUM_DATALOADER_WORKERS: NonNegativeInt = 0
    MAX_BAD_SAMPLES: NonNegativeInt = 0
    EXTRA: dict[str, dict[str, Any] | None] = field(default_factory=dict)  # each as DATA.TEST


@dataclass(frozen=True)
class TrainDataConfig:
    DATASET: dict[str, Any] = field(default_factory=dict)
    BATCHSIZE_PER_REPLICA: PositiveInt = 32
    DROP_LAST: bool = False
    DATA_LIMIT: int = -1
    COLLATE_FUNCTION: ComponentSpec = None
    SAMPLER: ComponentSpec = None
    BATCH_TRANSFORM: ComponentSpec = None


@dataclass(frozen=True)
class TestDataConfig:
    DATASET: dict[str, Any] | None = field(default_factory=dict)
    BATCHSIZE_PER_REPLICA: PositiveInt | None = None
    DATA_LIMIT: int = -1
    COLLATE_FUNCTION: ComponentSpec = None


@dataclass(frozen=True)
class ValDataConfig(TestDataConfig):
    DATASET: dict[str, Any] | None = None
    FRACTION: Annotated[float, Field(gt=0, lt=1)] | None = None
