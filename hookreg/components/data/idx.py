"""Fashion-MNIST, and other data in the IDX files of MNIST."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from hookreg.components.data.in_memory import Split, Transforms, labelled_images
from hookreg.core.errors import ConfigError
from hookreg.core.registry import register_dataset

_UNSIGNED_BYTE = 0x08


@register_dataset("fashion_mnist")
def fashion_mnist(split: Split, root: Path, transform: Transforms | None = None) -> Dataset[Any]:
    prefix = "train" if split == "train" else "t10k"
    image_file = _find(root, f"{prefix}-images-idx3-ubyte")
    label_file = _find(root, f"{prefix}-labels-idx1-ubyte")
    images, labels = read_idx(image_file, dimensions=3), read_idx(label_file, dimensions=1)
    if len(images) != len(labels):
        raise ConfigError(
            f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels."
        )
    return labelled_images(images.unsqueeze(1) / 255, labels.long(), transform)


def _find(root: Path, name: str) -> Path:
    for path in (root / name, root / f"{name}.gz"):
        if path.is_file():
            return path
    raise ConfigError(
        f"{root / name} is missing, with or without .gz. DATA.ROOT names the folder that holds the "
        "four IDX files."
    )


def read_idx(path: Path, dimensions: int) -> Tensor:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} is truncated or unreadable: {error}") from error
    header = struct.Struct(f">4s{dimensions}I")
    if len(content) < header.size:
        raise ConfigError(f"{path} is truncated: it has only {len(content)} bytes.")
    magic, *shape = header.unpack_from(content)
    if magic != bytes([0, 0, _UNSIGNED_BYTE, dimensions]):
        raise ConfigError(f"{path} is not an IDX file of bytes in {dimensions} dimensions.")
    expected, found = math.prod(shape), len(content) - header.size
    if found != expected or not found:
        raise ConfigError(
            f"{path} is truncated or damaged: its header gives the shape {shape}, but it holds "
            f"{found} bytes of data."
        )
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header.size).view(shape)
