"""CHECKPOINT.MIRROR: when a run folder is filled from its mirror, and when it is copied there."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hookreg._internal.files import remove, replace_with, scratch_folder, seal, set_aside
from hookreg._internal.log import log
from hookreg._internal.secrets import mask_text
from hookreg.checkpoint.mirror_store import Index, MirrorStore, is_mirrored
from hookreg.checkpoint.store import CheckpointConfig, checkpoints_in, link, peek_newest
from hookreg.core.errors import ConfigError
from hookreg.core.sections import CHECKPOINT
from hookreg.distributed.base import Parallelism
from hookreg.runs.folder.location import RunFolder, fork_of

POLL_SECONDS = 0.5  # between looks for a new checkpoint
RECORDS_SECONDS = 60.0  # between copies, if there is no new checkpoint
RETRY_SECONDS = 2.0  # after a failure; it doubles with each further one
# A launch that ends waits this long for its last copy, plus the time for its files at this rate.
WAIT_SECONDS, SLOWEST_BYTES_PER_SECOND = 120.0, 10e6
_LAST_ATTEMPTS = 3


@contextmanager
def mirrored(ranks: Parallelism, is_accepted: Callable[[], bool]) -> Iterator[None]:
    """Fill the run folder from its mirror, if it has one, and copy it there until the block ends.

    All ranks enter the block together, and rank 0 does the work. Nothing is copied until the launch
    `is_accepted`.
    """
    task, mirror, problem = ranks.task, None, None
    if (url := task.settings[CheckpointConfig].MIRROR) is None:
        yield
        return
    with task.sections.inside(CHECKPOINT):
        if ranks.is_primary and task.run_state.folder is not None:
            try:
                mirror = Mirror(url, task.run_state.folder, is_accepted)
            except Exception as error:  # each store has its own kinds
                problem = mask_text(f"CHECKPOINT.MIRROR: {url} cannot be used: {_cause(error)}.")
        if problem := ranks.broadcast(problem):
            raise ConfigError(problem)
    try:
        yield
    finally:
        if mirror is not None:
            mirror.close()


class Mirror:
    """Keeps a copy of one run folder at a URL, in a thread that only reads the folder."""

    def __init__(self, url: str, folder: RunFolder, is_accepted: Callable[[], bool]) -> None:
        """Refuse another run's mirror, download one that is ahead, and start the thread."""
        self._url, self._folder, self._store = mask_text(url), folder, MirrorStore(url)
        found, own = self._store.read_index(), _describe(folder.path)
        if own.run and found.run and own.run != found.run:
            raise ValueError(
                f"it holds another run than {folder.path}. Give this run a mirror of its own, or "
                "resume that one in an empty CHECKPOINT.DIR"
            )
        self._id, self._predecessor = uuid.uuid4().hex, found.writer
        self._downloaded: dict[str, str] = {}  # the stamp in the mirror, by the stamp here
        if found.position > own.position or (found.files and not _entries(folder.path)):
            self._download(found)
        self._is_accepted = is_accepted
        self._failures, self._problem = 0, ""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="hookreg-mirror", daemon=True)
        self._thread.start()

    def _download(self, index: Index) -> None:
        folder = self._folder.path
        log.info("Copying the run from %s.", self._url)
        with scratch_folder(folder) as scratch:
            self._store.download(index, scratch)
            seal(scratch)
            old = _entries(folder)
            for parent in dict.fromkeys(path.parent for path in old):
                set_aside(path for path in old if path.parent == parent)
            (folder / "checkpoints").mkdir(exist_ok=True)
            # The newest checkpoint comes last, so after a kill the mirror is still ahead.
            for path in _entries(scratch):
                replace_with(path, folder / path.relative_to(scratch))
        stamps = _stamps(folder, _entries(folder))
        self._downloaded = {stamps[name]: stamp for name, stamp in index.files.items()}

    def close(self) -> None:
        """Wait a limited time for the last copy, and warn if the mirror lacks it."""
        self._closing.set()
        size = sum(x.stat().st_size for x in _files(_entries(self._folder.path)))
        self._thread.join(seconds := WAIT_SECONDS + size / SLOWEST_BYTES_PER_SECOND)
        is_late = self._thread.is_alive()
        if problem := f"it took more than {seconds:.0f} s" if is_late else self._problem:
            log.warning(
                "The mirror %s lacks the end of this launch, which is only in %s: %s.",
                *(self._url, self._folder.path, problem),
            )

    def _work(self) -> None:
        copied, due = None, 0.0
        while not self._closing.wait(POLL_SECONDS):
            with suppress(OSError):  # the run is replacing a checkpoint
                now = _checkpoint_stamps(self._folder.path)
                is_due = time.monotonic() >= due or (now != copied and not self._failures)
                if is_due and self._is_accepted():
                    copied = now
                    pause = RECORDS_SECONDS if self._attempt() else self._pause()
                    due = time.monotonic() + pause
        for attempt in range(_LAST_ATTEMPTS if self._is_accepted() else 0):
            time.sleep(attempt * RETRY_SECONDS)
            if self._attempt():
                return

    def _pause(self) -> float:
        return min(RETRY_SECONDS * 2.0 ** min(self._failures - 1, 10), RECORDS_SECONDS)

    def _attempt(self) -> bool:
        """Copy the folder, and return whether that worked. Warn once for each outage."""
        try:
            self._upload()
        except Exception as error:  # each store has its own kinds
            if not (self._failures or self._closing.is_set()):
                log.warning(
                    "Notice: the mirror %s is behind: %s. Training goes on, and the copy is "
                    "tried again.",
                    *(self._url, _cause(error)),
                )
            self._failures, self._problem = self._failures + 1, _cause(error)
            return False
        if self._failures:
            log.info("The mirror %s is up to date again.", self._url)
        self._failures, self._problem = 0, ""
        return True

    def _upload(self) -> None:
        found, folder = self._store.read_index(), self._folder.path
        if found.writer not in ("", self._id, self._predecessor):
            raise ValueError("another launch has taken it over")
        if self._folder.lost:
            raise ValueError("the run folder is gone")
        with scratch_folder(folder) as scratch:
            while (index := self._link_changes(found, folder, scratch / "links")) is None:
                remove(scratch / "links")
                if not scratch.exists():
                    raise ValueError("the run folder has moved")
            if found.run and not index.run:
                raise ValueError("the run folder has lost its checkpoints")
            self._store.update(index, scratch / "links")

    def _link_changes(self, found: Index, folder: Path, links: Path) -> Index | None:
        """Return the folder's index, and hard-link its changed files, so that they outlive pruning.

        Return None if the checkpoints changed meanwhile. Otherwise the records are at least as
        new as the checkpoints, as after a kill.
        """
        with suppress(FileNotFoundError):
            links.mkdir()
            before, index = _checkpoint_stamps(folder), _describe(folder)
            index.writer, index.files = self._id, _stamps(folder, _entries(folder))
            index.dropped = sorted(found.files - index.files.keys())
            for name, stamp in index.files.items():
                if found.files.get(name, "") not in (stamp, self._downloaded.get(stamp)):
                    link(folder / name, links / str(len(index.uploaded)))
                    index.uploaded.append(name)
            if _checkpoint_stamps(folder) == before:
                return index
        return None


