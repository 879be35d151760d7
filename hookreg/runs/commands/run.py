"""A run folder and one of its checkpoints, as a config that builds the run again."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from hookreg._internal import devices
from hookreg._internal.files import local_path
from hookreg._internal.jsonl import read_json
from hookreg._internal.log import as_plain_text
from hookreg.checkpoint.changes import (
    changed_variables,
    config_changes,
    unset_variables,
    variables_advice,
)
from hookreg.checkpoint.store import (
    best_in,
    checkpoints_in,
    is_checkpoint,
    iteration_of,
    peek,
    peek_newest,
)
from hookreg.checkpoint.weight_files import default_checkpoint
from hookreg.components.data.columns import Columns
from hookreg.components.data.image_folder import ImageFolder
from hookreg.components.data.image_splits import find_splits
from hookreg.components.data.table import CsvFile
from hookreg.config.config_file import read_written_config
from hookreg.config.overrides import accept, parse
from hookreg.config.recording import as_written, literal, without_missing_secrets
from hookreg.config.trained import Trained
from hookreg.config.validation import validate
from hookreg.core.collectives import Collectives
from hookreg.core.config_record import ConfigRecord
from hookreg.core.errors import ConfigError, suggest
from hookreg.core.registry import DATASETS
from hookreg.core.task import Task
from hookreg.data import is_indexable
from hookreg.distributed.group import is_distributed
from hookreg.runs.commands.saved_config import compose_over, fitted_config
from hookreg.runs.folder import outcome
from hookreg.runs.folder.outputs import Outputs

# What build_task may have been given: its key, and the overrides that name it instead.
_PARTS = {
    "model": ("MODEL", "MODEL=custom +MODEL.NET._target_=my_module.make_model"),
    "loss": ("LOSS", "LOSS=custom +LOSS._target_=my_module.Loss"),
    "task_class": ("TASK", "TASK=my_module.MyTask"),
    "test_data": ("DATA", "DATA=custom +DATA.TEST.DATASET._target_=my_module.make_data"),
}
_MAX_READS = 100
# No output of a trained model depends on these.
_TRAINING_ONLY = ("OPTIMIZER", "CHECKPOINT", "DISTRIBUTED", "MACHINE", "SWEEP", "LOG_FREQUENCY")


class SavedRun:
    """A run folder, the checkpoint that a command has chosen in it, and the new overrides."""

    def __init__(
        self, folder: Path, choice: str | None, overrides: Sequence[str], config_dir: Path | None
    ) -> None:
        self.folder = folder
        self.overrides, self.config_dir = [accept(x) for x in overrides], config_dir
        _check_folder(folder)
        self.path, self.label = _choose(folder, choice)
        chosen = self.read(peek)
        self._has_ema = "ema_model" in chosen
        self.state = chosen or peek_newest(folder)
        self.record = ConfigRecord.of({"config": {}} | self.state)
        written = read_written_config(folder) or as_written(self.record)
        if not {"MODEL", "DATA", "MACHINE", "CHECKPOINT", "IMPORTS"} <= written.keys():
            raise ConfigError(f"{folder} has no config.yaml that hookreg wrote.")
        self.written: dict[str, Any] = written
        self.saved = without_missing_secrets(written)
        self.built = {"given": [], "sizes": {}} | self.state.get("built", {})
        if "host" in self.state:
            self.built["given"] = ["model", "loss", "train_data"]
        self.is_fully_recorded = "built" in self.state
        # As overrides, the references whose variable `config` has found to have another value.
        self.changed_references: list[str] = []

    def uses_ema(self, choice: bool | None) -> bool:
        """Return whether to use the EMA weights: by default, if the best metric measured them."""
        metric = str(self.saved.get("CHECKPOINT", {}).get("BEST_METRIC")).partition(".")[0]
        return choice if choice is not None else metric.endswith("_ema") and self._has_ema

    def read(
        self, reader: Callable[[Path], dict[str, Any]], ranks: Collectives | None = None
    ) -> dict[str, Any]:
        """Read the chosen checkpoint, the same one on all `ranks`.

        A run that is training may prune or replace it meanwhile. Its successor is then read.
        """
        gather = (ranks or Collectives()).gather_objects
        for _ in range(_MAX_READS):
            self.path, stamp = gather((self.path, _stamp(self.path)))[0]
            content, failure = {}, None
            try:
                content = reader(self.path)
            except Exception as error:
                failure = error
            if all(gather(stamp is not None and stamp == _stamp(self.path))):
                if failure is not None:
                    raise failure
                return content
            if self.label == "last":
                self.path = _choose(self.folder, "last")[0]
        raise ConfigError(f"{self.path} was deleted or replaced while it was being read.")

    def outputs(self, command: str, *, ema: bool) -> Outputs:
        """Return the outputs of `command` for this run, choice of weights and overrides."""
        run_id = self.state.get("run_id")
        return Outputs(self.folder, command, run_id, self.label, ema, self.overrides)

    def trained(self, *, predicts: bool = False) -> Trained:
        sizes, head = dict(self.built["sizes"]), self.state.get("model", {}).get("head.weight")
        if not self.is_fully_recorded and head is not None:  # each of release 1's networks has it
            sizes["num_classes"] = len(head)
        data = self.state.get("data", {}).get("train", {})
        columns = Columns.from_dict(data["columns"]) if "columns" in data else None
        return Trained(sizes, data.get("classes"), predicts, data.get("whites"), columns)

    def data_digest(self, split: str) -> str | None:
        digest: str | None = self.state.get("data", {}).get(split, {}).get("digest")
        return digest

    def overrides_key(self, prefix: str) -> bool:
        keys = (parsed.key_or_group for parsed in map(parse, self.overrides) if parsed)
        return any(f"{key}.".startswith(f"{prefix}.") for key in keys)

    def require(self, parts: Collection[str], command: str) -> None:
        """Refuse a run whose `parts` came from Python code, unless the overrides name them now."""
        given = set(self.built["given"])
        if given & {"train_data", "val_data"}:
            given.add("test_data")
        lacking = [x for x in parts if x in given and not self.overrides_key(_PARTS[x][0])]
        if lacking:
            words = " and ".join(lacking).replace("_", " ")
            raise ConfigError(
                f"This run's {words} came from Python code, so its config cannot build "
                f"{'them' if lacking[1:] else 'it'}.\n{self.how_to_name(lacking, command)}"
            )

    def how_to_name(self, parts: Collection[str], command: str) -> str:
        overrides = " ".join(_PARTS[part][1] for part in parts)
        advice = (
            "Name a class or function that makes each, in a module of the working folder:\n"
            f"hookreg {command} {shlex.quote(str(self.folder))} {overrides}"
        )
        if command != "test":
            return advice
        return (
            f"{advice}\nOr pass the same parts to build_task in your script, with the overrides "
            f"TEST_ONLY=true CHECKPOINT.INIT_FROM={shlex.quote(str(self.path))}."
        )

    def config(self, *, keeps_ranks: bool = False) -> DictConfig:
        """Return the run's config for an evaluation on this machine, with the new overrides."""
        written = self.saved | {"TEST_ONLY": True}
        tree = fitted_config(written, self.folder, self.overrides, self.built["given"])
        ranks = self._ranks() if keeps_ranks and not is_distributed() else 1
        forced = {
            "TEST_MODEL": True,
            "MACHINE.DEVICE": "cpu" if self.saved["MACHINE"]["DEVICE"] == "cpu" else "auto",
            "DISTRIBUTED": {"NUM_PROC_PER_NODE": ranks, "NUM_NODES": 1, "RENDEZVOUS": None},
            "CHECKPOINT.DIR": literal(self.folder),
            "CHECKPOINT.INIT_FROM": literal(self.path),
        }
        if ranks == 1 and not (keeps_ranks and is_distributed()):
            forced["FSDP.strategy"] = "none"
        if not self._has_ema:  # or the live weights would pass for an average
            forced["HOOKS.EMA_MODEL.ENABLE_EMA_METERS"] = False
        if "features" in self.built:
            forced["MODEL.HEAD.in_features"] = self.built["features"]
        for key, value in forced.items():
            OmegaConf.update(tree, key, value)
        for key in filter(
            self.overrides_key, ("TEST_ONLY", "CHECKPOINT.DIR", "CHECKPOINT.INIT_FROM")
        ):
            raise ConfigError(f"{key} cannot be overridden here. --checkpoint chooses the weights.")
        cfg = compose_over(tree, self.overrides, self.config_dir)
        own_root = OmegaConf.select(tree, "DATA.ROOT", throw_on_resolution_failure=False)
        if self.trained().columns and self.overrides_key("DATA.ROOT"):
            _test_on_table(cfg, own_root)
        _test_on_other_root(cfg, own_root)
        self._check_variables(cfg)
        return cfg

    def _check_variables(self, cfg: DictConfig) -> None:
        """Refuse an environment that lacks a variable of the run, and report a changed one."""
        newest = peek_newest(self.folder) or self.state
        if not newest.get("references"):
            return
        record = validate(cfg).record
        changes = [
            x
            for x in changed_variables(config_changes(ConfigRecord.of(newest), record, {}), record)
            if not (x.is_under(_TRAINING_ONLY) or self.overrides_key(x.key))
        ]
        if unset := unset_variables(changes, record):
            what = (
                f"The run in {self.folder} was given {' '.join(unset)}, and this command is not. "
                "Its settings would change:"
            )
            raise ConfigError("\n".join([what, *map(str, changes), variables_advice(unset)]))
        self.changed_references = [f"{x.key}={x.now}" for x in changes]
        for change in changes if os.environ.get("RANK", "0") == "0" else ():
            print(as_plain_text(f"Notice: {change} than it had in the run."), file=sys.stderr)

    def check_data(self, task: Task, command: str) -> None:
        """Refuse data that is neither the run's own nor what was asked for."""
        if self.overrides_key("DATA.ROOT") and any("no dataset reads" in x for x in task.notices):
            raise ConfigError(
                "DATA.ROOT has no effect on this run's data. For a folder of images, add "
                "DATA=image_folder."
            )
        if self.is_fully_recorded or self.overrides_key("DATA") or task.test_data is None:
            return
        # Release 1 did not record that data came from Python, but it did record its length.
        feeds = self.state["ranks"][0]["data"] if "ranks" in self.state else {}
        was = feeds.get("test", {}).get("layout")
        is_indexed = is_indexable(task.test_data) and not isinstance(task.test_data, ImageFolder)
        if was and is_indexed and was != (now := f"{len(task.test_data)} samples"):
            raise ConfigError(
                f"The run's test data was {was}, and its config gives {now}. It may have come from "
                f"Python code. {self.how_to_name(['test_data'], command)}"
            )

    def _ranks(self) -> int:
        """Return the run's world size, which reproduces its metrics, or 1 if too large here."""
        ranks = len(self.state.get("ranks", [None]))
        has_gpus = devices.accelerator() and self.saved["MACHINE"]["DEVICE"] != "cpu"
        room = torch.accelerator.device_count() if has_gpus else max(os.cpu_count() or 1, 4)
        return ranks if ranks <= room else 1


