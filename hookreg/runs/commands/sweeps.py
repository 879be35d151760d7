"""A Hydra sweep: each job's line in sweep.jsonl, the value to optimise, and the closing table."""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from hookreg._internal.files import set_aside, write_file
from hookreg._internal.jsonl import append_line, read_json
from hookreg._internal.log import as_plain_text
from hookreg._internal.secrets import mask_arguments, mask_tree
from hookreg.config.recording import overrides_of_job
from hookreg.config.schema import SweepConfig
from hookreg.config.settings import run_folder
from hookreg.config.validation import validate
from hookreg.core.errors import ConfigError, TrainingAborted, suggest
from hookreg.runs.commands.launcher import RanksEnded
from hookreg.runs.folder import launches, outcome
from hookreg.runs.report.comparison import Comparison, Run, runs_in


def run_job(train: Callable[[DictConfig], None], cfg: DictConfig) -> float | None:
    sweeper = HydraConfig.get().sweeper
    is_optimised = "direction" in sweeper
    if is_optimised and cfg.SWEEP.MODE == "auto":
        cfg.SWEEP.MODE = "max" if _worst(sweeper) < 0 else "min"
    config = validate(cfg)
    metric, folder = config[SweepConfig].METRIC, run_folder(config)
    assert folder is not None
    earlier_launches = len(launches.read(folder))
    if is_optimised and metric is None:
        raise ConfigError("This sweeper optimises a metric. Name it, as in SWEEP.METRIC=top1.")
    try:
        train(cfg)
    except Exception as error:
        # A launch that was refused has no results. Those in its folder are an earlier job's.
        if not earlier_launches or len(launches.read(folder)) > earlier_launches:
            _record(folder)
        if not isinstance(error, TrainingAborted | RanksEnded):
            raise
        # Hydra's plain sweeper raises a job's error only after the batch of jobs that it is in.
        has_more_batches = is_optimised or sweeper.get("max_batch_size") is not None
        if not has_more_batches or (isinstance(error, RanksEnded) and error.args[0] != 3):
            raise
        return _worst(sweeper)
    results = _record(folder)
    if metric is None:
        return None
    numbers = {name: x for name, x in results.items() if isinstance(x, int | float | None)}
    if metric not in numbers and read_json(folder / outcome.FILE)["status"] == "interrupted":
        return _worst(sweeper)  # its time ran out before its first evaluation
    if metric not in numbers:
        raise ConfigError(
            f"SWEEP.METRIC: the last phase has no {metric}. {suggest(metric, numbers)}"
        )
    if Run.read(folder, folder.name).criterion is None and numbers[metric] is not None:
        raise ConfigError(
            f"SWEEP.METRIC: it is not known whether a higher {metric} is better. Repeat the sweep "
            f"with SWEEP.MODE=min or max, and CHECKPOINT.DIR={folder.parent}. Jobs that "
            "have finished are not trained again."
        )
    return _worst(sweeper) if (value := numbers[metric]) is None else float(value)


def _record(folder: Path) -> dict[str, Any]:
    """Add the job's outcome.json to sweep.jsonl, and return the metrics that rank the job."""
    job = HydraConfig.get()
    ended = read_json(folder / outcome.FILE) or {"status": "crashed"}
    overrides = mask_arguments(overrides_of_job())
    line = {"job": job.job.num, "folder": folder.name, "overrides": overrides}
    if folder.parent.is_dir():
        append_line(folder.parent / "sweep.jsonl", line | ended)
    return dict(ended.get("val", ended.get("metrics", {})))  # never the final test's


class FolderNote(Callback):
    """A Hydra callback that notes the sweep's folder, since jobs may run in other processes."""

    OVERRIDE = "++hydra.callbacks.hookreg._target_=hookreg.runs.commands.sweeps.FolderNote"
    folders: ClassVar[list[Path]] = []

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        named = OmegaConf.select(config, "CHECKPOINT.DIR", throw_on_resolution_failure=False)
        self.folders.append(Path(str(named or config.hydra.sweep.dir)).expanduser())


@contextmanager
def ending_with_a_table() -> Iterator[None]:
    FolderNote.folders.clear()
    try:
        with _writing_multirun_file():
            yield
    finally:
        for folder in FolderNote.folders:
            if (folder / "sweep.jsonl").exists():
                with suppress(ConfigError):  # no job has got as far as a folder
                    _print_table(folder)


@contextmanager
def _writing_multirun_file() -> Iterator[None]:
    """Write multirun.yaml for Hydra's sweeper, which would write secrets over an earlier one."""
    hydras_save = OmegaConf.save
    waiting: list[tuple[Path, bytes, int]] = []

    def save(config: Any, f: Any, resolve: bool = False) -> None:
        if not (isinstance(f, Path) and f.name == "multirun.yaml"):
            hydras_save(config, f, resolve)
            return
        text = OmegaConf.to_yaml(mask_tree(OmegaConf.to_container(config))).encode()
        if f.exists():
            waiting.append((f, text, _jobs_recorded(f.parent)))
        else:
            write_file(f, text)

    OmegaConf.save = staticmethod(save)  # type: ignore[method-assign]
    try:
        yield
    finally:
        OmegaConf.save = staticmethod(hydras_save)  # type: ignore[method-assign]
        for path, text, jobs in waiting:
            if _jobs_recorded(path.parent) > jobs and path.read_bytes() != text:
                set_aside([path])
                write_file(path, text)


def _jobs_recorded(folder: Path) -> int:
    return path.read_bytes().count(b"\n") if (path := folder / "sweep.jsonl").exists() else 0


def _print_table(folder: Path) -> None:
    comparison = Comparison(runs_in(folder))
    header, rows = comparison.table()
    cells = [[as_plain_text(cell).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    more = f"To see their curves: hookreg report {shlex.quote(str(folder))}"
    print("", as_plain_text(comparison.caption), *lines, as_plain_text(more), sep="\n", flush=True)


def _worst(sweeper: DictConfig) -> float:
    return -math.inf if "maximize" in str(sweeper.get("direction")) else math.inf
