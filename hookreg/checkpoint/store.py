"""Checkpoint files: their names, writing them safely, and finding the newest that is whole."""

from __future__ import annotations

import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt

from hookreg._internal.files import (
    recover_replaced,
    remove,
    replace_with,
    replacing,
    set_aside,
    supersede,
)
from hookreg._internal.log import log
from hookreg.checkpoint import sharded_format
from hookreg.checkpoint.tensor_files import CorruptFile, read_tensors
from hookreg.core.errors import ConfigError
from hookreg.distributed.base import Parallelism
from hookreg.runs.folder.location import RunFolder

FORMAT_VERSION = 1


@dataclass(frozen=True)
class CheckpointConfig:
    """
    Config:
        DIR: The run folder; by default a new one under `outputs/`. Naming an existing one resumes
            it.
        INIT_FROM: A checkpoint, state dict, `.safetensors` file or run folder to take weights
            from.
        KEEP_LAST: How many checkpoints to keep, beside the best; `null` for all.
        KEEP_BEST: How many of the best checkpoints to keep.
        MIRROR: An fsspec URL, such as `s3://bucket/run`. The run is copied there, and a launch
            with an empty `DIR` resumes from it.
        TRAINABLE_ONLY: Leave frozen parameters out.
    """

    DIR: Path | None = None
    INIT_FROM: Path | None = None
    KEEP_LAST: PositiveInt | None = 3
    TRAINABLE_ONLY: bool = False
    KEEP_BEST: PositiveInt = 1
    MIRROR: str | None = None

    def __post_init__(self) -> None:
        if self.MIRROR == "":
            raise ValueError("MIRROR is empty. Is a shell variable unset?")


@dataclass(frozen=True)
class Checkpoint:
    """A loaded checkpoint, with its path and the corrupt files that were passed over for it."""

    path: Path
    state: dict[str, Any]
    # Newer files that could not be used, and why.
    corrupt: dict[Path, str]


