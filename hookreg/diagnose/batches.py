"""What the data detectors share: which batches they look at, and how they read one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any
from zlib import adler32, crc32

import torch
from torch import Tensor

from hookreg.core.batch import LastBatch, named_tensors
from hookreg.core.batch_parts import target_of
from hookreg.core.hook import Hook, Stage
from hookreg.core.incident import Incident
from hookreg.core.log import log
from hookreg.core.task import Task

MAX_ROWS = 512  # of one batch
_ON_DEVICE = 4  # batches of a pass that are worth a wait, where there is no copy on the host
_MAX_VALUES = 4096  # of one sample, in a fingerprint


class Batch:
    """The tensors of a batch that have a row for each sample, with the rows first."""

    def __init__(self, task: Task) -> None:
        batch = task.last_batch
        self.size = size = batch.size or 0
        self.sample = _as_read(task, batch)
        self.tensors: dict[str, Tensor] = {}
        for name, tensor in named_tensors(self.sample):
            if tensor.layout is torch.strided and not tensor.is_nested and tensor.numel():
                if batch.layout == "columns" and tensor.ndim > 1 and tensor.size(1) == size:
                    self.tensors[name] = tensor.detach().transpose(0, 1)[:MAX_ROWS]
                elif batch.layout != "items" and tensor.shape[:1] == (size,):
                    self.tensors[name] = tensor.detach()[:MAX_ROWS]

    def inputs(self) -> Tensor | None:
        """The first tensor of real numbers, unless that is the target."""
        target = target_of(self.sample)
        targets = {x.data_ptr() for _, x in named_tensors(target) if x.layout is torch.strided}
        floats = (x for x in self.tensors.values() if x.is_floating_point() and x.ndim > 1)
        first = next(iter(self.tensors.values()), None)
        return next((x for x in floats if x is first or x.data_ptr() not in targets), None)

    def labels(self) -> list[int]:
        """Empty unless the target is one whole number for each sample."""
        target = target_of(self.sample)
        if not isinstance(target, Tensor) or target.shape not in ((self.size,), (self.size, 1)):
            return []
        values = target.flatten()[:MAX_ROWS].detach().cpu().double().numpy().tolist()
        return [int(x) for x in values] if all(float(x).is_integer() for x in values) else []

    def fingerprints(self) -> list[int]:
        """Equal for equal samples, also in another process."""
        # A label beside inputs that are text, sparse or ragged does not identify its sample.
        if sum(x[0].numel() for x in self.tensors.values()) < 2:
            return []
        masks = (x for name, x in self.tensors.items() if name.endswith("['attention_mask']"))
        mask = next(masks, None)
        columns = []
        for tensor in self.tensors.values():
            if mask is not None and tensor.shape == mask.shape and mask.ndim == 2:
                # How far a text is padded depends on the others in its batch.
                pairs = zip(tensor.cpu().double().numpy(), mask.cpu().bool().numpy(), strict=True)
                columns.append([row[kept].tobytes() for row, kept in pairs])
                continue
            rows = tensor.reshape(len(tensor), -1)
            if rows.size(1) > _MAX_VALUES:
                rows = rows[:, :: rows.size(1) // _MAX_VALUES | 1]
            data = (rows.float() if rows.dtype is torch.bfloat16 else rows).cpu().numpy().tobytes()
            width = len(data) // len(rows)
            columns.append([data[start : start + width] for start in range(0, len(data), width)])
        return [crc32(x) << 32 | adler32(x) for x in map(b"".join, zip(*columns, strict=True))]


def _as_read(task: Task, batch: LastBatch) -> Any:
    if task.settings.host.owns_run:
        return batch.on_host
    if "arguments" in batch.sample:  # of Lightning's training_step
        return batch.sample["arguments"][0]
    calls = batch.sample["calls"]  # attach sees what the model was given, and no target
    return {"input": calls[0]["args"], "keywords": calls[0]["kwargs"]} if calls else None


def repeated_share(samples: Mapping[int, int]) -> float:
    """The share that has a twin, which is also the chance that a new sample has one here."""
    return sum(count for count in samples.values() if count > 1) / max(sum(samples.values()), 1)


def in_both(first: Counter[int], second: Counter[int]) -> set[int]:
    """The samples of `second` that `first` has too, if they are far more than chance would give."""
    common = first.keys() & second.keys()
    share = sum(second[x] for x in common) / max(second.total(), 1)
    is_evidence = len(first) >= 100 and len(common) >= 20
    return common if is_evidence and share > 3 * repeated_share(first) + 0.01 else set()


class DataDetector(Hook):
    """Looks at the first batches of a pass, and at ever fewer of the rest.

    It saves only what it has reported. After a resume it gathers its evidence anew.
    """

    stage = Stage.CHECK
    optional_events = ("on_phase_end",)
    first_batches = 128  # of a pass, that it sees all of. The gaps then grow by this share
    epochs = 1  # that it looks at
    looks_at_test = True  # the first test phase after some training

    def __init__(self) -> None:
        self.reported: set[str] = set()
        self._has_failed = False

    def begin(self) -> None:
        """Forget the evidence."""

    def look(self, task: Task, batch: Batch, number: int) -> None:
        """`number` counts the batches of this pass, from 0."""

    def conclude(self, task: Task) -> None:
        """At the end of a phase that it has looked at."""

    def on_start(self, task: Task) -> None:
        self._epochs: list[int] = []
        self._counts = {True: 0, False: 0}  # of batches, by whether they train
        self._due = {True: 0, False: 0}
        self._has_tested = not self.looks_at_test
        self._is_idle = False
        self._last: LastBatch | None = None
        self.begin()

    def on_step(self, task: Task) -> None:
        if self._is_idle:
            return
        if not self._is_watching(task):
            self._is_idle = True  # until the phase ends
            return
        batch, train = task.last_batch, task.train
        if batch is self._last or batch.is_filler:  # a step that ends early ends its batch twice
            return
        self._last = batch if task.accumulating else None
        number = self._counts[train]
        self._counts[train] += 1
        if number >= self._due[train]:
            self._due[train] = number + 1 + number // self.first_batches * 4
            self.safely(self._look, task, number)

    def on_phase_end(self, task: Task) -> None:
        self._is_idle, self._last = False, None
        if self._is_watching(task):
            self._has_tested |= not task.train
            self.conclude(task)

    def _is_watching(self, task: Task) -> bool:
        """The same on all ranks at the end of a phase."""
        if not task.train:
            return bool(self._epochs) and not self._has_tested
        if task.epoch not in self._epochs:
            if len(self._epochs) == self.epochs:
                return False
            self._epochs.append(task.epoch)
            self._counts[True] = self._due[True] = 0
        return True

    def _look(self, task: Task, number: int) -> None:
        batch = Batch(task)
        if number < _ON_DEVICE or all(x.is_cpu for x in batch.tensors.values()):
            self.look(task, batch, number)

    def safely(self, function: Callable[..., None], *arguments: object) -> None:
        """No detector is worth a run."""
        if not self._has_failed:
            try:
                function(*arguments)
            except Exception as error:
                self._has_failed = True
                log.debug("The hook %s cannot read this data, and rests: %.300r", self.name, error)

    def warn(self, task: Task, cause: str, incident: Incident) -> None:
        if cause not in self.reported:
            self.reported.add(cause)
            if task.rank == 0:
                task.report(incident)

    def state_dict(self) -> dict[str, Any]:
        return {"reported": sorted(self.reported)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reported.update(state["reported"])  # a rollback does not make them news again
        self.begin()  # and the batches that it reads again are no repeats
