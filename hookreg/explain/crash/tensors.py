"""Explainers of tensors that do not fit: their values, shapes, types or devices."""

from __future__ import annotations

import re
from functools import partial

import torch
from torch import Tensor, nn

from hookreg._internal.criteria import IGNORED
from hookreg._internal.modules import named_modules
from hookreg._internal.trees import map_tensors, tensors_in
from hookreg.core.errors import some
from hookreg.explain.crash.scene import Crash, describe
from hookreg.explain.crash.second_run import error_of
from hookreg.explain.rerun import inputs_of
from hookreg.explain.rows import Rows

DEVICE_FAULT = r"device-side assert|CUDA error(?!: out of memory)|illegal memory access"
_OUT_OF_RANGE = r"out of (bounds|range)|smaller than num_classes"
SHAPES = r"shape|size|dimension|channels|expected \d+D"
# What a layer calls the size that it takes, and where its input has that.
_LAYER_SIZES = {"in_features": -1, "in_channels": 1, "num_features": 1, "input_size": -1}


def label_out_of_range(crash: Crash) -> list[str] | None:
    pair = crash.local("input", "target") if crash.says(r"Target -?\d+ is out of bounds") else None
    if not pair:
        return None
    scores, target = pair
    ignored = crash.frames[-1].f_locals.get("ignore_index", IGNORED)
    return _labels(crash, target, scores.shape[1 if scores.ndim > 1 else 0], ignored)


def _labels(crash: Crash, target: Tensor, classes: int, ignored: int) -> list[str] | None:
    is_bad = ((target < 0) | (target >= classes)) & (target != ignored)
    if not is_bad.any():
        return None
    labels = _blame(crash, target, is_bad)
    hint = f"To leave a sample out, label it {ignored}."
    if labels == [classes]:
        has_zero = bool((target == 0).any())
        hint = "Does the model need more outputs?" if has_zero else "Do they count from 1?"
    return [
        f"{crash.who_with_verb('has', 'have')} the label{'s' * (len(labels) > 1)} "
        f"{some(map(str, labels))}, and the model predicts {classes} classes.",
        f"Labels must run from 0 to {classes - 1}. {hint}",
    ]


def _blame(crash: Crash, values: Tensor, is_bad: Tensor) -> list[int]:
    """Set `crash.rows` to the rows with bad values, and return those values.

    Rows that a rerun has found take precedence, because a model may reorder its rows.
    """
    if crash.batch is not None and crash.has_rows:
        rows = Rows(crash.batch).of(is_bad, lambda x: _where(x.reshape(len(x), -1).any(1)))
        crash.rows = [row for row in crash.rows if row in rows] or crash.rows or rows
    crash.remarks = []  # what follows says more
    return list(values[is_bad].unique().tolist())


def _where(mask: Tensor) -> list[int]:
    return list(mask.nonzero().flatten().tolist())


def too_long(crash: Crash) -> list[str] | None:
    """Explain a sequence longer than a table of positions, if the truncated batch runs."""
    if not (crash.is_reproduced and crash.module and crash.says(f"{_OUT_OF_RANGE}|size|shape")):
        return None
    assert crash.batch is not None
    inputs = [x for _, x in inputs_of(crash.task, crash.batch) if x.ndim > 1]
    dim = 0 if crash.batch.layout == "columns" else 1
    length = inputs[0].shape[dim] if inputs else 0
    numbers = {int(number) for number in re.findall(r"\d+", crash.text)}

    def runs(limit: int) -> bool:
        return error_of(crash, partial(map_tensors, partial(_cut, dim, length, limit))) is None

    for name, positions in _tables(crash):
        is_lookup = isinstance(crash.module, nn.Embedding) and _counts_up(crash.first_input)
        if not (is_lookup or positions in numbers):
            continue
        # Some models keep the first few positions for padding.
        for limit in range(min(positions, length - 1), max(positions - 3, 0), -1):
            # A matrix of weights takes one width only, and a table any length up to its own.
            if runs(limit) and (is_lookup or runs(limit - 1)):
                by_row = lengths(crash)
                crash.rows, crash.remarks = [n for n, x in enumerate(by_row) if x > limit], []
                who = crash.who_with_verb("is", "are") if crash.rows else "Its sequences are"
                return [
                    f"The sequence is too long: {name} has positions for {limit} tokens. {who} "
                    f"{'up to ' * (len(crash.rows) > 1)}{max(by_row, default=length)} long.",
                    f"Truncate to {limit} tokens, as with the tokenizer's max_length.",
                ]
    return None


