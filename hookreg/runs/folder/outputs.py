"""What a command may replace: only its own earlier output for the same request."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from hookreg._internal.files import replace_with, scratch_folder, seal, supersede
from hookreg._internal.jsonl import append_bytes
from hookreg._internal.log import as_plain_text
from hookreg.core.errors import ConfigError

RECEIPTS = ".outputs"  # in the run folder; a line of two hashes for each file that was written


class Outputs:
    """The files that one request, such as an export of the best weights, writes for a run.

    A receipt ties the request to a file's path and content, so an edited file is the user's.
    """

    def __init__(self, run_folder: Path, *request: object) -> None:
        self._folder, self._request = run_folder.resolve(), request

    def check(self, paths: Iterable[Path]) -> None:
        """Refuse the run's own files, and any existing file that this request has not written."""
        for path in paths:
            self.check_place(path)
            if os.path.lexists(path) and not self._details(path, _digest(path)):
                raise ConfigError(
                    f"{path} exists, and is not what this same command wrote there earlier. Choose "
                    "another --out, or delete it."
                )

    def check_place(self, path: Path) -> None:
        """Refuse a path that the run keeps checkpoints at, or may yet."""
        kept = (self._folder / name for name in ("checkpoints", "best.pt"))
        if any(map(path.resolve().is_relative_to, kept)):
            raise ConfigError(f"--out {path} is among the run's own files. Choose another.")

    def publish(
        self, files: Mapping[Path, Path | None], *, refuses: bool, detail: object = None
    ) -> None:
        """Move each new file to its path. A path with no new file is cleared.

        Another file at a path is refused if `refuses`, and is otherwise kept under another name.
        `detail` is a part of the request that was not known at its start.
        """
        for written in filter(None, files.values()):
            seal(written)
        digests = {path: _digest(new) for path, new in files.items() if new}
        found = {path: _digest(path) for path in files if os.path.lexists(path)}
        others = [
            path
            for path, digest in found.items()
            if digest != digests.get(path) and _hash(detail) not in self._details(path, digest)
        ]
        if refuses:
            self.check(others)
        for path in others:
            notice = f"Notice: the earlier {path} is kept as {supersede(path).name}."
            print(as_plain_text(notice), file=sys.stderr)
        for path, new in files.items():
            if new is None:
                path.unlink(missing_ok=True)
            else:
                self._add_receipt(path, digests[path], detail)
                path.parent.mkdir(parents=True, exist_ok=True)
                replace_with(new, path)

    def publish_folder(self, new: Path, folder: Path) -> None:
        """Move a new folder into place, or its files into the folder that exists."""
        files = {folder / x.relative_to(new): x for x in new.rglob("*") if not x.is_dir()}
        seal(new)
        if os.path.lexists(folder):
            self.publish(files, refuses=True)
            return
        for path, file in files.items():
            self._add_receipt(path, _digest(file))
        replace_with(new, folder)

    def _add_receipt(self, path: Path, digest: str, detail: object = None) -> None:
        with suppress(OSError):  # a run folder may be read-only
            line = f"{self._key(path, digest)} {_hash(detail)}\n"
            append_bytes(self._folder / RECEIPTS, line.encode(), durable=True)

    def _details(self, path: Path, digest: str) -> list[str]:
        """Return the hashed `detail` of each earlier write of this file by the same command."""
        key, lines = self._key(path, digest), []
        with suppress(OSError):
            lines = (self._folder / RECEIPTS).read_text(errors="replace").splitlines()
        return [line.partition(" ")[2] for line in lines if line.startswith(key)]

    def _key(self, path: Path, digest: str) -> str:
        """Return the hash that ties this request to a file's path and content.

        Paths inside the run folder are relative, so a copy of the folder owns the outputs inside
        it, and none of those outside.
        """
        path = path.parent.resolve() / path.name
        is_inside = path.is_relative_to(self._folder)
        place = [path.relative_to(self._folder)] if is_inside else [self._folder, path]
        return _hash((self._request, *map(str, place), digest))


@contextmanager
def writing_in(folder: Path, shown: Path) -> Iterator[Path]:
    """Yield a scratch folder inside `folder`. A failed write is an error that names `shown`."""
    try:
        with scratch_folder(folder) as scratch:
            yield scratch
    except (OSError, RuntimeError) as error:
        # torch's writer buries the system's error under one of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise ConfigError(f"{shown} cannot be written: {cause.strerror or cause}.") from error


def _hash(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).hexdigest()


def _digest(path: Path) -> str:
    """Return the hash of a file's content. It is empty for a folder, a link or a device."""
    if path.is_file() and not path.is_symlink():
        with suppress(OSError), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return ""
