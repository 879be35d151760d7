"""A copy of a run folder at an fsspec URL, which changes from one whole state to the next.

An update uploads the changed files to `.incoming/`, and then their index. From then on the update
counts, and its files are moved to their places. So an update that was cut off is either ignored,
or is read from both places and completed by the next one.
"""

from __future__ import annotations

import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import fsspec
from pydantic import AfterValidator, BaseModel, ValidationError

INDEX, INCOMING = "mirror.json", ".incoming"
_MIRRORED = re.compile(
    r"config\.yaml|(run|hooks|fork|outcome|summary)\.json|(metrics|steps|incidents|media)\.jsonl"
    r"|log(\.rank\d+)?\.txt"
    r"|(checkpoints/step_\d{9,}(\.pt)?|best\.pt|incidents|media|tb_logs)"
    r"(/(\.metadata|[^./\\:\0][^/\\:\0]*))*"
)


def is_mirrored(name: str) -> bool:
    """Return whether a path, relative to the run folder, is a checkpoint's or a record's."""
    return _MIRRORED.fullmatch(name) is not None


def _checked(name: str) -> str:
    if not is_mirrored(name):
        raise ValueError(f"{name!r} is no file of a run folder")
    return name


Name = Annotated[str, AfterValidator(_checked)]


class Index(BaseModel):
    """Describes one state of a mirror, and the update that led to it."""

    writer: str = ""  # the launch that wrote it
    run: str | None = None  # None until the run has a checkpoint
    position: list[int] = []  # of the newest checkpoint; later ones compare greater
    files: dict[Name, str] = {}  # each with a stamp that changes when the file does
    uploaded: list[Name] = []  # in `.incoming/`, each is named by its place in this list
    dropped: list[Name] = []


class MirrorStore:
    """Reads and updates the files of a mirror."""

    def __init__(self, url: str) -> None:
        self._fs, root = fsspec.url_to_fs(url, skip_instance_cache=True)
        self._root = root.rstrip("/")
        # A store with buckets has no folders, and making one there would create the bucket.
        self._bucket = self._root.partition("/")[0] if not self._fs.root_marker else None
        self._incoming = f"{self._root}/{INCOMING}"

    def read_index(self) -> Index:
        """Return the index of the latest whole state, which has no files for a new mirror."""
        self._fs.invalidate_cache()
        if pending := self._pending_index():
            return pending
        try:
            return Index.model_validate_json(self._fs.cat_file(f"{self._root}/{INDEX}"))
        except ValidationError as error:
            raise ValueError(f"its {INDEX} is damaged: {error.errors()[0]['msg']}") from None
        except FileNotFoundError:
            names = self._names_in(self._root)
        if others := names - {INCOMING}:
            raise ValueError(f"it has other files, such as {min(others)}, and no {INDEX}")
        if self._bucket and not names and not self._fs.exists(self._bucket):
            raise ValueError(f"there is no bucket {self._bucket}")
        return Index()

    def _pending_index(self) -> Index | None:
        with suppress(FileNotFoundError, ValidationError):  # its upload may have been cut off
            return Index.model_validate_json(self._fs.cat_file(f"{self._incoming}/{INDEX}"))
        return None

    def _names_in(self, folder: str) -> set[str]:
        with suppress(FileNotFoundError):
            paths = {path.rstrip("/") for path in self._fs.ls(folder, detail=False)}
            return {posixpath.basename(path) for path in paths - {folder}}
        return set()

    def _unmoved(self, index: Index) -> dict[str, str]:
        """Return the path of each file of a pending update that is still in `.incoming/`."""
        left = self._names_in(self._incoming)
        numbered = enumerate(index.uploaded)
        return {name: f"{self._incoming}/{n}" for n, name in numbered if str(n) in left}

    def download(self, index: Index, folder: Path) -> None:
        """Copy the files of the state that `index` describes into a local folder."""
        unmoved = self._unmoved(index) if self._pending_index() else {}
        for name in index.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(unmoved.get(name, f"{self._root}/{name}"), str(folder / name))
        if self.read_index() != index:
            raise ValueError("another launch is writing to it")

    def update(self, index: Index, uploads: Path) -> None:
        """Change to the state that `index` describes. `uploads` has its new files, by number."""
        if pending := self._pending_index():
            self._complete(pending)
        for name in self._names_in(self._incoming):
            self._fs.rm_file(f"{self._incoming}/{name}")
        self._make_folder(self._incoming)
        for number in range(len(index.uploaded)):
            self._fs.put_file(str(uploads / str(number)), f"{self._incoming}/{number}")
        self._fs.pipe_file(f"{self._incoming}/{INDEX}", index.model_dump_json(indent=1).encode())
        self._complete(index)

    def _complete(self, index: Index) -> None:
        """Delete the files that an update drops, and move its uploads to their places."""
        for name in index.dropped:
            if self._fs.isfile(path := f"{self._root}/{name}"):
                self._fs.rm_file(path)
        for folder in {posixpath.dirname(name) for name in index.dropped} - {""}:
            with suppress(OSError):  # it has other files, or the store has no folders
                self._fs.rmdir(f"{self._root}/{folder}")
        for name, path in (self._unmoved(index) | {INDEX: f"{self._incoming}/{INDEX}"}).items():
            self._move(path, f"{self._root}/{name}")

    def _make_folder(self, path: str) -> None:
        if not self._bucket:
            self._fs.makedirs(path, exist_ok=True)

    def _move(self, source: str, target: str) -> None:
        self._make_folder(posixpath.dirname(target))
        if self._bucket:  # there `mv` does the same, but reads brackets in a path as a pattern
            self._fs.cp_file(source, target)
            self._fs.rm_file(source)
        else:
            self._fs.mv(source, target)
