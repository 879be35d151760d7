"""The loop on a device that is not the CPU. tests/test_stand_in.py runs these."""

import gc
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from backend import NAME, Stream
from faults import faulty_net, incident_of, incidents, marked_data
from methods import METHODS, method_task
from support import (
    ROOT,
    Augmented,
    assert_identical,
    composed,
    hook,
    lines,
    load,
    make_data,
    make_net,
    make_task,
    train,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import hookreg
from hookreg import ConfigError
from hookreg._internal.trees import named_tensors
from hookreg.checkpoint import background
from hookreg.checkpoint.portable import portable
from hookreg.runs.folder import summary

CPU, SKIP, NAN = "MACHINE.DEVICE=cpu", "HOOKS.NAN.ACTION=skip", float("nan")
PLAIN = "OPTIMIZER.fused=false"


def assert_as_on_cpu(task, twin):
    assert task.device.type == NAME and twin.device.type == "cpu"
    found = {name: x.cpu() for name, x in task.base_model.state_dict().items()}
    torch.testing.assert_close(found, dict(twin.base_model.state_dict()), atol=1e-5, rtol=1e-4)


def no_dropout():
    model = make_net()
    model[3].p = 0
    return model


def test_training_evaluation_and_a_skip_are_as_on_the_cpu():
    def run(*overrides, folder):
        data = {
            "train_data": marked_data(5, value=NAN),
            "val_data": Augmented(8),
            "test_data": make_data(7),
        }
        more = (
            SKIP,
            PLAIN,
            "HOOKS=[ema]",
            "CHECKPOINT.BEST_METRIC=top1_ema",
            "OPTIMIZER.accumulate_steps=2",
        )
        return train(*more, *overrides, folder=folder, model=no_dropout(), **data)

    task, twin = run(folder="run"), run(CPU, folder="cpu")
    assert_as_on_cpu(task, twin)
    assert task.metrics == pytest.approx(twin.metrics, abs=1e-5)
    assert [(x["kind"], x["samples"]) for x in incidents()] == [("nonfinite_input", [5])] * 2
    assert hookreg.replay(Path("run", incidents()[0]["path"]), model=make_net()).samples == [5]


def test_a_resume_is_exact_and_its_checkpoint_is_on_the_host(ranks):
    def run(folder, *hooks):
        return train(folder=folder, train_data=Augmented(96), hooks=hooks)

    whole = run("whole")
    run("run", hook(on_step=lambda task: task.iteration == 3 and task.stop()))
    assert_identical(run("run").base_model, whole.base_model)
    assert all(x.is_cpu for _, x in named_tensors(load(max(Path("run/checkpoints").iterdir()))))


@pytest.mark.parametrize("fault", ["overflow", "backward"])
def test_a_fault_is_named_by_its_module(fault, ranks):
    incident = incident_of(model=faulty_net(fault), train_data=marked_data(*range(96), size=96))
    assert incident.module == "2.1" and Path("run", incident.path, "step.pt").exists()


def test_a_skip_on_one_rank_of_many_changes_nothing(ranks):
    task = train(
        SKIP, "OPTIMIZER.max_iterations=3", train_data=marked_data(*range(96), value=NAN, size=96)
    )
    assert (task.iteration, task.updates, len(incidents())) == (3, 0, 3)
    assert_identical(task.base_model.cpu(), make_net())


def test_the_other_guards_and_the_detectors_speak():
    model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))
    model.register_parameter("spare", nn.Parameter(torch.ones(2)))
    train("+HOOKS.loss_spike=true", "HOOKS.NAN.CHECK_WEIGHTS=true", model=model)
    assert {x["kind"] for x in incidents()} == {"loss_wiring", "unused_parameters"}
    assert [x.kind for x in hookreg.check(make_task(model=model[:1]))] == []


def test_a_crash_names_its_sample():
    data = make_data()
    data.tensors[1][7] = 9
    with pytest.raises(IndexError):
        train(train_data=data)
    assert incidents()[0]["samples"] == [7]


def normal(output, target):
    return -torch.distributions.Normal(output, 1).log_prob(output * 0).mean()


def test_a_loss_that_raises_on_a_nan_is_skipped(ranks):
    data = marked_data(*range(40, 96), value=NAN, size=96)
    task = train(SKIP, "HOOKS.NAN.MAX_SKIPS=99", loss=normal, train_data=DataLoader(data, 8))
    assert (task.iteration, task.updates) == (24, 10)


