"""Comparing loops on a noisy machine.

The loops take turns at blocks of ten steps. Any such block holds one logged step, so logging counts
in full.
"""

import contextlib
import itertools
import multiprocessing
import operator
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hookreg

BLOCK = 10
SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4}  # hookreg's defaults

WARM_UP = 3
TURN = WARM_UP + BLOCK

Tick = Callable[[], object]
Loop = Callable[[Tick], object]  # calls the tick at the end of each step


def interleave(loops: dict[str, Loop]) -> dict[str, float]:
    """Seconds a step. Each loop has its own process, and they share one core, a turn at a time.

    The machine's speed drifts within seconds, and turns this short let all meet the same drift.
    """
    fork = multiprocessing.get_context("fork")
    turns, blocks = {}, {name: [] for name in loops}
    for name, loop in loops.items():
        turns[name], theirs = fork.Pipe()
        (process := fork.Process(target=_take_turns, args=(loop, theirs), daemon=True)).start()
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(process.pid, [max(os.sched_getaffinity(0))])
        theirs.close()
    return _give_turns(turns, blocks)


def _give_turns(turns: dict[str, Connection], blocks: dict[str, list[float]]) -> dict[str, float]:
    while turns:
        for name, pipe in list(turns.items()):
            pipe.send(None)
            if (seconds := pipe.recv()) is None:
                del turns[name]
            else:
                blocks[name].append(seconds)
    return _scores(blocks)


def _take_turns(loop: Loop, pipe: Connection) -> None:
    times: list[float] = []

    def tick() -> None:
        times.append(time.perf_counter())
        if len(times) == TURN:
            pipe.send((times[-1] - times[-1 - BLOCK]) / BLOCK)
            pipe.recv()
            times.clear()

    pipe.recv()
    loop(tick)
    pipe.send(None)


def in_turns(loops: dict[str, Loop]) -> dict[str, float]:
    """The same with threads, for loops in a process group, which cannot be forked."""
    turns, blocks = {}, {name: [] for name in loops}
    for name, loop in loops.items():
        turns[name], theirs = multiprocessing.Pipe()
        threading.Thread(target=_take_turns, args=(loop, theirs), daemon=True).start()
    return _give_turns(turns, blocks)


def in_rounds(loops: dict[str, Loop], rounds: int) -> dict[str, float]:
    """Whole runs in turn, for loops that each need all of a GPU."""
    blocks: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(rounds):
        for name, loop in loops.items():
            marks = step_times(loop)[BLOCK - 1 :: BLOCK]
            blocks[name] += [(end - start) / BLOCK for start, end in itertools.pairwise(marks)]
    return _scores(blocks)


def step_times(loop: Loop) -> list[float]:
    times: list[float] = []
    loop(lambda: times.append(time.perf_counter()))
    return times


def _scores(blocks: dict[str, list[float]]) -> dict[str, float]:
    """Each block is set against the first loop's of the same round, and the median counts."""
    first = next(iter(blocks.values()))
    return {
        name: statistics.median(first) * statistics.median(map(operator.truediv, times, first))
        for name, times in blocks.items()
    }


def small_mlp() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def deep_net(blocks: int = 24, width: int = 128) -> nn.Module:
    torch.manual_seed(0)
    layers = ((nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(blocks))
    return nn.Sequential(*itertools.chain(*layers))


def ready_batches(steps: int, size: int, features: int, classes: int) -> DataLoader:
    """The class is the largest of the first features, so that there is something to learn."""
    batches = [(x, x[:, :classes].argmax(1)) for x in torch.randn(steps, size, features)]
    return DataLoader(batches, batch_size=None)


def bare_loop(model: nn.Module, loader: Iterable, tick: Tick, **settings: object) -> None:
    run_steps(model, torch.optim.SGD(model.parameters(), **SGD, **settings), loader, tick)


def run_steps(
    model: nn.Module, optimizer: torch.optim.Optimizer, loader: Iterable, tick: Tick
) -> None:
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        tick()


class Clock(hookreg.Hook):
    def __init__(self, tick: Tick) -> None:
        self.tick = tick

    def on_step(self, task: hookreg.Task) -> None:
        self.tick()


@contextlib.contextmanager
def scratch_run(*overrides: str) -> Iterator[list[str]]:
    """The overrides of a run whose files and terminal lines are written, and then dropped."""
    with (
        tempfile.TemporaryDirectory() as folder,
        open(os.devnull, "w") as sink,  # noqa: PTH123
        contextlib.redirect_stdout(sink),
    ):
        quiet = "HOOKS.IGNORE_INCIDENTS=[not_learning]"  # as is true of the deep network
        yield ["OPTIMIZER.num_epochs=1", f"CHECKPOINT.DIR={folder}", quiet, *overrides]


def hookreg_loop(
    model: nn.Module,
    data: object,
    tick: Tick,
    *overrides: str,
    hooks: Iterable[hookreg.Hook] = (),
    **parts: object,
) -> None:
    with scratch_run(*overrides) as run:
        cfg = hookreg.compose(run)
        task = hookreg.build_task(cfg, model=model, loss=F.cross_entropy, train_data=data, **parts)
        hookreg.run(task, [Clock(tick), *hooks])
        task.dist.barrier()
