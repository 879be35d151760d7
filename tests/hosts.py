"""The same training under each host, for tests of what all of them promise."""

import pytest
import torch
from ranks import on_ranks
from support import checkpoints, composed, load
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import hookreg


def optimization(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)


def runner(model, batches, overrides, hooks, accumulate, resume):
    optimizer, scheduler = optimization(model)
    cfg = composed(*overrides, "OPTIMIZER.num_epochs=1", f"OPTIMIZER.accumulate_steps={accumulate}")
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    data = DataLoader(batches, batch_size=None)
    task = hookreg.build_task(cfg, loss=F.cross_entropy, train_data=data, **parts)
    hookreg.run(task, hooks)
    return task


def restore(model, optimizer, scheduler, state):
    for part, name in ((model, "model"), (optimizer, "optimizer"), (scheduler, "scheduler")):
        part.load_state_dict(state[name])


def attach(model, batches, overrides, hooks, accumulate, resume):
    optimizer, scheduler = optimization(model)
    if resume:
        restore(model, optimizer, scheduler, resume)
    if torch.distributed.is_initialized():
        model = DistributedDataParallel(model)
    cfg = composed(*overrides, f"OPTIMIZER.accumulate_steps={accumulate}")
    with hookreg.attach(
        model, optimizer, cfg, scheduler=scheduler, hooks=hooks, state=resume
    ) as run:
        for x, y in batches[run.task.batches :]:
            with run.forward():
                loss = F.cross_entropy(model(x), y)
            run.step(loss)
    return run.task


def lightning(model, batches, overrides, hooks, accumulate, resume):
    import lightning as L

    from hookreg.integrations.lightning import Guards

    class Module(L.LightningModule):
        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer, self.schedule = optimization(model)
            return [optimizer], [{"scheduler": self.schedule, "interval": "step"}]

    module = Module()
    module.net = model
    guards = Guards(composed(*overrides, "+HOOKS.checkpoint=true"), hooks=hooks)
    saver = L.pytorch.callbacks.ModelCheckpoint(
        "own", "{step}", every_n_train_steps=1, save_top_k=-1
    )
    ranks = {"devices": 2, "strategy": "ddp"} if torch.distributed.is_initialized() else {}
    trainer = L.Trainer(
        callbacks=[guards, saver],
        max_epochs=1,
        accelerator="cpu",
        accumulate_grad_batches=accumulate,
        use_distributed_sampler=False,
        **dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False),
        **ranks,
    )
    done = resume["batches"] if resume else 0
    data = DataLoader(batches[done:] + batches[:done], batch_size=None)  # it starts any loader anew
    trainer.fit(module, data, ckpt_path=resume and f"own/step={resume['iteration']}.ckpt")
    return guards.task


HOSTS = {host.__name__: host for host in (runner, attach, lightning)}


def fit(host, model, batches, *overrides, hooks=(), accumulate=1, folder="run", resume=False):
    """One epoch. With `resume`, from the folder's newest checkpoint."""
    state = load(checkpoints(folder)[-1]) if resume else None
    overrides = f"CHECKPOINT.DIR={folder}", *overrides
    return HOSTS[host](model, batches, overrides, hooks, accumulate, state)


def on(size, function):
    """What `function(rank)` returns on each of one or more ranks."""

    def joined(rank):
        torch.distributed.init_process_group("gloo")
        return function(rank)

    return on_ranks(size, joined) if size > 1 else [function(0)]


lightnings_own_warnings = pytest.mark.filterwarnings("ignore:::lightning", "ignore::FutureWarning")
