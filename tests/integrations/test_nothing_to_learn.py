"""Batches of no weight, and runs in which nothing is trained."""

import json
from pathlib import Path

import lightning as L
import pytest
import torch
from faults import incidents
from hosts import HOSTS, lightnings_own_warnings, on
from ranks import batches_of, exact_net
from support import composed, lines
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import hookreg
from hookreg.integrations.lightning import Guards

pytestmark = lightnings_own_warnings


class OwnLoss(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = exact_net()

    def forward(self, x, y):
        return {"loss": F.cross_entropy(logits := self.net(x), y), "logits": logits}

    def training_step(self, batch):
        return self(*batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def labels(batch):
    return (batch[1] != -100).sum()


class OwnLossTask(hookreg.Task):
    def forward(self, batch):
        return self.model(*batch)

    def compute_loss(self, output, batch):
        return output["loss"]

    def batch_weight(self, batch):
        return labels(batch)


class MeanLoss:
    def reset(self):
        self.values = []

    def update(self, output, target):
        self.values = [*self.values, output["loss"].item()]

    def merge_state(self, others):
        self.values = self.values + [x for other in others for x in other.values]

    def compute(self):
        return sum(self.values) / len(self.values)


def fit(host, model, batches, accumulate=1, **options):
    data, optimizer = DataLoader(batches, batch_size=None), model.configure_optimizers()
    is_ddp = torch.distributed.is_initialized()
    cfg = composed("CHECKPOINT.DIR=run", f"OPTIMIZER.accumulate_steps={accumulate}")
    if host == "runner":
        cfg = composed(
            "CHECKPOINT.DIR=run",
            f"OPTIMIZER.accumulate_steps={accumulate}",
            "OPTIMIZER.num_epochs=1",
        )
        parts = {"optimizer": optimizer, "meters": {"mean": MeanLoss()}, "task_class": OwnLossTask}
        hookreg.run(hookreg.build_task(cfg, model=model, train_data=data, test_data=data, **parts))
    elif host == "attach":
        model = DistributedDataParallel(model) if is_ddp else model
        with hookreg.attach(model, optimizer, cfg) as run:
            for batch in data:
                with run.forward():
                    loss = model(*batch)["loss"]
                run.step(loss, labels(batch))
    else:
        quiet = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]
        options |= dict.fromkeys([*quiet, "use_distributed_sampler"], False)
        options |= {"devices": 2, "strategy": "ddp"} if is_ddp else {}
        options |= {"max_epochs": 1, "accelerator": "cpu", "accumulate_grad_batches": accumulate}
        L.Trainer(callbacks=[Guards(cfg, weight=labels)], **options).fit(model, data)


def unlabelled(batch):
    return [batch[0], torch.full_like(batch[1], -100)]


def outcome():
    return json.loads(Path("run/outcome.json").read_text())


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(("ranks", "accumulate"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_a_batch_with_no_labels_adds_nothing(host, ranks, accumulate):
    data = [batches_of(rank, 4) for rank in range(ranks)]
    for number in (0, 3):  # a step's first batch, and a step's last
        data[-1][number] = unlabelled(data[-1][number])
    optimizer = (plain := OwnLoss()).configure_optimizers()
    for start in range(0, 4, accumulate):
        step = [batch for own in data for batch in own[start : start + accumulate]]
        if labels(whole := [torch.cat(part) for part in zip(*step, strict=True)]):
            plain(*whole)["loss"].backward()
            optimizer.step(), optimizer.zero_grad()

    def job(rank):
        fit(host, model := OwnLoss(), data[rank], accumulate)
        return model.state_dict()

    for weights in on(ranks, job):
        torch.testing.assert_close(weights, plain.state_dict())
    assert incidents() == [] and outcome()["status"] == "finished"
    for line in lines("run/metrics.jsonl"):
        assert line["loss"] > 0 and line.get("mean", line["loss"]) == pytest.approx(line["loss"])


@pytest.mark.parametrize("host", HOSTS)
def test_it_is_not_blamed_for_another_batchs_fault(host):
    empty, bad = batches_of(0, 2)
    bad[0][2, 0] = torch.nan
    with pytest.raises(hookreg.TrainingAborted) as stop:
        fit(host, OwnLoss(), [unlabelled(empty), bad], 2)
    incident = stop.value.incident
    assert (incident.kind, incident.rows, incident.details["batch"]) == ("nonfinite_input", [2], 1)


def assert_untrained(cause):
    assert outcome()["status"] == "stopped" and cause in outcome()["reason"]
    assert "Nothing was trained" in Path("run/log.txt").read_text()


def test_a_loop_that_never_calls_step_is_told():
    optimizer = torch.optim.SGD((model := nn.Linear(2, 1)).parameters())
    with hookreg.attach(model, optimizer, composed("CHECKPOINT.DIR=run")):
        model(torch.ones(2)).backward()
        optimizer.step()
    assert_untrained("run.step was never called")


def test_a_resumed_run_with_nothing_left_is_finished():
    optimizer = torch.optim.SGD((model := nn.Linear(2, 1)).parameters())
    with hookreg.attach(model, optimizer, composed("CHECKPOINT.DIR=first")) as run:
        run.step(model(torch.ones(1, 2)).sum())
    hookreg.attach(model, optimizer, composed("CHECKPOINT.DIR=run"), state=run.state_dict()).close()
    assert outcome()["status"] == "finished"


@pytest.mark.parametrize("host", ["attach", "lightning"])
def test_a_run_with_no_update_is_told(host):
    fit(host, OwnLoss(), [unlabelled(batch) for batch in batches_of(0, 2)])
    assert_untrained("had no weight")


def test_a_training_step_that_returns_no_loss_is_told():
    class Idle(OwnLoss):
        def training_step(self, batch):
            return None

    fit("lightning", Idle(), batches_of(0, 2))
    assert_untrained("never returned a loss")


def test_a_fit_with_no_batches_is_told(caplog):
    fit("lightning", OwnLoss(), batches_of(0, 2), limit_train_batches=0)
    assert "Nothing was trained" in caplog.text
