"""A checkpoint that is a folder: torch's distributed format for the tensors, and state.pt.

state.pt has the rest of the state, where each tensor lies, and the files' checksums. So torch's
`.metadata`, which is a pickle, is written for torch's own tools and never read.
"""

from __future__ import annotations

import copy
import io
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hookreg._internal import shards, torch_internals
from hookreg._internal.files import replacing
from hookreg._internal.modules import plain_name
from hookreg.checkpoint.tensor_files import CorruptFile, read_tensors
from hookreg.core.collectives import GroupCollectives

FORMAT_VERSION = 2
STATE_FILE = "state.pt"
_STORED = "hookreg.stored_tensor"  # the only key of a stored tensor's placeholder dict


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a sharded checkpoint, whose rows are read from disk on demand."""

    folder: Path
    shape: torch.Size
    dtype: torch.dtype
    chunks: list[tuple[int, str, int, int]]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        ends = [first for first, *_ in self.chunks[1:]] + [len(self)]
        parts = [torch.empty((0, *self.shape[1:]), dtype=self.dtype)]
        for chunk, end in zip(self.chunks, ends, strict=True):
            if (start := max(rows.start, chunk[0])) < min(rows.stop, end):
                parts.append(self._read(*chunk[1:])[start - chunk[0] : rows.stop - chunk[0]])
        return torch.cat(parts)

    def whole(self) -> Tensor:
        return self[0 : len(self)] if self.shape else self._read(*self.chunks[0][1:])

    def _read(self, name: str, offset: int, length: int) -> Tensor:
        with (self.folder / Path(name).name).open("rb") as file:
            file.seek(offset)
            chunk: Tensor = torch.load(io.BytesIO(file.read(length)), "cpu", weights_only=True)
        return chunk


def _mapped(function: Any, value: Any, path: tuple[Any, ...] = ()) -> Any:
    """Return a copy of the nested containers, with `function(leaf, path)` for each leaf."""
    if isinstance(value, dict) and _STORED not in value:
        result = copy.copy(value)  # keeps a state dict's _metadata
        result.update((key, _mapped(function, item, (*path, key))) for key, item in value.items())
        return result
    if type(value) in (list, tuple) and path[:1] != ("ranks",):
        return type(value)(_mapped(function, item, (*path, n)) for n, item in enumerate(value))
    return function(value, path)


def write(state: Mapping[str, Any], folder: Path, group: Any) -> None:
    """Write a sharded checkpoint. All ranks call it: each writes its shards, rank 0 the rest."""
    from torch.distributed import checkpoint

    tensors: dict[str, Any] = {}

    def store(value: Any, path: tuple[Any, ...]) -> Any:
        is_weight = path[0] in ("model", "ema_model") and type(value) is Tensor and len(path) == 2
        if not (shards.is_shard(value) or (is_weight and value.layout is torch.strided)):
            return value
        # Nested as in the state, so that torch's own loader finds the model by its names.
        tensors.setdefault(path[0], {})[name := ".".join(map(str, path[1:]))] = value
        return {_STORED: (f"{path[0]}.{name}", value.shape, value.dtype)}

    rest = _mapped(store, dict(state))
    try:
        # To copy ahead, torch would open a stream on device 0 from the background thread.
        writer = checkpoint.FileSystemWriter(folder, per_thread_copy_ahead=0)  # type: ignore[attr-defined]
        metadata = checkpoint.save(tensors, storage_writer=writer, process_group=group)  # type: ignore[attr-defined]
    except checkpoint.CheckpointException as error:  # type: ignore[attr-defined]  # not an Exception
        rank, (cause, _) = min(error.failures.items())
        cause = cause if isinstance(cause, OSError) else cause.__context__ or cause
        raise OSError(getattr(cause, "errno", None), f"on rank {rank}: {cause}") from None
    rank = dist.get_rank()
    own = [*folder.glob(f"__{rank}_*.distcp"), *[folder / ".metadata"] * (rank == 0)]
    checksums = {path.name: _checksum(path) for path in own}
    by_rank = GroupCollectives(group, torch.device("cpu")).gather_objects(checksums)
    if rank == 0:
        index = {
            "chunks": torch_internals.stored_chunks(metadata),
            "checksums": {name: x for files in by_rank for name, x in files.items()},
        }
        with replacing(folder / STATE_FILE) as file:
            torch.save({"format_version": FORMAT_VERSION, **rest, **index}, file)


def read(folder: Path) -> Any:
    """Return a sharded checkpoint with `StoredTensor` placeholders. Only state.pt is verified."""
    if not (folder / STATE_FILE).is_file():
        raise CorruptFile(f"it has no {STATE_FILE}")
    state = read_tensors(folder / STATE_FILE)
    if not (isinstance(state, dict) and state.get("format_version") == FORMAT_VERSION):
        return state
    chunks = state.pop("chunks")

    def opened(value: Any, _: object) -> Any:
        if not isinstance(value, dict):
            return value
        key, shape, dtype = value[_STORED]
        return StoredTensor(folder, shape, dtype, chunks.get(key, []))

    return _mapped(opened, state)


def damage(folder: Path, state: Mapping[str, Any], rank: int = 0, ranks: int = 1) -> str | None:
    """Describe the first missing or corrupt file in this rank's share of files, or return None."""
    for name, checksum in sorted(state.get("checksums", {}).items())[rank::ranks]:
        if not (path := folder / Path(name).name).is_file():
            return f"{name} is missing"
        if _checksum(path) != checksum:
            return f"the checksum of {name} is wrong"
    return None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def laid_out_for(model: nn.Module | None, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint of either format, with its tensors sharded as in `model`.

    This rank gets its own rows of the tensors that `model` has sharded, and all others in full.
    """
    named = model.named_parameters(remove_duplicate=False) if model is not None else ()
    sharded = {plain_name(name): p for name, p in named if shards.is_shard(p)}
    if not sharded and state.get("format_version") != FORMAT_VERSION:
        return dict(state)
    groups = zip(
        state.get("optimizer", {}).get("param_groups", ()),
        state.get("parameter_names", ()),
        strict=False,
    )
    names = {n: name for group, own in groups for n, name in zip(group["params"], own, strict=True)}

    def lay_out(value: Any, path: tuple[Any, ...]) -> Any:
        if not isinstance(value, StoredTensor | Tensor) or shards.is_shard(value):
            return value
        name = names.get(path[2], "") if path[:2] == ("optimizer", "state") else path[-1]
        if (like := sharded.get(name)) is not None and like.shape == value.shape:
            return shards.shard_like(like, value.__getitem__)
        return value.whole() if isinstance(value, StoredTensor) else value

    laid_out: dict[str, Any] = _mapped(lay_out, dict(state))
    return laid_out
