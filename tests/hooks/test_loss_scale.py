import math

import pytest
import torch
from faults import faulty_net, incident_of, incidents, marked_data
from support import Augmented, assert_identical, hook, lines, make_data, make_net, train
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hookreg

FP16 = "AMP=fp16"


def overflow_at(*iterations, always=False):
    def overflow(task):
        if always or task.iteration in iterations:
            task.base_model[0].weight.grad[0, 0] = math.inf

    return hook("overflow", stage=hookreg.Stage.PREPARE, on_backward=overflow)


def scales(*overrides, hooks=(), **parts):
    used = []
    watch = hook(on_forward=lambda task: used.append(task.loss_scale))
    train(FP16, *overrides, hooks=[watch, *hooks], **parts)
    return used


def test_the_scale_backs_off_and_grows_between_its_limits():
    rule = "AMP.loss_scale={init_scale:8,growth_interval:2,min_scale:3,max_scale:20}"
    assert scales(rule, hooks=[overflow_at(0, 1, 2)]) == [8, 4, 3, 3, 3, 6, 6, 12, 12, 20, 20, 20]
    logged = [line["loss_scale"] for line in lines("run/steps.jsonl") if "loss_scale" in line]
    assert logged == [4, 3, 3, 6, 12, 20]
    assert lines("run/metrics.jsonl")[-1]["overflows"] == 3
    assert incidents() == []


def test_it_matches_torchs_scaler():
    def parts():
        net = make_net()
        del net[1]  # torch's scaler lets a skipped step move BatchNorm's statistics
        return net, torch.optim.Adam(net.parameters()), DataLoader(make_data(), 4)

    plain, optimizer, loader = parts()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=2)
    for _ in range(2):
        for inputs, targets in loader:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.cross_entropy(plain(inputs), targets)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    net, optimizer, loader = parts()
    rule = f"AMP.loss_scale={{init_scale:{2**20},growth_interval:2}}"
    task = train(FP16, rule, model=net, optimizer=optimizer, train_data=loader)
    assert 0 < task.updates < 12 and task.loss_scale == scaler.get_scale()
    assert_identical(net, plain)


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_moves_neither_the_optimizer_nor_the_schedule(fused):
    net = make_net()
    optimizer = torch.optim.AdamW(net.parameters(), fused=fused)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    parts = {"model": net, "optimizer": optimizer, "scheduler": scheduler}
    overrides = FP16, "AMP.loss_scale=128", "OPTIMIZER.max_iterations=10"
    task = train(*overrides, hooks=[overflow_at(0, 1, 6)], **parts)
    steps = optimizer.state[net[0].weight]["step"]
    assert task.updates == scheduler.last_epoch == steps == net[1].num_batches_tracked == 7


def test_a_scale_that_starts_much_too_high_is_no_fault():
    overrides = "+AMP.loss_scale.init_scale=1e12", "HOOKS.NAN.MAX_SKIPS=2"
    task = train(FP16, *overrides, "OPTIMIZER.max_iterations=60")
    assert 20 < task.updates < 45 and incidents() == []
    assert all(parameter.isfinite().all() for parameter in task.model.parameters())


@pytest.mark.parametrize(("setting", "history"), [("dynamic", 24), (512, 8)])
def test_overflow_that_persists_is_a_collapse(setting, history):
    overrides = FP16, f"AMP.loss_scale={setting}", "OPTIMIZER.max_iterations=200"
    incident = incident_of(*overrides, hooks=[overflow_at(always=True)])
    assert (incident.kind, incident.parameters) == ("loss_scale_collapse", ["0.weight"])
    assert len(incident.details["scales"]) == history == incident.iteration + 1
    assert incident.details["scales"][0] == (65536 if setting == "dynamic" else 512)


def test_a_nan_from_the_forward_pass_is_explained_and_leaves_the_scale_alone():
    parts = {"model": faulty_net("nan"), "train_data": marked_data(3)}
    assert set(scales("+AMP.loss_scale.init_scale=64", "HOOKS.NAN.ACTION=skip", **parts)) == {64}
    assert [(line["module"], line["samples"]) for line in incidents()] == [("2.1", [3])] * 2


@pytest.mark.parametrize("fused", [False, True])
def test_hooks_and_clipping_see_unscaled_gradients(fused):
    net, seen = nn.Linear(2, 1, bias=False), []

    def reader(name, stage):
        return hook(name, stage=stage, on_backward=lambda _: seen.append(net.weight.grad.tolist()))

    train(
        FP16,
        "AMP.loss_scale=1024",
        "MODEL.GRAD_CLIP.USE_GRAD_CLIP=true",
        "LOG_FREQUENCY=1",
        "OPTIMIZER.max_iterations=1",
        model=net,
        loss=lambda output, _: output.mean(),
        optimizer=torch.optim.Adam(net.parameters(), fused=fused),
        train_data=TensorDataset(torch.tensor([[3.0, 4.0]]), torch.zeros(1)),
        hooks=[reader("early", hookreg.Stage.CHECK), reader("late", hookreg.Stage.REPORT)],
    )
    assert seen[0] == [[3, 4]] and seen[1][0] == pytest.approx([0.6, 0.8])
    assert lines("run/steps.jsonl")[0]["grad_norm"] == 5


def test_the_scale_resumes_from_any_step():
    def go(folder, stop=None):
        rule = "AMP.loss_scale={init_scale:1e6,growth_interval:2}"
        stopper = hook(on_step=lambda task: task.iteration == stop and task.stop("enough"))
        return train(FP16, rule, train_data=Augmented(), folder=folder, hooks=[stopper])

    for stop in range(1, 13):
        go("run", stop)
    resumed, whole = go("run"), go("whole")
    assert 0 < whole.updates < 12
    assert_identical(resumed.model, whole.model)
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")
    assert set(scales("AMP.loss_scale=32", "OPTIMIZER.num_epochs=3")) == {32}


def test_a_scale_without_fp16_gets_a_notice(capsys):
    assert train("AMP.loss_scale=128").loss_scale is None
    assert "AMP.loss_scale: no effect" in capsys.readouterr().err


def test_overflow_that_keeps_coming_back_at_the_floor_is_a_warning():
    overrides = FP16, "AMP.loss_scale=64", "OPTIMIZER.max_iterations=40"
    assert train(*overrides, hooks=[overflow_at(*range(0, 40, 3))]).updates == 26
    assert [(x["kind"], x["action"], x["iteration"]) for x in incidents()] == [
        ("loss_scale_collapse", "warn", 21)
    ]
