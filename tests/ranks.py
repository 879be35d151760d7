"""Running a function as the ranks of a job: real processes, on loopback, under a time limit."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import socket
import sys
import time
import traceback
from pathlib import Path

import torch
from support import BY_HYDRA, gathered, make_data, make_net
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from hookreg.core.errors import exit_status


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Ended:
    """How a rank ended, if it did not return."""

    def __init__(self, status, error=""):
        self.status, self.error = status, error

    def __repr__(self):
        return f"exit {self.status}: {self.error}"


def run_ranks(size, function, limit=60):
    """What `function(rank)` returns on each rank, or how the rank ended instead."""
    port = free_port()

    def main(rank):
        gc.freeze()  # a collection would copy all the memory that it shares with its parent
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        faulthandler.dump_traceback_later(limit - 2, file=sys.__stderr__)
        try:
            result = gathered(function(rank))
            torch.distributed.barrier()  # rank 0 holds the store
        except BaseException as error:
            result = Ended(exit_status(error), "".join(traceback.format_exception(error)))
        Path(f".rank{rank}").write_bytes(pickle.dumps((result, BY_HYDRA)))
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(0)

    # Forked, because importing torch anew would take longer than any of these runs.
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=main, args=[rank]) for rank in range(size)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + limit
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
    results = []
    for rank, process in enumerate(processes):
        process.kill()
        process.join()
        path = Path(f".rank{rank}")
        result, configs = (
            pickle.loads(path.read_bytes()) if path.exists() else (Ended(process.exitcode), {})
        )
        results.append(result)
        BY_HYDRA.update(configs)  # or the next job's ranks would each compose them again
        path.unlink(missing_ok=True)
    assert not hung, f"Ranks {hung} hung. {results}"
    return results


def on_ranks(size, function):
    """For a job that is to finish."""
    results = run_ranks(size, function)
    assert not any(isinstance(result, Ended) for result in results), results
    return results


def statuses(results):
    return [result.status if isinstance(result, Ended) else 0 for result in results]


def exact_net():
    """With nothing that depends on how a batch is divided."""
    net = make_net().double()
    net[1], net[3] = nn.Identity(), nn.Identity()
    return net


def exact_data(size, seed=0):
    inputs, targets = make_data(size, seed).tensors
    return TensorDataset(inputs.double(), targets)


class Batches(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def batches_of(rank, count):
    return list(DataLoader(exact_data(4 * count, seed=rank), 4)) if count else []


def stream(batches):
    """A loader with no length."""
    return DataLoader(Batches(batches), batch_size=None)
