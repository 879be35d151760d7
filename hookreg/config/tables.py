"""Build a CSV dataset, so that all of a run's files and launches read their columns alike."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hookreg.checkpoint.store import CheckpointConfig, checkpoints_in, peek
from hookreg.checkpoint.weight_files import default_checkpoint
from hookreg.components.data.columns import Columns
from hookreg.components.data.csv_file import OPTIONS
from hookreg.components.data.subsets import whole
from hookreg.components.data.table import CsvFile, Table
from hookreg.config.settings import run_folder
from hookreg.config.trained import Trained
from hookreg.config.validation import Config
from hookreg.core.errors import ConfigError
from hookreg.core.settings import RunConfig
from hookreg.data.config import DataConfig, ValDataConfig


def build_table(
    config: Config, file: CsvFile, role: str, train: Any, trained: Trained | None
) -> Table:
    """Read the file for `role`, with the columns of `train` or of the run's checkpoint."""
    if isinstance(train := whole(train), Table):
        columns: Columns | None = train.columns
    else:
        columns = trained.columns if trained else _saved_columns(config)
    if columns is None and role != "train":
        raise ConfigError(f"{file.root} takes its columns from the training data, so use DATA=csv.")
    for key, now in file.choices().items():
        if columns is not None and (was := columns.chosen_by[key]) != now:
            raise ConfigError(
                f"{OPTIONS}.{key} is {was} for this run's model, and cannot change to {now}. For a "
                "new run, choose another CHECKPOINT.DIR."
            )
    if role == "train":
        return file.read(columns, fraction=config[ValDataConfig].FRACTION or 0.0)
    predicts = trained is not None and trained.predicts
    table = file.read(columns, has_targets=not predicts)
    if not predicts and _is_training_file(config, file.root):
        problem = f"{file.root} is the training file, so the {role} data has the training rows."
        if trained is None:
            raise ConfigError(f"{problem} Name another as +{config.splits[role].key}.DATASET.root.")
        table.notices.append(problem)
    return table


def _is_training_file(config: Config, path: Path) -> bool:
    train = config.splits["train"].dataset
    root = (train and train.arguments.get("root")) or config[DataConfig].ROOT
    return root is not None and Path(root).resolve() == path.resolve()


def _saved_columns(config: Config) -> Columns | None:
    """Return the columns of the checkpoint that this launch will resume or test, if any."""
    folder, source = run_folder(config), config[CheckpointConfig].INIT_FROM
    paths = checkpoints_in(folder)[::-1] if folder else []
    if source is not None and config[RunConfig].TEST_ONLY:
        paths = [default_checkpoint(source) if checkpoints_in(source) else source]
    state = next(filter(None, map(peek, paths)), {})
    saved = state.get("data", {}).get("train", {}).get("columns")
    return Columns.from_dict(saved) if saved else None
