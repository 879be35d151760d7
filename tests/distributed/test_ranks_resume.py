import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from ranks import batches_of, exact_data, exact_net, on_ranks, run_ranks, statuses, stream
from support import (
    Augmented,
    assert_identical,
    checkpoints,
    hook,
    lines,
    load,
    make_net,
    not_sharded,
    train,
)
from torch import nn
from torch.utils.data import DataLoader

import hookreg


class PerRank(hookreg.Hook):
    def __init__(self):
        self.total = 0.0

    def on_loss_and_meter(self, task):
        self.total += task.last_batch.loss.item()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def go(rank, folder, *hooks, data="dataset", workers=0):
    # Wide enough for several buckets, whose layout decides the order of the sums.
    torch.manual_seed(0)
    net = make_net().extend([nn.Linear(3, 600), nn.Linear(600, 600), nn.Linear(600, 3)])
    torch.manual_seed(rank)
    own = DataLoader(Augmented(20 + 12 * rank), 4, shuffle=True)
    task = train(
        "OPTIMIZER=adamw",
        "OPTIMIZER.accumulate_steps=2",
        "DATA.TEST.BATCHSIZE_PER_REPLICA=2",
        f"DATA.NUM_DATALOADER_WORKERS={workers}",
        model=net,
        train_data=Augmented(111) if data == "dataset" else own,
        test_data=Augmented(21),
        hooks=[counter := PerRank(), *hooks],
        folder=folder,
    )
    return task.model.state_dict(), counter.total


def signal_at(event, position):
    def send(task):
        if (task.rank, task.phase_idx, task.batches) == (1, *position):
            os.kill(os.getpid(), signal.SIGTERM)

    return hook("signal", **{event: send})


@pytest.mark.parametrize(
    ("size", "data", "event", "position"),
    [
        (2, "dataset", "on_forward", (0, 2)),  # in the middle of a step
        (2, "dataset", "on_step", (1, 2)),  # in a test phase
        (3, "dataset", "on_update", (2, 1)),
        (2, "loader", "on_forward", (2, 4)),  # rank 0 then has no data left
        (3, "loader", "on_phase_end", (0, 11)),
    ],
)
def test_sigterm_to_one_rank_saves_once_for_all_and_resumes_exactly(size, data, event, position):
    stopped = run_ranks(size, lambda rank: go(rank, "run", signal_at(event, position), data=data))
    assert statuses(stopped) == [143] * size, stopped
    assert len(load(checkpoints()[-1])["ranks"]) == size

    def resumed_and_whole(rank):
        return go(rank, "run", data=data), go(rank, "whole", data=data)

    for resumed, whole in on_ranks(size, resumed_and_whole):
        assert_identical(resumed, whole)
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")


def test_a_signal_that_also_kills_a_ranks_loader_workers_still_saves():
    def kill_all(task):
        if (task.rank, task.iteration, task.accumulating) == (1, 2, False):
            os.kill(os.getpid(), signal.SIGTERM)
            for worker in multiprocessing.active_children():
                worker.kill()

    stopped = run_ranks(2, lambda rank: go(rank, "run", hook(on_step=kill_all), workers=1))
    assert statuses(stopped) == [143, 143], stopped
    assert load(checkpoints()[-1])["iteration"] in (2, 3)
    for resumed, whole in on_ranks(2, lambda rank: (go(rank, "run"), go(rank, "whole"))):
        assert_identical(resumed[0], whole[0])


def test_hook_state_is_saved_by_rank_only_where_it_differs():
    on_ranks(2, lambda rank: go(rank, "run"))
    first, second = (part["hooks"] for part in load(checkpoints()[-1])["ranks"])
    assert "check_nan" in first and second.keys() == {"PerRank"}


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 2)])
def test_a_checkpoint_resumes_on_another_number_of_ranks(before, after):
    def job(size, folder="run", stop=None):
        def rank_main(_):
            stopper = hook(on_forward=lambda task: task.iteration == stop and task.stop("enough"))
            parts = {"model": exact_net(), "train_data": exact_data(60), "folder": folder}
            overrides = [f"DATA.TRAIN.BATCHSIZE_PER_REPLICA={12 // size}"]
            overrides += ["FSDP=none"] * (size == 1)  # the earlier launch may have been sharded
            return train(*overrides, hooks=[stopper], **parts).model.state_dict()

        return on_ranks(size, rank_main)[0] if size > 1 else rank_main(0)

    job(before, stop=2)
    torch.testing.assert_close(job(after), job(1, "whole"), rtol=0, atol=1e-13)
    assert [line["samples"] for line in lines("run/metrics.jsonl")] == [60, 60]
    assert f"from {before} ranks, and this job has {after}" in Path("run/log.txt").read_text()


def test_a_users_loader_starts_its_epoch_again_on_another_number_of_ranks():
    def job(rank, stop=None):
        stopper = hook(on_forward=lambda task: task.iteration == stop and task.stop("enough"))
        parts = {"model": exact_net(), "train_data": stream(batches_of(rank, 4))}
        return train("OPTIMIZER.num_epochs=1", hooks=[stopper], **parts).iteration

    assert on_ranks(2, lambda rank: job(rank, stop=1)) == [2, 2]
    assert on_ranks(3, job) == [6, 6, 6]
    assert lines("run/metrics.jsonl")[-1]["samples"] == 3 * 16
    assert "this epoch starts again" in Path("run/log.txt").read_text()


def test_a_corrupt_file_is_reported_once_and_all_ranks_fall_back():
    on_ranks(2, lambda rank: go(rank, "run"))
    newest = checkpoints()[-1]
    (newest / "state.pt" if newest.is_dir() else newest).write_bytes(b"")
    for resumed, whole in on_ranks(2, lambda rank: (go(rank, "run"), go(rank, "whole"))):
        assert_identical(resumed, whole)
    assert [line["kind"] for line in lines("run/incidents.jsonl")] == ["corrupt_checkpoint"]


@not_sharded("it is about DDP's wrapper")
def test_compiled_and_wrapped_models_save_plain_names_and_load_eagerly():
    def job(_):
        task = train("MODEL.COMPILE={backend:eager}", "OPTIMIZER.num_epochs=3", hooks=[watch])
        again = nn.parallel.DistributedDataParallel(make_net())
        longer = "MODEL.COMPILE=false", "OPTIMIZER.num_epochs=4"
        return task.updates, train(*longer, model=again, hooks=[watch]).updates

    def is_wrapped(task):
        assert isinstance(task.model, nn.parallel.DistributedDataParallel)

    watch = hook(on_forward=is_wrapped)
    train("OPTIMIZER.num_epochs=1")
    assert on_ranks(2, job) == [(12, 15)] * 2
    assert load(checkpoints()[-1])["model"].keys() == make_net().state_dict().keys()
    assert train("OPTIMIZER.num_epochs=5").updates == 21
