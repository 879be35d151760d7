"""The one way to write a file or a folder: atomically, synced, and with the usual permissions.

A crash leaves the old content or the new. Of two writers at once, the later one's content stays.
"""

from __future__ import annotations

import errno
import os
import platform
import re
import shutil
import stat
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from pathlib import Path
from typing import BinaryIO

from hookreg._internal.log import log
from hookreg.core.errors import ConfigError, some

_MACHINE = f"hookreg{zlib.crc32(platform.node().encode()):08x}"
# Set where hookreg is a guest in a script, which must outlive a full disk.
on_failed_write = ContextVar[Callable[[OSError], None] | None]("on_failed_write", default=None)


def local_path(name: str, value: object) -> Path:
    """Return the value of the key or argument `name` as a path, and refuse a URL."""
    # pathlib turns s3://bucket into s3:/bucket, which may also be a folder that exists.
    url = re.match(r"([a-zA-Z][\w+.:-]+:)/(/?)", str(value))
    if url and (url[2] or not Path(url[1]).is_dir()):
        advice = "Mount that storage, or copy the files to or from a local folder."
        if name == "CHECKPOINT.DIR":
            advice = "To keep a copy of the run there, give the URL as CHECKPOINT.MIRROR."
        raise ConfigError(f"{name}: {url[1]}//... is a URL, and a local path is needed. {advice}")
    return Path(os.path.expanduser(str(value)))  # noqa: PTH111 (Path's raises on ~nobody)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a new file that takes the place of `path` if the block ends without an error."""
    _remove_abandoned(path.parent)
    partial = _partial_name(path)
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync(path.parent)


def write_file(path: Path, content: str | bytes) -> None:
    """Replace the file with `content`. Text is written as UTF-8."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with optional_write(), replacing(path) as file:
        file.write(data)


@contextmanager
def optional_write() -> Iterator[None]:
    """Pass an OSError in the block to `on_failed_write`, or raise it if that is not set."""
    try:
        yield
    except OSError as error:
        if (handle := on_failed_write.get()) is None:
            raise
        handle(error)


@contextmanager
def replacing_path(path: Path) -> Iterator[Path]:
    """Yield a free path. The file or folder that the block makes there then replaces `path`."""
    with scratch_folder(path.parent) as scratch:
        yield (new := scratch / path.name)
        seal(new)
        replace_with(new, path)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Make a hidden folder in `parent`, and delete it with its contents after the block."""
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(parent)
    (scratch := _partial_name(parent / "scratch")).mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def seal(path: Path) -> None:
    """Sync a file or folder in a scratch folder, and give its files the usual permissions."""
    if path.is_dir():
        for entry in path.iterdir():
            seal(entry)
    else:
        # safetensors makes its files private. The new folder shows what the umask allows.
        with suppress(OSError):  # not every file system has permissions
            path.chmod(stat.S_IMODE(path.parent.stat().st_mode) & 0o666)
    _sync(path)


def _partial_name(path: Path) -> Path:
    """Return a hidden name beside `path` that no other writer has."""
    writer = f"{_MACHINE}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
    return path.with_name(f".{path.name.lstrip('.'):.40}.{writer}.partial")


def _remove_abandoned(folder: Path) -> None:
    """Delete what killed processes of this machine have left half written."""
    for partial in folder.glob(f".*.{_MACHINE}-*.partial") if os.name == "posix" else ():
        with suppress(OSError, ValueError):
            try:
                os.kill(int(partial.name.split("-")[-2]), 0)  # only asks whether it exists
            except ProcessLookupError:
                remove(partial)


def _sync(path: Path) -> None:
    """Flush a file or a folder to disk. A new name is durable only once its folder is."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_with(new: Path, path: Path) -> None:
    """Rename the file or folder `new` to `path`, replacing what is there.

    A folder takes two renames. `recover_replaced` repairs a kill between them.
    """
    old = path.with_name(f".{path.name}.replaced")
    while True:
        try:
            if path.is_dir() or (new.is_dir() and path.exists()):
                remove(old)
                with suppress(FileNotFoundError):  # another writer has just moved it
                    path.rename(old)
            new.replace(path)
            break
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another writer came between
                raise
    _sync(path.parent)
    remove(old)


def recover_replaced(parent: Path) -> None:
    for old in parent.glob(".*.replaced"):
        if not (path := old.with_name(old.stem[1:])).exists():
            old.rename(path)


def remove(path: Path) -> None:
    """Delete a file or a folder. A folder is renamed first, so that a kill leaves no half."""
    with suppress(FileNotFoundError):  # another process may be deleting it too
        if stat.S_ISDIR(path.lstat().st_mode):
            shutil.rmtree(path.rename(_partial_name(path)))
        else:
            path.unlink()


def supersede(path: Path) -> Path:
    """Rename `path` to an unused name that ends in .superseded, and return the new path."""
    names = (f"{path.name}{f'.{number}' if number > 1 else ''}.superseded" for number in count(1))
    return path.replace(next(aside for aside in map(path.with_name, names) if not aside.exists()))


def set_aside(paths: Iterable[Path]) -> None:
    """Rename files to *.superseded, and log a notice.

    It is for files that this run did not write, and would overwrite or seem to have written.
    """
    if kept := [supersede(path) for path in paths]:
        names = some((path.name for path in kept), limit=12)
        log.warning(
            "Notice: files from before this run are kept in %s as %s.", kept[0].parent, names
        )