def _describe(folder: Path) -> Index:
    """Return an index that says which run the folder holds, and how far that run has come."""
    if not (state := peek_newest(folder)):
        return Index()
    counters = [state.get(name, 0) for name in ("rollbacks", "iteration", "phase_idx", "batches")]
    # A fork has the run id of its source.
    run = f"{state.get('run_id')} {fork_of(folder).get('id', '')}".strip()
    return Index(run=run, position=[*counters, int(not state.get("in_phase"))])


def _entries(folder: Path) -> list[Path]:
    """Return the folder's records, and then its checkpoints from oldest to newest."""
    return [*sorted(x for x in folder.glob("*") if is_mirrored(x.name)), *checkpoints_in(folder)]


def _files(entries: Iterable[Path]) -> list[Path]:
    return [x for entry in entries for x in (entry, *sorted(entry.rglob("*"))) if x.is_file()]


def _stamps(folder: Path, entries: Iterable[Path]) -> dict[str, str]:
    """Return the name of each file in `entries`, with a text that changes when the file does."""
    names = (path.relative_to(folder).as_posix() for path in _files(entries))
    found = ((name, (folder / name).stat()) for name in filter(is_mirrored, names))
    return {name: f"{x.st_ino}-{x.st_size}-{x.st_mtime_ns}" for name, x in found}


def _checkpoint_stamps(folder: Path) -> dict[str, str]:
    return _stamps(folder, [*checkpoints_in(folder), folder / "best.pt"])


def _cause(error: Exception) -> str:
    kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
    return mask_text(f"{kind}{error}").rstrip(".")
