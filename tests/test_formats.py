"""What earlier releases saved opens and resumes.

What is restored is compared exactly. What is computed from it is compared to rounding, because
another machine wrote the files.
"""

import copy
import shutil

import pytest
import torch
from formats import write_v2
from ranks import on_ranks
from scenarios import Counter, OwnLoop, runner_task, summary
from support import ROOT, assert_identical, assert_near, checkpoints, hook, lines, load

import hookreg

V1, V2 = ROOT / "tests/formats/v1", ROOT / "tests/formats/v2"


def assert_restores_and_ends_as_in_release_1(loop, restored):
    with loop.run:
        assert_identical(summary(loop.run.task, loop.counter), load(V1 / "attach" / restored))
        loop.train(until=12)
    assert_near(summary(loop.run.task, loop.counter), load(V1 / "attach/final.pt"), 5e-3)


def test_attach_takes_back_a_state_dict_from_the_middle_of_a_run():
    saved = load(V1 / "attach/state_dicts.pt")
    assert_restores_and_ends_as_in_release_1(OwnLoop("run", saved, saved["run"]), "at_5.pt")


def test_attach_goes_on_in_its_run_folder():
    shutil.copytree(V1 / "attach/run", "run")
    saved = load(checkpoints()[-1])
    assert_restores_and_ends_as_in_release_1(OwnLoop("run", saved, saved), "at_8.pt")
    assert [line["iteration"] for line in lines("run/steps.jsonl")] == list(range(1, 13))
    assert [load(path)["iteration"] for path in checkpoints()] == [8, 12]


def resume(ranks):
    """The state once it is restored, and at the end."""
    task, counter, states = runner_task("run", ranks), Counter(), []

    def look(task):
        states.append(copy.deepcopy(summary(task, counter)))

    hookreg.run(task, [counter, hook(stage=hookreg.Stage.REPORT, on_start=look)])
    return states[0], summary(task, counter)


@pytest.mark.parametrize(("name", "ranks"), [("ema", 1), ("two_ranks", 2)])
def test_a_run_with_an_average_resumes_in_mid_epoch(name, ranks):
    shutil.copytree(V1 / name / "run", "run")
    saved = load(checkpoints()[-1])
    assert (saved["iteration"], saved["batches"], len(saved["ranks"])) == (8, 2, ranks)
    tensors = {"model": saved["model"], "ema": saved["ema_model"]}
    tensors["optimizer"] = saved["optimizer"]["state"]

    results = on_ranks(ranks, lambda _: resume(ranks)) if ranks > 1 else [resume(1)]
    for rank, (restored, final) in enumerate(results):
        numbers = [8, 8, None, 8 * (1 + rank), 0.1]
        assert_identical(restored, {"tensors": tensors, "numbers": numbers})
        assert_near(final, load(V1 / name / f"final_rank{rank}.pt"), 1e-5)
    expected = lines(V1 / name / "final_metrics.jsonl")
    for line, old in zip(lines("run/metrics.jsonl"), expected, strict=True):
        assert {key: line[key] for key in old} == pytest.approx(old, abs=1e-5)


def test_a_checkpoint_of_two_ranks_resumes_on_one():
    shutil.copytree(V1 / "two_ranks/run", "run")
    saved = load(checkpoints()[-1])
    restored, _ = resume(2)
    assert_identical(restored["tensors"]["ema"], saved["ema_model"])
    trained = [line for line in lines("run/metrics.jsonl") if line["phase"] == "train"]
    assert [line["samples"] for line in trained] == [48, 48]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sharded_run_of_format_2_resumes(ranks):
    shutil.copytree(V2 / "run", "run")
    saved = load(checkpoints()[-1])
    assert (saved["format_version"], load("run/best.pt")["iteration"]) == (2, 4)
    assert_identical(dict(saved["model"]), load(V2 / "at_6.pt"))
    found = (
        on_ranks(2, lambda _: write_v2.run("run"))[0] if ranks > 1 else write_v2.run("run", ranks=1)
    )
    torch.testing.assert_close(found, load(V2 / "final.pt"), rtol=0, atol=1e-5)