def _tables(crash: Crash) -> list[tuple[str, int]]:
    """Return (name, size) for each tensor of the failing module that may be a position table."""
    assert crash.module is not None
    named = [
        item
        for name, layer in crash.module.named_modules()
        if not any(hasattr(layer, size) for size in (*_LAYER_SIZES, "normalized_shape"))
        for item in (*layer.named_parameters(name, False), *layer.named_buffers(name, False))
    ]
    sizes = {
        size: f"{crash.module_name}.{name}".strip(".").removesuffix(".weight")
        for name, tensor in reversed(named)
        for size in tensor.shape[:-1]
        if size > 1
    }
    return [(name, size) for size, name in sizes.items()]


def _counts_up(indices: Tensor | None) -> bool:
    """Return whether an embedding's indices count up by 1, as position ids do."""
    if indices is None or not indices.ndim or indices.shape[-1] < 2:
        return False
    rows = indices.reshape(-1, indices.shape[-1])
    longest = rows[rows.amax(1).argmax()]
    return bool((longest.diff() == 1).float().mean() > 0.9)


def _cut(dim: int, length: int, limit: int, tensor: Tensor) -> Tensor:
    is_sequence = tensor.ndim > dim and tensor.shape[dim] == length
    return tensor.narrow(dim, 0, limit).contiguous() if is_sequence else tensor


def lengths(crash: Crash) -> list[int]:
    """Return each sample's length without padding, or [] if the batch has no padding mask."""
    assert crash.batch is not None
    for name, tensor in inputs_of(crash.task, crash.batch) if crash.has_rows else ():
        if "mask" in name.lower() and tensor.ndim == 2 and len(tensor) == crash.batch.size:
            is_real = tensor == 0 if "pad" in name.lower() else tensor != 0
            return list(is_real.sum(1).tolist())
    return []


def index_out_of_range(crash: Crash) -> list[str] | None:
    table = crash.module
    if not (crash.says(_OUT_OF_RANGE) and isinstance(table, nn.Embedding | nn.EmbeddingBag)):
        return None
    indices = tensors_in(crash.inputs)[0]
    return _indices(crash, indices, table.num_embeddings, crash.module_label)


def _indices(crash: Crash, indices: Tensor, size: int, table: str) -> list[str] | None:
    if not (is_bad := (indices < 0) | (indices >= size)).any():
        return None
    values = _blame(crash, indices, is_bad)
    advice = (
        "A label for padding, such as -100, belongs in the targets only."
        if max(values) < 0
        else "For tokens, use the model's own tokenizer, or resize the embedding after adding some."
    )
    return [
        f"{crash.who_with_verb('has', 'have')} the index {some(map(str, values))}, which is "
        f"outside the vocabulary: {table} has {size} entries, from 0 to {size - 1}.",
        advice,
    ]


