from pathlib import Path

import pytest
import yaml
from support import SHORT, lines, python, write

SWEEP = "-m", "hookreg", "train", "--multirun", "AMP=fp16", "AMP.loss_scale=1", *SHORT


@pytest.mark.parametrize(
    "launcher",
    [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]],
)
def test_a_launcher_runs_a_users_hook_and_goes_on_after_a_stopped_job(launcher):
    write(
        "mine.py",
        """
        import hookreg

        @hookreg.register_hook("count")
        class Count(hookreg.Hook):
            steps = 0

            def on_step(self, task):
                self.steps += 1

            def on_phase_end(self, task):
                task.log(steps=self.steps)
        """,
    )
    write("conf/HOOKS/counting.yaml", "count: true")
    mine = "--config-dir=conf", "HOOKS=[counting]", "IMPORTS=[mine.py]"
    outcome = python(*SWEEP, *launcher, *mine, "OPTIMIZER.lr=1e9,0.01,0.01", fresh=True)
    assert outcome.status == 3 and "Traceback" not in outcome.err, outcome
    stopped, second, third = sorted(lines("run/sweep.jsonl"), key=lambda job: job["job"])
    assert (stopped["status"], second["status"]) == ("aborted", "finished")
    assert second["metrics"] == third["metrics"] and second["metrics"]["steps"] == 3 + 12


@pytest.mark.parametrize(("metric", "direction"), [("top1", "maximize"), ("loss", "minimize")])
def test_optuna_optimises_the_named_metric_past_stopped_jobs(metric, direction):
    sweeper = "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "hydra.sweeper.n_trials=8"
    goal = f"SWEEP.METRIC={metric}", f"hydra.sweeper.direction={direction}"
    outcome = python(*SWEEP, *sweeper, *goal, "OPTIMIZER.lr=choice(1e9,1e-5,0.05)", fresh=True)
    assert outcome.status == 0, outcome
    jobs = lines("run/sweep.jsonl")
    assert len(jobs) == 8 and {job["status"] for job in jobs} == {"aborted", "finished"}
    values = [job["metrics"][metric] for job in jobs if job["status"] == "finished"]
    result = yaml.safe_load(Path("run/optimization_results.yaml").read_text())
    assert result["best_value"] == (max if direction == "maximize" else min)(values)
    assert result["best_params"]["OPTIMIZER.lr"] < 1


def test_optuna_with_no_metric_says_what_to_set():
    status, _, err = python(*SWEEP, "hydra/sweeper=optuna", "OPTIMIZER.lr=choice(1,2)", fresh=True)
    assert status == 2 and "SWEEP.METRIC=top1" in err
