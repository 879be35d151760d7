"""Checks that a script's loaders give batches, and that its evaluation reads the right one."""

from __future__ import annotations

import gc
import math

from torch.utils.data import DataLoader

from hookreg.core.incident import Topic, define_kind
from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.data.loader_records import record_of_loader
from hookreg.detect.detector import Detector, finding

define_kind(
    "empty_loader",
    Topic.DATA,
    "A script's DataLoader has samples and gives no batch, because `drop_last` drops the only one",
    "Use `drop_last=False` for evaluation, or a smaller batch",
    why="The loop over it does nothing, and its mean loss is NaN or 0",
    example="DataLoader(twenty_samples, batch_size=32, drop_last=True)",
)


@register_hook("loader_use")
class LoaderUse(Detector):
    """Warns of a loader that gives no batch, and of an evaluation that reads the wrong loader."""

    config_switch = True
    needs = ("loader",)
    first_look = math.inf

    def on_start(self, task: Task) -> None:
        self._trained: set[int] = set()  # the ids of datasets
        self._evaluated: dict[int, str | None] = {}  # the same, each with the line of a call
        self._others: dict[int, int] = {}  # the sizes of the datasets that other loaders have

    def see_batch(self, task: Task, batch: BatchRecord) -> None:
        task.services.spare_batches(self)
        if batch.loader is None or not batch.calls or len(self._trained) > 8:
            return
        dataset = batch.loader.dataset_id
        if batch.split == "train":
            self._trained.add(dataset)
            line = task.run_state.script.unset_epochs.get(dataset)
            if line is not None and batch.epoch > 0 and batch.number == 0:
                what = "set_epoch is never called, so the DistributedSampler repeats one order."
                fix = "Call sampler.set_epoch(epoch) before each epoch."
                self.warn_of_script(task, line, finding("repeated_samples", what, line, fix))
        elif dataset not in self._evaluated and not batch.calls[0].training:
            if not self._evaluated and dataset in self._trained:  # they may be freed by the end
                loaders = (x for x in gc.get_objects() if type(x) is DataLoader and vars(x))
                self._others = {x.dataset_id: x.size or 0 for x in map(record_of_loader, loaders)}
            self._evaluated[dataset] = batch.calls[0].line

    def on_end(self, task: Task) -> None:
        script = task.run_state.script
        for line, size in script.empty_loaders.items():
            what = f"this DataLoader gives no batch: drop_last=True drops all its {size} samples."
            fix = "Set drop_last=False, or use a smaller batch."
            self.warn_of_script(task, line, finding("empty_loader", what, line, fix))
        unread = [
            size for x, size in self._others.items() if size and x not in script.datasets_read
        ]
        if unread and self._evaluated.keys() <= self._trained:
            what = (
                "the model is evaluated on its training set alone, and a DataLoader of "
                f"{unread[0]:,} other samples is never read."
            )
            call, fix = next(iter(self._evaluated.values())), "Give the evaluation that loader."
            self.warn_of_script(task, "loader", finding("test_overlap", what, call, fix))
