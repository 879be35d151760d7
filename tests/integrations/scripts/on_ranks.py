"""One rank of a small job, which trains once in each of the ways that its arguments name."""

import os
import signal
import sys
import time
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import hookreg

STORE, RANK, TIMEOUT = sys.argv[1], int(sys.argv[2]), timedelta(seconds=float(sys.argv[3]))
BY_HAND = ("manual", "manual seeds", "tensor parallel", "pipeline")


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= 2


def loader_for(way):
    inputs = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
    inputs[7] *= torch.nan if way == "nan" else 1
    data = TensorDataset(inputs[: 400 - 32 * (way in ("uneven", "join") and RANK == 0)])
    if way in ("same data", "split", "tensor parallel", "pipeline", "own groups"):
        return DataLoader(data, 8)
    return DataLoader(
        data,
        8,
        sampler=DistributedSampler(data, seed=RANK * (way == "overlap"), shuffle=way != "nan"),
    )


def comparer():
    """The process that has this run's folder as an argument."""
    folder = str(Path("kill comparer").absolute())
    while not (
        found := [x for x in psutil.process_iter(["cmdline"], []) if folder in x.info["cmdline"]]
    ):
        time.sleep(0.05)
    return found[0].pid


def joined(model, loader):
    with model.join():
        yield from loader


def train(way):
    torch.manual_seed(RANK * (way in ("manual seeds", "tensor parallel", "pipeline")))
    net, loader = (
        nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)),
        loader_for(way),
    )
    group = [dist.new_group([rank]) for rank in (0, 1)][RANK] if way == "own groups" else None
    model = (
        net if way in BY_HAND else DDP(net, process_group=group, broadcast_buffers=way == "alone")
    )
    if way == "late layer":
        net.append(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for epoch in range(2):
        if way != "no set_epoch" and hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for step, (x,) in enumerate(joined(model, loader) if way == "join" else loader):
            if RANK == 1 and (epoch, step) == (1, 5):
                time.sleep(7 * (way == "asleep"))
                if way == "continue":
                    continue
            if way == f"kill {RANK}" and (epoch, step) == (1, 5):
                os.kill(os.getpid(), signal.SIGKILL)
            if way == "kill comparer" and (RANK, epoch, step) == (0, 1, 5):
                os.kill(comparer(), signal.SIGKILL)
            time.sleep(0.06 * (way == "slow" and RANK == 1))
            is_local = way == "local sgd" or (way == "no_sync" and (epoch, step) == (0, 6))
            x = x.chunk(2)[RANK] if way == "split" else x
            optimizer.zero_grad()
            with model.no_sync() if is_local else nullcontext():
                (net if way in ("around", "local around") else model)(x).sub(
                    x[:, :1]
                ).square().mean().backward()
            if way.startswith("manual"):
                average(p.grad for p in net.parameters())
            if way == "tensor parallel":
                dist.all_reduce(x.clone())
            if way == "pipeline":
                dist.send(x, 1) if RANK == 0 else dist.recv(x, 0)
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + (way == "rates" and RANK * epoch))
            if not (way == "skip" and RANK == 1 and (epoch, step) == (0, 2)):
                optimizer.step()
            if way.startswith("local") and (epoch, step) == (1, 20):
                average(p.data for p in net.parameters())
    if way == "unequal":
        dist.all_gather(list(torch.zeros(2, 7 + RANK)), torch.zeros(7 + RANK))
    if way == "extra":
        loss = model(x).sum()
        dist.all_reduce(torch.zeros(3)) if RANK else loss.backward()
    if way == "plain":  # a script may wait for all its children
        with suppress(ChildProcessError):
            os.wait()
    if way == "alone" and RANK == 0:
        model.eval()(x)
    dist.barrier()
    time.sleep(0.4)  # so that rank 0 has the other's last facts


if STORE == "torchrun":
    RANK = int(os.environ["RANK"])
    dist.init_process_group("gloo", timeout=TIMEOUT)
    train(sys.argv[4])
    sys.exit(dist.destroy_process_group())
dist.init_process_group("gloo", f"file://{STORE}", TIMEOUT, 2, RANK)
for way in sys.argv[4:]:
    patience = 4 if way in ("asleep", "uneven", "continue", "alone") else 60
    with hookreg.watch([f"CHECKPOINT.DIR='{way}'", f"DDP.stall_timeout={patience}"]):
        train(way)
dist.destroy_process_group()