def _check_folder(folder: Path) -> None:
    if not folder.is_dir():
        beside = [path.name for path in folder.parent.glob("*/")]
        hint = f" {suggest(folder.name, beside)}" if beside else ""
        raise ConfigError(f"There is no run folder {folder}.{hint}")
    if not any((folder / name).exists() for name in ("config.yaml", "checkpoints", "best.pt")):
        inside = sorted(path.parent for path in folder.glob("*/config.yaml"))
        hint = f" Choose one of the runs in it, such as {inside[0]}." if inside else ""
        raise ConfigError(f"{folder} is not a run folder: it has no config.yaml.{hint}")


def _stamp(path: Path) -> tuple[int, int] | None:
    """Return a value that changes when the checkpoint is replaced, or None if it is gone."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _choose(folder: Path, choice: str | None) -> tuple[Path, str]:
    if choice is None:
        path = default_checkpoint(folder)
        return path, "best" if path.name == "best.pt" else "last"
    if choice == "best":
        if (best := best_in(folder) or _best_by_outcome(folder)) is None:
            raise ConfigError(
                f"{folder} has no best checkpoint, which CHECKPOINT.BEST_METRIC keeps in training. "
                "Use --checkpoint last."
            )
        return best, choice
    if choice == "last":
        if not (paths := checkpoints_in(folder)):
            raise ConfigError(f"{folder} has no checkpoints.")
        return paths[-1], choice
    for path in (
        local_path("--checkpoint", choice),
        folder / choice,
        folder / "checkpoints" / choice,
    ):
        if is_checkpoint(path):
            return path, choice
    raise ConfigError(f"--checkpoint is best, last or a file, and there is no file {choice}.")


def _best_by_outcome(folder: Path) -> Path | None:
    """Return the checkpoint that outcome.json calls the best."""
    best = (read_json(folder / outcome.FILE) or {}).get("best") or {}
    paths = (x for x in checkpoints_in(folder) if iteration_of(x) == best.get("iteration"))
    return next(paths, None)


def _test_on_table(cfg: DictConfig, own_root: str | None) -> None:
    """Make all rows of the CSV file at a new DATA.ROOT the test data."""
    train = cfg.DATA.TRAIN.DATASET
    if cfg.DATA.ROOT and train and DATASETS.get(train.get("name")) is CsvFile:
        test = {"name": train.name, "root": literal(cfg.DATA.ROOT)}
        OmegaConf.update(cfg, "DATA.TEST.DATASET", test, force_add=True)
        _test_only_there(cfg, own_root)


def _test_on_other_root(cfg: DictConfig, own_root: str | None) -> None:
    """Make a new DATA.ROOT of images the test data, if the folder has no splits."""
    dataset, root = cfg.DATA.TEST.DATASET, cfg.DATA.ROOT
    if root == own_root or not root or not dataset or dataset.get("name") != "image_folder":
        return
    folder = local_path("DATA.ROOT", root)
    is_own = own_root is not None and folder.resolve() == Path(own_root).resolve()
    if not is_own and find_splits(folder).train in (None, folder):
        OmegaConf.update(cfg, "DATA.TEST.DATASET.root", literal(folder), force_add=True)
        _test_only_there(cfg, own_root)


def _test_only_there(cfg: DictConfig, own_root: str | None) -> None:
    """Give DATA.ROOT back to the training data, and drop every evaluated set but the test data."""
    cfg.DATA.ROOT = own_root and literal(own_root)
    cfg.DATA.VAL.FRACTION, cfg.DATA.VAL.DATASET, cfg.DATA.EXTRA = None, None, {}
