"""Probe whether a sample's output depends on the other samples in its batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from hookreg._internal.modules import named_modules
from hookreg._internal.trees import map_tensors, tensors_in
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.detect.probes.bench import Bench, NotApplicable, change, floats
from hookreg.explain.rows import Rows

Trace = list[tuple[str, dict[str, Tensor]]]  # each module's outputs, the innermost first

define_kind(
    "samples_mix",
    Topic.LEARNING,
    "One sample's output depends on the others in its batch",
    "Check the `view`, `reshape` or `dim` in the module that it names",
    why="Results depend on the batch's size and order, and the model learns little",
    example="nn.LSTM(32, 64)(x)  # where x is [batch, time, 32]",
    is_cause=True,
)


def mixed_samples(bench: Bench) -> Incident | None:
    batch = bench.batch
    if not bench.is_size_known or batch.layout == "items":
        raise NotApplicable("it is not certain where the samples lie in a batch")
    bench.set_mode(train=False)
    rows, dim = Rows(batch), int(batch.layout == "columns")
    # A number of samples that no other dimension has shows where they lie in any tensor.
    pair = rows.take(batch.sample, slice(2))
    taken = {n for x in tensors_in([pair, bench.outputs(pair)]) for n in x.shape}
    size = next((n for n in (7, 11, 13, 5, 3, 4) if n <= rows.size and n not in taken), None)
    if size is None:
        raise NotApplicable("the batch has too few samples")
    sample, kept = rows.take(batch.sample, slice(size)), (size + 1) // 2

    def with_other_rows(tensor: Tensor) -> Tensor:
        """Return the tensor with its first `kept` rows replaced by copies of the next row.

        It is the first rows because a recurrent layer or a causal mask looks only back.
        """
        own = dim if tensor.ndim > 1 and tensor.size(dim) == size else 0
        if not tensor.ndim or tensor.size(own) != size:
            return tensor
        return tensor.index_select(own, torch.arange(size, device=tensor.device).clamp(min=kept))

    def moved(before: dict[str, Tensor], after: dict[str, Tensor], ndim: int = 1) -> float:
        """Return the largest change in the rows that were not replaced, if all of them changed."""
        changes = [0.0]
        for name, x in before.items():
            # With the samples along two dimensions, it compares them on purpose.
            if x.shape.count(size) == 1 and x.ndim >= ndim and x.numel():
                y, own = after.get(name, x), x.shape.index(size)
                if y.shape == x.shape:
                    by_row = change(x.movedim(own, 0), y.movedim(own, 0))[kept:]
                    changes.append(float(by_row.mean()) * bool(by_row.min() > bench.tolerance))
        return max(changes)

    first, other = bench.outputs(sample), map_tensors(with_other_rows, sample)
    if not any(x.shape.count(size) == 1 for x in first.values()):
        raise NotApplicable("no output has one row for each sample")
    if moved(first, bench.outputs(sample)):
        raise NotApplicable("the output differs from call to call")
    if not (amount := moved(first, second := bench.outputs(other))):
        return None
    (given, before), (given_other, after) = _trace(bench, sample), _trace(bench, other)
    if moved(given, given_other):
        raise NotApplicable("the task mixes the samples before the model gets them")
    calls = zip(before, after, strict=False)
    name = next((a[0] for a, b in calls if a[0] == b[0] and moved(a[1], b[1])), None)
    module = named_modules(bench.task.base_model).get(name or "")
    is_pairwise = any(x.shape.count(size) > 1 for x in first.values())
    if _mixes_by_design(module) or (not name and (is_pairwise or not moved(first, second, 2))):
        raise NotApplicable(f"{bench.describe(name)} seems to use the whole batch on purpose")
    remedy = "Look there for a view, a softmax or a mean over the wrong dimension."
    if getattr(module, "batch_first", None) is False:
        remedy = "It has batch_first=False, and takes the samples for time steps. Set it to True."
    message = (
        f"a sample's output depends on the other samples in its batch, from {bench.describe(name)} "
        f"on.\nIn evaluation, replacing {kept} of {size} samples changed the outputs of the rest "
        f"by {100 * amount:.2g}%.\n{remedy}"
    )
    return Incident("samples_mix", message, module=name, details={"change": amount})


def _mixes_by_design(module: nn.Module | None) -> bool:
    """Return whether the module mixes samples on purpose.

    A BatchNorm with no running statistics does, and so do experts with a limited token capacity.
    """
    is_norm = "BatchNorm" in type(module).__name__
    return is_norm or any("capacity" in key for key in getattr(module, "__dict__", ()))


def _trace(bench: Bench, sample: Any) -> tuple[dict[str, Tensor], Trace]:
    """Run the model, and return the first module's inputs and every module's outputs."""
    given: list[dict[str, Tensor]] = []
    trace: Trace = []

    def copied(value: Any) -> dict[str, Tensor]:
        return {name: x.to("cpu", copy=True) for name, x in floats(value).items()}

    with bench.watching(
        lambda _name, _module, inputs: None if given else given.append(copied(inputs)),
        lambda name, _module, output: trace.append((name, copied(output))),
    ):
        bench.outputs(sample)
    return given[0] if given else {}, trace
