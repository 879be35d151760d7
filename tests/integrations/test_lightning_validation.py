import importlib

import pytest
import torch
from faults import faulty_net, incidents, marked_data
from hosts import lightnings_own_warnings
from support import assert_identical
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hookreg
from hookreg.integrations.lightning import Guards

pytestmark = [
    lightnings_own_warnings,
    pytest.mark.filterwarnings("ignore:::pytorch_lightning"),
    pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"]),
]


def fit(package, callbacks, *, train=(), val=(), handled=False):
    lightning = importlib.import_module(package)

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            output = self.net(batch[0])
            self.log("val", F.cross_entropy(output.nan_to_num() if handled else output, batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module = Module()
    module.net = faulty_net("overflow")
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(callbacks=callbacks, max_epochs=2, val_check_interval=4, **quiet)
    trainer.fit(module, *(DataLoader(marked_data(*x), 4) for x in (train, val)))
    return module


def guards(*overrides):
    return [Guards(["CHECKPOINT.DIR=run", *overrides])]


def test_a_healthy_fit_is_left_as_it_is(package):
    assert_identical(fit(package, guards()), fit(package, []))
    assert incidents() == []


def test_a_nan_in_training_is_skipped(package):
    fit(package, guards("HOOKS.NAN.ACTION=skip"), train=[9])
    assert [(x["action"], x["module"]) for x in incidents()] == [("skip", "net.2.1")] * 2


def test_a_nan_in_validation_is_traced(package):
    with pytest.raises(hookreg.TrainingAborted) as raised:
        fit(package, guards(), val=[13])
    incident = raised.value.incident
    assert (incident.module, incident.rows, incident.split) == ("net.2.1", [1], "val")
    assert "batch 3 of the validation data" in incident.message


def test_one_that_reaches_no_result_only_warns(package):
    fit(package, guards(), val=[13], handled=True)
    assert {(x["action"], x["module"]) for x in incidents()} == {("warn", "net.2.1")}