def test_bce_is_never_given_a_nan_that_the_guard_has_seen():
    given = []

    def bce(output, target):
        given.append(output.isnan().any().item())
        return nn.functional.binary_cross_entropy(output.sigmoid(), torch.ones_like(output))

    task = train(SKIP, loss=bce, train_data=DataLoader(marked_data(17, value=NAN), 4))
    assert task.updates == 10 and not any(given)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(4, 4), faulty_net("backward")

    def forward(self, x):
        return checkpoint(self.rest, x + 0 * self.first(x), use_reentrant=True)


def test_reentrant_checkpointing_is_searched_on_one_thread():
    assert incident_of(model=Checkpointed(), train_data=marked_data(9)).module == "rest.2.1"


def test_the_second_run_takes_little_more_memory_than_a_step(device, ranks):
    def peak(value):
        model = nn.Sequential(nn.Linear(4, 64), *(nn.Tanh() for _ in range(30)), nn.Linear(64, 3))
        data = TensorDataset(torch.rand(8192, 4), torch.arange(8192) % 3)
        poison = hook(
            on_step=lambda task: data.tensors[0].fill_(value), stage=hookreg.Stage.PREPARE
        )
        device.peak = before = device.allocated
        overrides = SKIP, "OPTIMIZER.max_iterations=2"
        train(
            *overrides,
            model=model,
            train_data=DataLoader(data, 1024),
            hooks=[poison],
            folder=f"with-{value}",
        )
        return device.peak - before

    assert peak(NAN) < 1.25 * peak(0.5) and incidents("with-nan")[0]["kind"] == "nonfinite_input"


def test_a_second_run_that_is_out_of_memory_still_leaves_its_folder(device, ranks):
    class Greedy(nn.Linear):
        calls = 0

        def forward(self, x):
            Greedy.calls += 1
            x.new_empty(2**20 * (Greedy.calls > 1))
            return super().forward(x) / 0

    device.limit = device.allocated + 2**20
    incident = incident_of(model=Greedy(4, 3), train_data=make_data(96))
    assert "OutOfMemoryError" in incident.message and Path("run", incident.path, "step.pt").exists()


def waits_per_update(device, task, skipping=0):
    """The usual number, once the detectors look at few steps."""
    marks = []
    hookreg.run(task, [hook(on_update=lambda task: marks.append(device.waits))])
    counts = Counter(
        after - before
        for before, after in zip(marks[skipping:], marks[skipping + 1 :], strict=False)
    )
    assert incidents() == [] and counts.most_common(1)[0][1] > 0.7 * counts.total(), counts
    return counts.most_common(1)[0][0]


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["OPTIMIZER.accumulate_steps=4"],
        ["MODEL.GRAD_CLIP.USE_GRAD_CLIP=true", "HOOKS=[ema]"],
        ["OPTIMIZER=adamw", "LOG_FREQUENCY=1"],
        ["OPTIMIZER=scaled_adam", "OPTIMIZER.clipping_scale=null"],
    ],
)
def test_an_update_waits_for_the_device_once(device, ranks, overrides):
    echoes = "HOOKS.IGNORE_INCIDENTS=[repeated_samples]"  # the fake ranks' batches are this one's
    task = make_task("OPTIMIZER.max_iterations=32", echoes, *overrides, train_data=make_data(4096))
    before = device.pageable_copies
    assert waits_per_update(device, task, 8) == 1
    assert device.pageable_copies - before < 5


@pytest.mark.parametrize("method", METHODS)
def test_a_self_supervised_update_waits_once(device, ranks, method):
    task = method_task(method, "OPTIMIZER.max_iterations=20", "TEST_MODEL=false", samples=400)
    assert waits_per_update(device, task, 8) == 1


def test_attach_waits_once_and_skips(device):
    model, marks = no_dropout().to(NAME), []
    batches = [
        [x.to(NAME) for x in batch] for batch in DataLoader(marked_data(9, value=NAN, size=120), 4)
    ]
    with hookreg.attach(
        model, torch.optim.SGD(model.parameters(), 0.1), [SKIP, "CHECKPOINT.DIR=run"]
    ) as run:
        for inputs, labels in batches:
            run.step(nn.functional.cross_entropy(model(inputs), labels))
            marks.append(device.waits)
    assert run.task.updates == 29 and incidents()[0]["rows"] == [1]
    assert marks[-1] - marks[-9] == 8


