"""Seeded runs that any release can make. Release 1 imports this too, so: the public API only.

Files in tests/formats were written from these definitions: add to them, and change none.
"""

import multiprocessing
import os
import socket
import time

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import hookreg

EMA = "HOOKS=[ema]", "HOOKS.EMA_MODEL.DECAY=0.8", "HOOKS.EMA_MODEL.WARMUP=0"
# The first step overflows on any CPU, and no later one comes near to it.
FP16 = (
    "AMP=fp16",
    "AMP.loss_scale={init_scale:16777216,backoff_factor:0.000003814697265625,growth_interval:3}",
)


def net(dropout=0.0):
    torch.manual_seed(0)
    layers = nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(8, 3))


def data(size, seed=0):
    inputs = torch.rand(size, 4, generator=torch.Generator().manual_seed(seed)) * 4 - 2
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def interrupt(iteration):
    """SIGTERM, during the step that takes the run to `iteration`."""

    class Interrupt(hookreg.Hook):
        def on_forward(self, task):
            if task.train and task.iteration == iteration - 1:
                os.kill(os.getpid(), 15)

    return Interrupt()


def runner_task(folder, ranks=1):
    """Two epochs of six steps, with an averaged model."""
    overrides = "OPTIMIZER.num_epochs=2", "OPTIMIZER.lr=0.1", "DATA.TRAIN.BATCHSIZE_PER_REPLICA=4"
    cfg = hookreg.compose([*EMA, *overrides, f"CHECKPOINT.DIR={folder}"])
    return hookreg.build_task(cfg, model=net(), train_data=data(24 * ranks), test_data=data(9, 1))


class Counter(hookreg.Hook):
    """A user's hook with state, which differs between ranks."""

    seen = 0

    def on_update(self, task):
        self.seen += 1 + task.rank

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class OwnLoop:
    """Twelve steps under `attach`, with an averaged model and a loss scale."""

    def __init__(self, folder, saved=None, state=None):
        self.model, self.counter = net(), Counter()
        self.optimizer = sgd(self.model)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.8)
        for name in ("model", "optimizer", "scheduler") if saved else ():
            getattr(self, name).load_state_dict(saved[name])
        overrides = [*EMA, *FP16, "LOG_FREQUENCY=1", f"CHECKPOINT.DIR={folder}"]
        options = {"scheduler": self.scheduler, "hooks": [self.counter], "state": state}
        self.run = hookreg.attach(self.model, self.optimizer, overrides, **options)

    def train(self, until):
        batches = list(DataLoader(data(48), 4))
        for inputs, targets in batches[self.run.task.iteration : until]:
            with self.run.forward():
                loss = F.cross_entropy(self.model(inputs), targets)
            self.run.step(loss)


def lightning_fit(epochs, *, resume=None, on_start=lambda task, counter: None):
    """Epochs of six steps, with an averaged model and a loss scale."""
    import lightning

    from hookreg.integrations.lightning import Guards

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 0:
                on_start(guards.task, counter)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return sgd(self)

    guards = Guards([*EMA, *FP16, "CHECKPOINT.DIR=run"], hooks=[counter := Counter()])
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    trainer = lightning.Trainer(
        callbacks=[guards],
        max_epochs=epochs,
        accelerator="cpu",
        **dict.fromkeys(quiet, False),
    )
    trainer.fit(Classifier(), DataLoader(data(24), 4), ckpt_path=resume)
    return trainer, guards.task, counter


def summary(task, counter):
    """What a run has come to: tensors that hold to rounding, and numbers that hold exactly."""
    tensors = {"model": task.base_model.state_dict(), "ema": task.ema_model.state_dict()}
    tensors["optimizer"] = task.optimizer.state_dict()["state"]
    numbers = [task.iteration, task.updates, task.loss_scale, counter.seen]
    return {"tensors": tensors, "numbers": [*numbers, task.optimizer.param_groups[0]["lr"]]}


def forked(size, function, limit=120):
    """Calls `function(rank)` in a process for each rank, and returns their exit statuses."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def main(rank):
        if size > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            os.environ.update(GLOO_SOCKET_IFNAME="lo")
        function(rank)
        if size > 1:
            torch.distributed.barrier()  # rank 0 holds the store

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=main, args=[rank]) for rank in range(size)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + limit
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()
    return [process.exitcode for process in processes]
