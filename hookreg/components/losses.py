"""Losses by name. Each is a mean over its batch."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field
from torch import nn

from hookreg.components.self_supervised.deepcluster import DeepClusterV2Loss
from hookreg.components.self_supervised.moco import MoCoLoss
from hookreg.components.self_supervised.swav import SwAVLoss, SwAVMomentumLoss
from hookreg.core.registry import register_loss


@register_loss("cross_entropy")
def cross_entropy(label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0) -> nn.Module:
    return nn.CrossEntropyLoss(label_smoothing=label_smoothing)


register_loss("moco_loss")(MoCoLoss)
register_loss("swav_loss")(SwAVLoss)
register_loss("swav_momentum_loss")(SwAVMomentumLoss)
register_loss("deepclusterv2_loss")(DeepClusterV2Loss)