def test_watch_waits_once_and_follows_the_devices_own_autograd_thread(device):
    model, marks = no_dropout().to(NAME), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(marked_data(9, value=NAN, size=120), 4)
    batches = [[x.to(NAME) for x in batch] for batch in loader]
    with hookreg.watch([SKIP, "CHECKPOINT.DIR=run"]):
        for inputs, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            marks.append(device.waits)
    assert [(x["kind"], x["rows"]) for x in incidents()] == [("nonfinite_input", [1])]
    assert marks[-1] - marks[-9] == 8 and lines("run/metrics.jsonl")[0]["loss"] < 2


@pytest.mark.parametrize("recipe", sorted(x.stem for x in ROOT.glob("conf/experiment/*.yaml")))
def test_each_recipe_trains(recipe):
    houses = f"DATA.ROOT={ROOT}/examples/tables/houses.csv", "DATA.TRAIN.DATASET.ignore=[id]"
    data = {
        "gpt": [f"DATA.ROOT={ROOT}/docs/tutorial.md", "MODEL.NET.layers=1"],
        "regression": [*houses, "DATA.TRAIN.DATASET.target=price"],
        "multilabel": [*houses, "DATA.TRAIN.DATASET.target=[garden,lift]"],
    }.get(recipe, ["DATA=digits", "DATA.TEST.DATA_LIMIT=32"])
    overrides = f"experiment={recipe}", *data, "OPTIMIZER.max_iterations=2", "CHECKPOINT.DIR=run"
    task = hookreg.build_task(
        composed(*overrides, "DATA.TRAIN.DATA_LIMIT=400", "DATA.TRAIN.BATCHSIZE_PER_REPLICA=16")
    )
    assert hookreg.run(task)["loss"] > 0 and task.updates == 2 and task.device.type == NAME


def test_the_next_batch_is_on_its_way_before_the_step_begins():
    Stream.log.clear()
    train(
        "OPTIMIZER.max_iterations=2", hooks=[hook(on_update=lambda task: Stream.log.append("step"))]
    )
    copy, use = ["copy waits for compute", "copied"], ["compute waits for its batch", "step"]
    assert Stream.log == [*copy, *copy, *use, *copy, *use]


def test_a_sample_that_is_read_ahead_fails_at_its_own_step():
    class Broken(Augmented):
        def __getitem__(self, index):
            assert index != 5
            return super().__getitem__(index)

    for overrides, folder in (([], "run"), ([CPU], "cpu")):
        with pytest.raises(AssertionError):
            train(*overrides, train_data=Broken(), folder=folder)
    assert [(x["iteration"], x["samples"]) for x in (*incidents(), *incidents("cpu"))] == [
        (incidents()[0]["iteration"], [5])
    ] * 2


def test_a_background_checkpoint_copies_once(monkeypatch):
    monkeypatch.setattr(background, "LARGE_BYTES", 0)
    state, written = portable({"far": torch.ones(3, device=NAME), "near": torch.ones(3)}, "It"), []
    (writer := background.BackgroundWriter()).write(written.append, state, in_background=True)
    writer.wait()
    assert (
        written[0]["far"] is state["far"]
        and written[0]["near"].data_ptr() != state["near"].data_ptr()
    )


def test_time_is_taken_from_the_devices_events_and_the_peak_from_its_allocator():
    model = make_net()
    model.register_forward_hook(lambda *_: time.sleep(0.05))
    train(model=model)
    said = {x["topic"]: x for x in reversed(summary.read(Path("run")))}
    assert max(said["Time"]["shares"].items(), key=lambda x: x[1])[0] == "forward"
    assert f"on {NAME}" in said["Memory"]["text"] and said["Memory"]["activations"] > 0


def test_the_chosen_device_is_current():
    task = train(f"MACHINE.DEVICE={NAME}:1")
    assert torch.accelerator.current_device_index() == task.device.index == 1


