"""The explainer of running out of memory."""

from __future__ import annotations

import re

import torch

from hookreg._internal import devices
from hookreg._internal.lines import short
from hookreg._internal.trees import tensors_in
from hookreg.explain.crash.scene import Crash, describe
from hookreg.explain.crash.tensors import lengths
from hookreg.explain.memory.footprint import growth_text, parts_of, size_text
from hookreg.explain.rerun import inputs_of

_LARGER = 1.2
_FOR_WEIGHTS = (
    "Shard the model with FSDP, train fewer weights, or use an optimizer with less state."
)


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    is_allocator = "can't allocate memory" in text or "out of memory" in text
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and is_allocator
    )


def out_of_memory(crash: Crash) -> list[str] | None:
    """Explain an out-of-memory error, without running the batch again."""
    if not is_out_of_memory(crash.error):
        return None
    task, parts = crash.task, parts_of(crash.task)
    growths = task.run_state.script.memory.growth
    held = "What holds memory: " + ", ".join(f"{x} {size_text(n)}" for x, n in parts.items())
    lines = [f"{held}{' in the first pass' * ('activations' in parts)}."]
    if (allocated := devices.memory_allocated(task.device)) is not None:
        lines[0] += f" In all, {size_text(allocated)} is in use on {task.device}."
    for growth in growths:
        keeper = f" It is kept by {growth.keeper}{short(growth.line)}." if growth.keeper else ""
        lines.append(f"Of late, {growth_text(growth._replace(steps_left=None))}.{keeper}")
    if crash.stage == "optimizer":
        state = "It ran out of memory for the optimizer's own state, which no smaller batch spares."
        return [state, *lines, _FOR_WEIGHTS]
    what, remedy = _about_batch(crash)
    if growths and remedy is None:
        remedy = "A smaller batch would only put this off. Stop that growth."
    return [*what, *lines, remedy or _remedy(crash, parts)]


def _about_batch(crash: Crash) -> tuple[list[str], str | None]:
    """Return whether the batch was unusual, and the remedy if some of its samples are."""
    if (batch := crash.batch) is None:
        return ["It ran out of memory."], None
    now = [tensor for _, tensor in inputs_of(crash.task, batch)]
    size_before, sample_before, _ = crash.task.run_state.step.previous
    before = tensors_in(sample_before)
    seen = f"It ran out of memory on a batch of {describe(now)}"
    if not before:
        return [f"{seen}."], None
    growth = sum(x.numel() for x in now) / max(sum(x.numel() for x in before), 1)
    if growth <= _LARGER:
        return [f"{seen}, which is no larger than the one before it."], None
    if batch.size and size_before and growth <= _LARGER * batch.size / size_before:
        return [f"{seen}. It has {batch.size} samples, and the one before had {size_before}."], None
    by_row = [1] if batch.size == 1 else lengths(crash)
    crash.rows = [row for row, length in enumerate(by_row) if length == max(by_row)]
    largest = [f"{crash.who_with_verb('is', 'are')} its largest."] * bool(crash.rows)
    what = [f"{seen}. The one before it was {describe(before)}.", *largest]
    return what, "Truncate or drop the largest samples, or batch them by their size."


def _remedy(crash: Crash, parts: dict[str, int]) -> str:
    """Return the remedy that the sizes support."""
    task = crash.task
    if not task.train:
        is_ours = hasattr(crash.data, "__getitem__")
        return f"Use a smaller test batch{' (DATA.TEST.BATCHSIZE_PER_REPLICA)' * is_ours}."
    fixed = sum(parts.values()) - parts.get("activations", 0)
    allocated, unused = devices.memory_allocated(task.device), devices.unused_memory(task.device)
    if allocated and unused and unused[1] > allocated / 4:
        return (
            f"{size_text(unused[1])} is reserved but lies in pieces. Try "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    asked = re.search(r"allocate (\d+) bytes", crash.text)  # as the CPU's allocator says it
    if asked and int(asked[1]) > 4 * sum(parts.values()) and "activations" in parts:
        return (
            f"One tensor of {size_text(int(asked[1]))} was asked for, far more than all of that. "
            "Look at the shapes at this line, which may broadcast to a square."
        )
    if fixed > 2 * parts.get("activations", (allocated or 2 * fixed) - fixed):
        return f"The batch takes the smaller part. {_FOR_WEIGHTS}"
    return (
        "Use a smaller batch, and accumulate gradients to make up for it. Or use bf16, or "
        "activation checkpointing."
    )
