"""predictions.pt, written from batches of which only one is in memory at a time."""

from __future__ import annotations

import struct
import zipfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from hookreg._internal.files import replacing
from hookreg._internal.trees import map_tensors, named_tensors


@dataclass
class Predicted:
    """Holds one batch's sample indices and the model's outputs for them.

    `outputs` is a list with an item per sample, or else tensors that have a row for each index.
    """

    indices: Tensor
    outputs: Any

    def signature(self) -> Hashable:
        """Return a value that is equal for batches that can be joined into tensors."""
        if isinstance(self.outputs, list):
            return None
        return tuple((name, x.dtype, x.shape[1:]) for name, x in named_tensors(self.outputs))

    def by_sample(self) -> list[Any]:
        if isinstance(self.outputs, list):
            return self.outputs
        return [map_tensors(itemgetter(row), self.outputs) for row in range(len(self.indices))]


Batches = Callable[[], Iterator[Predicted]]


def write_predictions(path: Path, batches: Batches, scratch: Path) -> int:
    """Write the outputs, as a list if their shapes differ, and return the number of samples."""
    signatures, count = set(), 0
    for batch in batches():
        signatures.add(batch.signature())
        count += len(batch.indices)
    is_stacked = len(signatures) == 1 and None not in signatures

    def pieces() -> Iterator[tuple[Hashable, Tensor]]:
        """Yield each tensor with the key of its storage: its name in the output, or its dtype."""
        for batch in batches():
            yield None, batch.indices
            for name, tensor in named_tensors(batch.outputs if is_stacked else batch.by_sample()):
                yield name if is_stacked else tensor.dtype, tensor

    sizes, dtypes = Counter[Hashable](), {}
    for key, tensor in pieces():
        sizes[key] += tensor.numel()
        dtypes[key] = tensor.dtype
    # Backed by empty files, so that they take no memory. Their contents are never read.
    storages = {
        key: torch.from_file(str(scratch / f"storage{n}"), True, max(size, 1), dtype=dtypes[key])
        for n, (key, size) in enumerate(sizes.items())
    }
    skeleton = (
        _stacked(next(batches()), storages, count) if is_stacked else _listed(batches, storages)
    )
    with replacing(path) as file:
        with torch.serialization.skip_data():
            torch.save({"indices": storages[None], "outputs": skeleton}, file)
        file.flush()
        # torch numbers the storages in the order in which it meets them, as `sizes` has.
        offsets = dict(zip(sizes, _storage_offsets(Path(file.name)), strict=True))
        for key, tensor in pieces():
            offsets[key] += _write_at(file, offsets[key], tensor)
    return count


def _stacked(first: Predicted, storages: dict[Hashable, Tensor], count: int) -> Any:
    names = (name for name, _ in named_tensors(first.outputs))

    def whole(tensor: Tensor) -> Tensor:
        shape = torch.Size([count, *tensor.shape[1:]])
        return storages[next(names)][: shape.numel()].view(shape)

    return map_tensors(whole, first.outputs)


def _listed(batches: Batches, storages: dict[Hashable, Tensor]) -> list[Any]:
    used = Counter[Hashable]()

    def view(tensor: Tensor) -> Tensor:
        start = used[tensor.dtype]
        used[tensor.dtype] += tensor.numel()
        return storages[tensor.dtype][start : used[tensor.dtype]].view(tensor.shape)

    return [map_tensors(view, sample) for batch in batches() for sample in batch.by_sample()]


def _storage_offsets(path: Path) -> list[int]:
    offsets = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for entry in archive.infolist():
            folder, _, number = entry.filename.rpartition("/")
            if folder.endswith("/data"):
                file.seek(entry.header_offset + 26)  # the lengths of its name and of its padding
                offsets[int(number)] = (
                    entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                )
    return [offsets[number] for number in sorted(offsets)]


def _write_at(file: BinaryIO, offset: int, tensor: Tensor) -> int:
    file.seek(offset)
    if not tensor.numel():
        return 0
    return file.write(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
