import copy
import itertools
import warnings
from pathlib import Path

import pytest
import torch
from support import (
    Augmented,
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
    recorder,
    saved_iterations,
    train,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import hookreg
from hookreg import ConfigError, Incident


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("watching", [[], ["TEST_EVERY_NUM_ITERS=2", "LOG_FREQUENCY=1"]])
def test_it_ends_bit_identical_with_a_plain_loop(workers, watching):
    def parts():
        net = make_net()
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        return net, optimizer, scheduler, DataLoader(Augmented(22), 4, True, num_workers=workers)

    plain, optimizer, scheduler, loader = parts()
    for _ in range(2):
        for inputs, targets in loader:
            optimizer.zero_grad()
            F.cross_entropy(plain(inputs), targets).backward()
            optimizer.step()
            scheduler.step()

    net, optimizer, scheduler, loader = parts()
    train(
        *watching,
        model=net,
        optimizer=optimizer,
        scheduler=scheduler,
        train_data=loader,
        test_data=DataLoader(Augmented(), 8, shuffle=True),
    )
    assert_identical(net, plain)


def test_events_and_counters():
    events = []
    train(
        "OPTIMIZER.num_epochs=1",
        "OPTIMIZER.accumulate_steps=2",
        train_data=make_data(12),
        test_data=make_data(4),
        hooks=[recorder(events, lambda task: (task.iteration, task.updates, task.batches))],
    )

    def batch(*counters):
        return [("on_forward", counters), ("on_loss_and_meter", counters)]

    assert events == [
        ("on_start", (0, 0, 0)),
        ("on_phase_start", (0, 0, 0)),
        *batch(0, 0, 0),
        ("on_step", (0, 0, 1)),
        *batch(0, 0, 1),
        ("on_backward", (0, 0, 1)),
        ("on_update", (0, 0, 1)),
        ("on_step", (1, 1, 2)),
        *batch(1, 1, 2),
        ("on_backward", (1, 1, 2)),
        ("on_update", (1, 1, 2)),
        ("on_step", (2, 2, 3)),
        ("on_phase_end", (2, 2, 3)),
        ("on_phase_start", (2, 2, 0)),
        *batch(2, 2, 0),
        ("on_step", (2, 2, 1)),
        ("on_phase_end", (2, 2, 1)),
        ("on_end", (2, 2, 1)),
    ]


def phases():
    return [(line["phase"], line["iteration"]) for line in lines("run/metrics.jsonl")]


@pytest.mark.parametrize(
    ("overrides", "train_ends", "tests"),
    [
        ("OPTIMIZER.num_epochs=5 TEST_EVERY_NUM_EPOCH=3", [6, 12, 18, 24, 30], [6, 24, 30]),
        ("OPTIMIZER.max_iterations=15", [6, 12, 15], [6, 12, 15]),
        ("OPTIMIZER.max_iterations=12", [6, 12], [6, 12]),
        ("TEST_EVERY_NUM_ITERS=4", [4, 6, 8, 12], [4, 8, 12]),
        ("TEST_EVERY_NUM_ITERS=3", [3, 6, 9, 12], [3, 6, 9, 12]),
        ("TEST_MODEL=false", [6, 12], []),
        ("TEST_ONLY=true", [], [0]),
    ],
)
def test_the_plan_of_phases(overrides, train_ends, tests):
    train(*overrides.split(), test_data=make_data(8))
    expected = [("train", n) for n in train_ends] + [("test", n) for n in tests]
    assert phases() == sorted(expected, key=lambda phase: phase[1])


class Endless(IterableDataset):
    def __iter__(self):
        for index in itertools.count():
            yield torch.randn(4), index % 3


def test_endless_data_runs_by_steps():
    overrides = ["OPTIMIZER.max_iterations=7", "TEST_EVERY_NUM_ITERS=5"]
    task = train(*overrides, train_data=Endless(), test_data=make_data())
    assert phases() == [("train", 5), ("test", 5), ("train", 7), ("test", 7)]
    assert task.where == 1
    with pytest.raises(ConfigError, match=r"Set OPTIMIZER\.max_iterations"):
        train("OPTIMIZER/lr_schedule=cosine", train_data=Endless(), folder="other")


def test_an_iterator_that_runs_dry_is_an_error():
    with pytest.raises(ConfigError, match="gave no batch in pass 1"):
        train(train_data=iter(DataLoader(make_data(), 4)))


def test_every_setting_in_steps_counts_updates():
    train(
        "OPTIMIZER.num_epochs=1",
        "OPTIMIZER.accumulate_steps=4",
        "LOG_FREQUENCY=5",
        "TEST_EVERY_NUM_ITERS=5",
        "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=5",
        train_data=make_data(80),
        test_data=make_data(),
    )
    assert [(line["iteration"], line["batches"]) for line in lines("run/steps.jsonl")] == [(5, 20)]
    assert phases() == [("train", 5), ("test", 5)]
    assert saved_iterations() == [5]


def test_a_short_last_window_is_a_whole_update():
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    train(
        "OPTIMIZER.num_epochs=1",
        "OPTIMIZER.accumulate_steps=4",
        model=net,
        loss=lambda output, _: output.mean(),
        optimizer=torch.optim.SGD(net.parameters(), lr=1),
        train_data=DataLoader(TensorDataset(torch.ones(6, 1), torch.ones(6))),
    )
    assert net.weight.item() == -2.0


@pytest.mark.parametrize("counts", [(1, 9), (4, 0, 7)])
def test_unequal_batches_count_as_one_large_batch(counts):
    class TokenTask(hookreg.Task):
        def forward(self, batch):
            return self.model(batch["tokens"])

        def compute_loss(self, output, batch):
            loss = F.cross_entropy(output, batch["labels"])
            return {"loss": loss, "double": 2 * loss}

        def batch_weight(self, batch):
            return (batch["labels"] != -100).sum()

    torch.manual_seed(0)
    net = nn.Linear(4, 3).double()
    whole = copy.deepcopy(net)
    batches = [
        {
            "tokens": torch.randn(10, 4).double(),
            "labels": torch.where(torch.arange(10) < count, torch.randint(3, (10,)), -100),
        }
        for count in counts
    ]
    tokens, labels = (torch.cat([batch[key] for batch in batches]) for key in ("tokens", "labels"))
    loss = F.cross_entropy(whole(tokens), labels)
    loss.backward()
    task = train(
        "OPTIMIZER.num_epochs=1",
        f"OPTIMIZER.accumulate_steps={len(counts)}",
        model=net,
        meters={},
        task_class=TokenTask,
        train_data=DataLoader(batches, batch_size=None),
    )
    torch.testing.assert_close(net.weight.grad, whole.weight.grad, rtol=0, atol=1e-15)
    assert task.metrics["loss"] == pytest.approx(loss.item(), abs=1e-14)
    assert task.metrics["loss.double"] == pytest.approx(2 * loss.item(), abs=1e-14)


def test_metrics_are_those_of_the_whole_data():
    test_data = make_data(37, seed=1)
    task = make_task("DATA.TEST.BATCHSIZE_PER_REPLICA=10", test_data=test_data)
    metrics = hookreg.run(task)
    inputs, targets = test_data.tensors
    output = task.base_model.eval()(inputs)
    assert metrics == lines("run/metrics.jsonl")[-1]
    assert metrics["samples"] == 37
    assert metrics["top1"] == (output.argmax(1) == targets).sum().item() / 37
    assert metrics["loss"] == pytest.approx(F.cross_entropy(output, targets).item())


def test_defaults_do_not_leak_into_a_users_setup():
    net = make_net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.3)
    state = torch.get_rng_state()
    task = make_task(
        "OPTIMIZER/lr_schedule=cosine", model=net, loss=F.cross_entropy, optimizer=optimizer
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert "top1" not in hookreg.run(task)
    assert phases() == [("train", 6), ("train", 12)]
    assert optimizer.param_groups[0]["lr"] == 0.3


def test_the_seed_decides_all_that_hookreg_builds():
    def weights(seed, folder):
        overrides = [f"SEED_VALUE={seed}", "OPTIMIZER.max_iterations=3", f"CHECKPOINT.DIR={folder}"]
        hookreg.run(task := hookreg.build_task(hookreg.compose(overrides)))
        return task.base_model.head.weight

    assert torch.equal(weights(1, "a"), weights(1, "b"))
    assert not torch.equal(weights(1, "c"), weights(2, "d"))


def test_layers_that_the_user_put_in_eval_mode_stay_so():
    modes = set()
    watch = hook(
        on_forward=lambda t: modes.add((t.train, t.model[1].training, t.model[3].training))
    )
    net = make_net()
    net[1].eval()
    train(model=net, test_data=make_data(), hooks=[watch])
    assert modes == {(True, False, True), (False, False, False)}

    modes.clear()
    train(model=make_net().eval(), test_data=make_data(), hooks=[watch], folder="pretrained")
    assert modes == {(True, True, True), (False, False, False)}


def test_bf16_runs_the_forward_pass_in_bf16():
    kinds = set()
    watch = hook(on_forward=lambda task: kinds.add(task.last_batch.model_output.dtype))
    task = train("AMP=bf16", test_data=make_data(), hooks=[watch])
    assert kinds == {torch.bfloat16}
    assert task.base_model[0].weight.dtype == torch.float32


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # dynamo means to hide it
def test_a_compiled_model_trains_and_saves_plain_names():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    eager = train(folder="eager").base_model
    assert_identical(train("MODEL.COMPILE={backend:eager}").base_model, eager)
    assert load(checkpoints()[-1])["model"].keys() == eager.state_dict().keys()

    net = make_net()
    net[4] = torch.compile(net[4], backend=backend)
    train("OPTIMIZER.num_epochs=3", "MODEL.COMPILE=false", model=net)
    assert graphs
    assert_identical(
        load(checkpoints()[-1])["model"], train("OPTIMIZER.num_epochs=3", folder="eager").base_model
    )


def test_a_hook_can_replace_the_output():
    def replace(task):
        task.last_batch.model_output = task.last_batch.model_output * 0

    assert train(hooks=[hook(on_forward=replace)]).metrics["loss"] == pytest.approx(1.0986123)


def test_gradient_norms_are_measured_again_only_after_a_modifying_hook():
    seen = {}

    def reader(name, stage):
        return hook(
            name, stage=stage, on_backward=lambda task: seen.update({name: task.grad_norms})
        )

    task = train(
        "OPTIMIZER.max_iterations=1",
        hooks=[
            reader("first", hookreg.Stage.CHECK),
            reader("second", hookreg.Stage.CHECK),
            hook("double", on_backward=lambda task: task.model[0].weight.grad.mul_(2)),
            reader("last", hookreg.Stage.REPORT),
        ],
    )
    assert seen["first"] is seen["second"]
    assert seen["last"]["0.weight"] == 2 * seen["first"]["0.weight"]
    assert seen["last"]["4.bias"] == task.model[4].bias.grad.norm().item()


@pytest.mark.parametrize("event", ["on_start", "on_phase_start", "on_forward", "on_step", "on_end"])
@pytest.mark.parametrize("kind", [KeyError, StopIteration])
def test_a_hooks_exception_keeps_its_type_and_cannot_be_masked(event, kind):
    def fail(*_):
        raise kind("mine")

    told = []
    with pytest.raises(kind, match="mine") as caught:
        train(
            hooks=[
                hook("faulty", **{event: fail}),
                hook("a_masker", on_exception=lambda *_: 1 / 0),
                hook("witness", on_exception=lambda _, error: told.append(error)),
            ]
        )
    assert told == [caught.value]
    assert f"hook faulty, {event}, at iteration" in caught.value.__notes__[0]
    assert "mine" in Path("run/log.txt").read_text()


def test_a_crash_leaves_the_model_in_training_mode():
    task = make_task(test_data=make_data())
    with pytest.raises(Crash):
        hookreg.run(task, [crash_at(6)])
    assert not task.train and task.model.training


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"train_data": TensorDataset(*make_data().tensors, torch.ones(24))}, "gave 3 items"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"gave the shape \[4\]"),
        ({"loss": lambda *_: {"total": 1}}, "none is 'loss'"),
        (
            {
                "model": nn.Linear(4, 1),
                "train_data": TensorDataset(torch.rand(8, 4), torch.rand(8, 1)),
            },
            "2 or more classes",
        ),
        ({"train_data": make_data().tensors}, "Pass TensorDataset"),
        ({"loss": nn.MSELoss}, "Pass an instance"),
        ({"train_data": make_data(0)}, "empty"),
        ({"meters": {"acc": F.mse_loss}}, "needs update"),
    ],
)
def test_parts_of_the_wrong_shape_are_named(parts, message):
    with pytest.raises(ConfigError, match=message):
        train(**parts)


