"""One batch of each evaluated set is tried before training."""

import random
from types import SimpleNamespace

import pytest
import torch
import torchmetrics
from faults import incidents
from ranks import Batches, exact_data, exact_net, on_ranks, run_ranks, statuses
from support import Augmented, assert_identical, hook, lines, make_data, make_net, make_task, train
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import hookreg


class Unreadable(Augmented):
    def __getitem__(self, index):
        raise FileNotFoundError("cat.png")


def wrong_labels():
    return TensorDataset(make_data().tensors[0], torch.full([24], 7))


@pytest.mark.parametrize("split", ["val_data", "test_data"])
@pytest.mark.parametrize(
    ("data", "error"),
    [
        (wrong_labels, IndexError),
        (Unreadable, FileNotFoundError),
        (
            lambda: DataLoader(TensorDataset(torch.ones(8, 5), torch.zeros(8).long()), 4),
            RuntimeError,
        ),
        (lambda: Batches(list(wrong_labels())), IndexError),
    ],
)
def test_a_broken_set_fails_before_the_first_update_and_is_explained(split, data, error):
    task = make_task(**{"val_data": make_data(), split: data()})
    with pytest.raises(error) as failure:
        hookreg.run(task)
    assert task.updates == 0 and [x["kind"] for x in incidents()] == ["exception"]
    name = "validation" if split == "val_data" else "test"
    assert f"first batch of the {name} data, before training" in "".join(failure.value.__notes__)
    assert_identical(
        train(val_data=make_data()).base_model, train(val_data=make_data(), folder="new").base_model
    )


class Restless(nn.Module):
    """Changes all that it can, also in evaluation."""

    def __init__(self):
        super().__init__()
        self.net, self.calls = make_net(), 0
        self.register_buffer("seen", torch.zeros(()))
        self.table = nn.Embedding(1, 4, max_norm=0.1)

    def forward(self, x):
        self.calls += 1
        self.seen += 1
        shift = self.table(torch.tensor(0)) if not self.training else self.table.weight[0]
        return self.net(x.mul_(1.1) + shift + 0.01 * (self.calls + self.seen + torch.rand(())))


class Collecting(hookreg.Task):
    def __init__(self, **parts):
        super().__init__(**parts)
        self.outputs, self.counts = [], {"losses": [torchmetrics.SumMetric()]}

    def compute_loss(self, output, batch):
        self.outputs.append(output.detach())
        self.counts["losses"][0].update(1)
        self.log(**{f"{self.split}_batches": self.counts["losses"][0].compute()})
        return super().compute_loss(output, batch) + random.random()


class Counting(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(make_data(8, seed=self.passes))


class UsedUp(IterableDataset):
    def __init__(self):
        self.rest = iter(list(make_data(64)))

    def __iter__(self):
        return (next(self.rest) for _ in range(8))


class Cursor(IterableDataset):
    def __init__(self):
        self.reader = SimpleNamespace(left=[])

    def __iter__(self):
        self.reader.left = self.reader.left or list(make_data(12))
        while self.reader.left:
            yield self.reader.left.pop()


SETS = {
    "cursor": Cursor,
    "dataset": Augmented,
    "list": lambda: DataLoader(list(DataLoader(make_data(), 4)), None),
    "loader": lambda: DataLoader(Augmented(), 4, True, generator=torch.Generator().manual_seed(1)),
    "persistent": lambda: DataLoader(Augmented(), 4, True, num_workers=1, persistent_workers=True),
    "counting": Counting,
    "used up": UsedUp,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SETS)
def test_it_changes_no_result(kind):
    def run(is_on):
        parts = {"model": Restless(), "task_class": Collecting, "val_data": SETS[kind]()}
        return train(f"SANITY_CHECK={is_on}", **parts, folder=f"run_{is_on}")

    on, off = run(True), run(False)
    assert_identical(
        [on.base_model.state_dict(), on.outputs], [off.base_model.state_dict(), off.outputs]
    )
    assert lines("run_True/metrics.jsonl") == lines("run_False/metrics.jsonl")
    for found, expected in zip(
        *(lines(f"run_{x}/steps.jsonl") for x in (True, False)), strict=True
    ):
        for name in ("train_batches", "val_batches"):
            assert found.get(name) == expected.get(name)


def test_a_penalty_that_needs_gradients_is_explained():
    class Penalised(hookreg.Task):
        def compute_loss(self, output, batch):
            return torch.autograd.grad(output.sum(), self.base_model[0].weight)[0].sum()

    with pytest.raises(RuntimeError) as failure:
        train(val_data=make_data(), task_class=Penalised)
    assert "Evaluation runs under torch.no_grad()" in "".join(failure.value.__notes__)


def test_a_set_that_works_only_with_a_hook_is_only_read():
    def relabel(task):
        task.last_batch.sample = task.last_batch.sample[0], task.last_batch.sample[1] % 3

    hooks = [hook(on_batch_start=relabel)]
    assert train(val_data=wrong_labels(), hooks=hooks).updates == 12
    task = make_task(val_data=Unreadable(), folder="other")
    with pytest.raises(FileNotFoundError):
        hookreg.run(task, hooks)
    assert task.updates == 0


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["none", "full"])
def test_two_ranks(strategy):
    def run(data, *overrides, folder):
        parts = {"model": exact_net(), "train_data": exact_data(24), "val_data": data}
        return train(f"FSDP={strategy}", *overrides, **parts, folder=folder).base_model.state_dict()

    on = on_ranks(2, lambda _: run(exact_data(3), folder="on"))
    assert_identical(
        on, on_ranks(2, lambda _: run(exact_data(3), "SANITY_CHECK=false", folder="off"))
    )
    assert lines("on/metrics.jsonl") == lines("off/metrics.jsonl")
    inputs, labels = exact_data(8).tensors
    broken = TensorDataset(inputs, labels.where(torch.arange(8) < 7, 9))
    assert all(statuses(run_ranks(2, lambda _: run(broken, folder="run"))))
    assert [(x["kind"], x["rank"], x["iteration"]) for x in incidents()] == [("exception", 1, 0)]
