"""An exception keeps its type and traceback, and gains a note that says where and why."""

import dataclasses
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from faults import MARK, incidents, marked_data
from hosts import HOSTS, fit, lightnings_own_warnings
from PIL import Image
from ranks import Ended, run_ranks, statuses
from support import (
    Crash,
    assert_identical,
    checkpoints,
    crash_at,
    hook,
    lines,
    load,
    make_data,
    make_net,
    make_task,
    saved_iterations,
    train,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

import hookreg
from hookreg.explain.crash import scene

BAD = 9  # hookreg's own shuffle reaches it after the first step


def note_of(incident):
    """The message without its second line, the error's own, which the traceback has."""
    first, _, *rest = incident["message"].split("\n")
    return "\n".join([first, *rest])


def crash(*overrides, kind=Exception, **parts):
    """The one incident, whose message is also the error's note."""
    with pytest.raises(kind) as raised:
        train(*overrides, **parts)
    [incident] = incidents()
    assert incident["kind"] == "exception" and raised.value.__notes__ == [note_of(incident)]
    return incident


def mislabelled(label=7, size=24):
    inputs, targets = make_data(size).tensors
    targets[BAD] = label
    return TensorDataset(inputs, targets)


class Net(nn.Module):
    def __init__(self, run, **layers):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.body, self.head = run, nn.Linear(4, 4), nn.Linear(4, 3)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


class Picky(nn.Module):
    def forward(self, x):
        if (x[:, 0] == MARK).any():
            raise KeyError("not this one")
        return x


class Reading(Dataset):
    def __init__(self, load, size=24):
        self.clean, self.load = make_data(size), load
        self.files = [f"train/{index}.jpg" for index in range(size)]

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        x, y = self.clean[index]
        return self.load(index, x), y


def unreadable(*bad):
    def load(index, x):
        if index in bad:
            raise OSError("the file is truncated")
        return x

    return Reading(load)


def test_any_exception_gets_its_module_inputs_sample_and_line():
    model = nn.Sequential(Picky(), make_net())
    incident = crash(kind=KeyError, model=model, train_data=marked_data(BAD))
    headline, error, module, line, sample, state, saved, replay = incident["message"].split("\n  ")
    step = incident["iteration"]
    assert headline.startswith(
        f"Crashed at iteration {step} (train phase 0, rank 0) in the forward"
    )
    assert error == "KeyError: 'not this one'"
    assert module == "In 0 (Picky), which was given float32 [4, 4]."
    assert line.startswith(f"At {__file__}:") and line.endswith('raise KeyError("not this one")')
    assert (sample, state) == (f"Sample {BAD} fails alone.", "No weight was changed.")
    assert saved == f"Saved: {checkpoints()[-1].absolute()}" and saved_iterations() == [step]
    assert replay.startswith("Replay: hookreg.replay(")
    assert (incident["module"], incident["samples"]) == ("0", [BAD])

    again = hookreg.replay(Path("run", incident["path"]), model=nn.Sequential(Picky(), make_net()))
    assert (again.kind, again.module, again.samples) == ("exception", "0", [BAD])
    mended = nn.Sequential(nn.Identity(), make_net())
    assert hookreg.replay(Path("run", incident["path"]), model=mended) is None


def test_the_run_resumes_from_the_crash_as_if_the_data_had_been_right():
    crash(train_data=mislabelled())
    assert saved_iterations()[-1] > 0
    assert_identical(train().model, train(folder="whole").model)
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")


@pytest.mark.parametrize(
    ("overrides", "wrap"),
    [
        ([], None),
        (["OPTIMIZER.accumulate_steps=3"], None),
        ([], lambda data: DataLoader(data, 4, shuffle=True)),
        (["MODEL.COMPILE={backend:eager}"], None),
    ],
    ids=["dataset", "accumulating", "own loader", "compiled"],
)
def test_a_label_out_of_range(overrides, wrap):
    data = mislabelled() if wrap is None else wrap(mislabelled())
    incident = crash(*overrides, kind=IndexError, train_data=data)
    assert f"Sample {BAD} has the label 7, and the model predicts 3 classes." in incident["message"]
    assert incident["samples"] == [BAD] and "from 0 to 2" in incident["message"]


@pytest.mark.parametrize(("first", "hint"), [(0, "need more outputs?"), (1, "count from 1?")])
def test_a_label_just_past_the_classes(first, hint):
    labels = torch.tensor([first, 3] * 8)
    data = torch.utils.data.TensorDataset(torch.randn(16, 4), labels)
    assert hint in crash(kind=IndexError, train_data=data)["message"]


def test_a_crash_in_a_test_phase_names_the_test_sample():
    incident = crash(test_data=mislabelled())
    assert (incident["phase"], incident["samples"]) == ("test", [BAD])


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(10, 3), nn.Embedding(6, 3)

    def forward(self, x):
        positions = torch.arange(x["ids"].shape[1])
        return (self.tokens(x["ids"]) + self.positions(positions)).mean(1)


def sentences(length=6, token=1):
    ids, mask = torch.ones(4, length, dtype=torch.int64), torch.zeros(4, length)
    ids[2, 1], mask[:, :3], mask[1] = token, 1, 1
    batch = {"input": {"ids": ids, "attention_mask": mask}, "target": torch.zeros(4).long()}
    return DataLoader([batch], batch_size=None)


def test_a_token_past_the_vocabulary_and_a_sequence_past_its_positions_are_told_apart():
    token = crash(model=Language(), train_data=sentences(token=10))
    assert (token["module"], token["rows"]) == ("tokens", [2])
    assert "the index 10, which is outside the vocabulary" in token["message"]
    length = crash(model=Language(), train_data=sentences(length=8))
    assert (length["module"], length["rows"]) == ("positions", [1])
    assert "positions for 6 tokens. Row 1 of the batch is 8 long" in length["message"]
    assert "vocabulary" not in length["message"]


def residual(net, x):
    hidden = net.body(x).sigmoid()
    hidden *= 2
    return net.head(hidden)


def carrying(net, x):
    net.carry = hidden = (net.body(x) + net.carry).tanh()
    return net.head(hidden)


class Breaks(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 1

    @staticmethod
    def backward(_, gradient):
        raise ValueError("no way back")


def wide_net():
    return nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.ReLU(), nn.Linear(6, 3)))