def test_a_model_on_device_0_moves_to_its_ranks_device(ranks, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    task = make_task(model=make_net().to(NAME))
    assert next(task.model.parameters()).device.index == task.device.index == (ranks > 1)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ConfigError, match="rank 2 needs a device of its own, and there are 2"):
        make_task()


@pytest.mark.parametrize("ranks", [4], indirect=True)
def test_the_default_group_is_used_at_once_and_for_all_that_is_on_the_device(ranks, monkeypatch):
    groups, all_reduce, world = [], torch.distributed.all_reduce, torch.distributed.group.WORLD

    def noting(tensor, op=torch.distributed.ReduceOp.SUM, group=None, **options):
        groups.extend([group or world] * (not tensor.is_cpu))
        return all_reduce(tensor, op, group, **options)

    monkeypatch.setattr(torch.distributed, "all_reduce", noting)
    task = make_task(train_data=make_data(96))
    assert groups == [world]
    hookreg.run(task)
    assert len(groups) > 12 and set(groups) == {world}


@pytest.mark.parametrize("ranks", [4], indirect=True)
def test_what_the_device_cannot_do_is_refused(ranks):
    with pytest.raises(ConfigError, match=f"{NAME} has no autocast"):
        make_task("AMP=bf16")
    with pytest.raises(ConfigError, match="cannot reduce the sparse gradients of 0"):
        train(model=nn.Sequential(nn.Embedding(3, 3, sparse=True)))


def test_predict_and_test_run_there(command):
    assert command("train", "OPTIMIZER.max_iterations=2", "CHECKPOINT.DIR=run").status == 0
    assert command("test", "run").status == command("predict", "run").status == 0
    own, again = lines("run/metrics.jsonl")[-2:]
    assert again["loss"] == own["loss"] and load("run/predictions.pt")["outputs"].is_cpu


class LanguageModel(nn.Module):
    """Its logits, and the cache that it returns, are each larger than the budget of 1 MB."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(2048, 16), nn.Linear(16, 2048)

    def forward(self, tokens, labels=None, cache=None):
        hidden = self.embedding(tokens).tanh()
        logits, new = self.head(hidden), hidden.detach().repeat(1, 1, 128)
        output = {"logits": logits, "cache": new if cache is None else torch.cat([cache, new], 1)}
        if labels is not None:
            output["loss"] = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return output

    @torch.no_grad()
    def generate(self, tokens):
        cache = None
        for _ in range(3):
            cache = self(tokens, cache=cache)["cache"]


@pytest.mark.parametrize("has_own_loss", [False, True])
@pytest.mark.parametrize("host", ["watch", "attach"])
def test_a_language_model_peaks_within_the_budget_and_waits_once(device, host, has_own_loss):
    batches = torch.randint(2048, (20, 4, 8, 33)).to(NAME)

    def loss_of(model, tokens):
        inputs, labels = tokens[:, :-1], tokens[:, 1:]
        if not has_own_loss:
            return model(inputs, labels=labels)["loss"]
        return nn.functional.cross_entropy(model(inputs)["logits"].flatten(0, 1), labels.flatten())

    def measure(host):
        torch.manual_seed(0)
        gc.collect()
        model, waits = LanguageModel().to(NAME), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        device.peak = before = device.allocated
        overrides = ["HOOKS.EVIDENCE_MB=1", "CHECKPOINT.DIR=run"]
        with ExitStack() as stack:
            if host == "watch":
                stack.enter_context(hookreg.watch(overrides))
            if host == "attach":
                overrides.append("OPTIMIZER.accumulate_steps=4")
                run = stack.enter_context(hookreg.attach(model, optimizer, overrides))
            for step, group in enumerate(batches):
                began = device.waits
                for tokens in group:
                    if host == "attach":
                        run.step(loss_of(model, tokens), weight=256)
                    else:
                        (loss_of(model, tokens) / 4).backward()
                if host != "attach":
                    optimizer.step()
                    optimizer.zero_grad()
                if step % 3 == 2:
                    model.eval().generate(group[0])
                    model.train()
                waits.append(device.waits - began)
        return device.peak - before, Counter(waits[8:]).most_common(1)[0][0]

    (plain_peak, plain_waits), (peak, waits) = measure(None), measure(host)
    assert plain_peak > 6 * 2**20 and incidents() == []
    assert peak <= plain_peak + 2**20
    assert waits == plain_waits + 1
