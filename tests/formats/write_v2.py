"""Wrote tests/formats/v2, which is never written again: a sharded run, stopped in mid-epoch."""

import shutil
from pathlib import Path

import torch
from ranks import on_ranks
from support import gathered, hook, make_data, train

OVERRIDES = "FSDP=full", "OPTIMIZER=adamw", "HOOKS=[ema]", "CHECKPOINT.BEST_METRIC=loss"


def run(folder, *hooks, ranks=2):
    size = f"DATA.TRAIN.BATCHSIZE_PER_REPLICA={8 // ranks}"
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))
    data = {"train_data": make_data(32), "test_data": make_data(8, 1)}
    task = train(*OVERRIDES, size, model=model, folder=folder, hooks=hooks, **data)
    return gathered(dict(task.model.state_dict()))


if __name__ == "__main__":
    stop = hook(on_forward=lambda task: task.iteration == 5 and task.stop())
    torch.save(on_ranks(2, lambda _: run("run", stop))[0], "at_6.pt")
    torch.save(on_ranks(2, lambda _: run("whole"))[0], "final.pt")
    shutil.rmtree("whole")
    for path in [*Path("run").glob("log*.txt"), Path("run/run.json")]:  # they name this machine
        path.unlink()
