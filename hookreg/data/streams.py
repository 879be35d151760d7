"""Resuming a stream from its own `state_dict`, without reading it again from the start.

A state may not cover all that the stream depends on: Hugging Face's leaves out the shuffle buffer.
So the saved state is from before each worker's latest batch, which a resume reads again and
compares. If that differs, the stream is read from its start, as any other is.
"""

from __future__ import annotations

import copy
import heapq
import io
import pickle
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from hookreg._internal import rng
from hookreg._internal.log import log
from hookreg._internal.trees import map_tensors
from hookreg.core.errors import first_line
from hookreg.core.records import BatchRecord
from hookreg.data.loaders import LoaderFeed, SeededStream

_BYTES_PER_BATCH = 1 << 16  # a larger state is taken only once in so many batches

Tagged = Sequence[Any]  # a batch, its worker's id, and the pickled state after it or None


def has_state(loader: Any) -> bool:
    """Return whether a loader is a plain one over a stream that can save and load its state."""
    loader = loader.loader if isinstance(loader, SeededStream) else loader
    if type(loader) is not DataLoader or not isinstance(loader.dataset, IterableDataset):
        return False
    is_in_order = getattr(loader, "in_order", True) and not loader.persistent_workers
    methods = "state_dict", "load_state_dict"
    return is_in_order and all(hasattr(loader.dataset, name) for name in methods)


@dataclass
class _Bookmark:
    """One worker's place in a pass: a pickled state, and the batches that it has given since."""

    state: bytes | None = None  # None for the start of the pass
    count_then: int = 0
    count: int = 0
    last_batch: Any = None
    next_state: bytes | None = None

    def advance(self, batch: Any, state_after: bytes | None) -> None:
        if self.next_state is not None:
            self.state, self.count_then = self.next_state, self.count
        self.count, self.last_batch, self.next_state = self.count + 1, batch, state_after


class StreamFeed(LoaderFeed):
    """A batch source for a loader over a stream that has `state_dict` and `load_state_dict`."""

    def __init__(self, loader: Any, split: str, device: torch.device) -> None:
        super().__init__(loader, split, device)
        self._plain: DataLoader[Any] = loader.loader if isinstance(loader, SeededStream) else loader
        self._bookmarks: list[_Bookmark] = []
        self._unused: deque[Tagged] = deque()  # fetched, and not yet done with
        self._from_bookmarks: list[dict[str, Any]] = []
        self._first_state: tuple[int, Any] = (-1, None)  # an epoch, and the state before it

    def _iterate(self) -> Iterator[Any]:
        saved, self._from_bookmarks = self._from_bookmarks, []
        workers, stream = self._plain.num_workers, self._plain.dataset
        self._unused.clear()
        self._bookmarks = [
            _Bookmark(_unpacked(x["state"]), x["count_then"], x["count_then"]) for x in saved
        ] or [_Bookmark() for _ in range(max(workers, 1))]
        states = [bookmark.state for bookmark in self._bookmarks]
        loader = copy.copy(self._plain)
        loader.collate_fn = _Tagging(stream, loader.collate_fn)
        loader.worker_init_fn = partial(_start_worker, loader.worker_init_fn, states)
        is_rewound = not workers and self._load_here(stream, states[0])
        counts = [bookmark.count for bookmark in self._bookmarks]
        is_seeded = isinstance(self.loader, SeededStream)
        first = 0 if workers else counts[0]
        read = partial(self.loader.read, loader, first) if is_seeded else partial(iter, loader)
        batches = read()
        # A state from the very end of a pass may give the empty rest of that pass first.
        tagged = _in_order(_or_else(batches, read) if is_rewound else batches, counts)
        if saved:
            self._catch_up(tagged, saved)
        return map(self._untagged, tagged)

    def _load_here(self, stream: Any, state: bytes | None) -> bool:
        """Load `state` into this process's stream, or if it is None, this pass's first state.

        Return whether the stream was rewound to the start of the pass.
        """
        epoch, first = self._first_state
        if epoch != self.epoch:
            self._first_state, first = (self.epoch, _pickled_state(stream)), None
        if (chosen := state or first) is not None:
            stream.load_state_dict(pickle.loads(chosen)[0])
        return state is None and first is not None

    def _catch_up(self, tagged: Iterator[Tagged], saved: list[dict[str, Any]]) -> None:
        """Read each worker's batches since its saved state, and raise if the last is another."""
        for _ in range(sum(x["count"] - x["count_then"] for x in saved)):
            batch, worker, state = next(tagged, (None, 0, None))
            self._bookmarks[worker].advance(batch, state)
        if [_digest(x.last_batch) for x in self._bookmarks] != [x["digest"] for x in saved]:
            raise ValueError(
                "it gives other batches after load_state_dict, as if it omitted a shuffle buffer"
            )

    def _untagged(self, tagged: Tagged) -> Any:
        self._unused.append(tagged)
        return tagged[0]

    def _open_at_position(self, saved: dict[str, Any]) -> Iterator[Any]:
        if len(saved.get("bookmarks", ())) == max(self._plain.num_workers, 1):
            self._go_back_to(saved["start"])
            self._from_bookmarks = saved["bookmarks"]
            try:
                return self._open()
            except Exception as error:
                reason = first_line(error).removeprefix("ValueError: ")
                log.warning("Notice: the state of the %s is of no use: %s.", self.name, reason)
        return super()._open_at_position(saved)

    def _pass_over(self) -> None:
        self._use(1)

    def advance(self, batches: Sequence[BatchRecord]) -> None:
        before = self.position
        super().advance(batches)
        self._use(self.position - before)

    def _use(self, count: int) -> None:
        for _ in range(count):
            batch, worker, state = self._unused.popleft()
            self._bookmarks[worker].advance(batch, state)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if not self._plain.num_workers:  # workers begin each pass with a fresh copy of the stream
            epoch, first = self._first_state
            if epoch != self.epoch:  # this pass has not begun
                first = _pickled_state(self._plain.dataset)
            state["first_state"] = _packed(first)
        if self.position and not self._resumed:
            state["bookmarks"] = [
                {"state": _packed(x.state), "count_then": x.count_then, "count": x.count}
                | {"digest": _digest(x.last_batch)}
                for x in self._bookmarks
            ]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        with suppress(pickle.UnpicklingError):  # it has objects that cannot be loaded safely
            if (first := _unpacked(state.get("first_state"))) is not None:
                self._first_state = self.epoch, first

    def caveats(self) -> list[str]:
        if "bookmarks" in self._resumed:  # its next batches are checked
            return []
        return ["it depends on what the stream's own state_dict covers"]


