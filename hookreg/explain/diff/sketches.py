"""Making a sketch of a tensor, and estimating the distance between two tensors from theirs.

A sketch adds up all elements into a few sums, with fixed random signs. That is linear and keeps
lengths on average, so the difference of two sketches has about the norm of the true difference.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from hashlib import shake_128
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn

from hookreg.explain.diff.recording import Sketch

MAX_ROWS = 1024
WIDTH = 256  # of the sums of one row
_SUMS, _NARROWEST, _VALUES = 1024, 4, 32
_BLOCK = 2**19  # elements that are converted at once
_PERIOD = 2**16 - 15  # of the signs


@cache
def _signs(device: torch.device) -> Tensor:
    bits = np.frombuffer(shake_128(b"hookreg").digest(_PERIOD), np.uint8) & 1
    return torch.from_numpy(1.0 - 2.0 * bits).to(device)


def can_sketch(tensor: Tensor) -> bool:
    """Return whether `sketch_of` takes a tensor: a plain one, dense or sparse, with values."""
    is_odd = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return type(tensor) in (Tensor, nn.Parameter) and not is_odd and tensor.numel() > 0


@torch.no_grad()
def sketch_of(tensor: Tensor, samples: int = 1, width: int = WIDTH) -> Sketch:
    """Reduce a tensor to the few numbers by which it is compared with another run's.

    The sums have a row for each sample, if one of the first two dimensions fits `samples`.
    """
    tensor = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    tensor = tensor.cpu() if tensor.device.type == "mps" else tensor  # which has no float64
    flat = tensor.reshape(-1).contiguous()
    if not 1 < samples <= MAX_ROWS or not tensor.ndim:
        matrix = flat[None]
    elif len(tensor) != samples and tensor.shape[1:2] == (samples,):
        matrix = tensor.transpose(0, 1).reshape(samples, -1)
    else:
        matrix = flat.view(1 if len(tensor) % samples else samples, -1)
    sums, squares, nonfinite = _sums(matrix)
    width = min(width, max(_SUMS >> (len(matrix) - 1).bit_length(), _NARROWEST))
    return Sketch(
        shape=list(tensor.shape),
        dtype=str(tensor.dtype).removeprefix("torch."),
        checksum=crc32(flat.as_strided(flat.shape, (1,)).view(torch.uint8).cpu().numpy().data),
        norm=math.sqrt(squares),
        nonfinite=nonfinite,
        sums=_folded(sums.cpu().numpy(), width).tolist(),
        values=flat[:: stride_of(len(flat))].cpu().double().tolist(),
        by_sample=matrix[:, matrix.shape[1] // 2].cpu().double().tolist()
        * (len(matrix) == samples),
    )


def stride_of(elements: int) -> int:
    """Return the distance between the elements that are kept in `Sketch.values`."""
    return -(-elements // _VALUES) | 1


def _sums(matrix: Tensor) -> tuple[Tensor, float, int]:
    """Return each row's signed sums, the sum of all squares, and the count of non-finite values."""
    (rows, length), signs = matrix.shape, _signs(matrix.device)
    width = min(WIDTH, 1 << (length - 1).bit_length())
    step = max(_BLOCK // rows // width, 1) * width
    sums, squares, nonfinite = signs.new_zeros(rows, width), signs.new_zeros(()), 0
    has_only_finite = not matrix.is_floating_point() or bool(matrix.sum().isfinite())
    for start in range(0, length, step):
        block = matrix[:, start : start + step].to(torch.float64, copy=True)
        if not has_only_finite:
            nonfinite += int(block.numel() - block.isfinite().sum())
            block.nan_to_num_(0, 0, 0)
        squares += torch.linalg.vector_norm(block).square()
        if block.shape[1] % width:
            block = nn.functional.pad(block, (0, -block.shape[1] % width))
        block = block.reshape(rows, -1, width)
        first = WIDTH + start // width
        places = torch.arange(first, first + block.shape[1], device=signs.device) % _PERIOD
        sums += block.mul_(signs[places, None]).sum(1)
    return sums * signs[:width], float(squares), nonfinite


def _folded(sums: Any, width: int) -> Any:
    return sums.reshape(len(sums), -1, min(width, sums.shape[1])).sum(1)


def elements_of(sketch: Sketch) -> int:
    return math.prod(sketch.shape)


def rms_of(*sketches: Sketch) -> float:
    """Return the root mean square of all elements of the tensors."""
    return math.hypot(*(x.norm for x in sketches)) / math.sqrt(sum(map(elements_of, sketches)) or 1)


def is_same(a: Sketch, b: Sketch) -> bool:
    """Return whether two tensors have the same bits."""
    return a.checksum is not None and (a.checksum, a.dtype) == (b.checksum, b.dtype)


def are_comparable(a: Sketch, b: Sketch) -> bool:
    """Return whether two tensors have as many samples, each with as many elements."""
    return elements_of(a) == elements_of(b) and (len(a.sums) == len(b.sums) or is_same(a, b))


def sums_of(*sketches: Sketch) -> list[Any]:
    """Return each one's `Sketch.sums` as an array, folded to the width of the narrowest."""
    width = min(len(x.sums[0]) for x in sketches)
    return [_folded(np.array(x.sums), width) for x in sketches]


def gap(a: Sketch, b: Sketch, scale: float = 1.0) -> float:
    """Return the estimated norm of `scale * a - b`, or infinity if no number fits."""
    if scale == 1 and is_same(a, b):
        return 0.0
    if a.nonfinite != b.nonfinite or not are_comparable(a, b):
        return math.inf
    first, second = sums_of(a, b)
    return max(float(np.linalg.norm(scale * first - second)), abs(abs(scale) * a.norm - b.norm))


def distance(a: Sketch, b: Sketch, smallest_rms: float = 0.0) -> float:
    """Return the gap of two tensors as a share of the larger, or of one with `smallest_rms`."""
    size = max(a.norm, b.norm, smallest_rms * math.sqrt(elements_of(a)))
    return found / size if (found := gap(a, b)) and size else found


def combined(like: Sketch, *terms: tuple[float, Sketch]) -> Sketch:
    """Return the `Sketch` of a weighted sum of tensors, each of the shape of `like`."""
    factors, sketches = [factor for factor, _ in terms], [x for _, x in terms]
    sums = sum(factor * x for factor, x in zip(factors, sums_of(like, *sketches)[1:], strict=True))
    values = sum(factor * np.array(x.values) for factor, x in terms) + np.zeros(len(like.values))
    sums = sums + 0 * sums_of(like, *sketches)[0]
    norm = abs(factors[0]) * sketches[0].norm if len(terms) == 1 else float(np.linalg.norm(sums))
    fields = {"checksum": None, "sums": sums.tolist(), "values": values.tolist(), "norm": norm}
    return like.model_copy(update=fields | {"nonfinite": sum(x.nonfinite for x in sketches)})


def joined(parts: Sequence[Sketch], order: Sequence[int] | None = None) -> Sketch:
    """Return the `Sketch` of several batches joined into one, with its samples in `order`."""
    sums, values = np.concatenate(sums_of(*parts)), [x for each in parts for x in each.by_sample]
    order = range(len(sums)) if order is None else order
    return Sketch(
        shape=[len(sums), elements_of(parts[0]) // len(parts[0].sums)],
        dtype=parts[0].dtype,
        checksum=None,
        norm=math.hypot(*(x.norm for x in parts)),
        nonfinite=sum(x.nonfinite for x in parts),
        sums=sums[list(order)].tolist(),
        by_sample=[values[n] for n in order] if len(values) == len(sums) else [],
    )