def reporter(action, event, iteration=3):
    def report(task):
        if task.iteration == iteration and task.train:
            task.report(Incident("mine", "it <broke>\x1b[2J", action=action, module="0"))

    return hook("reporter", **{event: report})


def test_a_python_warning_as_a_run_resumes_reaches_the_log():
    train()
    warner = hook(on_start=lambda task: warnings.warn("100% resumed", stacklevel=1))
    with pytest.warns(UserWarning, match="100% resumed"):
        assert train("OPTIMIZER.num_epochs=3", hooks=[warner]).iteration == 18
    assert "UserWarning: 100% resumed" in Path("run/log.txt").read_text()


def test_a_warning_is_recorded_and_changes_nothing(capsys):
    heard = []
    listener = hook(on_incident=lambda _, incident: heard.append(incident.iteration))
    task = train(hooks=[reporter("warn", "on_forward"), listener])
    assert_identical(task.model, train(folder="clean").model)
    assert heard == [3]
    assert lines("run/incidents.jsonl") == [
        {
            "kind": "mine",
            "message": "it <broke>\x1b[2J",
            "action": "warn",
            "iteration": 3,
            "phase": "train",
            "train_phase_idx": 0,
            "rank": 0,
            "module": "0",
        }
    ]
    assert "\x1b" not in capsys.readouterr().err + Path("run/log.txt").read_text()


