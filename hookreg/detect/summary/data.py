"""The summary's lines on the data that was trained on, and on evaluation."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hookreg._internal.deferred_scalars import Reading
from hookreg._internal.trees import tensors_in
from hookreg.core.records import NO_LOADER, BatchRecord, LoaderRecord
from hookreg.core.script import ModelRecord, Use
from hookreg.core.task import Task
from hookreg.detect.summary.wording import is_one_of_several, own_models, owner, plural, type_name
from hookreg.runs.folder.summary import Line

MAX_SETS = 16
_MAX_VALUES = 2**16


@dataclass
class _Set:
    """What has been read of one dataset, for training or for evaluation."""

    name: str
    loader: LoaderRecord
    passes: int = 0
    batches: int = 0
    size: int = 0  # of the largest batch
    place: tuple[int, int, int | None] = (-1, -1, None)  # the latest batch's pass and number
    is_used: bool = False  # by an update. The next optimizer's first batch is shown to this one too
    uses: set[Use] = field(default_factory=set)


class DataFacts:
    """Counts the batches of each dataset, and measures the first input."""

    def __init__(self) -> None:
        self._sets: dict[tuple[str, int], _Set] = {}
        self._sizes = Counter[int | None]()  # of the training batches that are no loader's
        self._input: tuple[str, Reading] | None = None
        self._has_looked = False

    def count(self, task: Task, batch: BatchRecord) -> None:
        is_training = batch.split == "train"
        if is_training and not self._has_looked:
            self._has_looked, self._input = True, _measure(task, batch)
        if (loader := batch.loader) is None:
            self._sizes[batch.size] += is_training
            return
        if (seen := self._sets.get(key := (batch.split, loader.dataset_id))) is None:
            if len(self._sets) == MAX_SETS:
                return
            seen = self._sets[key] = _Set(batch.split, loader)
        # An evaluation's pass ends when training goes on.
        place = batch.epoch, 0 if is_training else task.iteration, batch.number
        seen.passes += place[:2] != seen.place[:2]
        seen.batches += place != seen.place or batch.number is None
        seen.place, seen.size = place, max(seen.size, _loaded_size(loader) or batch.size or 0)
        seen.is_used |= not task.accumulating
        if not is_training and batch.calls:
            seen.uses.add(Use(batch.calls[0].training, batch.calls[0].has_graph))

    def lines(self, task: Task) -> Iterator[Line]:
        trained = [x for x in self._sets.values() if x.name == "train"]
        trained = [x for x in trained if x.is_used] or trained[:1]
        alike = Counter(_training(task, x, is_alone=len(trained) == 1) for x in trained)
        texts = [x + f", for each of {n} such datasets" * (n > 1) for x, n in alike.items()][:2]
        texts += ["and further datasets"] * (len(alike) > 2 or len(self._sets) == MAX_SETS)
        if not trained and (sizes := sorted(x for x in +self._sizes if x)):
            span = f"{sizes[0]:,}" + f" to {sizes[-1]:,}" * (len(sizes) > 1)
            history = task.run_state.history
            passes = round(history.batches / max(history.updates, 1))
            each = f", with {passes} backward passes for each update" * (passes > 1)
            texts.append(f"{owner(task)}from no DataLoader, in batches of {span}{each}")
        if self._input is not None:
            low, high, *moments = task.readings.arrived(self._input[1])
            spread = ", mean {:.3g}, std {:.3g}".format(*moments) if moments else ""
            texts.append(
                f"{owner(task)}first input {self._input[0]}, {low:.3g} to {high:.3g}{spread}"
            )
        yield from ({"topic": "Data", "text": text} for text in texts)
        yield from ({"topic": "Evaluation", "text": text} for text in self._evaluations(task))
        if all(x.name == "train" for x in self._sets.values()):
            yield from (line for model in own_models(task) for line in call_lines(model))
        if task.run_state.history.updates and not self._sets:
            text = "the data's order, repeats and overlap: no DataLoader was seen"
            yield {"topic": "Unchecked", "text": text}

    def _evaluations(self, task: Task) -> Iterator[str]:
        evaluated = [x for x in self._sets.values() if x.name not in ("train", NO_LOADER)]
        for seen in evaluated:
            size, whole = seen.loader.size, _samples(seen.loader)
            if ("train", seen.loader.dataset_id) in self._sets:
                whole = "the training set"
            is_part = seen.batches < seen.passes * (seen.loader.batches or 0)
            how = "".join(f", {_use(x)}" for x in sorted(seen.uses))
            left_out = (size or 0) - seen.size * (seen.loader.batches or math.inf)
            if seen.loader.drops_last and left_out > 0 and not task.dist.is_distributed:
                how += f"; drop_last leaves out {left_out:,}"
            name = "" if seen.name.startswith("evaluation") else f"{seen.name}: "
            passes = plural(seen.passes, "pass", "es")
            yield f"{owner(task)}{name}{passes} over {'a part of ' * is_part}{whole}{how}"


def call_lines(model: ModelRecord) -> Iterator[Line]:
    """Yield a line for each way in which a model that trains is called outside training."""
    for use, count in (+model.evaluations).items():
        calls = plural(count, "call") + " without gradients" * (not use.has_graph)
        text = f"{model.label}: {calls}, {_use(use)}"
        yield {"topic": "Evaluation", "text": text, "called": model.label}


def _loaded_size(loader: LoaderRecord) -> int | None:
    return loader.batch_size and min(loader.batch_size, loader.size or loader.batch_size)


def _samples(loader: LoaderRecord) -> str:
    unknown = "a stream" if loader.is_stream else "what its sampler draws"
    unit = "sample" if loader.collates else "item"
    return unknown if loader.size is None else plural(loader.size, unit)


def _use(use: Use) -> str:
    return f"in {'training' if use.training else 'eval'} mode{' with gradients' * use.has_graph}"


def _training(task: Task, seen: _Set, *, is_alone: bool) -> str:
    loader, history = seen.loader, task.run_state.history
    parts = [_samples(loader)]
    if loader.is_shuffled is not None:
        parts.append("shuffled" if loader.is_shuffled else "not shuffled")
    if seen.passes == 1 and seen.batches < (loader.batches or 0):
        parts.append(f"{seen.batches:,} of {loader.batches:,} batches of one epoch")
    elif loader.batches is None and seen.batches < seen.passes * _whole_batches(task, seen):
        parts.append(
            f"{plural(seen.batches, 'batch', 'es')} in {plural(seen.passes, 'pass', 'es')}"
        )
    else:
        epochs = seen.batches / loader.batches if loader.batches else seen.passes
        if epochs < seen.passes - 1:
            parts.append(
                f"{seen.passes:,} passes that read {seen.batches / seen.passes:.3g} of its "
                f"{loader.batches:,} batches on average"
            )
        elif epochs < seen.passes:
            parts.append(f"{epochs:,.1f} epochs")
        else:
            parts.append(plural(seen.passes, "epoch"))
    text = f"train: {', '.join(parts)}"
    batches = round(min(seen.batches, history.batches) / max(history.updates, 1))
    if not seen.size:
        return text
    if not (is_alone and batches):
        return f"{text}; batches of {seen.size:,}"
    factors = [f"{seen.size:,}", *([f"{batches} batches"] * (batches > 1))]
    total = seen.size * batches
    if task.dist.is_distributed and not is_one_of_several(task):
        factors.append(f"{task.dist.total(1)} ranks")
        total = task.dist.total(total)
    text += f"; {total:,} for each update" + f" ({' x '.join(factors)})" * (len(factors) > 1)
    return text + f" on rank 0 of {task.dist.total(1)}" * is_one_of_several(task)


def _whole_batches(task: Task, seen: _Set) -> float:
    """Return the number of full batches in this rank's share of a set, or infinity if unknown."""
    size = seen.loader.size
    return size // task.dist.total(seen.size) if size and seen.size else math.inf


def _measure(task: Task, batch: BatchRecord) -> tuple[str, Reading] | None:
    """Return the type and shape of the first tensor of data, with its range and its moments."""
    tensor = next((x for x in tensors_in(batch.inputs) if not x.requires_grad), None)
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if tensor.numel() < 2 or tensor.is_complex() or tensor.is_quantized or tensor.is_meta:
        return None
    values = tensor.flatten()[:: math.ceil(tensor.numel() / _MAX_VALUES) | 1].float()
    figures = [*values.aminmax(), *([values.mean(), values.std()] * tensor.is_floating_point())]
    return f"{type_name(tensor.dtype)} {list(tensor.shape)}", task.readings.later(figures)
