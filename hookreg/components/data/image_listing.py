"""Finding the images in class folders, and keeping count of what is left out."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from hookreg.core.errors import ConfigError, some

_LITTER = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r"}


def is_litter(name: str) -> bool:
    """Return whether a name is hidden, or is junk from a file manager, archiver or notebook."""
    return name.startswith(".") or name.lower() in _LITTER


def subfolders(folder: Path) -> list[Path]:
    """Return the subfolders sorted by name, without junk folders and links to a parent folder."""
    try:
        with os.scandir(folder) as entries:
            names = sorted(x.name for x in entries if not is_litter(x.name) and _is_folder(x))
    except OSError as error:
        raise ConfigError(f"{folder} cannot be read: {error.strerror}.") from None
    real = folder.resolve()
    return [folder / name for name in names if not real.is_relative_to((folder / name).resolve())]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # An entry raises for a link to itself, and a path costs a system call.
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()


class Listing:
    """Lists the image files in each class folder of `folder`, and counts the files left out.

    `images` maps each class folder's name to its sorted files. With `with_loose`, the images
    directly in `folder` come last, under the name "".
    """

    def __init__(self, folder: Path, endings: Collection[str], *, with_loose: bool = False) -> None:
        self.folder = folder
        self._endings = endings
        self._left_out: dict[str, list[Path]] = defaultdict(list)
        classes = subfolders(folder)
        self._classes = {path.resolve() for path in classes}
        self._above = {x for path in (*self._classes, folder.resolve()) for x in path.parents}
        self._above.add(folder.resolve())
        self.images = {path.name: sorted(self._walk(path, set())) for path in classes}
        for entry in self._entries(folder):
            if with_loose and entry.is_file() and self._is_image(entry.name):
                self.images.setdefault("", []).append(Path(entry))
            elif not _is_folder(entry):
                why = "of another kind" if with_loose else "outside the class folders"
                self._left_out[why].append(Path(entry))
            elif entry.name not in self.images:
                self._left_out["linking to a folder above"].append(Path(entry))

    def _entries(self, folder: Path) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError:
            self._left_out["that cannot be opened"].append(folder)
            return
        for entry in entries:
            if not is_litter(entry.name):
                yield entry
            elif self._is_image(entry.name) and not entry.name.startswith("._"):
                self._left_out["hidden"].append(Path(entry))

    def _is_image(self, name: str) -> bool:
        return name[name.rfind(".") :].lower() in self._endings

    def _walk(self, folder: Path, linked: set[Path]) -> Iterator[Path]:
        for entry in self._entries(folder):
            path = folder / entry.name
            if _is_folder(entry):
                yield from (self._follow if entry.is_symlink() else self._walk)(path, linked)
            elif entry.is_symlink() and not path.exists():
                self._left_out["linking to nothing"].append(path)
            elif self._is_image(entry.name):
                yield path
            else:
                ending = f"ending in {path.suffix.lower()}" if path.suffix else "with no ending"
                self._left_out[ending].append(path)

    def _follow(self, link: Path, linked: set[Path]) -> Iterator[Path]:
        """Yield the images in a symlinked folder. `linked` has the class's earlier targets."""
        target = link.resolve()
        if self._is_read_anyway(target, linked):
            self._left_out["linking to a folder that is read anyway"].append(link)
        else:
            linked.add(target)
            self._above.update(target.parents)
            yield from self._walk(link, linked)

    def _is_read_anyway(self, target: Path, linked: set[Path]) -> bool:
        """Return whether a link to `target` would loop, repeat images, or label them twice."""
        holders = (target, *target.parents)
        return target in self._above or any(x in linked or x in self._classes for x in holders)

    def left_out(self) -> str | None:
        """Return a sentence that counts the skipped files by reason, or None if there are none."""
        kinds = sorted(self._left_out.items(), key=lambda kind: -len(kind[1]))
        if not kinds:
            return None
        total = sum(len(paths) for _, paths in kinds)
        reasons = some(f"{len(paths)} {why} ({self._example(paths)})" for why, paths in kinds)
        files = "1 file is" if total == 1 else f"{total} files are"
        return f"{self.folder}: {files} left out: {reasons}."

    def _example(self, paths: list[Path]) -> str:
        return names([paths[0].relative_to(self.folder)]) + (", ..." if paths[1:] else "")


def names(items: Iterable[object]) -> str:
    """Join names for a log message, escaping any that are not UTF-8, as in old archives."""
    return some(str(item).encode(errors="backslashreplace").decode() for item in items)
