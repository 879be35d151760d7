"""Losses by name. Each is a mean over its batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

from pydantic import Field
from torch import nn

from hookreg.components.self_supervised.deepcluster import DeepClusterV2Loss
from hookreg.components.self_supervised.moco import MoCoLoss
from hookreg.components.self_supervised.swav import SwAVLoss, SwAVMomentumLoss


def cross_entropy(label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0) -> nn.Module:
    return nn.CrossEntropyLoss(label_smoothing=label_smoothing)


LOSSES: dict[str, Callable[..., nn.Module]] = {
    "cross_entropy": cross_entropy,
    "moco_loss": MoCoLoss,
    "swav_loss": SwAVLoss,
    "swav_momentum_loss": SwAVMomentumLoss,
    "deepclusterv2_loss": DeepClusterV2Loss,
}
