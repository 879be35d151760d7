"""An optimizer that evaluates a step many times takes the same way through it each time."""

import torch
from support import assert_identical, hook, make_data, make_task, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hookreg


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def lbfgs(*overrides, folder="run", **parts):
    model = net()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=4)
    train(*overrides, model=model, optimizer=optimizer, folder=folder, **parts)
    return model


def test_frozen_parameters_stay_still():
    model = lbfgs("MODEL.TEMP_FROZEN_PARAMS_ITER_MAP=[[0.*,100]]")
    assert_identical(model[0], net()[0])
    assert not model[2].weight.equal(net()[2].weight)


def test_hooks_that_modify_take_part_in_every_evaluation_and_the_rest_in_the_first():
    def double(task):
        task.last_batch.model_output = 2 * task.last_batch.model_output

    seen = []
    watch = hook("watch", on_forward=seen.append, on_backward=seen.append)
    hooked = lbfgs(hooks=[hook(on_forward=double), watch])
    assert_identical(hooked, lbfgs(loss=lambda x, y: F.cross_entropy(2 * x, y), folder="plain"))
    assert len(seen) == 24


def test_such_an_optimizer_may_be_set_on_the_task():
    task = make_task(model=(model := net()))
    task.optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=4)
    hookreg.run(task)
    assert_identical(model, lbfgs(folder="given"))


def test_the_batch_is_whole_each_time():
    class Greedy(hookreg.Task):
        def forward(self, batch):
            return self.model(batch.pop("inner").pop("x").mul_(2))

    def loader(make):
        return DataLoader([make(x, y) for x, y in DataLoader(make_data(), 4)], batch_size=None)

    nested = loader(lambda x, y: {"inner": {"x": x}, "target": y})
    greedy = lbfgs(task_class=Greedy, train_data=nested)
    assert_identical(greedy, lbfgs(train_data=loader(lambda x, y: (2 * x, y)), folder="plain"))