def device_assert(crash: Crash) -> list[str] | None:
    """Explain a CUDA fault from the CPU copy of the batch, since the device is unusable."""
    if not crash.says(DEVICE_FAULT):
        return None
    crash.module = crash.module_name = None  # a device reports its fault at some later call
    lines = ["A device reports a fault late, so the traceback may not show where it arose."]
    task, batch = crash.task, crash.batch
    host = None if batch is None else batch.on_host
    target = task.batch_target(host)
    tables = {
        n: x for n, x in named_modules(task.base_model).items() if isinstance(x, nn.Embedding)
    }
    integers = [x for x in tensors_in(host) if x.dtype in (torch.int64, torch.int32)]
    inputs = [x for x in integers if x is not target and x.ndim > 1]
    found = None
    if tables and inputs:
        name = max(tables, key=lambda name: tables[name].num_embeddings)
        found = _indices(crash, inputs[0], tables[name].num_embeddings, name)
    scores = getattr(batch, "model_output", None)
    is_labels = any(x is target for x in integers)
    if found is None and is_labels and isinstance(scores, Tensor) and scores.ndim > 1:
        dim = -1 if scores.shape[:-1] == target.shape else 1
        found = _labels(crash, target, scores.shape[dim], IGNORED)
    return lines + (found or ["For the place, run again with MACHINE.DEVICE=cpu."])


def devices(crash: Crash) -> list[str] | None:
    if not crash.says(
        r"same device|on device \w+ is not on|two devices|Input type .* weight type.*cuda"
    ):
        return None
    stray = [
        f"{name}.{key}".lstrip(".") + f" ({value.device})"
        for name, module in named_modules(crash.task.base_model).items()
        for key, value in [*vars(module).items(), *module.named_parameters(recurse=False)]
        if not key.startswith("_") and isinstance(value, Tensor)
        if value.device != crash.task.device and value.ndim
    ]
    found = f"The run is on {crash.task.device}, and these are not: {some(stray)}." if stray else ""
    advice = (
        "A tensor moves with its module only as a parameter or through register_buffer. Give one "
        "that is made in forward the input's device."
    )
    return [*filter(None, [found]), advice]


def dtypes(crash: Crash) -> list[str] | None:
    pattern = r"dtype|scalar type|Input type|should be the same|not implemented for '"
    if not (isinstance(crash.cause, RuntimeError) and crash.says(pattern)):
        return None
    weight, given = getattr(crash.module, "weight", None), crash.first_input
    if isinstance(crash.module, nn.Embedding) and given is not None:
        return ["The dtypes do not match: an embedding takes integers. Convert with .long()."]
    if isinstance(weight, Tensor) and given is not None and given.dtype != weight.dtype:
        hint = " NumPy gives float64 unless it is told otherwise." * (given.dtype == torch.float64)
        return [
            f"The dtypes do not match: its input is {given.dtype}, and its weight {weight.dtype}.",
            f"Convert the input with .to({weight.dtype}).{hint}",
        ]
    if crash.module is None and crash.local("input", "target"):
        return [
            "The dtypes do not match. Class numbers are int64 (.long()); other targets have the "
            "output's dtype (.float())."
        ]
    return ["The dtypes do not match. Convert one side with .to(dtype)."]


def _is_of_shapes(crash: Crash) -> bool:
    return isinstance(crash.cause, RuntimeError | ValueError) and crash.says(SHAPES)


def layer_size(crash: Crash) -> list[str] | None:
    if not _is_of_shapes(crash) or (given := crash.first_input) is None or given.ndim < 2:
        return None
    for name, dim in _LAYER_SIZES.items():
        if (wanted := getattr(crash.module, name, None)) not in (None, got := given.shape[dim]):
            is_elsewhere = wanted in given.shape[1:]
            return [
                f"The shapes do not match: it has {name}={wanted}, and its input has {got}.",
                f"The input has {wanted} in another dimension, so permute it."
                if is_elsewhere
                else f"Build it with {name}={got}, or change what comes before it.",
            ]
    return None


def shapes(crash: Crash) -> list[str] | None:
    if _is_of_shapes(crash) and crash.module is None and (pair := crash.local("input", "target")):
        return [
            f"The shapes do not match: the loss has {describe(pair[0])} and the target "
            f"{describe(pair[1])}.",
            "For classes it takes scores [batch, classes, ...] and labels [batch, ...]; otherwise "
            "two of one shape.",
        ]
    return None
