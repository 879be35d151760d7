"""The keys under DATA."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

ComponentSpec = dict[str, Any] | str | None  # text is short for {name: text}


@dataclass(frozen=True)
class DataConfig:
    """Holds the keys under DATA that concern all splits.

    Config:
        ROOT: The folder or file of data on disk.
        NUM_DATALOADER_WORKERS: Worker processes. A `TensorDataset` needs none: it is indexed a
            batch at a time.
        MAX_BAD_SAMPLES: How many distinct samples that raise when read may be left out.
        EXTRA: Further sets to evaluate, by name.
    """

    ROOT: Path | None = None
    NUM_DATALOADER_WORKERS: NonNegativeInt = 0
    MAX_BAD_SAMPLES: NonNegativeInt = 0
    EXTRA: dict[str, dict[str, Any] | None] = field(default_factory=dict)  # each as DATA.TEST


@dataclass(frozen=True)
class TrainDataConfig:
    """Holds the keys under DATA.TRAIN.

    Config:
        DATASET: The training data.
        BATCHSIZE_PER_REPLICA: The batch size on each rank.
        DROP_LAST: Leave out a short last batch.
        DATA_LIMIT: If positive, use only this many samples.
        COLLATE_FUNCTION: How samples become a batch: `pad`, `list` or yours.
        SAMPLER: `class_balanced`, `length_buckets` or your own. By default the data is shuffled.
        BATCH_TRANSFORM: Changes each batch on the device, as mixup does.
    """

    DATASET: dict[str, Any] = field(default_factory=dict)
    BATCHSIZE_PER_REPLICA: PositiveInt = 32
    DROP_LAST: bool = False
    DATA_LIMIT: int = -1
    COLLATE_FUNCTION: ComponentSpec = None
    SAMPLER: ComponentSpec = None
    BATCH_TRANSFORM: ComponentSpec = None


@dataclass(frozen=True)
class TestDataConfig:
    """Holds the keys under DATA.TEST.

    Config:
        DATASET: The test data; may be empty.
        BATCHSIZE_PER_REPLICA: The batch size; by default that of training.
        DATA_LIMIT: If positive, use only this many samples.
        COLLATE_FUNCTION: The collate function; by default that of training.
    """

    DATASET: dict[str, Any] | None = field(default_factory=dict)
    BATCHSIZE_PER_REPLICA: PositiveInt | None = None
    DATA_LIMIT: int = -1
    COLLATE_FUNCTION: ComponentSpec = None


@dataclass(frozen=True)
class ValDataConfig(TestDataConfig):
    """Holds the keys under DATA.VAL.

    Config:
        DATASET: The validation data.
        BATCHSIZE_PER_REPLICA: The batch size; by default that of the test data.
        DATA_LIMIT: If positive, use only this many samples.
        COLLATE_FUNCTION: The collate function; by default that of training.
        FRACTION: The share of the training data to hold out for validation.
    """

    DATASET: dict[str, Any] | None = None
    FRACTION: Annotated[float, Field(gt=0, lt=1)] | None = None
