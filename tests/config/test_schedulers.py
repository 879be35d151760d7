"""Schedulers by `_target_`, also nested ones and those that take a name first."""

import pytest
import torch
from support import Crash, crash_at, hook, train, write
from torch.optim import lr_scheduler

import hookreg

TORCH = "torch.optim.lr_scheduler"


def rates(spec, *hooks, folder="run"):
    seen = []
    note = hook(on_update=lambda task: seen.append(task.optimizer.param_groups[0]["lr"]))
    custom = "OPTIMIZER/lr_schedule=custom", f"++OPTIMIZER.lr_schedule={spec}", "OPTIMIZER.lr=0.1"
    train(*custom, "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=2", hooks=[note, *hooks], folder=folder)
    return seen


def by_hand(make):
    optimizer, seen = torch.optim.SGD([torch.zeros(1)], 0.1), []
    scheduler = make(optimizer)
    for _ in range(12):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen


def parts(optimizer):
    warmup = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)
    return [warmup, lr_scheduler.CosineAnnealingLR(optimizer, 8)]


@pytest.mark.parametrize("partial", ["", ",_partial_:true"])
@pytest.mark.parametrize(
    ("outer", "make"),
    [
        ("SequentialLR,milestones:[4]", lambda x: lr_scheduler.SequentialLR(x, parts(x), [4])),
        ("ChainedScheduler", lambda x: lr_scheduler.ChainedScheduler(parts(x), x)),
    ],
)
def test_nested_schedulers_get_the_optimizer_and_resume(outer, make, partial):
    warmup = f"{{_target_:{TORCH}.LinearLR,start_factor:0.1,total_iters:4{partial}}}"
    cosine = f"{{_target_:{TORCH}.CosineAnnealingLR,T_max:8{partial}}}"
    spec = f"{{_target_:{TORCH}.{outer},schedulers:[{warmup},{cosine}]}}"
    assert rates(spec, folder="whole") == by_hand(make)
    with pytest.raises(Crash):
        rates(spec, crash_at(3))
    assert rates(spec) == by_hand(make)[2:]


def test_a_factory_whose_first_argument_is_a_name(monkeypatch, tmp_path):
    source = """
        from torch.optim.lr_scheduler import ExponentialLR

        def get(name, optimizer, gamma):
            return {"cosine": ExponentialLR}[name](optimizer, gamma)
    """
    write("mine.py", source)
    monkeypatch.syspath_prepend(tmp_path)
    expected = by_hand(lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9))
    assert rates("{_target_:mine.get,name:cosine,gamma:0.9}") == expected


def test_a_misspelt_argument_of_a_nested_scheduler():
    nested = f"[{{_target_:{TORCH}.LinearLR,total_iter:4}}]"
    with pytest.raises(hookreg.ConfigError, match=r"schedulers\.0\.total_iter is not.*total_iters"):
        rates(f"{{_target_:{TORCH}.ChainedScheduler,schedulers:{nested}}}")
