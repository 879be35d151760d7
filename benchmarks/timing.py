"""Comparing loops on a noisy machine.

The loops take turns in short rounds, and each is scored by the lower quartile over its blocks of
ten steps. A block holds one logged step, so logging counts in full.
"""

import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hookreg

BLOCK = 10
SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4}  # hookreg's defaults

Loop = Callable[[], list[float]]  # gives the time at the end of each step


def compare(loops: dict[str, Loop], rounds: int, warm_up: int = BLOCK) -> dict[str, float]:
    """Seconds a step."""
    blocks: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(rounds):
        for name, loop in loops.items():
            marks = loop()[warm_up - 1 :: BLOCK]
            blocks[name] += [(end - start) / BLOCK for start, end in itertools.pairwise(marks)]
    return {name: statistics.quantiles(times, n=4)[0] for name, times in blocks.items()}


def small_mlp() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def deep_net(blocks: int = 24, width: int = 128) -> nn.Module:
    torch.manual_seed(0)
    layers = ((nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(blocks))
    return nn.Sequential(*itertools.chain(*layers))


def ready_batches(steps: int, size: int, features: int, classes: int) -> DataLoader:
    batches = [(torch.randn(size, features), torch.randint(classes, (size,))) for _ in range(steps)]
    return DataLoader(batches, batch_size=None)


def bare_loop(model: nn.Module, loader: Iterable, **settings: object) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), **SGD, **settings)
    times = []
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return times


class Clock(hookreg.Hook):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step(self, task: hookreg.Task) -> None:
        self.times.append(time.perf_counter())


@contextlib.contextmanager
def scratch_run(*overrides: str) -> Iterator[list[str]]:
    """The overrides of a run whose files and terminal lines are written, and then dropped."""
    with (
        tempfile.TemporaryDirectory() as folder,
        open(os.devnull, "w") as sink,  # noqa: PTH123
        contextlib.redirect_stdout(sink),
    ):
        yield ["OPTIMIZER.num_epochs=1", f"CHECKPOINT.DIR={folder}", *overrides]


def hookreg_loop(
    model: nn.Module, data: object, *overrides: str, hooks: Iterable[hookreg.Hook] = ()
) -> list[float]:
    with scratch_run(*overrides) as run:
        cfg = hookreg.compose(run)
        task = hookreg.build_task(cfg, model=model, loss=F.cross_entropy, train_data=data)
        hookreg.run(task, [clock := Clock(), *hooks])
        task.dist.barrier()
    return clock.times
