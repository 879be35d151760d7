"""Comparing runs, a sweep's closing table, run.json, and logged images and text."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, SHORT, Crash, crash_at, hook, lines, make_data, python, train, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SWEEP = "train", "--multirun", "OPTIMIZER.num_epochs=2", "DATA.TRAIN.DATA_LIMIT=256"


def rows(page):
    found = re.findall(r"<tr>(.*?)</tr>", Path(page).read_text(), re.DOTALL)
    return [re.sub("<.*?>", "", x.replace("</t", "|</t")).strip().split("|")[:-1] for x in found]


def test_a_sweep_ends_with_the_pages_table_best_first(command):
    outcome = command(*SWEEP, "OPTIMIZER.lr=1e-6,1e30,0.05", "CHECKPOINT.DIR=sweep")
    assert outcome.status == 3 and command("report", "sweep").out == "sweep/report.html\n"
    header, *body = rows("sweep/report.html")
    assert header == ["run", "last top1", "best top1", "at", "outcome", "incidents", "OPTIMIZER.lr"]
    assert [(x[0], x[4]) for x in body] == [("2", "finished"), ("0", "finished"), ("1", "aborted")]
    assert "1 nonfinite" in body[2][5]
    printed = outcome.out.partition("by their last top1 on test, highest first.\n")[2].splitlines()
    assert [re.split("  +", line) for line in printed[:4]] == [header, *body]
    tests = [line for line in lines("sweep/2/metrics.jsonl") if line["split"] == "test"]
    assert lines("sweep/sweep.jsonl")[2]["best"] == max(tests, key=lambda line: line["top1"])


def test_runs_are_ranked_on_validation_data_by_the_sweeps_metric(command):
    more = "DATA.VAL.FRACTION=0.1", "SWEEP.METRIC=loss", "hydra.sweep.dir=jobs"
    out = command(*SWEEP, "OPTIMIZER.lr=1e-6,0.05", *more).out
    assert re.search(r"last loss on val, lowest first.\n.*\n1 ", out)


def test_release_1s_run_is_compared_with_a_new_one_and_names_stay_text(command):
    shutil.copytree(ROOT / "tests/formats/v1/command", "old")
    assert command("train", *SHORT, "+USER.note='<script>'").status == 0
    Path("run").rename("<b>new")
    assert command("report", "old", "<b>new", "--out", "pages/both.html").status == 0
    page = Path("pages/both.html").read_text()
    assert "<script>" not in page and "<b>new" not in page and "&lt;b&gt;new" in page
    header = rows("pages/both.html")[0]
    assert "USER.note" in header and not any(key.startswith("DATA.VAL") for key in header)
    assert command("report", "old", "missing").status == 2


def test_best_is_the_line_of_the_best_checkpoint():
    train("CHECKPOINT.BEST_METRIC=loss", "CHECKPOINT.BEST_MODE=max", test_data=make_data(8, 1))
    outcome = json.loads(Path("run/outcome.json").read_text())
    assert outcome["best"] == torch.load("run/best.pt", weights_only=True)["metrics"]


def test_each_launch_is_recorded_with_its_command_and_commit(command, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hush-hush")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    Path("code.py").write_text("")
    for arguments in (["init", "-q"], ["add", "code.py"], ["commit", "-qm", "first"]):
        subprocess.run([*git, *arguments], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    command("train", *SHORT)
    Path("code.py").write_text("changed = True")
    command("train", *SHORT, "OPTIMIZER.max_iterations=4")
    first, second = json.loads(text := Path("run/run.json").read_text())
    assert first["command"] == ["hookreg", "train", *SHORT] and "hush" not in text
    assert [x["git"] for x in (first, second)] == [
        {"commit": commit, "dirty": x} for x in (False, True)
    ]
    assert (first["devices"], first["world_size"]) == (["cpu"], 1)
    assert first["versions"]["torch"] == torch.__version__
    assert command("--version").out == f"hookreg {first['versions']['hookreg']}\n"


def samples(task):
    if task.iteration % 4 == 0:
        task.log_image("../in puts", torch.arange(90.0).view(5, 1, 3, 6))
        task.log_text("story", f"<i>once {task.iteration}")


def test_images_and_text_reach_the_folder_tensorboard_and_the_report_once(command):
    logging = hook(on_update=samples, on_start=lambda t: t.iteration or t.log_text("hello", "hi"))
    with pytest.raises(Crash):
        train("HOOKS=[tensorboard]", hooks=[logging, crash_at(10)])
    train("HOOKS=[tensorboard]", hooks=[logging])
    logged = lines("run/media.jsonl")
    assert [x.get("text") for x in logged if "text" in x] == [
        "hi",
        *(f"<i>once {n}" for n in (0, 4, 8)),
    ]
    with Image.open(Path("run", logged[1]["image"])) as image:
        assert image.size == (18, 6) and image.getpixel((11, 5)) == (255, 255, 255)
    assert len(list(Path("run/media").iterdir())) == 3
    events = EventAccumulator("run/tb_logs").Reload().Tags()
    assert events["images"] == ["../in puts"] and "story/text_summary" in events["tensors"]
    assert command("report", "run").status == 0
    page = Path("run/report.html").read_text()
    assert "&lt;i&gt;once 8" in page and page.count('alt="../in puts"') == 3
    with pytest.raises(ValueError, match=r"flat is \[7\]"):
        train(
            folder="bad", hooks=[hook(on_step=lambda task: task.log_image("flat", torch.ones(7)))]
        )


def test_seeds_of_one_setting_are_one_row_ranked_by_their_mean(command):
    sweep = "OPTIMIZER.lr=1e-6,0.05", "SEED_VALUE=1,2,3", "CHECKPOINT.DIR=sweep"
    out = command("train", "--multirun", "OPTIMIZER.max_iterations=3", *sweep).out
    assert command("report", "sweep").status == 0
    header, *body = rows("sweep/report.html")
    assert header[:5] == ["runs", "seeds", "last top1", "best top1", "worst"]
    assert header[5:] == ["outcome", "incidents", "OPTIMIZER.lr"]
    assert [x[:2] + x[5:6] for x in body] == [
        [x, "3", "3 finished"] for x in ("3, 4, 5", "0, 1, 2")
    ]
    values = np.array([job["metrics"]["top1"] for job in lines("sweep/sweep.jsonl")[3:]])
    assert body[0][2] == f"{values.mean():.5g} +/- {values.std(ddof=1):.2g}"
    assert body[0][4] == f"{values.min():.5g} (seed {values.argmin() + 1})"
    printed = out.partition("over its seeds.\n")[2].splitlines()
    assert [re.split("  +", line) for line in printed[:3]] == [header, *body]


def ended(name, seed, lr, loss, status="finished"):
    write(f"runs/{name}/log.txt", "")
    write(f"runs/{name}/config.yaml", f"SEED_VALUE: {seed}\nOPTIMIZER: {{lr: {lr}}}")
    write(
        f"runs/{name}/metrics.jsonl",
        json.dumps({"phase": "test", "iteration": 1, "loss": loss}) + "\n",
    )
    write(f"runs/{name}/outcome.json", json.dumps({"status": status}))


def test_a_failed_seed_is_named_and_a_repeated_seed_is_no_further_seed(command):
    for seed, (loss, status) in enumerate([(1, "finished"), (None, "finished"), (9, "aborted")]):
        ended(f"a{seed}", seed, 0.1, loss, status)
    for seed, loss in enumerate([2, 10]):
        ended(f"b{seed}", seed, 0.2, loss)
    for seed, loss in enumerate([4, 6]):
        ended(f"c{seed}", seed, 0.3, loss)
    ended("c2", 1, 0.3, 7)
    assert command("report", "runs").status == 0
    assert [(*x[:3], x[5]) for x in rows("runs/report.html")[1:]] == [
        ("c0, c1", "2", "5 +/- 1.4", "2 finished"),
        ("b0, b1", "2", "6 +/- 5.7", "2 finished"),
        ("c2", "1", "7", "1 finished"),
        ("a0, a1, a2", "1 of 3", "1", "1 finished, 1 diverged (seed 1), 1 aborted (seed 2)"),
    ]
    assert Path("runs/report.html").read_text().count('class="failed"') == 1


def test_a_killed_seed_joins_the_mean_once_it_is_resumed(command):
    kill = "+HOOKS.kill={_target_:killing.KillOnce,iteration:2}"
    sweep = "--multirun", "SEED_VALUE=1,2", "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=1", kill, *SHORT
    write("run/0/killed", "")  # so that only the second seed is killed
    assert python("-m", "hookreg", "train", *sweep).status == -9
    command("report", "run")
    assert rows("run/report.html")[1][1::4] == ["1 of 2", "1 finished, 1 unknown (seed 2)"]
    out = command("train", *sweep).out
    assert re.search(r"\n0, 1 +2 +[\d.]+ \+/- .* 2 finished", out), out
