"""A small generative adversarial network, and the task that trains it with two optimizers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from hookreg.core.errors import ConfigError
from hookreg.core.registry import TASKS, register_model
from hookreg.core.task import Task, batch_part


@register_model("gan")
class Gan(nn.Module):
    """A generator of samples with values from 0 to 1, and a critic that scores samples as real."""

    def __init__(
        self, input_shape: Sequence[PositiveInt], noise: PositiveInt = 32, width: PositiveInt = 128
    ) -> None:
        super().__init__()
        features, self.noise = math.prod(input_shape), noise
        self.generator = nn.Sequential(
            *_layers(noise, width, features), nn.Sigmoid(), nn.Unflatten(1, tuple(input_shape))
        )
        self.critic = nn.Sequential(nn.Flatten(), *_layers(features, width, 1))

    def forward(self, real: Tensor, trains_critic: bool) -> Tensor:
        """Score as many new samples as there are real ones, after those if the critic trains."""
        fake = self.generator(torch.randn(len(real), self.noise, device=real.device))
        scores: Tensor = self.critic(torch.cat([real, fake.detach()]) if trains_critic else fake)
        return scores


def _layers(inputs: int, width: int, outputs: int) -> list[nn.Module]:
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width)]
    return [*hidden, nn.LeakyReLU(0.2), nn.Linear(width, outputs)]


@TASKS.register("gan")
class GanTask(Task):
    """A task for `Gan`, with the non-saturating loss and the optimizers critic and generator."""

    def forward(self, batch: Any) -> Any:
        if self.optimizer_name not in ("critic", "generator"):
            raise ConfigError("TASK=gan needs critic and generator in OPTIMIZER.alternate.")
        return self.model(batch_part(batch, "input"), self.optimizer_name == "critic")

    def compute_loss(self, output: Tensor, batch: Any) -> Tensor:
        if self.optimizer_name == "generator":
            return F.softplus(-output).mean()
        real, fake = output.chunk(2)
        return F.softplus(-real).mean() + F.softplus(fake).mean()
