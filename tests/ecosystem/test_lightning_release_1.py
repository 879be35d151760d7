"""Release 1's Guards: its checkpoints resume, and its documented names hold."""

import copy
import shutil

import lightning as L
import pytest
from scenarios import data, lightning_fit, net, sgd, summary
from support import ROOT, assert_identical, assert_near, hook, lines, load
from torch.nn import functional as F
from torch.utils.data import DataLoader

from hookreg.integrations.lightning import Guards

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::FutureWarning")
SAVED = ROOT / "tests/formats/v1/lightning"


def test_the_average_the_loss_scale_and_a_hooks_state_are_restored():
    restored = []
    shutil.copytree(SAVED / "run", "run")
    _, task, counter = lightning_fit(
        2,
        resume=SAVED / "lightning.ckpt",
        on_start=lambda task, counter: restored.append(copy.deepcopy(summary(task, counter))),
    )
    assert_identical(restored, [load(SAVED / "at_6.pt")])
    # To the rounding of fp16, because another machine wrote it.
    assert_near(summary(task, counter), load(SAVED / "final.pt"), 5e-3)
    assert [line["iteration"] for line in lines("run/metrics.jsonl")] == [6, 12]


def test_guards_has_its_arguments_and_a_hook_reads_its_task():
    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return sgd(self)

    def look(task):
        assert task is guards.task and task.base_model is model
        assert task.last_batch.model_output is None
        _, batch_idx = task.last_batch.sample["arguments"]
        seen.append((task.epoch, task.iteration, batch_idx, task.last_batch.weight))

    seen, model = [], Classifier()
    mine = hook(
        optional_events=("on_forward",),
        on_forward=look,
        on_phase_start=lambda task: seen.append("start"),
        on_phase_end=lambda task: seen.append("end"),
    )
    guards = Guards(
        overrides=["CHECKPOINT.DIR=run"], hooks=[mine], weight=lambda batch: 10 * len(batch[1])
    )
    trainer = L.Trainer(callbacks=[guards], max_epochs=2, accelerator="cpu", logger=False)
    trainer.fit(model, DataLoader(data(7), 4))
    assert seen == [
        *("start", (0, 0, 0, 40), (0, 1, 1, 30), "end"),
        *("start", (1, 2, 0, 40), (1, 3, 1, 30), "end"),
    ]
