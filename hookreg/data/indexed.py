"""Reading samples by index for a hook, without moving the loop's own pass over them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from hookreg._internal.trees import to_device
from hookreg.core.errors import ConfigError
from hookreg.core.splits import data_name
from hookreg.core.task import Task
from hookreg.data import is_indexable
from hookreg.data.loader_records import SAMPLERS_OF_EVERYTHING
from hookreg.data.sampling import Loading, read_batches


class IndexedSamples:
    """Reads a split's samples by index for a hook, as collated batches on the device."""

    def __init__(self, task: Task, split: str, needed_by: str) -> None:
        if not task.run_state.splits.by_name:
            raise ConfigError(f"The hook {needed_by} reads the data, which only hookreg.run has.")
        if split == "train" and not task.run_state.splits.has_training_data:
            raise ConfigError(
                f"The hook {needed_by} reads the training data, which is not there. Give "
                f"DATA.ROOT, or turn the hook off with ++HOOKS.{needed_by}.enabled=false."
            )
        self.loading = replace(Loading.of(task, split), leaves_out_errors=False)
        data = task.run_state.splits.by_name[split]
        if isinstance(data, DataLoader) and data.batch_size is not None:
            self.loading = replace(
                self.loading, collate=data.collate_fn, num_workers=data.num_workers
            )
            if isinstance(data.sampler, SAMPLERS_OF_EVERYTHING):
                data = data.dataset
            elif isinstance(data.sampler, SubsetRandomSampler):
                data = Subset(data.dataset, data.sampler.indices)
        if not is_indexable(data):
            raise ConfigError(
                f"The hook {needed_by} reads the {data_name(split)} by index. Pass a Dataset that "
                "has a length, or a DataLoader that batches one with a sequential or random "
                "sampler; or turn the hook off."
            )
        self.dataset = data

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, batches: Sequence[Tensor] | Tensor) -> Iterator[Any]:
        rows = [indices for indices in batches if len(indices)]
        for read in read_batches(self.dataset, rows, self.loading):
            yield to_device(read.sample, self.loading.device)
