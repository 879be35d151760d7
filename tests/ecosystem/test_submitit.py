"""submitit's own signal handlers, in a job of its local executor."""

import os
import signal
import time
from pathlib import Path

import pytest
import submitit
from support import ROOT, assert_identical, checkpoints, load, wait_for

import hookreg.cli

ARGUMENTS = "train", "OPTIMIZER.num_epochs=2", "+HOOKS.pause._target_=test_submitit.Pause"


class Pause(hookreg.Hook):
    def on_step(self, task):
        if task.iteration == 7 and task.rank == 0 and not Path("paused").exists():
            Path("paused").write_text(str(os.getppid() if task.world_size > 1 else os.getpid()))
            time.sleep(3)


class Job(submitit.helpers.Checkpointable):
    def __call__(self, *arguments):
        try:
            hookreg.cli.main(arguments)
        except SystemExit as end:
            if end.code:
                raise
        return "finished"


@pytest.mark.parametrize(("names", "ranks"), [("USR2", 1), ("TERM USR2", 1), ("USR2", 2)])
def test_a_warned_job_saves_is_requeued_and_resumes(names, ranks, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}:{ROOT / 'tests/ecosystem'}")
    arguments = *ARGUMENTS, f"DISTRIBUTED.NUM_PROC_PER_NODE={ranks}"
    executor = submitit.LocalExecutor("jobs", max_num_timeout=1)
    executor.update_parameters(timeout_min=10)
    job = executor.submit(Job(), *arguments, "CHECKPOINT.DIR=run")
    wait_for("paused", job._process)
    for name in names.split():
        time.sleep(0.3)
        os.kill(int(Path("paused").read_text()), getattr(signal, f"SIG{name}"))
    assert job.result() == "finished" and "Requeued job" in job.stdout() + job.stderr()
    assert "Resuming" in Path("run/log.txt").read_text()
    assert executor.submit(Job(), *arguments, "CHECKPOINT.DIR=whole").result() == "finished"
    assert_identical(*(load(checkpoints(folder)[-1])["model"] for folder in ("run", "whole")))
