"""Kills a run at random moments, and checks that it ends as one that was left alone.

python tests/soak.py [KILLS [RANKS]]

Several ranks shard the model.
"""

import contextlib
import io
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from ranks import free_port
from support import Augmented, assert_identical, checkpoints, hook, lines, load, make_task
from torch import nn

import hookreg

BATCHES = 10
FORK = multiprocessing.get_context("fork")
OVERRIDES = (
    *("OPTIMIZER=adamw", "OPTIMIZER/lr_schedule=cosine", "HOOKS=[ema]", "LOG_FREQUENCY=1"),
    *("CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=3", "FSDP=full"),
)


def launch(folder, epochs, width, on_update=lambda task: None):
    torch.manual_seed(0)
    layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, width)
    model = nn.Sequential(*layers, nn.ReLU(), nn.Linear(width, 3))
    data = {
        "train_data": Augmented(4 * BATCHES * int(os.environ.get("WORLD_SIZE", 1))),
        "test_data": Augmented(12),
    }
    task = make_task(
        *OVERRIDES, f"OPTIMIZER.num_epochs={epochs}", folder=folder, model=model, **data
    )
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        hookreg.run(task, [hook(on_update=on_update)])


def start(ranks, *arguments):
    def main(rank):
        if ranks > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
        launch(*arguments)
        ranks > 1 and torch.distributed.barrier()  # rank 0 holds the store

    port = str(free_port())
    processes = [FORK.Process(target=main, args=[rank]) for rank in range(ranks)]
    for process in processes:
        process.start()
    return processes


def finish(processes):
    for process in processes:
        process.join()
    return {process.exitcode for process in processes}


def soak(kills, width, ranks=1):
    """In the working folder. Returns how many kills fell inside the write of a checkpoint."""
    epochs = kills + 6  # room to spare, should the machine speed up after the timed run
    stepped = FORK.Event()
    processes = start(ranks, "whole", epochs, width, lambda task: stepped.set())
    assert stepped.wait(60)
    began = time.monotonic()
    assert finish(processes) == {0}
    step_seconds = (time.monotonic() - began) / (epochs * BATCHES)

    draw, in_writes = random.Random(0), 0
    for kill in range(kills):
        stepped, before = FORK.Event(), time.time_ns()
        processes = start(ranks, "run", epochs, width, lambda task, event=stepped: event.set())
        # One kill in five falls anywhere from the process's start, and so also in the resume.
        # The rest wait for an update, since warming up can take longer than ten steps.
        if draw.random() > 0.2:
            assert stepped.wait(60)
        while not kill and not checkpoints():  # so that even a short soak resumes
            time.sleep(0.001)
        time.sleep(draw.uniform(0, 10 * step_seconds))
        for process in processes:
            process.kill()
        assert finish(processes) == {-9}, "The run ended before it could be killed."
        partial = Path("run/checkpoints").glob(".*.partial")
        in_writes += any(path.stat().st_mtime_ns > before for path in partial)
    assert finish(start(ranks, "run", epochs, width)) == {0}

    killed, whole = (load(checkpoints(folder)[-1]) for folder in ("run", "whole"))
    for state in (killed, whole):
        state["moments"] = state["optimizer"]["state"]
    for part in ("model", "ema_model", "moments"):
        assert_identical(killed[part], whole[part])
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")
    steps = (
        [(x["iteration"], x["loss"]) for x in lines(f"{f}/steps.jsonl")] for f in ("run", "whole")
    )
    assert next(steps) == next(steps)
    return in_writes


if __name__ == "__main__":
    torch.set_num_threads(1)
    count = int(sys.argv[1]) if sys.argv[1:] else 200
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        # Wide enough for its checkpoints to be written in the background.
        inside = soak(count, width=1100, ranks=int(sys.argv[2]) if sys.argv[2:] else 1)
        resumes = Path("run/log.txt").read_text().count("Resuming")
    print(f"{count} kills, {inside} of them inside a checkpoint's write; {resumes} resumes.")
    print("The weights, the average, the optimizer's state and the logs are bit-identical.")
    sys.exit(0 if inside else "No kill fell inside a write, so this soak proves too little.")
