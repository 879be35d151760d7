import copy
import math
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
from faults import faulty_net, incidents, marked_data
from support import assert_identical, hook, lines, make_data, make_net, python, write
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hookreg
from hookreg.integrations.lightning import Guards

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::FutureWarning")
SKIP = "HOOKS.NAN.ACTION=skip"


class Classifier(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.seen = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        self.seen.update(len(batch[1]))
        self.log("ones", 1.0, on_epoch=True, on_step=False, reduce_fx="sum", sync_dist=True)
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        self.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [{"scheduler": self.schedule, "interval": "step"}]


def guards(*overrides, **options):
    return Guards(["CHECKPOINT.DIR=run", *overrides], **options)


def fit(module, *callbacks, data=None, resume=None, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options = {"max_epochs": 1, "accelerator": "cpu"} | quiet | options
    trainer = L.Trainer(callbacks=list(callbacks), **options)
    loaders = DataLoader(data or make_data(), 4), DataLoader(make_data(8), 4)
    trainer.fit(module, *loaders, ckpt_path=resume)
    return trainer


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5}, {"precision": "bf16-mixed"}],
)
def test_a_healthy_fit_is_bit_identical_and_the_trainer_is_left_as_it_was(options):
    before = fit(plain := Classifier(make_net()), max_epochs=2, **options)
    after = fit(guarded := Classifier(make_net()), guards(), max_epochs=2, **options)
    assert_identical(guarded, plain)
    assert type(after.precision_plugin) is type(before.precision_plugin) and incidents() == []
    assert [line["samples"] for line in lines("run/metrics.jsonl")] == [24, 24]


@pytest.mark.parametrize(
    ("fault", "value", "kind", "module"),
    [
        ("overflow", 7.25, "nonfinite_output", "net.2.1"),
        ("backward", 7.25, "nonfinite_gradient", "net.2.1"),
        ("overflow", math.nan, "nonfinite_input", None),
    ],
)
def test_a_fault_stops_the_fit_is_named_and_replays(fault, value, kind, module):
    with pytest.raises(hookreg.TrainingAborted) as aborted:
        fit(model := Classifier(faulty_net(fault)), guards(), data=marked_data(9, value=value))
    incident = aborted.value.incident
    assert (incident.kind, incident.module, incident.iteration) == (kind, module, 2)
    assert incident.rows == [1] or fault == "backward"
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    again = hookreg.replay(Path("run", incident.path), model=Classifier(faulty_net(fault)))
    assert (again.kind, again.module) == (kind, module)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_skip_moves_no_weight_buffer_schedule_or_average(accumulate):
    model, states = Classifier(faulty_net("backward")), []

    class Watch(L.Callback):
        def on_train_batch_end(self, *_):
            parts = model, model.schedule, callback.task.ema_model
            states.append(copy.deepcopy([part.state_dict() for part in parts]))

    callback = guards(SKIP, "HOOKS=[ema]", "HOOKS.EMA_MODEL.DECAY=0.5")
    options = {"data": marked_data(9), "accumulate_grad_batches": accumulate}
    trainer = fit(model, callback, Watch(), **options)
    assert_identical(states[1], states[1 + accumulate])
    assert model.schedule.last_epoch == callback.task.updates == 6 // accumulate - 1
    assert model.seen.compute() == 24 and trainer.callback_metrics["ones"] == 6


def test_the_loss_scale_and_the_average_resume_from_lightnings_checkpoint():
    overrides = (
        "AMP=fp16",
        "AMP.loss_scale={init_scale:1e6}",
        "HOOKS=[ema]",
        "HOOKS.EMA_MODEL.WARMUP=0",
    )

    def steady():
        net = make_net()
        net[3].p = 0  # Lightning does not save the random state
        return Classifier(net)

    fit(whole := steady(), first := guards(*overrides), max_epochs=2)
    assert 0 < first.task.updates == whole.schedule.last_epoch < 12 and incidents() == []
    saved = fit(steady(), guards(*overrides)).checkpoint_callback.best_model_path
    fit(resumed := steady(), second := guards(*overrides), max_epochs=2, resume=saved)
    assert_identical(resumed, whole)
    assert_identical(second.task.ema_model, first.task.ema_model)
    assert [line["iteration"] for line in lines("run/metrics.jsonl")] == [6, 12]


def test_the_trainers_own_scaler_gives_way():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**60)
    plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    fit(Classifier(make_net()), callback := guards("AMP.loss_scale=8"), plugins=[plugin])
    assert (callback.task.updates, callback.task.loss_scale, scaler.get_scale()) == (6, 8, 2**60)


def test_a_hook_logs_and_stops_the_fit():
    mine = hook(on_update=lambda task: task.log(mine=1) or (task.iteration == 2 and task.stop()))
    assert fit(Classifier(make_net()), guards(hooks=[mine]), max_epochs=5).global_step == 3
    assert len(lines("run/steps.jsonl")) == 3


def test_an_epoch_that_is_cut_short_in_mid_step_drops_those_batches_as_lightning_does():
    class CutShort(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    options = {"accumulate_grad_batches": 2, "max_epochs": 2}
    fit(plain := CutShort(make_net()), **options)
    fit(guarded := CutShort(make_net()), guards(), **options)
    assert_identical(guarded, plain)


def test_a_modules_own_look_at_the_gradients_survives_a_skip():
    class Looking(Classifier):
        def on_after_backward(self):
            self.log("norm", self.net[0].weight.grad.norm())

    fit(Looking(make_net()), callback := guards(SKIP), data=marked_data(9, value=math.nan))
    assert callback.task.updates == 5


class Manual(Classifier):
    automatic_optimization = False


class OwnBackward(Classifier):
    def backward(self, loss):
        loss.backward()


class Closure(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


@pytest.mark.parametrize(
    ("module", "overrides", "hooks", "message"),
    [
        (Manual, [], [], "manual optimization. Use hookreg.attach"),
        (OwnBackward, [], [], "overrides backward"),
        (Closure, [], [], "LBFGS needs a closure"),
        (Classifier, ["OPTIMIZER.accumulate_steps=2"], [], "accumulate_grad_batches instead"),
        (
            Classifier,
            [],
            [hook("mine", on_forward=print)],
            "mine needs on_forward, which Lightning",
        ),
    ],
)
def test_what_cannot_be_made_right_is_refused(module, overrides, hooks, message):
    with pytest.raises(hookreg.ConfigError, match=message):
        fit(module(make_net()), guards(*overrides, hooks=hooks))


def test_under_lightnings_ddp_all_ranks_skip_one_ranks_fault():
    write(
        "script.py",
        f"""
        import sys, torch
        sys.path.append({str(Path(__file__).parent)!r})
        from test_lightning import *

        model, callback = Classifier(faulty_net("backward")), guards(SKIP)
        options = dict(devices=2, strategy="ddp", accumulate_grad_batches=2, max_epochs=2)
        trainer = fit(model, callback, data=marked_data(9), **options)
        weights = [parameter.detach() for parameter in model.parameters()]
        torch.save((weights, model.schedule.last_epoch), f"rank{{trainer.global_rank}}.pt")
        trainer.strategy.barrier()
        """,
    )
    outcome = python("script.py", env={"MASTER_ADDR": "127.0.0.1"}, fresh=True)
    assert outcome.status == 0, outcome
    first, second = (torch.load(f"rank{rank}.pt", weights_only=True) for rank in (0, 1))
    assert_identical(first, second)
    assert first[1] == 2 and [incident["module"] for incident in incidents()] == ["net.2.1"] * 2
