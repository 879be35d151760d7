"""Judges a network's features by a vote among the nearest training samples."""

from __future__ import annotations

from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from hookreg._internal.modules import named_modules
from hookreg.components.meters import Accuracy
from hookreg.core.errors import ConfigError, did_you_mean
from hookreg.core.hook import Hook, Stage
from hookreg.core.registry import register_hook
from hookreg.core.task import Task, batch_part
from hookreg.data.rereading import SampleBeforeForward, generators_preserved


@register_hook("knn")
class Knn(Hook):
    """Evaluates a layer's features by k-nearest-neighbour classification on the training set.

    Each of the `k` nearest samples by cosine votes with the weight exp(cosine / temperature).
    """

    stage = Stage.REPORT
    reads_checkpoints = False
    needs_runner = follows_one_loss = True

    def __init__(
        self,
        k: PositiveInt = 20,
        temperature: PositiveFloat = 0.07,
        layer: str = "trunk",
        max_samples: PositiveInt | None = 50_000,
    ) -> None:
        self.k = k
        self.temperature = temperature
        self.layer = layer
        self.max_samples = max_samples
        self._top1 = Accuracy()
        self._bank = self._labels = torch.empty(0)

    def on_start(self, task: Task) -> None:
        if not task.run_state.splits.evaluated:
            return
        modules = named_modules(task.base_model)
        if self.layer not in modules:
            hint = f"{did_you_mean(self.layer, modules)} '' is the whole model."
            raise ConfigError(f"HOOKS.{self.name}.layer: the model has no {self.layer}.{hint}")
        self._module = modules[self.layer]
        self._samples = task.services.samples("train", needed_by=self.name)
        self._batch_size = task.services.batch_size("test")
        with generators_preserved(task.train_data):
            _labels(task, next(self._samples.read(torch.zeros(1, 1, dtype=torch.int64))))
        self._sample = SampleBeforeForward(task, lambda: not task.train)
        task.hook_meters[f"{self.name}_top1"] = self._top1, ["val", "test"]

    def on_phase_start(self, task: Task) -> None:
        if task.train:
            return
        fixed = torch.Generator().manual_seed(0)
        chosen = torch.randperm(len(self._samples), generator=fixed)[: self.max_samples]
        # With too few samples for all ranks, the rest run one, only to know the shapes.
        own = task.dist.own_share(chosen)
        batches = self._samples.read((own if len(own) else chosen).split(self._batch_size))
        with generators_preserved(task.train_data):
            features, targets = zip(
                *((self._features(task, x), _labels(task, x)) for x in batches), strict=True
            )
        bank, labels = (task.dist.all_gather(torch.cat(x)[: len(own)]) for x in (features, targets))
        usable = (labels >= 0) & bank.isfinite().all(1)
        self._bank, self._labels = bank[usable], labels[usable]
        self._classes = max(int(labels.max()) + 1, 2)

    def on_loss_and_meter(self, task: Task) -> None:
        if task.train or task.services.step_is_vetoed():
            return
        batch = self._sample.take()
        cosines = self._features(task, batch) @ self._bank.T
        closest, rows = cosines.topk(min(self.k, len(self._bank)))
        votes = closest.new_zeros(len(closest), self._classes)
        votes.scatter_add_(1, self._labels[rows], (closest / self.temperature).softmax(1))
        self._top1.update(votes, _labels(task, batch))

    def on_phase_end(self, task: Task) -> None:
        self._bank = self._labels = torch.empty(0)

    @torch.no_grad()
    def _features(self, task: Task, batch: Any) -> Tensor:
        given, seen = batch_part(batch, "input"), list[Any]()
        with (
            self._module.register_forward_hook(lambda _, __, output: seen.append(output)),
            torch.compiler.set_stance("force_eager"),
            task.autocast(),
        ):
            task.base_model(given[0] if isinstance(given, list | tuple) else given)
        if not (seen and isinstance(seen[-1], Tensor)):
            raise ConfigError(f"HOOKS.{self.name}.layer: '{self.layer}' gave no tensor.")
        return F.normalize(seen[-1].flatten(1).float(), dim=1)


def _labels(task: Task, batch: Any) -> Tensor:
    labels = task.batch_target(batch)
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.ndim != 1:
        raise ConfigError(
            "The k-NN vote needs a class number as each sample's target. Turn it off with "
            "++HOOKS.knn.enabled=false."
        )
    return labels.long()