@pytest.mark.parametrize("event", ["on_forward", "on_loss_and_meter", "on_backward"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_skipped_step_changes_nothing(event, accumulate):
    states = {}

    def keep(task):
        if not task.accumulating:
            parts = task.model, task.optimizer, task.scheduler, task.meters["top1"]
            states[task.iteration] = copy.deepcopy([part.state_dict() for part in parts])

    net = make_net()
    optimizer = torch.optim.Adam(net.parameters())
    task = train(
        "OPTIMIZER.num_epochs=1",
        f"OPTIMIZER.accumulate_steps={accumulate}",
        model=net,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1),
        hooks=[reporter("skip", event, iteration=1), hook(on_step=keep)],
    )
    assert_identical(states[2], states[1])
    assert (task.iteration, task.updates) == (6 // accumulate, 6 // accumulate - 1)
    assert task.metrics["samples"] == 24 - 4 * accumulate


def test_a_skip_that_comes_too_late_says_so():
    assert train(hooks=[reporter("skip", "on_step")]).updates == 12
    [incident] = lines("run/incidents.jsonl")
    assert incident["action"] == "warn" and "Nothing was skipped" in incident["message"]


@pytest.mark.parametrize("event", ["on_forward", "on_backward"])
def test_a_stop_saves_the_state_before_the_step(event):
    with pytest.raises(hookreg.TrainingAborted) as caught:
        train(hooks=[reporter("stop", event)], train_data=Augmented())
    assert (caught.value.incident.kind, caught.value.incident.iteration) == ("mine", 3)
    assert saved_iterations() == [3]
    assert_identical(
        train(train_data=Augmented()).model, train(train_data=Augmented(), folder="clean").model
    )
    assert lines("run/metrics.jsonl") == lines("clean/metrics.jsonl")


def test_a_stop_after_the_update_saves_nothing_more():
    with pytest.raises(hookreg.TrainingAborted):
        train("CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=1", hooks=[reporter("stop", "on_step")])
    assert saved_iterations() == [1, 2]


def test_a_plateau_scheduler_that_would_maximise_the_loss_is_refused():
    optimizer = torch.optim.SGD((model := make_net()).parameters())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max")
    with pytest.raises(hookreg.ConfigError, match="Give it mode='min'"):
        train(model=model, optimizer=optimizer, scheduler=scheduler)


def test_a_subclasss_default_does_not_hide_a_counter():
    class Declaring(hookreg.Task):
        iteration: int = 0

    assert train(task_class=Declaring).iteration == 12


def test_the_logged_rate_is_the_one_that_the_update_used():
    def set_rate(task):
        task.optimizer.param_groups[0]["lr"] = 10.0 ** (task.iteration - 5)

    train("OPTIMIZER.max_iterations=3", "LOG_FREQUENCY=1", hooks=[hook(on_backward=set_rate)])
    assert [line["lr"] for line in lines("run/steps.jsonl")] == [1e-5, 1e-4, 1e-3]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.LBFGS])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_penalty_that_a_hook_adds_trains_as_one_in_the_loss(optimizer, in_place):
    def fit(folder, in_loss):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3)

        def loss(output, target):
            penalty = model.weight.square().sum() if in_loss else 0
            return torch.nn.functional.cross_entropy(output, target) + penalty

        def add(task):
            batch, penalty = task.last_batch, model.weight.square().sum()
            if in_place:
                batch.loss_with_graph += penalty
            else:
                batch.loss_with_graph = batch.loss_with_graph + penalty

        parts = {"model": model, "loss": loss, "optimizer": optimizer(model.parameters(), lr=0.1)}
        hooks = [] if in_loss else [hook(on_loss_and_meter=add)]
        task = train("OPTIMIZER.max_iterations=2", folder=folder, hooks=hooks, **parts)
        return model.weight, task.metrics["loss"]

    torch.testing.assert_close(fit("hook", in_loss=False), fit("loss", in_loss=True))
