"""Hooks that change the batch or add to the loss."""

import math
from itertools import chain

import pytest
import torch
from faults import incidents
from ranks import exact_data, exact_net, on_ranks
from support import Crash, assert_identical, crash_at, hook, lines, make_data, make_net, train
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hookreg


def mix(task):
    if task.train:
        inputs, labels = task.last_batch.sample
        share, targets = 0.6 + 0.4 * torch.rand(()), F.one_hot(labels, 3).float()
        task.last_batch.sample = [x.lerp(x.roll(1, 0), 1 - share) for x in (inputs, targets)]


def penalise(task):
    task.add_loss("size", 0.1 * task.last_batch.model_output.square().mean())


@pytest.mark.parametrize("event", ["on_forward", "on_loss_and_meter"])
def test_the_run_equals_a_loop_by_hand(event):
    batches, net = list(DataLoader(make_data(), 4)), make_net()
    optimizer, terms = torch.optim.SGD(net.parameters(), 0.1), []
    for inputs, labels in chain(*[DataLoader(batches, None)] * 2):
        share, targets = 0.6 + 0.4 * torch.rand(()), F.one_hot(labels, 3).float()
        inputs, targets = (x.lerp(x.roll(1, 0), 1 - share) for x in (inputs, targets))
        optimizer.zero_grad()
        output = net(inputs)
        terms.append(0.1 * output.square().mean())
        (F.cross_entropy(output, targets) + terms[-1]).backward()
        optimizer.step()
    ours = make_net()
    hooks = [hook(on_batch_start=mix, **{event: penalise})]
    sgd = torch.optim.SGD(ours.parameters(), 0.1)
    train(
        "LOG_FREQUENCY=1",
        model=ours,
        optimizer=sgd,
        train_data=DataLoader(batches, None),
        hooks=hooks,
    )
    assert_identical(ours, net)
    assert [x["loss.size"] for x in lines("run/steps.jsonl")] == [x.item() for x in terms]
    last = lines("run/metrics.jsonl")[-1]
    assert last["loss.size"] == pytest.approx(sum(terms[6:]).item() / 6) and 0 <= last["top1"] <= 1
    assert incidents() == []


def test_a_resume_is_exact():
    def hooks():
        return [hook(on_batch_start=mix, on_forward=penalise)]

    whole, often = train(folder="whole", hooks=hooks()), "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=2"
    with pytest.raises(Crash):
        train(often, hooks=[*hooks(), crash_at(9)])
    assert_identical(train(often, hooks=hooks()).base_model, whole.base_model)
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")


def drop_class_0(task):
    inputs, labels = task.last_batch.sample
    if labels.any():
        task.last_batch.sample = inputs[labels > 0], labels[labels > 0]


@pytest.mark.slow
def test_a_batch_that_a_hook_shortens_weighs_less_on_any_number_of_ranks():
    def run(*overrides, folder):
        parts = {"model": exact_net(), "train_data": exact_data(48), "folder": folder}
        hooks = [hook(on_batch_start=drop_class_0, on_forward=penalise)]
        return train(*overrides, **parts, hooks=hooks).base_model.state_dict()

    whole = run("DATA.TRAIN.BATCHSIZE_PER_REPLICA=16", folder="whole")
    half = "DATA.TRAIN.BATCHSIZE_PER_REPLICA=8"
    torch.testing.assert_close(run(half, "OPTIMIZER.accumulate_steps=2", folder="parts"), whole)
    for weights in on_ranks(2, lambda _: run(half, folder="ranks")):
        torch.testing.assert_close(weights, whole)
    for folder in ("whole", "ranks"):
        assert lines(f"{folder}/metrics.jsonl")[0]["samples"] == 32


@pytest.mark.parametrize("event", ["on_forward", "on_loss_and_meter"])
def test_a_term_that_is_nan_is_named_and_its_step_changes_nothing(event):
    def spoil(task):
        factor = math.nan if task.iteration == 3 else 0.0
        task.add_loss("mine", factor * task.last_batch.model_output.sum())

    def skip(task):
        if task.iteration == 3:
            task.report(hookreg.Incident("planned", "", action="skip"))

    task = train("HOOKS.NAN.ACTION=skip", hooks=[hook(**{event: spoil})])
    assert_identical(
        task.base_model, train(folder="twin", hooks=[hook(on_forward=skip)]).base_model
    )
    [incident] = incidents()
    assert incident["message"].startswith("the loss is nan, in loss.mine.")


def test_a_nan_that_a_hook_puts_in_the_batch_is_replayed():
    def spoil(task):
        task.last_batch.sample = task.last_batch.sample[0].log(), task.last_batch.sample[1]

    with pytest.raises(hookreg.TrainingAborted) as stop:
        train(hooks=[hook(on_batch_start=spoil)])
    again = hookreg.replay(f"run/{stop.value.incident.path}", model=make_net())
    assert again.kind == stop.value.incident.kind == "nonfinite_input"


def test_a_term_is_part_of_each_evaluation_of_a_closure():
    class Penalised(hookreg.Task):
        def compute_loss(self, output, batch):
            return super().compute_loss(output, batch) + 0.1 * output.square().mean()

    def run(**parts):
        net = exact_net()
        optimizer = torch.optim.LBFGS(net.parameters(), max_iter=3)
        train(model=net, optimizer=optimizer, train_data=exact_data(8), **parts)
        return net.state_dict()

    own = run(task_class=Penalised, folder="own")
    torch.testing.assert_close(run(hooks=[hook(on_forward=penalise)]), own)


def test_attach_refuses_add_loss_and_on_batch_start():
    inputs, labels = exact_data(8).tensors
    net = exact_net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with (
        pytest.raises(hookreg.ConfigError, match="size would not train the model"),
        hookreg.attach(net, optimizer, hooks=[hook(on_forward=penalise)]) as run,
    ):
        run.step(F.cross_entropy(net(inputs), labels))
    assert_identical(net, exact_net())
    with pytest.raises(hookreg.ConfigError, match="needs on_batch_start, which attach cannot"):
        hookreg.attach(net, optimizer, hooks=[hook(on_batch_start=mix)])


@pytest.mark.parametrize(
    ("event", "term", "message"),
    [
        ("on_backward", torch.ones(()), "add_loss is for a hook's on_forward"),
        ("on_forward", torch.ones(4), r"one number, but mine has the shape \[4\]"),
        ("on_forward", 0.5, "one number, but mine has 0.5"),
    ],
)
def test_misuse(event, term, message):
    with pytest.raises(hookreg.ConfigError, match=message):
        train(hooks=[hook(**{event: lambda task: task.add_loss("mine", term)})])
