import pytest
import torch
from hosts import on
from support import composed
from torch import nn

import hookreg

accelerate = pytest.importorskip("accelerate")


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def fit(gradients, count, epochs=1):
    """How far the weight moves, and how many updates `step` reports."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    nn.init.zeros_((net := nn.Linear(1, 1, bias=False)).weight)
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=1.0))
    cfg, updates = composed("CHECKPOINT.DIR=run", f"OPTIMIZER.accumulate_steps={count}"), 0
    with hookreg.attach(model, optimizer, cfg) as run:
        for _ in range(epochs):
            accelerator.step = 0  # as the end of a prepared loader does
            for gradient in gradients:
                with accelerator.accumulate(model):
                    updates += run.step(model(torch.tensor([[gradient]])).mean())
    return net.weight.item(), updates


def test_accumulate_alone_is_refused_with_the_remedy():
    with pytest.raises(hookreg.ConfigError, match=r"OPTIMIZER\.accumulate_steps=2"):
        fit([10.0, 2.0], 1)


def test_equal_counts_give_the_mean():
    assert fit([10.0, 2.0], 2) == (-6, 1)


def test_a_last_short_step_is_made():
    assert fit([10.0, 2.0, 1.0], 2) == (-7, 1)


@pytest.mark.parametrize(("ranks", "moved"), [(1, -13), (2, -19.5)])
def test_no_update_is_lost_when_the_counters_part(ranks, moved):
    def job(rank):
        return fit([(rank + 1) * x for x in (10.0, 2.0, 1.0)], 2, epochs=2)

    assert on(ranks, job) == [(moved, 3)] * ranks
