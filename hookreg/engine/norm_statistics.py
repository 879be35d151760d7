"""BatchNorm's running statistics for the averaged weights of a schedule-free optimizer.

Those from training belong to the training weights. The averages get their own, as with
`torch.optim.swa_utils.update_bn`, and training goes on with the ones that it had.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from hookreg._internal import rng
from hookreg._internal.buffers import BufferSnapshot, tracking_norms
from hookreg._internal.torch_internals import NormBase
from hookreg._internal.trees import map_tensors, own_copy, tensors_in, to_device
from hookreg.core.errors import ConfigError
from hookreg.core.records import BatchRecord
from hookreg.data import is_indexable
from hookreg.data.feed import generator_caveats
from hookreg.data.indexed import IndexedSamples
from hookreg.data.order import sampled, shuffled
from hookreg.data.sampling import Loading, read_batches
from hookreg.distributed.base import Parallelism
from hookreg.distributed.fillers import left_out_of_statistics
from hookreg.explain.rewind import attributes_preserved

BATCHES = 50  # as schedulefree's authors advise
_KEPT_BYTES = 1 << 28  # of the latest batches, where the data cannot be read a second time


class NormStatistics:
    """Measures BatchNorm statistics on rank 0's batches, so the world size does not matter."""

    def __init__(self, parallelism: Parallelism) -> None:
        self._ranks, self._task = parallelism, parallelism.task
        self._is_needed = self._task.run_state.optimization.has_averages
        self._source = self._by_index() if self._is_needed else None
        self._recent: deque[Any] = deque(maxlen=BATCHES)

    def note(self, batch: BatchRecord) -> None:
        """Keep a copy of a training batch, if the data cannot be read by index."""
        task = self._task
        is_wanted = self._is_needed and self._source is None and task.train and not task.rank
        if is_wanted and not batch.is_filler and tracking_norms([task.base_model]):
            self._recent.append(sample := map_tensors(torch.clone, batch.sample))
            size = sum(x.numel() * x.element_size() for x in tensors_in(sample))
            while len(self._recent) > max(_KEPT_BYTES // max(size, 1), 1):
                self._recent.popleft()

    def measure(self, kept: dict[Tensor, Tensor], is_failing: bool) -> None:
        """Measure new running statistics, and move those from training into `kept`.

        If none can be measured, as in a run that `is_failing`, the last measured ones are used.
        """
        task = self._task
        norms = [x for x in tracking_norms([task.base_model]) if x.running_mean not in kept]
        if not norms or not task.updates or task.settings.test_only:
            return
        measured: list[Tensor] = []
        if not is_failing:
            measured = self._ranks.broadcast(self._average(norms))
        elif not self._ranks.is_distributed:  # or the other ranks may be gone
            with suppress(Exception):  # the model or the data may be what has failed
                measured = self._average(norms)
        earlier = task.run_state.optimization.averaged_statistics
        for number, buffer in enumerate(_statistics(norms)):
            kept[buffer] = buffer.clone()
            buffer.copy_(measured[number] if measured else earlier.get(buffer, buffer))

    def _average(self, norms: list[NormBase]) -> list[Tensor]:
        with self._leaving_no_trace():
            return self._average_over(self._batches(), norms)

    def _average_over(self, batches: Iterable[BatchRecord], norms: list[NormBase]) -> list[Tensor]:
        """Return the mean of the batches' statistics, or nothing if no batch was usable."""
        task, count = self._task, 0
        means = [buffer.clone() for buffer in _statistics(norms)]
        for batch in batches:
            for norm in norms:
                norm.momentum = 1 / (count + 1)
            batch.sample = own_copy(to_device(batch.sample, task.device))
            with left_out_of_statistics(task.root_modules() if batch.is_filler else ()):
                sample = task.prepare(batch)
                with task.autocast():
                    task.forward(sample)
            self._ranks.reshard()
            now = _statistics(norms)
            if not batch.is_filler and torch.stack([x.isfinite().all() for x in now]).all():
                means, count = [buffer.clone() for buffer in now], count + 1
            else:  # training skips such a batch too
                for buffer, mean in zip(now, means, strict=True):
                    buffer.copy_(mean)
        return [mean.cpu() for mean in means] if count else []

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Run the model as in training, and undo all that this changes."""
        task = self._task
        buffers = BufferSnapshot(*task.root_modules())
        buffers.take()
        model, was_training = task.model, task.train
        task.model, task.train = task.base_model, True
        try:
            with (
                torch.no_grad(),
                torch.compiler.set_stance("force_eager"),
                rng.preserved(task.device),
                attributes_preserved(task),
            ):
                rng.seed_device(Loading.of(task, "train").seed, task.device)
                yield
        finally:
            task.model, task.train = model, was_training
            buffers.restore()

    def _batches(self) -> Iterator[BatchRecord]:
        """Return rank 0's batches. Other ranks get as many fillers, for a model's collectives."""
        count, batches = (0, iter(list[BatchRecord]())) if self._task.rank else self._read()
        first = list(islice(batches, 1))
        count, filler = self._ranks.broadcast((count, first))
        if self._task.rank and count:
            return (replace(x, is_filler=True) for x in repeat(filler[0], count))
        return chain(first, batches)

    def _read(self) -> tuple[int, Iterator[BatchRecord]]:
        if self._source is None:
            copies = (BatchRecord(map_tensors(torch.clone, sample)) for sample in self._recent)
            return len(self._recent), copies
        dataset, loading = self._source
        rows = self._rows(dataset, loading)
        return len(rows), (read.record() for read in read_batches(dataset, rows, loading))

    def _by_index(self) -> tuple[Any, Loading] | None:
        """Return the training dataset, if reading it again cannot change what training gets."""
        data, loading = self._task.train_data, Loading.of(self._task, "train")
        if isinstance(data, DataLoader):
            if type(data) is not DataLoader or data.batch_sampler is None:
                return None
            loading = replace(loading, collate=data.collate_fn, num_workers=data.num_workers)
            loading = replace(loading, batch_size=data.batch_size or 0, sampler=None)
        try:
            dataset = IndexedSamples(self._task, "train", "BatchNorm").dataset
        except ConfigError:
            if not (isinstance(data, DataLoader) and is_indexable(dataset := data.dataset)):
                return None
            try:
                sampler = _copy_of(data.batch_sampler, dataset)
            except TypeError:
                return None
            loading = replace(loading, batch_size=0, sampler=sampler)
        return None if generator_caveats([dataset, loading.collate]) else (dataset, loading)

    def _rows(self, dataset: Any, loading: Loading) -> Sequence[Tensor]:
        """Return each batch's indices, which are the same every time."""
        sampler, size = _copy_of(loading.sampler, dataset), loading.batch_size
        if not size:  # it is a loader's batch sampler
            return [torch.as_tensor(indices) for indices in islice(sampler, BATCHES)]
        if sampler is None:
            order = shuffled(dataset, loading.seed)
        else:
            order = sampled(sampler, len(dataset), 0, loading.seed, size)
        whole_batches = min(max(len(order) // size, 1), BATCHES)
        indices = torch.as_tensor(order[: whole_batches * size], dtype=torch.int64)
        return torch.split(indices, size)


def _copy_of(sampler: Any, dataset: Any) -> Any:
    return copy.deepcopy(sampler, {id(dataset): dataset})


def _statistics(norms: Iterable[Any]) -> list[Tensor]:
    return [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var)]
