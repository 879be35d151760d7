"""What a run's data was, so that a resume or a test can tell that it has changed."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import product
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, SubsetRandomSampler

from hookreg.components.data.image_folder import ImageFolder
from hookreg.components.data.table import Table
from hookreg.core.errors import ConfigError, some
from hookreg.core.splits import data_name

Identity = dict[str, Any]
# What torchvision's datasets, TensorDataset and Subset keep their index in. No sample is read.
_INDEX = ("samples", "targets", "labels", "indices", "tensors")
_ENTRIES, _LAYERS = 1024, 64  # that are looked at, evenly spaced


def identify(data: Any) -> Identity:
    """Return a dataset's or a loader's class names, input scales and digests of its samples."""
    layers = list(_layers(data, set()))
    digest = hashlib.blake2b(digest_size=8)
    chosen = layers[:: max(len(layers) // _LAYERS, 1)]
    for layer, name in product(chosen, _INDEX):
        with suppress(Exception):  # a tensor of a kind that cannot be sliced
            index = getattr(layer, "__dict__", {}).get(name)
            digest.update(repr(_sample_of(index, max(_ENTRIES // len(chosen), 16))).encode())
    datasets = list(_unwrapped(data))
    classes = next(filter(None, map(_classes, datasets)), None)
    whites = [x.whites for x in datasets if isinstance(x, ImageFolder)]
    scale: Identity = {"whites": whites[0]} if whites else {}
    for table in (x for x in datasets if isinstance(x, Table)):
        scale["columns"] = asdict(table.columns)
        for tensor in table.tensors:  # in full, since people edit single cells
            digest.update(tensor.contiguous().numpy().data)
    digests = {"digest": digest.hexdigest(), "arrays": _digest_of_arrays(chosen)}
    return {"classes": classes, **digests, **scale}


def _digest_of_arrays(layers: Sequence[Any]) -> str:
    """Digest what `_INDEX` misses: a sampler's indices, a list of samples, and any other array."""
    digest = hashlib.blake2b(digest_size=8)
    for layer in layers:
        attributes = getattr(layer, "__dict__", {}).values()
        arrays = [x for x in attributes if isinstance(x, Tensor | np.ndarray)]
        if isinstance(layer, DataLoader) and isinstance(layer.sampler, SubsetRandomSampler):
            arrays = [np.sort(np.asarray(layer.sampler.indices))]
        for array in [layer] if isinstance(layer, list | tuple) else arrays:
            with suppress(Exception):  # a tensor of a kind that cannot be sliced
                digest.update(repr(_sample_of(array, max(_ENTRIES // len(layers), 16))).encode())
    return digest.hexdigest()


def differs(saved: Identity, now: Identity) -> bool:
    """Return whether the samples have changed, judged by the digests that were saved."""
    return any(saved.get(name, now[name]) != now[name] for name in ("digest", "arrays"))


def _layers(data: Any, seen: set[int]) -> Iterator[Any]:
    """Yield `data` and every dataset inside it, including those in the user's own wrappers."""
    seen.add(id(data))
    yield data
    parts = data.datasets if isinstance(data, ConcatDataset) else _attributes(data)
    for part in parts:
        if id(part) not in seen:
            yield from _layers(part, seen)


def _attributes(data: Any) -> list[Any]:
    if isinstance(data, DataLoader | Subset):
        return [data.dataset]
    return [x for x in getattr(data, "__dict__", {}).values() if isinstance(x, Dataset)]


def _unwrapped(data: Any) -> Iterator[Any]:
    """Yield `data` and the datasets inside any DataLoader, Subset or ConcatDataset.

    The user's own wrappers are not entered, because they may renumber the classes.
    """
    yield data
    if isinstance(data, DataLoader | Subset):
        yield from _unwrapped(data.dataset)
    for part in data.datasets if isinstance(data, ConcatDataset) else ():
        yield from _unwrapped(part)


def _classes(dataset: Any) -> list[str] | None:
    with suppress(Exception):  # a property may raise
        if isinstance(classes := dataset.classes, list | tuple | np.ndarray):
            names = [str(name) for name in classes]
            # With many repeats, it holds a label for each sample.
            return names if 3 * len(set(names)) > 2 * len(names) else None
    return None


def _sample_of(value: Any, entries: int) -> Any:
    """Return about `entries` evenly spaced items as plain values, with paths cut to file names.

    The result is therefore the same wherever the files are stored.
    """
    if isinstance(value, Tensor | np.ndarray):
        is_dense = isinstance(value, np.ndarray) or not (value.is_sparse or value.is_nested)
        if not is_dense or not value.ndim or isinstance(value, np.memmap):
            return None
        rows = value[:: max(len(value) // entries, 1)]
        if all(rows.shape):  # the middle of each row, since an image's corner is often blank
            rows = rows[(slice(None), *(size // 2 for size in rows.shape[1:]))]
        return _sample_of(rows.tolist(), entries)
    if isinstance(value, list | tuple | range):
        chosen = value[:: max(len(value) // entries, 1)]
        return [_sample_of(item, max(entries // len(chosen), 4)) for item in chosen]
    if isinstance(value, str | PurePath):
        return PurePath(value).name
    return value if isinstance(value, int | float) else None


def compare_classes(saved: Mapping[str, Identity], now: Mapping[str, Identity]) -> list[str]:
    """Raise ConfigError if a class index or an input scale has changed. Return lesser changes."""
    changes, columns = [], saved.get("train", {}).get("columns")
    for split, identity in now.items():
        if columns and identity.get("columns", columns) != columns:
            raise ConfigError("the table's columns, categories or scales are not the same")
        for kind, white in identity.get("whites", {}).items():
            if (was := saved.get("train", {}).get("whites", {}).get(kind, white)) != white:
                raise ConfigError(
                    f"its {kind} images were read as 0 to {was}, and these would be read as 0 to "
                    f"{white}. Choose with +DATA.TRAIN.DATASET.max_value=NUMBER"
                )
        known = (saved.get(split) or saved.get("train") or {}).get("classes")
        if not (known and (classes := identity["classes"])) or known == classes:
            continue
        before, after = _missing(known, classes), _missing(classes, known)
        what = f" Gone: {some(before)}." * bool(before) + f" New: {some(after)}." * bool(after)
        whose = f"classes of the {data_name(split)}"
        if moved := _renumbered(known, classes):
            raise ConfigError(
                f"the {whose} have other numbers: {some(moved)}.{what} Labels would be swapped"
            )
        changes.append(f"the {whose} have changed.{what} The rest keep their numbers.")
    return changes


def _renumbered(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """Describe each class whose index has changed. Names may repeat, as ImageNet's "crane" does."""
    was = {name: number for number, name in enumerate(old)}
    return [
        f"{name} was {was[name]} and is now {number}"
        for number, name in enumerate(new)
        if name in was and old[number : number + 1] != [name]
    ]


def _missing(names: Sequence[str], among: Sequence[str]) -> list[str]:
    present = set(among)
    return [name for name in names if name not in present]
