"""A stream with state_dict and load_state_dict resumes without being read from its start."""

import random
from pathlib import Path

import pytest
import torch
from killing import assert_resumes_exactly
from ranks import on_ranks, run_ranks
from support import Crash, assert_identical, crash_at, hook, lines, make_data, train
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import hookreg

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create 3 worker")


class Stream(IterableDataset):
    """Its shards have uneven lengths, and it notes each read in a file."""

    def __init__(self, noise=0.0, ballast=0, buffer=1):
        self.data, self.done, self.noise = make_data(120), 0, noise
        self.ballast, self.buffer = torch.zeros(ballast), buffer

    def indices(self):
        worker, rank = get_worker_info(), 0
        if torch.distributed.is_initialized():
            rank = torch.distributed.get_rank()
        cuts = [0, 120] if worker is None else [0, 10, 72, 120]
        number = 0 if worker is None else worker.id
        own = range(cuts[number], cuts[number + 1])[:: -1 if rank else 1]
        while self.done < len(own):
            self.done += 1
            with Path("reads").open("a") as file:
                file.write(f"{own[self.done - 1]}\n")
            yield own[self.done - 1]
        self.done = 0

    def __iter__(self):
        held = []
        for index in self.indices():
            held.append(index)
            if len(held) >= self.buffer:
                inputs, label = self.data[held.pop(index % self.buffer)]
                yield (
                    inputs + self.noise * (torch.rand(4) + random.random())
                    if self.noise
                    else inputs,
                    label,
                )

    def state_dict(self):
        return {"done": self.done, "ballast": self.ballast}

    def load_state_dict(self, state):
        self.done = state["done"]


def stop_at(iteration):
    return hook("stop", on_step=lambda task: task.iteration == iteration and task.stop())


def reads():
    Path("reads").touch()
    found = len(Path("reads").read_text().split())
    Path("reads").unlink()
    return found


def resumed(data, *overrides, ending):
    """Returns how many samples the resumed launch has read."""
    whole = train(*overrides, train_data=data(), folder="whole")
    try:
        train(*overrides, train_data=data(), hooks=[ending])
    except Crash:
        assert ending.name == "crash"
    reads()
    assert_identical(train(*overrides, train_data=data()).base_model, whole.base_model)
    assert lines("run/metrics.jsonl")[-1] == lines("whole/metrics.jsonl")[-1]
    return reads()


@pytest.mark.parametrize("iteration", [1, 20, 30, 41])
def test_only_the_last_batch_is_read_again(iteration, caplog):
    assert resumed(lambda: Stream(0.1), ending=stop_at(iteration)) == 240 - 4 * iteration + 4
    assert "Reading past" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("iteration", [2, 8, 13, 28, 45])
@pytest.mark.parametrize("ballast", [0, 50_000])
def test_workers_go_on_in_their_order_with_their_random_numbers(iteration, ballast):
    workers = "DATA.NUM_DATALOADER_WORKERS=3"
    count = resumed(lambda: Stream(0.1, ballast), workers, ending=stop_at(iteration))
    assert count <= 240 - 3.5 * iteration + 3 * (16 if ballast else 4)


@pytest.mark.parametrize("workers", [0, 3])
def test_a_loader_of_the_users(workers):
    count = resumed(lambda: DataLoader(Stream(), 4, num_workers=workers), ending=stop_at(25))
    assert count <= 140 + 16


def test_a_state_that_leaves_out_a_shuffle_buffer_is_not_trusted():
    assert resumed(lambda: Stream(buffer=5), ending=stop_at(20)) == 240 + 8
    assert "is of no use: it gives other batches after" in Path("run/log.txt").read_text()


def test_a_state_that_cannot_be_saved_costs_only_the_reading():
    class Odd(Stream):
        def state_dict(self):
            return super().state_dict() | {"function": lambda: 0}

    assert resumed(Odd, ending=stop_at(20)) == 240


def test_a_checkpoint_from_a_step_that_was_undone():
    def refuse(task):
        if task.iteration == 20:
            task.report(hookreg.Incident("planned", "", action="stop"))

    whole = train(train_data=Stream(), folder="whole")
    with pytest.raises(hookreg.TrainingAborted):
        train(train_data=Stream(), hooks=[hook(on_forward=refuse)])
    reads()
    assert_identical(train(train_data=Stream()).base_model, whole.base_model)
    assert reads() == 240 - 76


@pytest.mark.parametrize("every", [-1, 4])
def test_a_rollback_gives_the_batches_again(every):
    def run(action, folder):
        def refuse(task):
            if task.iteration == 10 and not task.rollbacks:
                task.report(hookreg.Incident("planned", "", action=action))

        seen = []
        note = hook("note", on_update=lambda task: seen.append(task.last_batch.sample[0]))
        hooks = [hook(on_start=hookreg.Task.save_checkpoint, on_forward=refuse), note]
        often = f"CHECKPOINT.CHECKPOINT_ITER_FREQUENCY={every}"
        train(often, train_data=Stream(), hooks=hooks, folder=folder)
        return seen[-55:] if every < 0 else seen[-50:]

    assert_identical(run("rollback", "run"), run("skip", "twin"))


@pytest.mark.slow
def test_a_kill(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    Path("streams.py").symlink_to(__file__)
    data = "DATA=custom", "+DATA.TRAIN.DATASET={_target_:streams.Stream,noise:0.1}"
    model = "+MODEL.NET.input_shape=[4]", "+MODEL.NET.num_classes=3", "IMPORTS=[streams.py]"
    length = "OPTIMIZER.max_iterations=12", "DATA.TRAIN.BATCHSIZE_PER_REPLICA=4"
    assert_resumes_exactly(*data, *model, *length, kill_at=10, save_every=8)
    assert "Reading past" not in Path("run/log.txt").read_text()


@pytest.mark.slow
def test_each_rank_has_its_own_state():
    def run(folder, *hooks):
        often = "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=10"
        return train(
            often, train_data=Stream(0.1), folder=folder, hooks=hooks
        ).base_model.state_dict()

    whole = on_ranks(2, lambda _: run("whole"))
    run_ranks(2, lambda _: run("run", crash_at(23)))
    reads()
    assert_identical(on_ranks(2, lambda _: run("run")), whole)
    assert reads() == 2 * (240 - 76)


class Epochal(Stream):
    """Its order depends on a count of passes that only its state holds."""

    passes = 0

    def __iter__(self):
        order = torch.randperm(120, generator=torch.Generator().manual_seed(self.passes))
        yield from (self.data[order[index]] for index in self.indices())
        self.passes += 1

    def state_dict(self):
        return {"done": self.done, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Ending(Stream):
    """Its state stays at the end of a pass, and loading that leaves nothing to read."""

    start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        while self.done < 120:
            self.done += 1
            yield self.data[self.done - 1]

    def load_state_dict(self, state):
        self.start = state["done"]


@pytest.mark.parametrize("kind", [Epochal, Ending])
@pytest.mark.parametrize("iteration", [30, 31, 32])
def test_a_state_that_lasts_from_pass_to_pass(kind, iteration):
    often = f"CHECKPOINT.CHECKPOINT_ITER_FREQUENCY={iteration if iteration > 30 else -1}"
    resumed(kind, often, ending=crash_at(iteration, "on_backward"))
    assert "of no use" not in Path("run/log.txt").read_text()
