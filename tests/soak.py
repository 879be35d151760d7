"""Kills a run at random moments, and checks that it ends as one that was left alone.

python tests/soak.py [KILLS]
"""

import contextlib
import io
import math
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from support import Augmented, assert_identical, checkpoints, hook, lines, load, make_task
from torch import nn

import hookreg

BATCHES = 10
OVERRIDES = (
    *("OPTIMIZER=adamw", "OPTIMIZER/lr_schedule=cosine", "HOOKS=[ema]", "LOG_FREQUENCY=1"),
    "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=3",
)


def launch(folder, epochs, width, on_start=lambda task: None):
    torch.manual_seed(0)
    layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, width)
    model = nn.Sequential(*layers, nn.ReLU(), nn.Linear(width, 3))
    data = {"train_data": Augmented(4 * BATCHES), "test_data": Augmented(12)}
    task = make_task(
        *OVERRIDES, f"OPTIMIZER.num_epochs={epochs}", folder=folder, model=model, **data
    )
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        hookreg.run(task, [hook(on_start=on_start)])


def soak(kills, width):
    """In the working folder. Returns how many kills fell inside the write of a checkpoint."""
    epochs = math.ceil(0.8 * kills) + 2
    began = time.monotonic()
    launch("whole", epochs, width)
    step_seconds = (time.monotonic() - began) / (epochs * BATCHES)

    fork, draw, in_writes = multiprocessing.get_context("fork"), random.Random(0), 0
    for _ in range(kills):
        started, before = fork.Event(), time.time_ns()
        arguments = "run", epochs, width, lambda task, event=started: event.set()
        (process := fork.Process(target=launch, args=arguments)).start()
        # One kill in five falls anywhere from the process's start, and so also in the resume.
        if draw.random() > 0.2:
            assert started.wait(60)
        time.sleep(draw.uniform(0, 10 * step_seconds))
        process.kill()
        process.join()
        assert process.exitcode == -9, "The run ended before it could be killed."
        partial = Path("run/checkpoints").glob(".*.partial")
        in_writes += any(path.stat().st_mtime_ns > before for path in partial)
    launch("run", epochs, width)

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
        inside = soak(count, width=1100)
        resumes = Path("run/log.txt").read_text().count("Resuming")
    print(f"{count} kills, {inside} of them inside a checkpoint's write; {resumes} resumes.")
    print("The weights, the average, the optimizer's state and the logs are bit-identical.")
    sys.exit(0 if inside else "No kill fell inside a write, so this soak proves too little.")
