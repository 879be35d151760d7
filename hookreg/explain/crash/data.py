"""Explainers of crashes in reading and collating."""

from __future__ import annotations

import multiprocessing
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from hookreg.core.errors import first_line, some
from hookreg.data.datasets import describe_sample, sample_in
from hookreg.explain.crash.child import PATIENCE, ChildDied, ChildStuck, in_a_child
from hookreg.explain.crash.collating import odd_samples
from hookreg.explain.crash.scene import Crash

WORKER_DIED = r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\) (?:is killed|exited)"


def killed_worker(crash: Crash) -> list[str] | None:
    """Explain a dead DataLoader worker. A sample that may have exhausted memory is not reread."""
    pids = [pid for pid in crash.readers if crash.stage == "data" and _has_died(pid)]
    if named := re.search(WORKER_DIED, crash.text):
        pids = [int(pid) for pid in re.findall(r"\d+", named[1])]
    if not pids:
        return None
    crash.stage, crash.line = "data", None
    crash.batch = crash.module = crash.module_name = None
    crash.read_samples = [crash.readers[pid] for pid in pids if pid in crash.readers]
    lines = []
    if crash.read_samples:
        lines.append(f"{crash.who_with_verb('was', 'were')} being read when the worker died.")
    elif crash.read is not None:
        lines.append(f"The loop was waiting for samples {some(map(str, crash.read.indices))}.")
    how = f"{crash.text} {crash.error.__cause__}"
    if "Bus error" in how:
        return [*lines, "Shared memory may be full. Enlarge /dev/shm, or use fewer workers."]
    if re.search("Segmentation|Aborted|Floating point|Illegal|exit code", how):
        if not crash.read_samples and isinstance((last := _read_again(crash)).end, ChildDied):
            crash.read_samples = last.samples
            lines = [f"{crash.who()} ends the process that reads it."] if last.samples else lines
        advice = (
            "To see where, read in the main process (no workers), under python -X faulthandler."
        )
        return [*lines, f"Code in the worker ended it, as a decoder may on a bad file. {advice}"]
    advice = "Look in dmesg, and use fewer workers, smaller samples or more memory."
    return [*lines, f"A worker is killed in this way when memory runs out. {advice}"]


def _has_died(pid: int) -> bool:
    """Return whether a worker has exited. Wait briefly, since its connection may break first."""
    workers = [child for child in multiprocessing.active_children() if child.pid == pid]
    return pid != os.getpid() and (not workers or bool(wait([workers[0].sentinel], 0.1)))


class _Progress(NamedTuple):
    """A report from the process that rereads a batch: its current sample, or what it found."""

    samples: list[int]
    lines: list[str] | None = None
    end: ChildDied | ChildStuck | None = None


def bad_sample(crash: Crash) -> list[str] | None:
    """Explain a crash by a sample that raises, never returns, or cannot be collated."""
    if crash.stage not in ("data", "loop") or crash.batch is not None:
        return None
    found = sample_in(crash.frames)
    # A Subset that is read in bulk has no frame, and the dataset inside it counts otherwise.
    if found is not None and (crash.read is None or found[0] is crash.read.dataset):
        dataset, index = found
        crash.stage, crash.read_samples = "data", [index]
        if lines := _none_can_be_read(crash, dataset, index):
            crash.read_samples = []
        return lines or _unreadable(crash, describe_sample(dataset, index, crash.error))
    if crash.read is None or crash.stage != "data":
        return None
    timeout = re.search(r"DataLoader timed out after ([\d.]+)", crash.text)
    patience = float(timeout[1]) if timeout else PATIENCE
    samples, lines, end = _read_again(crash, patience)
    if lines is not None:
        if samples and (everything := _none_can_be_read(crash, crash.read.dataset, samples[0])):
            return everything
        crash.read_samples = samples
        return lines
    batch = f"The batch has samples {some(map(str, crash.read.indices), 16)}."
    if end is None or not samples:
        return ["Read again one by one, no sample was found to cause this error.", batch]
    name = describe_sample(crash.data, samples[0])
    if isinstance(end, ChildDied):
        return [f"{batch} Read again, sample {name} ended the process, which is another fault."]
    slow = f"Read again, sample {name} was not done after {end.seconds:.3g} s."
    if timeout and end.seconds >= min(patience, PATIENCE):
        crash.read_samples = samples
        return [slow, "Look for what it waits on, or raise the loader's timeout."]
    return [batch, slow]


def _read_again(crash: Crash, patience: float = PATIENCE) -> _Progress:
    last = _Progress([])
    try:
        for last in in_a_child(partial(_examine, crash), crash.deadline, patience):  # noqa: B007
            pass
    except (ChildDied, ChildStuck) as end:
        return last if last.lines else _Progress(last.samples, end=end.with_traceback(None))
    return last


def _examine(crash: Crash) -> Iterator[_Progress]:
    """Reread the batch's samples in the child process, up to one that raises the run's error."""
    if (read := crash.read) is None:
        return
    read.seed()
    samples = {}
    for index in read.indices:
        yield _Progress([index])
        try:
            samples[index] = read.dataset[index]
        except Exception as error:
            # Any other error may come of reading it here, as without a worker_init_fn.
            if crash.is_like(error):
                name = describe_sample(read.dataset, index, error)
                yield _Progress([index], _unreadable(crash, name))
                return
    yield _Progress([])
    if samples.keys() == set(read.indices) and (lines := odd_samples(crash, samples)):
        yield _Progress(crash.read_samples, lines)


def _none_can_be_read(crash: Crash, dataset: Any, index: int) -> list[str] | None:
    """Return lines that blame the dataset, if a few samples from all over it all fail alike."""

    def errors() -> Iterator[str | None]:
        spread = [(len(dataset) - 1) * step // 7 for step in range(8)]
        for other in [*(x for x in dict.fromkeys(spread) if x != index), index]:
            try:
                dataset[other]
            except Exception as error:
                yield type(error).__name__
            else:
                yield None
                return

    kinds: list[str | None] = [None]
    with suppress(ChildDied, ChildStuck, OSError):
        kinds = list(in_a_child(errors, crash.deadline))
    kind = first_line(crash.error).partition(":")[0].rpartition(".")[2]  # also of a worker's
    if len(kinds) < 3 or set(kinds) != {kind}:
        return None
    return [
        f"None of {len(kinds)} samples from all over the dataset can be read, so look at the "
        "dataset and not at a file."
    ]


def _unreadable(crash: Crash, name: str) -> list[str]:
    limit = crash.task.config["DATA"]["MAX_BAD_SAMPLES"]
    if not hasattr(crash.data, "__getitem__"):
        advice = "Fix or remove it."
    elif limit:
        advice = f"That is more than DATA.MAX_BAD_SAMPLES={limit}. Fix it, or raise the limit."
    else:
        advice = "Fix or remove it, or skip it with DATA.MAX_BAD_SAMPLES=10."
    return [f"Sample {name} cannot be read.", advice]
