import math
from pathlib import Path

import pytest
import torch
from detector_cases import Job
from every_host import RUN
from hosts import lightnings_own_warnings
from ranks import on_ranks
from support import Crash, hook, lines, make_data, make_net, python, train

import hookreg
from hookreg._internal.jsonl import append_line

COPY = "+HOOKS.copy={_target_:hooks.test_on_log.Copy}"


class Copy(hookreg.Hook):
    """Appends all that `on_log` gets to a file for each rank and kind of line."""

    def on_log(self, task, values):
        kind = "metrics" if "split" in values else "steps"
        append_line(Path(f"{kind}.rank{task.rank}"), values)

    def on_end(self, task):
        task.log(last=1)


def assert_copied():
    for kind in ("steps", "metrics"):
        assert lines(f"{kind}.rank0") == lines(f"run/{kind}.jsonl") != []


@lightnings_own_warnings
@pytest.mark.parametrize(
    "host", ["runner", "attach", "watch", pytest.param("Lightning", marks=pytest.mark.slow)]
)
def test_a_hook_gets_the_lines_of_both_files(host):
    job = Job(model=make_net(), train=make_data(), test=make_data(), batch_size=4, epochs=2)
    RUN[host](job, ("CHECKPOINT.DIR=run", "LOG_FREQUENCY=2", COPY))
    assert_copied()
    assert lines("steps.rank0")[-1]["last"] == 1


@pytest.mark.slow
def test_only_rank_0_gets_the_lines():
    on_ranks(2, lambda _: train("LOG_FREQUENCY=2", hooks=[Copy()]).iteration)
    assert_copied()
    assert not list(Path().glob("*.rank1"))


@pytest.mark.slow
def test_no_line_is_missed_across_a_kill():
    kill = "+HOOKS.kill={_target_:killing.KillOnce,iteration:5}"
    options = "LOG_FREQUENCY=1", "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=3", COPY, kill
    run = "-m", "hookreg", "train", "OPTIMIZER.max_iterations=8", "CHECKPOINT.DIR=run", *options
    assert python(*run).status == -9 and python(*run).status == 0
    seen = lines("steps.rank0")
    assert seen[3:5] == lines("run/steps.jsonl.superseded")
    assert seen[:3] + seen[5:] == lines("run/steps.jsonl")
    assert lines("metrics.rank0") == lines("run/metrics.jsonl")


def test_a_hook_changes_nothing_for_the_next_hook_the_file_or_the_task():
    def spoil(task, values):
        values.get("matrix", []).clear()
        values.clear()

    matrix = hook("matrix", on_phase_end=lambda task: task.metrics.update(matrix=torch.eye(2)))
    task = train("LOG_FREQUENCY=2", hooks=[hook("A", on_log=spoil), Copy(), matrix])
    assert_copied()
    assert lines("metrics.rank0")[-1]["matrix"] == task.metrics["matrix"].tolist()


def test_a_nan_is_a_number_for_hooks_and_null_in_the_file():
    seen = []
    probe = hook(on_end=lambda task: task.log(x=math.nan), on_log=lambda _, x: seen.append(x))
    train(hooks=[probe])
    assert math.isnan(seen[-1]["x"]) and lines("run/steps.jsonl")[-1]["x"] is None


def test_an_error_names_the_hook_and_the_line_is_on_disk():
    def crash(task, values):
        raise Crash

    with pytest.raises(Crash) as caught:
        train("LOG_FREQUENCY=2", hooks=[hook(on_log=crash)])
    assert caught.value.__notes__[0] == "In the hook probe, on_log, at iteration 2, rank 0."
    assert len(lines("run/steps.jsonl")) == 1


@pytest.mark.parametrize("host", ["runner", "attach"])
def test_the_lines_come_without_the_metrics_hook(host):
    job = Job(model=make_net(), train=make_data(), test=None, batch_size=4, epochs=1)
    RUN[host](job, ("CHECKPOINT.DIR=run", "LOG_FREQUENCY=2", "+HOOKS.metrics=false", COPY))
    assert [line["iteration"] for line in lines("steps.rank0")] == [2, 4, 6, 6]
    assert len(lines("metrics.rank0")) == 1 and not Path("run/steps.jsonl").exists()
