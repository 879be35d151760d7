"""The first step's batches, read so that the data does not notice."""

from __future__ import annotations

import multiprocessing
import os
import pickle
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils.data import DataLoader

from hookreg.core import rng
from hookreg.core.batch import LastBatch, map_tensors
from hookreg.core.errors import ConfigError
from hookreg.core.state.optimization import OptimizerConfig
from hookreg.core.task import Task
from hookreg.engine.data import make_feeds
from hookreg.engine.data.loaders import LoaderFeed


class FirstBatches(LoaderFeed):
    """It has the length of the real data, so that schedules see the real length of the run."""

    def __init__(self, task: Task) -> None:
        if isinstance(task.train_data, Iterator) and not hasattr(task.train_data, "__getitem__"):
            raise ConfigError("check would use up batches of this iterator. Pass a loader.")
        self._real = make_feeds(task)["train"]
        super().__init__(getattr(self._real, "loader", None), "train", task.device)
        self._first = _read_in_a_fork(task) or _read(task)

    def _rest_of_epoch(self) -> Generator[LastBatch]:
        for batch in self._first[self.position :]:
            yield replace(batch, sample=map_tensors(torch.clone, batch.sample))

    def count_batches(self, position: int = 0) -> int | None:
        return self._real.count_batches(position)

    def failed_read(self) -> None:
        return None

    @property
    def first_sample(self) -> Any:
        return self._first[0].sample


def _read(task: Task) -> list[LastBatch]:
    with closing(make_feeds(task)["train"]) as feed:
        before = feed.state_dict()
        try:
            batches = feed.take(task.settings[OptimizerConfig].accumulate_steps)
            return [replace(batch, arriving=None) for batch in batches]
        finally:
            feed.load_state_dict(before)  # a loader's own generators


def _read_in_a_fork(task: Task) -> list[LastBatch] | None:
    """As a loader's worker does. A dataset or sampler may keep a generator, a counter or a cache.

    None if that fails, as with data on a GPU. If the data is at fault, it will then raise here.
    """
    if "fork" not in multiprocessing.get_all_start_methods():
        return None
    if multiprocessing.current_process().daemon:
        return None
    fork = multiprocessing.get_context("fork")
    receiver, sender = fork.Pipe(duplex=False)
    state = rng.full_state(rng.CPU)  # Python seeds `random` anew in a fork
    child = fork.Process(target=_send, args=(task, state, sender))
    child.start()
    sender.close()
    try:
        batches: list[LastBatch] = pickle.loads(receiver.recv_bytes())
        return batches
    except EOFError:
        return None
    finally:
        receiver.close()
        child.kill()
        child.join()


def _send(task: Task, state: rng.RandomState, sender: Connection) -> None:
    torch.set_num_threads(1)  # the parent's threads are not here
    rng.set_state(state, rng.CPU)
    task.device = rng.CPU
    if isinstance(task.train_data, DataLoader):
        vars(task.train_data).update(pin_memory=False, persistent_workers=False)
    with suppress(Exception):
        sender.send_bytes(pickle.dumps(_read(task)))
    os._exit(0)  # without flushing files that the parent will flush too