CAUSES = {
    "shape": (lambda: {"model": wide_net()}, "1.1", "in_features=6, and its input has 8"),
    "compiled": (
        lambda: {"model": torch.compile(wide_net(), backend="aot_eager")},
        "1.1",
        "in_features=6, and its input has 8",
    ),
    "dtype": (
        lambda: {"model": make_net().double()},
        "0",
        "input is torch.float32, and its weight",
    ),
    "device": (
        lambda: {
            "model": Net(lambda n, x: n.head(x * n.scale), scale=torch.ones(4, device="meta"))
        },
        "",
        "these are not: scale (meta)",
    ),
    "in place": (lambda: {"model": Net(residual)}, "", "hidden *= 2\n  There mul_ writes in place"),
    "freed": (lambda: {"model": Net(carrying, carry=0)}, None, "model.carry still holds the graph"),
    "detached": (
        lambda: {"model": Net(lambda n, x: n.head(n.body(x)).detach())},
        "",
        "because detach cuts it off",
    ),
    "through python": (
        lambda: {"loss": lambda x, y: torch.tensor(F.cross_entropy(x, y).item())},
        None,
        "because item cuts it off",
    ),
    "frozen": (
        lambda: {"model": make_net().requires_grad_(False)},
        None,
        "every parameter is frozen",
    ),
    "last batch": (lambda: {"train_data": make_data(25)}, "1", "last batch of one sample"),
    "fixed size": (
        lambda: {"model": Net(lambda n, x: n.head(x.view(4, 4))), "train_data": make_data(26)},
        "",
        "Look for a fixed batch size",
    ),
    "any node": (
        lambda: {"model": nn.Sequential(Net(lambda n, x: n.head(Breaks.apply(n.body(x)))))},
        "0",
        "It arose in BreaksBackward",
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_common_kinds_get_their_cause_and_blame_no_sample(cause):
    parts, module, text = CAUSES[cause]
    incident = crash("OPTIMIZER.detect_anomalous_params=false", **parts())
    assert text in incident["message"] and incident.get("module") == module
    assert "samples" not in incident


def test_a_freed_graph_replays():
    incident = crash(model=Net(carrying, carry=0))
    again = hookreg.replay(Path("run", incident["path"]), model=Net(carrying, carry=0))
    assert "model.carry still holds" in again.message


def test_running_out_of_memory_is_never_run_again():
    def run(net, x):
        calls.append(len(x[0]))
        return net.head(x.new_empty(2**48 if x.shape[1] > 4 else 1).sum() * 0 + x[:, :4])

    calls, data = [], Reading(lambda index, x: x.repeat(5) if index == BAD else x)
    overrides = "DATA.TRAIN.BATCHSIZE_PER_REPLICA=1", "HOOKS.CHECK_NAN=false"
    overrides += "OPTIMIZER.detect_anomalous_params=false", "DDP.find_unused_parameters=true"
    incident = crash(*overrides, model=Net(run), train_data=data)
    assert (
        "[1, 20]" in incident["message"] and "before it was float32 [1, 4]" in incident["message"]
    )
    assert incident["samples"] == [BAD] and calls.count(20) == 1 and "path" not in incident


def test_after_a_devices_assert_only_the_hosts_batch_is_read_and_nothing_is_saved():
    def loss(output, target):
        if target.max() > 2:  # as CUDA reports it
            raise RuntimeError("CUDA error: device-side assert triggered")
        return F.cross_entropy(output, target)

    incident = crash(loss=loss, train_data=mislabelled())
    assert f"Sample {BAD} has the label 7" in incident["message"] and not checkpoints()


def test_an_error_inside_the_optimizer_saves_nothing_and_names_the_last_good_checkpoint():
    def fail(*_):
        if next(steps) == 8:
            raise Crash("half done")

    steps, optimizer = iter(range(99)), torch.optim.SGD((model := make_net()).parameters(), 0.1)
    optimizer.register_step_post_hook(fail)
    message = crash(model=model, optimizer=optimizer)["message"]
    assert "in the optimizer's step" in message and "No weight was changed" not in message
    assert saved_iterations() == [6] and message.endswith(
        f"checkpoint: {checkpoints()[0].absolute()}"
    )


def test_a_hooks_error_keeps_its_own_note_and_is_no_incident():
    with pytest.raises(Crash) as raised:
        train(hooks=[crash_at(3)])
    assert len(raised.value.__notes__) == 1 and incidents() == [] and not checkpoints()


def test_explaining_is_bounded_and_the_error_is_kept(monkeypatch):
    def run(net, x):
        if next(calls) == 2:
            raise Crash("once")
        time.sleep(600 * (len(seen) >= 2))
        seen.append(x)
        return net.head(net.body(x))

    calls, seen = iter(range(99)), []
    monkeypatch.setattr(scene, "MAX_SECONDS", 0.2)
    assert "Crash: once" in crash(kind=Crash, model=Net(run))["message"]
    assert saved_iterations() == [2]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("own_loader", [False, True])
def test_an_unreadable_sample_is_named_with_its_file(workers, own_loader):
    data = unreadable(BAD)
    data = DataLoader(data, 4, shuffle=True, num_workers=workers) if own_loader else data
    overrides = [f"DATA.NUM_DATALOADER_WORKERS={workers}"] * (not own_loader)
    incident = crash(*overrides, kind=OSError, train_data=data)
    assert "\n  OSError: the file is truncated\n" in incident["message"]
    assert f"Sample {BAD} (train/{BAD}.jpg) cannot be read" in incident["message"]
    assert incident["samples"] == [BAD]


def test_a_sample_of_another_shape_is_named():
    incident = crash(train_data=Reading(lambda index, x: x[:3] if index == BAD else x))
    assert "sample[0] is float32 [3], and float32 [4] in the other 3" in incident["message"]
    assert incident["samples"] == [BAD]


# torch's SIGCHLD handler may raise while torch opens a file of its own, and so leave that open.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_killed_worker_is_named_with_its_sample():
    data = Reading(lambda index, x: os.kill(os.getpid(), signal.SIGKILL) if index == BAD else x)
    incident = crash("DATA.NUM_DATALOADER_WORKERS=1", train_data=data)
    assert incident["samples"] == [BAD] and "memory" in incident["message"]
    assert train(folder="next").iteration == 12


def test_a_corrupt_file_in_an_image_folder_is_named_and_can_be_left_out(command):
    for name in ("cat", "dog"):
        Path("data", name).mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (8, 8), (60 * number, 0, 0)).save(f"data/{name}/{number}.png")
    Path("data/dog/2.png").write_bytes(Path("data/dog/2.png").read_bytes()[:45])
    job = "train", "DATA=image_folder", "DATA.ROOT=data", "CHECKPOINT.DIR=run"
    status, _, err = command(*job)
    assert status == 2 and "Sample 6 (data/dog/2.png) cannot be read" in err
    assert command("report", "run").status == 0
    assert "Sample 6 (data/dog/2.png) cannot be read" in Path("run/report.html").read_text()
    assert command(*job, "DATA.MAX_BAD_SAMPLES=1").status == 0
    assert {line["samples"] for line in lines("run/metrics.jsonl")} == {7}


@pytest.mark.parametrize("size", [1, 4])
def test_bad_samples_are_left_out_once_each_and_the_run_resumes_exactly(size):
    def run(*hooks, workers=0, folder):
        overrides = "DATA.MAX_BAD_SAMPLES=2", f"DATA.TRAIN.BATCHSIZE_PER_REPLICA={size}"
        overrides += (
            "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=1",
            f"DATA.NUM_DATALOADER_WORKERS={workers}",
        )
        parts = {"model": Net(lambda n, x: n.head(n.body(x))), "train_data": unreadable(3, BAD)}
        return train(*overrides, hooks=hooks, folder=folder, **parts).model

    with pytest.raises(Crash):
        run(crash_at(24 // size + 1), folder="run")
    assert_identical(run(workers=1, folder="run"), run(folder="whole"))
    assert incidents() == incidents("whole")
    assert sorted(x["samples"] for x in incidents()) == [[3], [BAD]]
    assert [line["samples"] for line in lines("run/metrics.jsonl")] == [22, 22]


def test_one_bad_sample_too_many_raises_its_error():
    with pytest.raises(OSError, match="truncated") as raised:
        train("DATA.MAX_BAD_SAMPLES=1", train_data=unreadable(3, BAD))
    assert "more than DATA.MAX_BAD_SAMPLES=1" in raised.value.__notes__[0]
    assert [x["kind"] for x in incidents()] == ["unreadable_sample", "exception"]


def test_a_bad_sample_counts_once_on_several_ranks():
    def job(_):
        overrides = "DATA.MAX_BAD_SAMPLES=1", "OPTIMIZER.num_epochs=6"
        return train(*overrides, train_data=unreadable(BAD)).metrics["samples"]

    assert run_ranks(2, job) == [23, 23] and len(incidents()) == 1


class BreaksOnMark(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, x):
        context.is_marked = bool((x[:, 0] == MARK).any())
        return hidden * 1

    @staticmethod
    def backward(context, gradient):
        if context.is_marked:
            raise ValueError("no way back")
        return gradient, None


ON_ONE_RANK = {
    "loader": lambda broken: {"train_data": unreadable(*[BAD] * broken)},
    "loss": lambda broken: {"train_data": mislabelled(7 if broken else 0)},
    "backward": lambda broken: {
        "train_data": marked_data(BAD),
        "model": Net(lambda n, x: n.head(BreaksOnMark.apply(n.body(x), x * broken))),
    },
}


@pytest.mark.parametrize("stage", ON_ONE_RANK)
def test_when_one_rank_crashes_all_save_and_the_job_resumes_exactly(stage):
    def job(broken, folder):
        torch.manual_seed(0)
        overrides = "DATA.TRAIN.BATCHSIZE_PER_REPLICA=2", "SEED_VALUE=1"
        return train(*overrides, folder=folder, **ON_ONE_RANK[stage](broken)).model.state_dict()

    ended = run_ranks(2, lambda _: job(True, "run"))
    [incident] = incidents()
    assert (
        statuses(ended) == [1, 1]
        and f"On rank {incident['rank']}" in ended[1 - incident["rank"]].error
    )
    assert "Saved: " in ended[incident["rank"]].error and len(load(checkpoints()[-1])["ranks"]) == 2
    assert saved_iterations() == [incident["iteration"]]
    for resumed, whole in run_ranks(2, lambda _: (job(False, "run"), job(False, "whole"))):
        assert_identical(resumed, whole)


def test_a_crash_on_all_ranks_is_one_incident_and_each_shows_its_own_error():
    ended = run_ranks(2, lambda _: train(model=wide_net()))
    assert all(isinstance(x, Ended) and "in_features=6" in x.error for x in ended)
    assert [(x["rank"], x["module"]) for x in incidents()] == [(0, "1.1")]


@lightnings_own_warnings
@pytest.mark.parametrize("host", HOSTS)
class TestUnderEveryHost:
    def explained(self, host, model, data):
        with pytest.raises((KeyError, IndexError, RuntimeError)) as raised:
            fit(host, model, list(DataLoader(data, 4)))
        [incident] = incidents()
        assert raised.value.__notes__ == [note_of(incident)]
        return incident

    def test_the_model(self, host):
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
        model = Net(lambda n, x: n.rest(x) + n.picky(x)[:, :3], rest=model, picky=Picky())
        del model.body, model.head
        incident = self.explained(host, model, marked_data(BAD))
        assert incident["module"].endswith("picky") and incident["rows"] == [1]
        assert saved_iterations() == [2] and model.rest[0].num_batches_tracked == 2

    def test_the_loss(self, host):
        incident = self.explained(host, make_net(), mislabelled())
        assert "Row 1 of the batch has the label 7" in incident["message"]

    def test_the_backward_pass(self, host):
        assert "hidden *= 2" in self.explained(host, Net(residual), make_data())["message"]


def test_a_samplers_repeats_stay_beside_an_unreadable_sample():
    read = []
    task = make_task("DATA.MAX_BAD_SAMPLES=1", "OPTIMIZER.num_epochs=1", train_data=unreadable(3))
    batching = task.run_state.splits.batching
    batching["train"] = dataclasses.replace(batching["train"], sampler=[1, 1, 3, 2])
    hookreg.run(task, [hook(on_step=lambda task: read.extend(task.last_batch.indices))])
    assert read == [1, 1, 2]


def test_one_float64_sample_is_named():
    incident = crash(train_data=Reading(lambda index, x: x.double() if index == BAD else x))
    assert incident["samples"] == [BAD] and "is torch.float64, unlike" in incident["message"]
