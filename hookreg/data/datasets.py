"""What can be told of a dataset's sample without reading it."""

from __future__ import annotations

import dis
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset


@dataclass(frozen=True)
class FailedRead:
    """The batch that was being read when the data raised."""

    dataset: Any
    indices: Sequence[int]
    seed: Callable[[], object] = tuple  # sets the generators as they were for that batch


def describe_sample(data: Any, index: int, error: BaseException | None = None) -> str:
    """Return a sample's index as text, with its files if the dataset lists them.

    `error` is what reading the sample raised.
    """
    files = files_of(data, index, error)
    return f"{index} ({', '.join(files)})" if files else str(index)


def files_of(data: Any, index: int, error: BaseException | None = None) -> list[str]:
    try:
        return _files_of(data.dataset if isinstance(data, DataLoader) else data, index, error)
    except (TypeError, LookupError):
        return []


def _files_of(dataset: Any, index: int, error: BaseException | None) -> list[str]:
    if isinstance(dataset, Subset):
        return _files_of(dataset.dataset, int(dataset.indices[index]), error)
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        start = [0, *dataset.cumulative_sizes][part]
        return _files_of(dataset.datasets[part], index - start, error)
    attributes, size = vars(dataset).values(), len(dataset)
    lists = [x for x in attributes if isinstance(x, list | tuple) and x and _files_in(x[0])]
    own = [file for entries in lists if len(entries) == size for file in _files_in(entries[index])]
    if own and any(_is_reordering(value, size) for value in attributes):
        own = []
    for clue in _clues(error) if error is not None and lists else ():
        listed = (name for entries in lists for entry in entries for name in _names_in(entry))
        if named := _named_in(clue, own) or _named_in(clue, listed):
            return named
    return list(dict.fromkeys(own))


def _names_in(entry: Any) -> list[str]:
    parts = entry[:4] if isinstance(entry, list | tuple) else [entry]
    return [str(part) for part in parts if isinstance(part, str | Path)]


def _files_in(entry: Any) -> list[str]:
    """Return the file names in a dataset's entry, which must begin with one.

    Further files, such as a mask, may follow. A caption is told from a file by its spaces.
    """
    first = entry[0] if isinstance(entry, list | tuple) and entry else entry
    if not (isinstance(first, Path) or (isinstance(first, str) and _is_file_name(first))):
        return []
    return [str(first), *(x for x in _names_in(entry)[1:] if _is_file_name(x) and " " not in x)]


def _is_reordering(value: Any, size: int) -> bool:
    """Return whether `value` looks like a permutation from sample indices to file indices.

    A list of labels does not, because there are fewer classes than samples.
    """
    is_vector = isinstance(value, np.ndarray | Tensor) and value.ndim == 1
    if not (is_vector or isinstance(value, list | tuple | range)) or len(value) != size:
        return False
    head = value[:64].tolist() if is_vector else list(value[:64])
    are_indices = all(isinstance(x, int | np.integer) and 0 <= x < size for x in head)
    return are_indices and len(set(head)) == len(head) and head != list(range(len(head)))


def _clues(error: BaseException) -> Iterator[str]:
    """Yield the error's message, then the file paths in each frame's locals, innermost first."""
    yield str(error)
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    # The first is still running: reading its locals would keep them alive until it returns.
    for frame in reversed(frames[1:]):
        paths = [x for x in frame.f_locals.values() if isinstance(x, str | Path)]
        if files := [file for path in paths for file in _files_in(path)]:
            yield "\n".join(files)


def _named_in(clue: str, names: Iterable[str]) -> list[str]:
    files = (name for name in names if name in clue and _is_file_name(name))
    whole = (x for x in files if re.search(rf"(?<![\w.-]){re.escape(x)}(?!\w)", clue))
    return list(dict.fromkeys(islice(whole, 4)))


def _is_file_name(text: str) -> bool:
    """Return whether a string looks like a file name, since a text dataset lists strings too."""
    ending = Path(text).suffix[1:]
    return len(text) < 1024 and "\n" not in text and 0 < len(ending) <= 7 and ending.isalnum()


def sample_in(frames: Iterable[FrameType]) -> tuple[Any, int] | None:
    """Return the dataset and index of the outermost `__getitem__` call in `frames`, or None."""
    caller = None
    for frame in frames:
        code = frame.f_code
        arguments = [frame.f_locals.get(name) for name in code.co_varnames[:2]]
        dataset, index, *_ = *arguments, None, None
        method = getattr(type(dataset), "__getitem__", None)
        is_reading = isinstance(dataset, Dataset) and getattr(method, "__code__", None) is code
        if is_reading and isinstance(index, int):
            is_ours = caller and caller.f_globals.get("__name__", "").startswith("hookreg.")
            if caller and is_ours and isinstance(asked := caller.f_locals.get("index"), int):
                return dataset, asked
            return None if _rebinds_index(code) else (dataset, index)
        caller = frame
    return None


def _rebinds_index(code: CodeType) -> bool:
    if code is ConcatDataset.__getitem__.__code__:  # only a negative one
        return False
    stored = [x.argval for x in dis.get_instructions(code) if x.opname.startswith("STORE_")]
    return any(code.co_varnames[1] in (x if isinstance(x, tuple) else [x]) for x in stored)