class FileStore:
    """Stores each checkpoint as a file. It deletes and overwrites only files with its `run_id`."""

    is_collective = False  # whether all ranks write

    def __init__(self, run_folder: RunFolder, ranks: Parallelism) -> None:
        self._ranks = ranks
        if ranks.is_primary:
            for parent in (run_folder.path, run_folder.path / "checkpoints"):
                recover_replaced(parent)
        self.run_id = ""  # older files have none, and so are no run's to delete
        self._run_folder = run_folder
        self._is_own_by_name: dict[str, bool] = {}
        self._resumed_at = 0
        self._marked: int | None = None
        self._has_written = False

    @property
    def folder(self) -> Path:
        return self._run_folder.path / "checkpoints"

    @property
    def _best(self) -> Path:
        return self._run_folder.path / "best.pt"

    def _is_own(self, path: Path) -> bool:
        if path.name not in self._is_own_by_name:
            state = peek(path)
            self._is_own_by_name[path.name] = state.get("run_id") == self.run_id
        return self._is_own_by_name[path.name]

    def resume_at(self, iteration: int) -> None:
        self._resumed_at = iteration

    def _set_aside_foreign_best(self, *, only_a_checkpoint: bool = False) -> None:
        """Rename best.pt if it is another run's, or is from after the resumed step.

        A user's hook may write a best.pt too, which `only_a_checkpoint` leaves in place.
        """
        state = peek(self._best)
        if state and state.get("run_id") == self.run_id:
            is_foreign = self._resumed_at < state["iteration"] != self._marked
        else:
            is_foreign = bool(state) or (self._best.exists() and not only_a_checkpoint)
        if only_a_checkpoint and state and _is_older_best(state, self._marked):
            return
        if is_foreign:
            set_aside([self._best])

    def path(self, iteration: int) -> Path:
        return self.folder / f"step_{iteration:09d}.pt"

    def find(self, iteration: int) -> Path | None:
        """Return the path of the iteration's checkpoint, or None.

        It may be a file or a folder, since a run may switch between sharded and unsharded.
        """
        return next((path for path in self.paths() if iteration_of(path) == iteration), None)

    def paths(self) -> list[Path]:
        """Return the paths of the folder's checkpoints, oldest first."""
        return checkpoints_in(self._run_folder.path)

    def write(self, state: Mapping[str, Any], iteration: int) -> Path:
        path = self.path(iteration)
        try:
            self._make_room(iteration)
            with replacing(path) as file:
                torch.save({"format_version": FORMAT_VERSION, **state}, file)
            self._note_written(path)
        except (OSError, RuntimeError) as error:
            if path != self.path(iteration):  # the folder has been moved meanwhile
                return self.write(state, iteration)
            # torch's writer buries the system's error under one of its own.
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            raise self._failure(path, cause) from None
        return path

    def _make_room(self, iteration: int) -> None:
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob(".step_*.partial"):
            remove(leftover)
        if (path := self.find(iteration)) and not self._is_own(path):
            set_aside([path])

    def _note_written(self, path: Path) -> None:
        self._is_own_by_name[path.name] = True
        if (twin := path.with_suffix("" if path.suffix else ".pt")).exists():
            remove(twin)
        if not self._has_written:  # not sooner, since a new run may have it as its INIT_FROM
            self._set_aside_foreign_best(only_a_checkpoint=True)
        self._has_written = True

    def _failure(self, path: Path, cause: OSError) -> OSError:
        intact = f" {self.paths()[-1]} is intact." if self.paths() else ""
        return OSError(cause.errno, f"Could not write {path}: {cause.strerror}.{intact}")

    def prune(self, keep_last: int, spared: Collection[int]) -> None:
        """Delete this run's checkpoints, but for the newest few and those of some iterations."""
        for path in list(filter(self._is_own, self.paths()))[:-keep_last]:
            if iteration_of(path) not in spared:
                remove(path)

    def best_iteration(self) -> int | None:
        """Return the iteration of best.pt, unless that file is another run's."""
        state = peek(self._best)
        return state.get("iteration") if state.get("run_id") in (self.run_id, None) else None

    def set_aside_best(self) -> None:
        if self.best_iteration() is not None:
            aside = supersede(self._best)
            log.warning("Notice: the run is judged anew, so its best.pt is now %s.", aside.name)

    def adopt_best(self, iteration: int | None, *, link_again: bool) -> None:
        """Make best.pt the checkpoint of that iteration, unless it is already."""
        if self.best_iteration() == iteration and not link_again:
            self._marked = iteration
        else:
            self.mark_best(iteration)

    def mark_best(self, iteration: int | None) -> None:
        """Make best.pt a hard link to the iteration's checkpoint.

        The link keeps these weights even if that step's file is written again.
        """
        if iteration is None or (source := self.find(iteration)) is None:
            return
        self._set_aside_foreign_best()
        self._marked = iteration
        partial = self._best.with_name(".best.pt.link")
        remove(partial)
        link(source, partial)
        replace_with(partial, self._best)
        remove(partial)  # it stays if both were the same file already

    def load_best(self) -> dict[str, Any]:
        return read_checkpoint(self._best, self._ranks)

    def supersede_after(self, checkpoint: Checkpoint) -> None:
        """Rename the checkpoints after `checkpoint`, so that no resume picks an abandoned one."""
        last = iteration_of(checkpoint.path)
        for path in self.paths():
            if iteration_of(path) > last and path not in checkpoint.corrupt:
                supersede(path)

    def load_newest(self, up_to: int | None = None) -> Checkpoint | None:
        """Load the newest intact checkpoint up to iteration `up_to`, or else the oldest after it.

        Return None only if there never was a checkpoint.
        """
        paths = self.paths()
        too_new = [path for path in paths if up_to is not None and iteration_of(path) > up_to]
        corrupt: dict[Path, str] = {}
        for path in [*reversed(paths[: len(paths) - len(too_new)]), *too_new]:
            try:
                return Checkpoint(path, read_checkpoint(path, self._ranks), corrupt)
            except CorruptFile as error:
                corrupt[path] = str(error)
        corrupt |= dict.fromkeys(self.folder.glob("step_*.corrupt"), "found corrupt earlier")
        if corrupt:
            reasons = "".join(f"\n{path.name}: {reason}" for path, reason in corrupt.items())
            raise ConfigError(
                f"Every checkpoint in {self.folder} is corrupt. To start afresh, choose another "
                f"CHECKPOINT.DIR.{reasons}"
            )
        return None


