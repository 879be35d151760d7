"""Base classes for the self-supervised losses, and the task that gives them their views.

A loss only reads its queue, memory bank or momentum network. The loss's hook writes to them after
an optimizer step. So a test batch or a skipped step changes no state, and a bad step can be run
again without hooks.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any, ClassVar, TypedDict

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from hookreg._internal.trees import to_device
from hookreg.components.self_supervised.encoder import Encoded, Encoder
from hookreg.components.self_supervised.views import RandomViews
from hookreg.core.collectives import Collectives
from hookreg.core.errors import ConfigError
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task, Traits, batch_part

Momentum = Annotated[float, Field(ge=0, le=1)]
Crops = Annotated[Sequence[NonNegativeInt], Field(min_length=1)]


class ViewBatch(TypedDict):
    """Holds a batch with its augmented views, as `ViewTask.prepare` returns it."""

    input: Any
    target: Any
    views: list[Tensor]
    index: Tensor | None  # in the dataset
    is_filler: bool  # a filler batch must not affect other ranks' results


class ViewLoss(nn.Module):
    """The base class of the self-supervised losses, which compare several views of each sample."""

    embedding_dim: int
    num_prototypes: Sequence[int] = ()
    # Attributes and not buffers, which the loop would copy at every step in case it is skipped.
    saved: ClassVar[Sequence[str]] = ()

    def __init__(self) -> None:
        super().__init__()
        self.device = torch.device("cpu")
        self.latest = torch.empty(0)  # what the last batch has for the queue or the bank

    def attach(self, model: Encoder) -> None:
        """Set the loss up for the model and its device. This runs before any state is restored."""
        self.device = next(model.parameters()).device

    def trained_views(self, views: list[Tensor]) -> list[Tensor]:
        return views

    def full_precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, enabled=False)

    def get_extra_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.saved}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        vars(self).update(to_device(state, self.device))


def chosen_crops(key: str, crops: Sequence[int], views: int) -> list[int]:
    if max(crops) >= views:
        raise ConfigError(f"{key} is {list(crops)}, but the views are numbered 0 to {views - 1}.")
    return list(crops)


def pick(tensor: Tensor, crops: Sequence[int]) -> Tensor:
    """Return `tensor[crops]`, without the blocking copy of the index list to the device."""
    return torch.stack([tensor[crop] for crop in crops])


class ViewTask(Task):
    """A task that makes several views of each batch, and trains an `Encoder` with a `ViewLoss`."""

    loss: ViewLoss
    views: RandomViews
    # Counting the labels that the loss makes would cost a device sync.
    task_traits = Traits(follows_loss=False)

    def prepare(self, batch: BatchRecord) -> ViewBatch:
        given = batch_part(batch.sample, "input")
        views = self.views(given) if isinstance(given, Tensor) else list(given)
        if len(views) < 2:
            raise ConfigError(f"This loss needs 2 views or more, and the data gave {len(views)}.")
        index = None if batch.indices is None else torch.as_tensor(batch.indices)
        return {
            "input": given,
            "target": self.batch_target(batch.sample),
            "views": views,
            "index": to_device(index, self.device),
            "is_filler": batch.is_filler,
        }

    def forward(self, batch: ViewBatch) -> Encoded:
        encoded: Encoded = self.model(self.loss.trained_views(batch["views"]))
        return encoded

    def compute_loss(self, output: Encoded, batch: ViewBatch) -> Tensor:
        # In a test phase the ranks have different numbers of batches, so each is on its own.
        loss: Tensor = self.loss(output, batch, self.dist if self.train else Collectives())
        return loss
