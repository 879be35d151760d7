"""Mixup, as a hook that changes each training batch."""

import torch
from torch.nn import functional as F

import hookreg


@hookreg.register_hook("mixup")
class Mixup(hookreg.Hook):
    """Blends each sample and its label with those of the sample before it."""

    def __init__(self, classes: int, alpha: float = 0.2) -> None:
        self.classes = classes
        self.shares = torch.distributions.Beta(alpha, alpha)

    def on_batch_start(self, task: hookreg.Task) -> None:
        if task.train:
            inputs, labels = task.last_batch.sample
            targets, share = F.one_hot(labels, self.classes).float(), self.shares.sample().item()
            task.last_batch.sample = [x.lerp(x.roll(1, 0), share) for x in (inputs, targets)]