def checkpoints_in(run_folder: Path) -> list[Path]:
    """Return the paths of a run folder's checkpoints, oldest first."""
    found = run_folder.glob("checkpoints/step_*")
    return sorted(path for path in found if re.fullmatch(r"step_\d{9,}(\.pt)?", path.name))


def iteration_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step_"))


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` looks like a checkpoint: any file, or a sharded checkpoint's folder."""
    return path.is_file() or (path / sharded_format.STATE_FILE).is_file()


def link(source: Path | str, target: Path | str) -> None:
    """Give a checkpoint, which may be a folder, a second name."""
    if Path(source).is_dir():
        shutil.copytree(source, target, copy_function=link)
        return
    try:
        Path(target).hardlink_to(source)
    except OSError:  # not every file system has them
        with Path(source).open("rb") as original, replacing(Path(target)) as file:
            shutil.copyfileobj(original, file)


def _is_older_best(state: Mapping[str, Any], best_iteration: int | None) -> bool:
    """Whether this is a run's best checkpoint, from a release that gave runs no id."""
    return state.get("run_id") is None and state["iteration"] == best_iteration


def best_in(run_folder: Path) -> Path | None:
    """Return the run's best.pt, or None if it is missing, a hook's own file or another run's."""
    best, newest = run_folder / "best.pt", peek_newest(run_folder)
    if state := peek(best):
        is_own = state.get("run_id") == (newest or state).get("run_id")
        return best if is_own or _is_older_best(state, newest.get("best_iteration")) else None
    return best if best.exists() and newest.get("best_iteration") is not None else None  # damaged


def refuse_overwriting(path: Path) -> None:
    if is_checkpoint(path) and peek(path):
        raise ConfigError(f"--out {path} is a checkpoint. Choose another name.")


def saved_splits(run_folder: Path | None) -> set[str]:
    """Return the names of the data splits in the folder's newest checkpoint, if there is one."""
    state = peek_newest(run_folder) if run_folder else {}
    return set(state["ranks"][0].get("data", ())) if "ranks" in state else set()


def peek_newest(run_folder: Path) -> dict[str, Any]:
    """Return the contents of the run's newest readable checkpoint, as `peek` does, or {}."""
    return next(filter(None, map(peek, reversed(checkpoints_in(run_folder)))), {})


def peek(path: Path) -> dict[str, Any]:
    """Open a checkpoint without reading its tensors. Return {} if `path` is not a checkpoint."""
    with suppress(Exception):
        if path.is_dir():
            state = sharded_format.read(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if isinstance(state, dict) and {"format_version", "iteration"} <= state.keys():
            return state
    return {}


def read_checkpoint(path: Path, ranks: Parallelism | None = None) -> dict[str, Any]:
    """Read and verify a checkpoint.

    With `ranks`, all ranks call it together, and share the work of verifying a sharded one.
    """
    state = sharded_format.read(path) if path.is_dir() else read_tensors(path)
    if not isinstance(state, dict) or not isinstance(state.get("format_version"), int):
        raise CorruptFile("it is not a hookreg checkpoint")
    newest = sharded_format.FORMAT_VERSION if path.is_dir() else FORMAT_VERSION
    if state["format_version"] > newest:
        raise ConfigError(
            f"{path} has format version {state['format_version']}, and this hookreg reads up to "
            f"{newest}. Upgrade hookreg."
        )
    if path.is_dir():
        share = ranks.task.dist.place if ranks else ()
        own = sharded_format.damage(path, state, *share)
        if problem := next(filter(None, ranks.gather(own) if ranks else [own]), None):
            raise CorruptFile(problem)
    return state
