"""OPTIMIZER.max_minutes."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from killing import train_command
from ranks import on_ranks
from support import assert_identical, checkpoints, lines, load, make_data, make_net, train

import hookreg
from hookreg.hooks.control import time_limit

AT_ONCE = "OPTIMIZER.max_minutes=1e-9"


@pytest.fixture
def a_minute_a_step(monkeypatch):
    clock = itertools.count(0, 60)
    monkeypatch.setattr(time_limit, "time", SimpleNamespace(monotonic=lambda: next(clock)))


def outcome(folder="run"):
    return json.loads(Path(folder, "outcome.json").read_text())


def run(*overrides, folder="run"):
    data = {"val_data": make_data(8, 1), "test_data": make_data(8, 2)}
    return train("CHECKPOINT.BEST_METRIC=loss", *overrides, folder=folder, **data)


@pytest.mark.usefixtures("a_minute_a_step")
@pytest.mark.parametrize(("minutes", "stops"), [(5, [5, 10]), (6, [6])])
def test_launches_of_limited_length_add_up_to_the_whole_run(minutes, stops):
    whole = run(folder="whole")
    for stop in stops:
        assert run(f"OPTIMIZER.max_minutes={minutes}").iteration == stop
        assert outcome()["status"] == "interrupted" and "max_minutes" in outcome()["reason"]
        assert load(checkpoints()[-1])["iteration"] == stop
        assert "test" not in {line["split"] for line in lines("run/metrics.jsonl")}
    assert_identical(run(f"OPTIMIZER.max_minutes={minutes}").model, whole.model)
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")
    assert outcome() == outcome("whole")


@pytest.mark.usefixtures("a_minute_a_step")
def test_the_limit_may_change_or_be_left_out_and_saves_without_the_checkpoint_hook():
    assert train("OPTIMIZER.max_minutes=2", "+HOOKS.checkpoint=false").iteration == 2
    assert train("OPTIMIZER.max_minutes=3", "+HOOKS.checkpoint=false").iteration == 5
    assert train("+HOOKS.checkpoint=true").iteration == 12
    assert train("OPTIMIZER.max_minutes=1", "+HOOKS.checkpoint=true").iteration == 12
    assert outcome()["status"] == "finished"


@pytest.mark.slow
def test_the_command_exits_with_0_and_goes_on_after_a_kill(command):
    length = "OPTIMIZER.max_iterations=4"
    kill = "+HOOKS.kill={_target_:killing.KillOnce,iteration:2}"
    assert command("train", length, "CHECKPOINT.DIR=whole").status == 0
    assert command("train", length, kill, AT_ONCE, "CHECKPOINT.DIR=run").status == 0
    assert train_command("run", length, kill, "OPTIMIZER.max_minutes=9").status == -9
    # Another option of the optimizer's group keeps the limit.
    assert command("resume", "run", AT_ONCE).status == 0
    assert command("resume", "run", "OPTIMIZER=sgd").status == 0
    assert (outcome()["status"], outcome()["iteration"]) == ("interrupted", 3)
    assert command("resume", "run").status == 0 and outcome()["status"] == "finished"
    assert_identical(*(load(checkpoints(x)[-1])["model"] for x in ("run", "whole")))


def test_a_sweeps_job_may_stop_before_its_first_evaluation(command):
    sweep = "--multirun", "SWEEP.METRIC=top1", "DATA.VAL.FRACTION=0.1", "CHECKPOINT.DIR=run"
    assert command("train", *sweep, AT_ONCE).status == 0
    assert [line["status"] for line in lines("run/sweep.jsonl")] == ["interrupted"]


@pytest.mark.slow
def test_all_ranks_stop_at_the_same_step():
    def job(_):
        whole, stops = run(folder="whole"), []
        while not stops or stops[-1][1]:
            task = run(AT_ONCE)
            torch.distributed.barrier()
            stops.append((task.iteration, outcome()["status"] == "interrupted"))
        assert_identical(task.model, whole.model)
        return stops

    first, second = on_ranks(2, job)
    assert first == second and first[0] == (2, True) and first[-1] == (6, False)
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")


def test_another_loop_refuses_the_limit():
    model = make_net()
    with pytest.raises(hookreg.ConfigError, match="time_limit"):
        hookreg.attach(model, torch.optim.SGD(model.parameters()), [AT_ONCE])
