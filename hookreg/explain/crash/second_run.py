"""Running a crashed batch again, whole and in parts, within a limit of time."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from hookreg._internal import torch_internals
from hookreg._internal.shards import is_sharded
from hookreg._internal.trees import tensors_in
from hookreg.core.errors import first_line, some
from hookreg.explain.crash.child import ChildDied, ChildStuck, in_a_child
from hookreg.explain.crash.scene import Crash, without_numbers
from hookreg.explain.rerun import eagerly, fresh_sample, run_forward, run_loss
from hookreg.explain.rows import Rows

MAX_RUNS = 64


class OutOfTime(BaseException):
    """Raised when a rerun takes too long. It is no Exception, which user code might catch."""


@contextmanager
def time_limit(crash: Crash) -> Iterator[None]:
    """Raise OutOfTime in the block at the crash's deadline.

    Put it around the user's code alone, so that none of hookreg's clean-up is cut short.
    """
    if (left := crash.deadline - time.monotonic()) <= 0:
        raise OutOfTime
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and hasattr(signal, "setitimer")) or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return

    def expire(*_: object) -> None:
        raise OutOfTime

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, left)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if before is None else before)


@contextmanager
def from_the_start(crash: Crash) -> Iterator[Callable[..., Tensor | None]]:
    """Rewind the step, and yield a function that runs the batch up to its loss.

    That function takes an optional change to the batch. The block leaves no trace.
    """
    task, batch = crash.task, crash.batch
    assert batch is not None

    def run(change: Callable[[Any], Any] | None = None) -> Tensor | None:
        sample = fresh_sample(task, batch)
        sample = sample if change is None else change(sample)
        tensors = [x for x in tensors_in(sample) if not x.is_inference()]
        versions = list(map(torch_internals.version, tensors))
        try:
            with time_limit(crash):
                output = run_forward(task, sample)
                has_loss = task.run_state.rerun.has_loss or crash.stage == "backward"
                return run_loss(task, output, sample) if has_loss else None
        finally:
            crash.writes_to_batch |= versions != list(map(torch_internals.version, tensors))

    with crash.rewound(), eagerly(task):
        yield run


def backward(crash: Crash, loss: Tensor | None) -> None:
    """Rerun a crashed backward pass, if possible without `.grad`, which DDP would reduce."""
    if crash.stage == "backward" and loss is not None:
        trained = [p for _, p in crash.task.trained_parameters if p.requires_grad]
        with time_limit(crash):
            if trained and not is_sharded(crash.task.base_model):
                torch.autograd.grad(loss, trained, allow_unused=True)
            else:
                loss.backward()


def error_of(
    crash: Crash,
    change: Callable[[Any], Any] | None = None,
    *,
    times: int = 1,
    is_part: bool = True,
) -> Exception | None:
    try:
        with from_the_start(crash) as run:
            for module in crash.task.base_model.modules() if change and is_part else ():
                if isinstance(module, torch_internals.NormBase):  # it may need a whole batch
                    module.training = False
            for _ in range(times):
                backward(crash, run(change))
    except Exception as error:
        return error
    return None


def error_again(crash: Crash) -> Exception | None:
    # Twice, for a fault in what one backward pass leaves behind for the next.
    return error_of(crash, times=1 + (crash.stage == "backward"))


def is_same(first: Exception | None, second: Exception) -> bool:
    """Return whether two errors have the same first line, apart from the numbers in it."""
    if first is None:
        return False
    return without_numbers(first_line(first)) == without_numbers(first_line(second))


def reproduce(crash: Crash) -> None:
    is_compiled = any(
        torch_internals.COMPILED_CHILD in dict(module.named_children())
        for module in crash.task.model.modules()
    )
    again = error_again(crash)
    if again is None and is_compiled:
        crash.remarks.append("Without torch.compile it runs, so the fault may lie in compiling it.")
    elif again is None:
        crash.remarks.append("A second run of this batch did not fail, so it may not be the cause.")
    elif is_same(again, crash.error) or (is_compiled and "torch.distributed" not in str(again)):
        crash.is_reproduced = True
        if is_compiled and not crash.writes_to_batch:
            crash.look_at(again)


def _rows_of_another_dtype(crash: Crash) -> dict[int, str]:
    """Read the batch's samples again, and return the dtypes of the few that differ, by row."""
    indices = crash.batch.indices if crash.batch is not None else None
    if not (indices and crash.says("dtype|type") and crash.collate is default_collate):
        return {}
    dataset = crash.dataset

    def read() -> Iterator[tuple[str, ...]]:
        for index in indices:
            yield tuple(str(x.dtype) for x in tensors_in(default_collate([dataset[index]])))

    found: list[tuple[str, ...]] = []
    with suppress(ChildDied, ChildStuck, OSError):
        found = list(in_a_child(read, crash.deadline))
    assert crash.batch is not None
    collated = {str(x.dtype) for x in tensors_in(crash.batch.sample)}
    odd = {}
    for dtypes in zip(*found, strict=False) if len(found) == len(indices) else ():
        for row, dtype in enumerate(dtypes):
            if dtype in collated and 2 * dtypes.count(dtype) < len(dtypes):
                odd[row] = dtype
    return odd


def find_rows(crash: Crash) -> None:
    """Bisect the batch for rows that fail alone. They count only if another row passes alone."""
    if not (crash.is_reproduced and crash.batch and crash.has_rows) or crash.stage == "backward":
        return
    rows, results = Rows(crash.batch), dict[tuple[int, int], Exception | None]()

    def run(start: int, stop: int) -> Exception | None:
        if (start, stop) not in results:
            results[start, stop] = error_of(crash, lambda x: rows.take(x, slice(start, stop)))
        return results[start, stop]

    size = rows.size
    if size == 1:
        crash.rows = [0]
        crash.remarks.append(f"{crash.who()} is all of the batch.")
        return
    if crash.writes_to_batch:  # sound rows may fail when they are written to once more
        return
    # Where the data is not at fault every row fails, and a few show that.
    if all(run(row, row + 1) for row in {0, size // 3, size // 2, size - 1}):
        if odd := _rows_of_another_dtype(crash):
            crash.rows, dtypes = list(odd), some(dict.fromkeys(odd.values()))
            crash.remarks.append(
                f"{crash.who_with_verb('is', 'are')} {dtypes}, unlike the others. Collating "
                "gives a whole batch its widest dtype."
            )
        elif all(is_same(error, crash.cause) for error in results.values()):
            crash.remarks.append(
                "It is not one sample's fault: each that was tried alone fails too."
            )
        return
    found, pending = [], [(size // 2, size), (0, size // 2)]
    while pending and len(results) < MAX_RUNS:
        start, stop = pending.pop()
        if not is_same(run(start, stop), crash.cause):
            continue
        if stop - start == 1:
            found.append(start)
            crash.rows = list(found)
        else:
            pending += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
    if found:
        more = ", and others may" if pending else ""
        crash.remarks.append(f"{crash.who_with_verb('fails', 'fail')} alone{more}.")
