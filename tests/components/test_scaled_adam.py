import copy
import io
import math

import numpy as np
import pytest
import torch
from torch import nn

from hookreg import ScaledAdam


def rms(values):
    return math.sqrt(np.mean(values**2))


def by_the_formulas(params, gradients, lr, clipping_scale, period, k):
    """The published rules with the other defaults, in NumPy."""
    b1, b2, scalar_scale, eps = 0.9, 0.98, 0.1, 1e-8
    params = [p.copy() for p in params]
    v, mu = ([np.zeros_like(p) for p in params] for _ in range(2))
    r = [scalar_scale if p.size == 1 else rms(p) for p in params]
    s, u = [[] for _ in params], [0.0] * len(params)
    norms, threshold, factors = [], None, []
    for t, grads in enumerate(gradients):
        c = 1.0
        if clipping_scale and t >= 1:
            norms.append(math.sqrt(sum(x**2 * np.sum(g**2) for x, g in zip(r, grads, strict=True))))
            if t % period == 0:
                threshold = clipping_scale * sorted(norms[-period:])[2 * (period // 4)]
            elif t in (10, 20, 40) and t < period:
                threshold = 2 * clipping_scale * sorted(norms)[2 * (t // 4)]
            if threshold is not None:
                c = min(1, threshold / (norms[-1] + 1e-20))
        factors.append(c)
        for i, p in enumerate(params):
            g = c * grads[i]
            v[i] = b2 * v[i] + (1 - b2) * g**2
            b = 1 - b2 ** (t + 1)
            delta = -lr * g / (np.sqrt(v[i] / b if b < 0.99 else v[i]) + eps)
            if p.size == 1:
                delta *= scalar_scale
            else:
                s[i] = [*s[i], np.sum(p * g)][-k:]
                if t % k == k - 1:
                    r[i] = rms(p)
                delta *= max(r[i], 1e-5)
                if t % k == k - 1 and t > 0:
                    gamma = b2**k
                    u[i] = gamma * u[i] + (1 - gamma) * np.mean(np.square(s[i]))
                    sigma = -lr * scalar_scale * math.sqrt(1 - gamma ** ((t + 1) / k))
                    sigma *= sum(s[i]) / (math.sqrt(u[i]) + eps)
                    sigma = np.clip(0 if r[i] < 1e-5 else sigma, -0.1, 0.1)
                    delta += min(sigma, (3 - r[i]) / r[i]) * p
            mu[i] = b1 * mu[i] + (1 - b1) * delta
            params[i] = np.clip(p + mu[i], -10, 10) if p.size == 1 else p + mu[i]
    return params, factors


@pytest.mark.parametrize(
    ("lr", "clipping_scale", "period", "k"),
    [(0.03, None, 100, 4), (0.045, 2.0, 100, 4), (0.5, 1.0, 25, 3), (0.03, 2.0, 10, 1)],
)
def test_it_follows_the_formulas_in_float64_through_a_save(lr, clipping_scale, period, k):
    draw = np.random.default_rng(0)
    sizes = {(3, 4): 1.0, (5,): 4.0, (2, 2): 1e-7}
    start = [*(scale * draw.normal(size=shape) for shape, scale in sizes.items()), np.array([9.99])]
    gradients = [
        [(draw.normal(size=p.shape) - 0.5) * (40 if t % 13 == 12 else 1) for p in start]
        for t in range(250)
    ]
    expected, factors = by_the_formulas(start, gradients, lr, clipping_scale, period, k)
    assert (min(factors) < 0.5) == (clipping_scale is not None)

    params = [nn.Parameter(torch.tensor(p)) for p in start]
    settings = {"clipping_update_period": period, "size_update_period": k}
    optimizer = ScaledAdam(params, lr, clipping_scale, **settings)
    for t, grads in enumerate(gradients):
        if t == 55:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer = ScaledAdam(params)
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.tensor(grad)
        optimizer.step()
    for param, values in zip(params, expected, strict=True):
        np.testing.assert_allclose(param.detach().numpy(), values, rtol=1e-10, atol=0)


def stepped(net, steps):
    optimizer = ScaledAdam(net.named_parameters(), clipping_scale=2.0)
    for _ in range(steps):
        for parameter in net.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
    return optimizer


def test_it_names_the_parameter_that_dominates_a_clipped_step(caplog):
    optimizer = stepped(net := nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), 12)
    assert not caplog.records
    net[1].weight.grad *= 1000
    optimizer.step()
    assert "1.weight dominates: proportion=1, dominant_sumsq=" in caplog.text
    assert "grad_sumsq=9e+06" in caplog.text


def test_a_missing_gradient_moves_nothing_and_a_nan_is_dropped():
    optimizer = stepped(net := nn.Linear(3, 3), 2)
    before = copy.deepcopy(net)
    net.bias.grad = None
    net.weight.grad[0, 0] = math.nan
    optimizer.step()
    assert torch.equal(net.bias, before.bias) and net.weight.isfinite().all()
