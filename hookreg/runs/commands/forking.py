"""`hookreg resume --into`: a new run folder that has a run's checkpoint and its history so far."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hookreg._internal.files import remove, write_file
from hookreg._internal.jsonl import as_line, read_json, read_lines, write_json
from hookreg.checkpoint.store import checkpoints_in, iteration_of, link, peek, peek_newest
from hookreg.config.config_file import FILE as CONFIG_FILE
from hookreg.config.config_file import to_yaml
from hookreg.core.config_record import ConfigRecord
from hookreg.core.errors import ConfigError
from hookreg.distributed.group import is_distributed
from hookreg.runs.commands.run import SavedRun
from hookreg.runs.folder import launches, outcome
from hookreg.runs.folder.location import FORK_FILE, fork_of
from hookreg.runs.folder.outputs import writing_in
from hookreg.runs.folder.ranking import is_own

_HISTORY = ("metrics.jsonl", "steps.jsonl", "incidents.jsonl", "media.jsonl")


def is_fork(folder: Path, source: Path, choice: str) -> bool:
    """Return whether `folder` is a fork of `source` from this choice of checkpoint."""
    fork = fork_of(folder)
    return (fork.get("source"), fork.get("checkpoint")) == (str(source.resolve()), choice)


@contextmanager
def forked(saved: SavedRun, into: Path) -> Iterator[None]:
    """Create the fork's folder `into`, and remove it if the launch inside the block is refused."""
    _check_place(saved, into)
    made = not into.exists()
    with writing_in(into.parent, into) as scratch:
        saved.read(lambda checkpoint: _fill(scratch / "run", saved, checkpoint))
        try:
            (scratch / "run").rename(into)
        except OSError:  # another rank, or another node, may have been quicker
            if not is_fork(into, saved.folder, saved.label):
                raise
    try:
        yield
    except Exception:
        # log.txt begins when a launch is accepted. Other ranks may still be reading the folder.
        if not is_distributed() and not (into / "log.txt").exists():
            remove(into)
            if not made:
                into.mkdir()
        raise


def _check_place(saved: SavedRun, into: Path) -> None:
    if into.resolve().is_relative_to(saved.folder.resolve()):
        raise ConfigError(f"--into {into} is inside the run's own folder. Choose another.")
    is_taken = into.exists() and (not into.is_dir() or any(into.iterdir()))
    if is_taken and not is_fork(into, saved.folder, saved.label):
        raise ConfigError(f"--into {into} exists, and is not empty. Choose a new folder.")
    newest = peek_newest(saved.folder) or saved.state
    if saved.state.get("run_id") not in (None, newest.get("run_id")) or not saved.read(peek):
        raise ConfigError(
            f"{saved.path} is not a checkpoint of this run. To start a new run from its weights, "
            "use hookreg train CHECKPOINT.INIT_FROM=PATH."
        )


def _fill(folder: Path, saved: SavedRun, checkpoint: Path) -> dict[str, Any]:
    """Link the checkpoint and the best one before it, and copy the records up to its iteration."""
    source, state = saved.folder, peek(checkpoint)
    iteration = state["iteration"]
    remove(folder)
    (folder / "checkpoints").mkdir(parents=True)
    _link_as_step(checkpoint, folder, iteration)
    ended = read_json(source / outcome.FILE) or {}
    earlier = {iteration_of(path): path for path in checkpoints_in(source)}
    if peek(source / "best.pt").get("iteration") == state["best_iteration"] is not None:
        link(source / "best.pt", folder / "best.pt")
    for best in {state["best_iteration"], (ended.get("best") or {}).get("iteration")}:
        if best in earlier and best < iteration:
            _link_as_step(earlier[best], folder, best)
    for name in _HISTORY:
        _copy_lines(source, folder, name, iteration)
    write_file(folder / CONFIG_FILE, to_yaml(ConfigRecord.of(state)).encode())
    if ended.get("iteration") == iteration and checkpoint == checkpoints_in(source)[-1]:
        write_json(folder / outcome.FILE, ended)
    before = [x for x in launches.read(source) if x.get("iteration", 0) < iteration]
    write_json(folder / launches.FILE, before)
    origin = {"source": source.resolve(), "checkpoint": saved.label, "iteration": iteration}
    write_json(folder / FORK_FILE, {"id": uuid.uuid4().hex, **origin})
    return state


def _link_as_step(checkpoint: Path, folder: Path, iteration: int) -> None:
    suffix = "" if checkpoint.is_dir() else ".pt"
    link(checkpoint, folder / "checkpoints" / f"step_{iteration:09d}{suffix}")


def _copy_lines(source: Path, folder: Path, name: str, iteration: int) -> None:
    """Copy a file's lines up to an iteration, with the images and incidents that they name."""
    lines = [x for x in read_lines(source / name) if x["iteration"] <= iteration and is_own(x)]
    if lines:
        write_file(folder / name, b"".join(map(as_line, lines)))
    named = [line.get("image" if name == "media.jsonl" else "path") for line in lines]
    for path in (*source.glob("media/*"), *source.glob("incidents/*")):
        if (inside := path.relative_to(source).as_posix()) in named:
            (folder / inside).parent.mkdir(exist_ok=True)
            link(path, folder / inside)
