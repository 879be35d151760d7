"""Writing a file so that a crash leaves either the old one or the new."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from hookreg.core.errors import some
from hookreg.core.log import log


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    """A new name is durable only once its folder is."""
    if os.name == "posix":
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def replace_with(new: Path, path: Path) -> None:
    """Either may be a folder. That takes two renames: `recover_replaced` mends a kill."""
    old = path.with_name(f".{path.name}.replaced")
    if path.is_dir() or (new.is_dir() and path.exists()):
        remove(old)
        path.rename(old)
    new.replace(path)
    _sync_folder(path.parent)
    remove(old)


def recover_replaced(parent: Path) -> None:
    for old in parent.glob(".*.replaced"):
        if not (path := old.with_name(old.stem[1:])).exists():
            old.rename(path)


def remove(path: Path) -> None:
    """A folder loses its name first, so that a kill leaves no half of it under that."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    trash = path.with_name(".step_removed.partial")
    if path != trash:
        shutil.rmtree(trash, ignore_errors=True)
        path.rename(trash)
    shutil.rmtree(trash)


def supersede(path: Path) -> Path:
    """Rename it to *.superseded, and never over another."""
    names = (f"{path.name}{f'.{number}' if number > 1 else ''}.superseded" for number in count(1))
    return path.replace(next(aside for aside in map(path.with_name, names) if not aside.exists()))


def set_aside(paths: Iterable[Path]) -> None:
    """Files that this run has not written, and would write over or be mistaken for."""
    if kept := [supersede(path) for path in paths]:
        names = some((path.name for path in kept), limit=12)
        log.warning(
            "Notice: files from before this run are kept in %s as %s.", kept[0].parent, names
        )