class _Tagging:
    """A collate function that adds the worker's id to each batch, and the stream's state."""

    def __init__(self, stream: Any, collate: Callable[[Any], Any]) -> None:
        self._stream, self._collate = stream, collate
        self._batches_to_wait = 0

    def __call__(self, samples: Any) -> Tagged:
        batch, worker, state = self._collate(samples), get_worker_info(), None
        if self._batches_to_wait:
            self._batches_to_wait -= 1
        else:
            state = _pickled_state(self._stream if worker is None else worker.dataset)
            self._batches_to_wait = len(state or b"") // _BYTES_PER_BATCH
        return [batch, 0 if worker is None else worker.id, state]


def _pickled_state(stream: Any) -> bytes | None:
    """Return the stream's state and, in a worker, the random state. None if it gives none."""
    with suppress(Exception):  # then a resume reads from the start
        random = None if get_worker_info() is None else rng.full_state(rng.CPU)
        return pickle.dumps((stream.state_dict(), random))
    return None


def _start_worker(
    own: Callable[[int], Any] | None, states: list[bytes | None], worker: int
) -> None:
    if own is not None:
        own(worker)
    if (state := states[worker]) is not None:
        of_stream, random = pickle.loads(state)
        info: Any = get_worker_info()
        info.dataset.load_state_dict(of_stream)
        rng.set_state(random, rng.CPU)


def _or_else(batches: Iterator[Tagged], again: Callable[[], Iterator[Tagged]]) -> Iterator[Tagged]:
    first = list(islice(batches, 1))
    yield from chain(first, batches) if first else again()


def _in_order(tagged: Iterator[Tagged], counts: list[int]) -> Iterator[Tagged]:
    """Yield batches in the order of a whole pass, from workers that begin at these counts.

    A loader takes one batch from each worker in turn, and leaves out those that have ended.
    """
    waiting: list[tuple[int, int, Tagged]] = []
    active, previous = set(range(len(counts))), -1
    for each in tagged:
        worker = each[1]
        passed_over = range(previous + 1, worker + len(counts) * (worker <= previous))
        active -= {number % len(counts) for number in passed_over}
        heapq.heappush(waiting, (counts[worker], worker, each))
        counts[worker], previous = counts[worker] + 1, worker
        while waiting and waiting[0][:2] < min((counts[x], x) for x in active):
            yield heapq.heappop(waiting)[2]
    yield from (entry[2] for entry in sorted(waiting))


def _packed(state: bytes | None) -> bytes | None:
    """Convert a state that this job has pickled to torch's format, which can be loaded safely."""
    if state is None:
        return None
    torch.save(pickle.loads(state), file := io.BytesIO())
    return file.getvalue()


def _unpacked(state: bytes | None) -> bytes | None:
    return None if state is None else pickle.dumps(torch.load(io.BytesIO(state), weights_only=True))


def _digest(batch: Any) -> int:
    def checksum(tensor: Tensor) -> object:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return tensor
        values = tensor.detach().cpu().contiguous().flatten()
        return zlib.crc32(values.view(torch.uint8).numpy().data)

    return zlib.crc32(repr(map_tensors(checksum, batch)).encode())
