"""A command line that is killed and resumed, beside the same one left alone."""

import os
import signal
from pathlib import Path

from faults import incidents
from support import assert_identical, checkpoints, lines, load, python

import hookreg


class KillOnce(hookreg.Hook):
    def __init__(self, iteration: int):
        self.iteration = iteration

    def on_forward(self, task):
        mark = task.checkpoint_folder / "killed"
        if task.train and task.iteration == self.iteration and task.rank == 0 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def train_command(folder, *arguments):
    return python("-m", "hookreg", "train", *arguments, f"CHECKPOINT.DIR={folder}")


def assert_resumes_exactly(*arguments, kill_at, save_every):
    """Returns the lines of metrics, which are the same in both."""
    arguments = *arguments, f"CHECKPOINT.CHECKPOINT_ITER_FREQUENCY={save_every}"
    whole = train_command("whole", *arguments)
    assert whole.status == 0 and incidents("whole") == [], whole
    kill = f"+HOOKS.kill={{_target_:killing.KillOnce,iteration:{kill_at}}}"
    assert train_command("run", *arguments, kill).status != 0
    assert Path("run/killed").exists() and checkpoints()
    resumed = train_command("run", *arguments, kill)
    assert resumed.status == 0 and "Resuming" in resumed.out and incidents() == [], resumed
    first, second = (load(checkpoints(folder)[-1]) for folder in ("whole", "run"))
    assert_identical(second["model"], first["model"])
    assert_identical(second["optimizer"]["state"], first["optimizer"]["state"])
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")
    return lines("whole/metrics.jsonl")
