"""Distillation, as a hook that adds a term to the loss."""

import torch
from torch import nn
from torch.nn import functional as F

import hookreg


@hookreg.register_hook("distillation")
class Distillation(hookreg.Hook):
    """Draws the model's softened predictions towards a teacher's."""

    def __init__(self, teacher: nn.Module, weights: str, temperature: float = 2.0) -> None:
        self.teacher, self.weights, self.temperature = teacher, weights, temperature

    def on_start(self, task: hookreg.Task) -> None:
        self.teacher.load_state_dict(torch.load(self.weights, weights_only=True))
        self.teacher.to(task.device).eval()

    def on_forward(self, task: hookreg.Task) -> None:
        if task.train:
            with torch.no_grad():
                wanted = self.teacher(task.last_batch.sample[0]) / self.temperature
            predicted = F.log_softmax(task.last_batch.model_output / self.temperature, dim=1)
            distance = F.kl_div(predicted, wanted.softmax(1), reduction="batchmean")
            task.add_loss("distillation", self.temperature**2 * distance)
