"""Parameter groups, lists of optimizers, and schedulers that count epochs or follow a metric."""

import pytest
import torch
from faults import incidents, marked_data
from support import assert_identical, hook, lines, make_data, make_net, make_task, train
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils.data import DataLoader

import hookreg
from hookreg import ConfigError

CUSTOM = "OPTIMIZER/lr_schedule=custom"


def stop_at(iteration):
    return hook("stop", on_step=lambda task: task.iteration == iteration and task.stop())


def scheduler(name, options):
    return CUSTOM, f"+OPTIMIZER.lr_schedule={{_target_:torch.optim.lr_scheduler.{name},{options}}}"


def rates(*overrides, hooks=(), **parts):
    seen = []
    train(*overrides, hooks=[hook(on_update=lambda t: seen.append(t.step_lr)), *hooks], **parts)
    return seen


def test_a_parameter_joins_the_first_group_that_matches_and_each_rate_is_logged():
    groups = "{head:{match:['4.*'],lr_factor:10},biases:{match:['*.bias'],weight_decay:0}}"
    task = train(f"+OPTIMIZER.param_groups={groups}", "OPTIMIZER/lr_schedule=linear")
    names = {parameter: name for name, parameter in task.model.named_parameters()}
    assert [
        ([names[p] for p in group["params"]], group["initial_lr"], group["weight_decay"])
        for group in task.optimizer.param_groups
    ] == [
        (["0.weight", "1.weight"], 0.01, 1e-4),
        (["4.weight", "4.bias"], 0.1, 1e-4),
        (["0.bias", "1.bias"], 0.01, 0),
    ]
    [line] = lines("run/steps.jsonl")
    assert (line["lr"], line["lr.head"], line["lr.biases"]) == pytest.approx(
        (0.0025, 0.025, 0.0025)
    )


def test_a_frozen_group_keeps_its_weights_and_statistics_through_tests_and_a_resume():
    frozen = "+OPTIMIZER.param_groups.stem={match:['0.*','1.*'],frozen:true}"
    whole = train(frozen, folder="whole", test_data=make_data(8, seed=1))
    assert_identical(whole.model[:2], make_net()[:2])
    assert not torch.equal(whole.model[4].weight, make_net()[4].weight)
    assert whole.model[0].weight.grad is None and incidents("whole") == whole.notices == []
    train(frozen, hooks=[stop_at(8)])
    assert_identical(train(frozen).model, whole.model)


