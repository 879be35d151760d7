"""Parts of a dataset: a limited number of its samples, and a share that is held out."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, get_worker_info

from hookreg.components.data.in_memory import apply_transforms
from hookreg.core import rng
from hookreg.core.batch import named_tensors
from hookreg.core.errors import ConfigError
from hookreg.core.permutation import LazyPermutation

_TRANSFORMS = ("transform", "transforms")  # where torchvision's datasets keep theirs


def whole(dataset: Any) -> Any:
    return whole(dataset.dataset) if isinstance(dataset, Subset) else dataset


def limited(dataset: Any, limit: int, rank: int, world_size: int) -> Any:
    """The same samples in every run. They are drawn at random, since data is often sorted."""
    if isinstance(dataset, IterableDataset):
        return LimitedStream(dataset, len(range(rank, limit, world_size)))
    if limit >= len(dataset):
        return dataset
    return Subset(dataset, sorted(LazyPermutation(len(dataset), 0)[:limit].tolist()))


class LimitedStream(IterableDataset[Any]):
    def __init__(self, dataset: IterableDataset[Any], limit: int) -> None:
        self.dataset, self.limit = dataset, limit

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        own = range(worker.id, self.limit, worker.num_workers) if worker else range(self.limit)
        return islice(self.dataset, len(own))


def hold_out(dataset: Any, fraction: float, seed: int) -> tuple[Any, Any]:
    """What is left for training, and what is held out."""
    if hasattr(dataset, "hold_out"):
        rest, held = dataset.hold_out(fraction)
    else:
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(seed))
        parts = order.tensor_split([round(fraction * len(dataset))])
        held, rest = (Subset(dataset, sorted(part.tolist())) for part in parts)
    if not (len(rest) and len(held)):
        raise ConfigError(
            f"DATA.VAL.FRACTION: {fraction:g} of {len(dataset)} samples leaves the "
            f"{'validation' if len(rest) else 'training'} data empty."
        )
    return rest, held


def without_augmentation(dataset: Any, for_evaluation: Mapping[str, Any]) -> Any:
    """A shallow copy that has the transforms `for_evaluation`, or else its own, less the random."""
    twin = copy.copy(dataset)
    if isinstance(dataset, Subset):
        twin.dataset = without_augmentation(dataset.dataset, for_evaluation)
    elif isinstance(dataset, ConcatDataset):
        twin.datasets = [without_augmentation(part, for_evaluation) for part in dataset.datasets]
    elif given := {name: x for name, x in for_evaluation.items() if hasattr(dataset, name)}:
        vars(twin).update(given)
    elif getattr(dataset, "__dict__", {}).get("transform"):
        _drop_random_steps(twin)
    return twin


def transforms_of(dataset: Any) -> dict[str, Any]:
    own = getattr(whole(dataset), "__dict__", {})
    return {name: own[name] for name in _TRANSFORMS if own.get(name) is not None}


def is_random(dataset: Any) -> bool:
    return _draws(partial(_first_sample, dataset))[1]


def _drop_random_steps(dataset: Any) -> None:
    steps = dataset.transform
    if type(steps).__name__ == "Compose":
        steps = steps.transforms
    steps = list(steps) if isinstance(steps, list | tuple) else [steps]
    random: list[Any] = []

    def watched(step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result, is_drawn = _draws(partial(step, *arguments, **keywords))
        random.extend([step] * is_drawn)
        return result

    original, spies = dataset.transform, [partial(watched, step) for step in steps]
    dataset.transform = partial(apply_transforms, spies) if len(spies) > 1 else spies[0]
    shapes = _shapes(dataset)
    if not random:
        dataset.transform = original
        return
    kept = [step for step in steps if step not in random]
    for dataset.transform in (partial(apply_transforms, kept), None):
        if _shapes(dataset) == shapes:
            return
    names = ", ".join(dict.fromkeys(getattr(x, "__name__", type(x).__name__) for x in random))
    raise ConfigError(
        f"DATA.VAL.FRACTION reads its samples without augmentation, and without {names} they have "
        "another shape. Give the test dataset a transform, which they then take."
    )


def _draws(function: Callable[[], Any]) -> tuple[Any, bool]:
    """Its result, and whether it has used a global generator."""
    before = rng.fingerprint()
    return function(), rng.fingerprint() != before


def _first_sample(dataset: Any) -> Any:
    """Of the few at the start, the first that can be read. The run deals with the others."""
    for index in range(min(len(dataset), 8)):
        with suppress(Exception):
            return dataset[index]
    return None


def _shapes(dataset: Any) -> list[torch.Size]:
    return [tensor.shape for _, tensor in named_tensors(_first_sample(dataset))]
