"""Settings and defaults that would go astray get a notice, and the run goes on."""

import copy

import pytest
from support import SHORT, lines, make_task, write

import hookreg

EMPTY = "is empty, so it sets nothing"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("experiment", ""),
        ("experiment", "# @package _global_\n# OPTIMIZER: {lr: 1}\n"),
        ("HOOKS", "---\n"),
    ],
)
def test_an_empty_file_gets_a_notice(name, text):
    path = write(f"conf/{name}/mine.yaml", text).absolute()
    cfg = hookreg.compose([f"{name}=[mine]"], config_dir="conf")
    other = hookreg.compose()
    assert hookreg.build_task(copy.deepcopy(cfg)).notices == [f"{path} {EMPTY}."]
    assert hookreg.build_task(other).notices == []


def test_only_the_job_with_the_empty_experiment_says_so_and_it_trains(command):
    write("conf/experiment/empty.yaml", "")
    write("conf/experiment/full.yaml", "defaults: [override /OPTIMIZER: adamw]")
    status, _, err = command("train", "-m", "--config-dir=conf", "experiment=empty,full", *SHORT)
    assert status == 0 and err.count(EMPTY) == 1 and lines("run/0/metrics.jsonl")


def test_a_target_that_gives_a_loader_keeps_its_batches_and_gets_a_notice():
    data = (
        "{_target_:torch.utils.data.DataLoader,dataset:{_target_:support.make_data},batch_size:8}"
    )
    overrides = [f"+DATA.{split}.DATASET={data}" for split in ("TRAIN", "TEST")]
    task = make_task(
        "DATA=custom", *overrides, "DATA.TRAIN.BATCHSIZE_PER_REPLICA=2", train_data=None
    )
    for split, notice in zip(("TRAIN", "TEST"), task.notices, strict=True):
        assert notice.startswith(f"DATA.{split}.BATCHSIZE_PER_REPLICA, DATA.NUM_DATALOADER_WORKERS")
    assert hookreg.run(task)["iteration"] == 6


class Mine(hookreg.Task):
    pass


def test_a_task_class_that_inherits_the_digits_meter_gets_a_notice():
    task = make_task(task_class=Mine)
    [notice] = task.notices
    assert "top1" in notice and "METERS.top1=null" in notice
    assert "top1" in hookreg.run(task)


def test_meters_that_were_chosen_get_no_notice():
    assert make_task(task_class=Mine, meters={}).notices == []
    for override in ("METERS.top1=null", "METERS.top1.topk=2"):
        assert make_task(override, task_class=Mine).notices == []