def two_optimizers():
    model = make_net()
    optimizers = [SGD(model[:2].parameters(), 0.1, 0.9), AdamW(model[4].parameters(), 0.01)]
    schedulers = [lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
    return {"model": model, "optimizer": optimizers, "scheduler": schedulers}


def test_lists_of_optimizers_and_schedulers_match_a_plain_loop_and_resume():
    loader, plain = DataLoader(make_data(), 4), two_optimizers()
    for inputs, labels in (batch for _ in range(2) for batch in loader):
        plain["model"].zero_grad()
        nn.functional.cross_entropy(plain["model"](inputs), labels).backward()
        for part in (*plain["optimizer"], *plain["scheduler"]):
            part.step()
    train(hooks=[stop_at(4)], train_data=loader, **two_optimizers())
    task = make_task(train_data=loader, **two_optimizers())
    assert hookreg.check(task) == []
    hookreg.run(task)
    assert_identical(task.model, plain["model"])
    assert (
        isinstance(task.optimizer, torch.optim.Optimizer) and len(task.optimizer.param_groups) == 2
    )


def test_lists_of_optimizers_and_schedulers_skip_together():
    parts = two_optimizers()
    train("HOOKS.NAN.ACTION=skip", train_data=marked_data(3, value=float("nan")), **parts)
    assert [each.last_epoch for each in parts["scheduler"]] == [10, 10]
    assert {int(state["step"]) for state in parts["optimizer"][1].state.values()} == {10}


def test_optimizers_that_share_parameters_are_refused():
    model = make_net()
    with pytest.raises(ConfigError, match="stepped twice"):
        make_task(model=model, optimizer=[SGD(model.parameters(), 0.1) for _ in range(2)])


@pytest.mark.parametrize("tests", ["TEST_EVERY_NUM_EPOCH=1", "TEST_EVERY_NUM_ITERS=2"])
def test_a_scheduler_steps_by_epoch_also_across_a_resume(tests):
    by_epoch = *scheduler("StepLR", "step_size:1"), "OPTIMIZER.scheduler_unit=epochs", tests
    found = []
    for hooks in ([stop_at(6)], [stop_at(9)], []):
        found += rates(*by_epoch, "OPTIMIZER.num_epochs=3", hooks=hooks, test_data=make_data(4, 1))
    assert found == pytest.approx([1e-2] * 6 + [1e-3] * 6 + [1e-4] * 6)


def test_a_plateau_scheduler_follows_a_metric_of_the_validation_data():
    plateau = (
        scheduler("ReduceLROnPlateau", "mode:max,patience:0"),
        "OPTIMIZER.scheduler_metric=top1",
    )
    data = {"val_data": make_data(30, seed=1), "test_data": make_data(30, seed=2)}
    task = train(*plateau[0], plateau[1], "OPTIMIZER.num_epochs=5", **data)
    val = [line["top1"] for line in lines("run/metrics.jsonl") if line["split"] == "val"]
    assert task.scheduler.last_epoch == 5 and task.scheduler.best == max(val)


def by_layer(model, lr):
    scales = {model[0]: 0.25, model[1]: 0.5, model[4]: 1.0}
    return SGD([{"params": x.parameters(), "lr_scale": scale} for x, scale in scales.items()], lr)


@pytest.mark.parametrize(("schedule", "last"), [("constant", 1), ("linear", 1 / 12)])
def test_a_factory_gets_the_model_and_its_scales_are_kept(schedule, last):
    factory = "OPTIMIZER=custom", f"+OPTIMIZER={{_target_:{__name__}.by_layer,lr:0.1}}"
    task = train(*factory, "OPTIMIZER.pass_model=true", f"OPTIMIZER/lr_schedule={schedule}")
    found = [group["lr"] for group in task.optimizer.param_groups]
    assert found == pytest.approx([0.025 * last, 0.05 * last, 0.1 * last])
    assert task.step_lr == found[-1]


def test_wsd_warms_up_holds_and_decays():
    wsd = "OPTIMIZER/lr_schedule=wsd", "OPTIMIZER.lr_schedule.warmup_steps=2", "OPTIMIZER.lr=0.1"
    found = rates(*wsd, "OPTIMIZER.lr_schedule.decay_fraction=0.4", "OPTIMIZER.max_iterations=10")
    assert found == pytest.approx([0.05, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.075, 0.05, 0.025])


def test_a_schedule_that_is_too_short_is_named_before_the_first_step_and_once():
    short = *scheduler("CosineAnnealingLR", "T_max:10"), "OPTIMIZER.num_epochs=10"
    train(*short, hooks=[stop_at(3)])
    train(*short)
    [incident] = incidents()
    assert (incident["kind"], incident["train_phase_idx"]) == ("schedule_length", -1)
    assert "lasts 10 steps, and the run has 60" in incident["message"]
    assert "OPTIMIZER.scheduler_unit=epochs" in incident["message"]


@pytest.mark.parametrize(
    ("overrides", "notice"),
    [
        (scheduler("CosineAnnealingLR", "T_max:12"), ""),
        ((*scheduler("CosineAnnealingLR", "T_max:2"), "OPTIMIZER.scheduler_unit=epochs"), ""),
        (scheduler("LinearLR", "total_iters:3"), ""),
        (
            scheduler("OneCycleLR", "max_lr:0.1,total_steps:100"),
            "lasts 100 steps, and the run has 12",
        ),
        (scheduler("StepLR", "step_size:30"), "first cuts the learning rate after 30 steps"),
    ],
)
def test_a_schedule_that_is_too_long_gets_a_notice_and_one_that_fits_none(
    overrides, notice, capsys
):
    train(*overrides)
    said = capsys.readouterr().err
    assert incidents() == [] and notice in said and bool(said) == bool(notice)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+OPTIMIZER.param_groups.a.match=['5.*']"], r"5\.\* matches no parameter"),
        (["+OPTIMIZER.param_groups.a.match=['4']"], r"Write 4\.\*"),
        (["+OPTIMIZER.param_groups={a:{match:['*']},b:{match:['4.*']}}"], "b is empty"),
        (["+OPTIMIZER.param_groups.a={match:['*'],frozen:true}"], "nothing to train"),
        (["+OPTIMIZER.param_groups.a={match:['*'],lr_facter:2}"], "Did you mean .*lr_factor"),
        (["OPTIMIZER.pass_model=true"], "takes parameters"),
        (scheduler("ReduceLROnPlateau", "mode:max"), "Give it mode='min'"),
        (
            [*scheduler("ReduceLROnPlateau", "mode:max"), "OPTIMIZER.scheduler_metric=top"],
            "mean top1",
        ),
    ],
)
def test_what_does_not_fit_is_refused_before_training(overrides, message):
    seen = []
    with pytest.raises(ConfigError, match=message):
        train(*overrides, hooks=[hook(on_forward=seen.append)])
    assert seen == []


def test_one_cycle_keeps_a_groups_factor():
    head = "+OPTIMIZER.param_groups.head={match:['4.*'],lr_factor:10}"
    task = train(head, *scheduler("OneCycleLR", "max_lr:0.01,total_steps:12"))
    assert [group["max_lr"] for group in task.optimizer.param_groups] == [0.01, 0.1]


def test_a_registered_factory_may_take_the_model_or_hide_its_decay():
    hookreg.register_optimizer("by_layer")(by_layer)
    hookreg.register_optimizer("plain")(lambda params: AdamW(params, weight_decay=0.1))
    layered = "OPTIMIZER=custom", "+OPTIMIZER={name:by_layer,lr:0.1}", "OPTIMIZER.pass_model=true"
    assert len(make_task(*layered).optimizer.param_groups) == 3
    task = make_task("OPTIMIZER=custom", "+OPTIMIZER.name=plain", "OPTIMIZER.regularize_bias=false")
    assert [group["weight_decay"] for group in task.optimizer.param_groups] == [0.1, 0]
