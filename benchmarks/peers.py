"""Ignite and Lightning with the bare loop's fused SGD, ten empty hooks, and nothing else."""

import logging
import warnings

import ignite.engine
import lightning
import torch
from timing import SGD, Tick
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

HOOKS = 10

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


def ignite_loop(model: nn.Module, loader: DataLoader, tick: Tick) -> None:
    optimizer = torch.optim.SGD(model.parameters(), **SGD, fused=True)

    def step(_engine, batch):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    engine = ignite.engine.Engine(step)
    done = ignite.engine.Events.ITERATION_COMPLETED
    for _ in range(HOOKS - 1):
        engine.add_event_handler(done, lambda: None)
    engine.add_event_handler(done, lambda: tick())
    engine.run(loader)


class Classifier(lightning.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), **SGD, fused=True)


class Clock(lightning.Callback):
    def __init__(self, tick: Tick) -> None:
        self.tick = tick

    def on_train_batch_end(self, *_):
        self.tick()


def lightning_loop(model: nn.Module, loader: DataLoader, tick: Tick, hooks: int = HOOKS) -> None:
    clocks = [Clock(tick), *(Clock(lambda: None) for _ in range(hooks - 1))]
    off = ("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary")
    options = dict.fromkeys(off, False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=clocks, **options)
    trainer.fit(Classifier(model), loader)
