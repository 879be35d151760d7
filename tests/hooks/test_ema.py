import copy
import math
from pathlib import Path

import pytest
import torch
from ranks import exact_data, exact_net, on_ranks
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
    train,
)
from torch import nn
from torch.utils.data import TensorDataset

import hookreg
from hookreg.components.meters import Accuracy
from hookreg.core.task import Traits

HALF = "HOOKS=[ema]", "HOOKS.EMA_MODEL.DECAY=0.5", "HOOKS.EMA_MODEL.WARMUP=0"


class Weight(nn.Module):
    """Its output is its one weight."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.w = nn.Parameter(torch.zeros((), dtype=dtype))

    def forward(self, x):
        return self.w + 0 * x


class LastOutput:
    def reset(self):
        self.value = None

    def update(self, output, target):
        self.value = output[0].item()

    def compute(self):
        return self.value


def climbing(*overrides, dtype=torch.float32, **parts):
    """Each update adds 1 to the weight."""
    model = Weight(dtype)
    data = TensorDataset(torch.zeros(24, dtype=dtype), torch.zeros(24))
    parts.setdefault("optimizer", torch.optim.SGD(model.parameters(), lr=1))
    return make_task(
        *HALF,
        *overrides,
        model=model,
        loss=lambda output, _: -output.mean(),
        meters={"w": LastOutput()},
        train_data=data,
        test_data=data,
        **parts,
    )


def test_it_follows_updates_is_what_is_tested_and_resumes_from_a_test_phase():
    overrides = "OPTIMIZER.accumulate_steps=2", "OPTIMIZER.num_epochs=2"

    def save_and_crash(task):
        if not task.train and task.batches == 2:
            task.services.write_checkpoint()
            raise Crash

    with pytest.raises(Crash):
        hookreg.run(climbing(*overrides), [hook(on_step=save_and_crash)])
    saved = load(checkpoints()[-1])
    assert (saved["model"]["w"], saved["ema_model"]["w"], saved["train"]) == (3, 2.125, False)
    hookreg.run(climbing(*overrides))
    tests = [(line["w"], line["w_ema"]) for line in lines("run/metrics.jsonl")[1::2]]
    assert tests == [(3, 2.125), (6, 5.015625)]


@pytest.mark.parametrize(
    ("option", "expected"),
    [("WARMUP=0.5", [1, 2, 3, 3.5, 4.25]), ("UPDATE_ITER=2", [0.5, 0.5, 1.75])],
)
def test_the_warm_up_and_the_period_survive_a_resume(option, expected):
    overrides = f"HOOKS.EMA_MODEL.{option}", "OPTIMIZER.num_epochs=1"
    overrides += ("CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=1",)
    seen = []
    note = hook(on_step=lambda task: seen.append(task.ema_model.w.item()))
    with pytest.raises(Crash):
        hookreg.run(climbing(*overrides), [note, crash_at(2)])
    hookreg.run(climbing(*overrides), [note])
    assert seen[: len(expected)] == expected


@pytest.mark.parametrize("fused", [False, True])
def test_overflowing_steps_move_neither_the_schedule_nor_the_average(fused):
    model = make_net()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    expected = copy.deepcopy(model[0].weight.detach())

    def overflow(task):
        if task.iteration in (1, 2, 7):
            task.last_batch.model_output.register_hook(lambda gradient: gradient * torch.inf)

    def average(task):
        expected.lerp_(model[0].weight.detach(), 0.5)

    overrides = *HALF, "AMP=fp16", "AMP.loss_scale=8", "OPTIMIZER.max_iterations=10"
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    task = train(*overrides, hooks=[hook(on_forward=overflow, on_update=average)], **parts)
    assert (task.iteration, task.updates, scheduler.last_epoch) == (10, 7, 7)
    assert task.ema_model[0].weight.equal(expected)
    assert task.ema_model[1].num_batches_tracked == 7


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_with_everything_on_resumes_exactly_from_every_step(workers):
    def make(folder):
        return make_task(
            *("HOOKS=[ema]", "HOOKS.EMA_MODEL.DECAY=0.9", "HOOKS.EMA_MODEL.WARMUP=0.3", "AMP=fp16"),
            *("OPTIMIZER/lr_schedule=cosine", "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=1"),
            f"DATA.NUM_DATALOADER_WORKERS={workers}",
            train_data=Augmented(16),
            test_data=make_data(8),
            folder=folder,
        )

    hookreg.run(whole := make("whole"))
    for iteration in range(1, 8):
        with pytest.raises(Crash):
            hookreg.run(make("run"), [crash_at(iteration)])
    hookreg.run(resumed := make("run"))
    assert_identical(resumed.base_model, whole.base_model)
    assert_identical(resumed.ema_model, whole.ema_model)
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")


def test_the_meters_count_each_sample_once_on_two_ranks():
    data = exact_data(21, seed=3)

    def run(_):
        task = train(*HALF, model=exact_net(), train_data=exact_data(19), test_data=data)
        return task.metrics["top1_ema"], task.ema_meters["top1"].count, task.ema_model

    (top1, count, model), second = on_ranks(2, run)
    inputs, targets = data.tensors
    assert (top1, count) == second[:2] == ((model(inputs).argmax(1) == targets).sum() / 21.0, 21)
    assert_identical(load(checkpoints()[-1])["ema_model"], model)


def test_weights_of_16_bits_are_averaged_in_32():
    task = climbing("HOOKS.EMA_MODEL.DECAY=0.9999", dtype=torch.bfloat16)
    task.base_model.w.data.fill_(64)
    assert hookreg.run(task)["w_ema"] == pytest.approx(64.0078, abs=1e-4)


def test_it_can_be_turned_on_late_decide_the_best_and_be_tested_alone():
    train(test_data=make_data())
    overrides = *HALF, "OPTIMIZER.num_epochs=4", "CHECKPOINT.BEST_METRIC=top1_ema"
    task = train(*overrides, test_data=make_data())
    assert "ema_model" in load("run/best.pt")
    source = f"CHECKPOINT.INIT_FROM={checkpoints()[-1]}"
    for again in [(), (source, "CHECKPOINT.DIR=other")]:
        tested = train(*HALF, "TEST_ONLY=true", *again, test_data=make_data())
        assert_identical(tested.ema_model, task.ema_model)


def test_saving_alone_runs_no_second_forward_pass_and_writes_no_meter():
    model, calls = make_net(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    task = train("HOOKS.EMA_MODEL.SAVE_EMA_MODEL=true", model=model)
    assert len(calls) == 12 and "top1_ema" not in task.metrics
    make_net().load_state_dict(load(checkpoints()[-1])["ema_model"])


def test_a_skipped_batch_is_left_out_of_both_sets_of_meters():
    def skip(task):
        if task.iteration == 11:
            task.report(hookreg.Incident("mine", "no", "skip"))

    task = train(*HALF, hooks=[hook(on_backward=skip)], meters={"top1": Accuracy()})
    assert task.ema_meters["top1"].count == task.meters["top1"].count == 20


def test_a_users_hook_or_file_that_is_older_than_the_built_in_one_keeps_its_name():
    @hookreg.register_hook("ema")
    class Mine(hookreg.Hook):
        def __init__(self, rate: float = 0.1):
            self.rate = rate

    Path("conf/HOOKS").mkdir(parents=True)
    Path("conf/HOOKS/ema.yaml").write_text("ema: {rate: 0.3}")
    cfg = hookreg.compose(["HOOKS=[ema]", "HOOKS.EMA_MODEL.SAVE_EMA_MODEL=true"], config_dir="conf")
    hooks = {hook.name: hook for hook in hookreg.default_hook_generator(cfg)}
    assert hooks["ema"].rate == 0.3 and hooks["hookreg_ema"].decay == 0.9999


class Perplexed(hookreg.Task):
    task_traits = Traits(from_loss={"perplexity": math.exp})

    def compute_loss(self, output, batch):
        vars(self).setdefault("seen", {"sizes": []})["sizes"].append(len(output))
        self.log(mean=output.mean())
        return super().compute_loss(output, batch)


def run_with_loss(*overrides, **parts):
    parts |= {"model": exact_net(), "train_data": exact_data(24), "test_data": exact_data(10, 1)}
    return train(*HALF, *overrides, **parts, task_class=Perplexed, meters={})


def test_its_loss_and_perplexity_are_measured_in_evaluation_and_can_pick_the_best():
    task = run_with_loss(
        "CHECKPOINT.BEST_METRIC=perplexity_ema", "DATA.TEST.BATCHSIZE_PER_REPLICA=4"
    )
    inputs, labels = exact_data(10, 1).tensors
    loss = nn.functional.cross_entropy(task.ema_model(inputs), labels).item()
    *_, trained, tested = lines("run/metrics.jsonl")
    assert tested["loss_ema"] == pytest.approx(loss) != tested["loss"]
    assert tested["perplexity_ema"] == pytest.approx(math.exp(loss))
    assert "loss_ema" not in trained and Path("run/best.pt").exists()
    assert len(task.seen["sizes"]) == 2 * (6 + 3)  # the task saw none of the average's
    live = task.base_model(inputs[8:]).mean().item()
    assert lines("run/steps.jsonl")[-1]["mean"] == pytest.approx(live)


def test_its_loss_survives_a_resume_in_the_middle_of_an_evaluation():
    def save_and_crash(task):
        if not task.train and task.batches == 1:
            task.save_checkpoint()
        elif not task.train:
            raise Crash

    small = "DATA.TEST.BATCHSIZE_PER_REPLICA=4"
    run_with_loss(small, folder="whole")
    with pytest.raises(Crash):
        run_with_loss(small, hooks=[hook(on_step=save_and_crash)])
    run_with_loss(small)
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["none", "full"])
def test_its_loss_is_the_same_on_two_ranks(strategy):
    alone = run_with_loss("DATA.TRAIN.BATCHSIZE_PER_REPLICA=8", folder="alone").metrics["loss_ema"]
    found = on_ranks(2, lambda _: run_with_loss(f"FSDP={strategy}").metrics["loss_ema"])
    assert found == pytest.approx([alone] * 2)
