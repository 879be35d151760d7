"""Explainers of crashes in reading and collating."""

from __future__ import annotations

import multiprocessing
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from multiprocessing.connection import wait
from typing import Any

from hookreg.core import rng
from hookreg.core.datasets import describe_sample, sample_in
from hookreg.core.errors import some
from hookreg.diagnose.crash.scene import Crash
from hookreg.diagnose.crash.second_run import time_limit

WORKER_DIED = r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\) (?:is killed|exited)"


def killed_worker(crash: Crash) -> list[str] | None:
    """Its sample is not read again: that might kill this process too."""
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
        lines.append(f"{crash.who()} {crash.verb('was', 'were')} being read when the worker died.")
    elif crash.read is not None:
        lines.append(f"The loop was waiting for samples {some(map(str, crash.read.indices))}.")
    how = f"{crash.text} {crash.error.__cause__}"
    if "Bus error" in how:
        return [*lines, "Shared memory may be full. Enlarge /dev/shm, or use fewer workers."]
    if re.search("Segmentation|Aborted|Floating point|Illegal|exit code", how):
        advice = (
            "To see where, read in the main process (no workers), under python -X faulthandler."
        )
        return [*lines, f"Code in the worker ended it, as a decoder may on a bad file. {advice}"]
    advice = "Look in dmesg, and use fewer workers, smaller samples or more memory."
    return [*lines, f"The system kills a process in this way when memory runs out. {advice}"]


def _has_died(pid: int) -> bool:
    """Its death may show first as a broken connection to it."""
    workers = [child for child in multiprocessing.active_children() if child.pid == pid]
    return pid != os.getpid() and (not workers or bool(wait([workers[0].sentinel], 0.1)))


def unreadable_sample(crash: Crash) -> list[str] | None:
    if crash.stage not in ("data", "loop") or crash.batch is not None:
        return None
    if (found := sample_in(crash.frames)) is not None:
        name = describe_sample(*found)
        crash.stage, crash.read_samples = "data", [found[1]]
    elif bad := [(index, x) for index, x in _read_one_by_one(crash) if isinstance(x, Exception)]:
        crash.read_samples = [index for index, _ in bad]
        name = some(describe_sample(crash.data, index) for index in crash.read_samples)
        if len(bad) == len(crash.one_by_one) > 1:
            crash.read_samples = []
            return ["No sample of the batch can be read, so look at the dataset and not at a file."]
    else:
        return None
    limit = crash.task.config["DATA"]["MAX_BAD_SAMPLES"]
    if not (crash.task.settings.host.owns_run and hasattr(crash.data, "__getitem__")):
        advice = "Mend or remove it."
    elif limit:
        advice = f"That is more than DATA.MAX_BAD_SAMPLES={limit}. Mend the data, or raise that."
    else:
        advice = "Mend or remove it, or go on without it: add DATA.MAX_BAD_SAMPLES=10."
    return [f"Sample{crash.verb('', 's')} {name} cannot be read.", advice]


def odd_sample(crash: Crash) -> list[str] | None:
    """Collating fails on the few that differ from the rest."""
    if crash.stage != "data" or not (samples := dict(_read_one_by_one(crash))):
        return None
    forms = {index: dict(_form(sample)) for index, sample in samples.items()}
    for path in dict.fromkeys(path for form in forms.values() for path in form):
        by_index = {index: form.get(path, "missing") for index, form in forms.items()}
        (usual, count), *others = Counter(by_index.values()).most_common()
        part = f"sample{path}" if path else "the sample"
        if others and count > len(by_index) / 2:
            crash.read_samples = [index for index, form in by_index.items() if form != usual]
            odd = by_index[crash.read_samples[0]]
            return [
                f"{crash.who()} {crash.verb('differs', 'differ')} in shape or type: {part} is "
                f"{odd}, and {usual} in the other {count}.",
                "Make all alike as they are read, as by converting, resizing or padding.",
            ]
        if others and crash.says("size|shape|stack|collate|resiz"):
            sizes = some(f"{form} in {index}" for index, form in by_index.items())
            return [
                f"The samples differ in shape or type: {part} is {sizes}.",
                "Resize or pad them as they are read, or give a DataLoader a collate_fn that does.",
            ]
    indices = some(map(str, samples))
    return [f"Read again one by one, its samples raise nothing and are alike: {indices}."]


def _read_one_by_one(crash: Crash) -> list[tuple[int, Any]]:
    """In this process. For each index, the sample or what it raises."""
    if crash.read is not None and not crash.one_by_one:
        with rng.preserved():
            crash.read.seed()
            for index in crash.read.indices:
                try:
                    with time_limit(crash):
                        crash.one_by_one.append((index, crash.read.dataset[index]))
                except Exception as error:
                    crash.one_by_one.append((index, error))
    return crash.one_by_one


def _form(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """What collating needs to be the same, for each part."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        yield path, f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    elif isinstance(value, list | tuple):
        yield path, f"a sequence of {len(value)}"
        for index, item in enumerate(value[:16]):
            yield from _form(item, f"{path}[{index}]")
    elif isinstance(value, Mapping):
        yield path, "a mapping"
        for key, item in value.items():
            yield from _form(item, f"{path}[{key!r}]")
    else:
        yield path, "a number" if isinstance(value, int | float) else type(value).__name__
