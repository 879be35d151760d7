"""Run folders to report on."""

import math
from pathlib import Path

import numpy as np
import pytest
from methods import images
from support import hook, train
from torch import nn

import hookreg

HOSTILE = "</pre><script>document.title='owned'</script><img src=x onerror=alert(1)> $\\frac$ {{1}}"


def broken_run():
    """Pictures, of which sample 5 gets a NaN in the second epoch, and users' text everywhere."""
    data = images(24)

    def log(task):
        task.log(**{HOSTILE: task.iteration})
        if task.iteration == 2:
            task.report(hookreg.Incident(HOSTILE, HOSTILE))

    def spoil(task):
        data.tensors[0][5, :, 2, 3] = math.nan

    hooks = [hook(HOSTILE, on_update=log, on_phase_end=spoil)]
    model = nn.Sequential(nn.Flatten(), nn.Linear(108, 3))
    overrides = "LOG_FREQUENCY=1", "+USER.note='<b>x</b>'", "AMP=fp16", "AMP.loss_scale=8"
    with pytest.raises(hookreg.TrainingAborted):
        train(*overrides, model=model, train_data=data, test_data=images(6), hooks=hooks)


def long_run(folder, steps):
    """Its loss has one spike, of 77, and one dip, of 0.001."""
    losses = 1 + np.random.default_rng(0).random(steps)
    losses[steps // 3], losses[steps // 2] = 77, 0.001
    Path(folder).mkdir()
    Path(folder, "log.txt").touch()
    with Path(folder, "steps.jsonl").open("w") as file:
        for step, loss in enumerate(losses.tolist(), 1):
            file.write(
                f'{{"phase": "train", "phase_idx": 0, "train_phase_idx": 0, "iteration": {step}, '
                f'"batches": {step}, "loss": {loss}, "lr": {1 / step}, "grad_norm": {loss * 3}, '
                f'"step_seconds": {loss / 7}, "eta_seconds": {loss * 9}, '
                f'"samples_per_second": {loss * 999}}}\n'
            )
