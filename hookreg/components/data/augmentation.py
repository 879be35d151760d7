"""Reading training samples without their augmentation."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset

from hookreg._internal import rng
from hookreg._internal.trees import tensors_in
from hookreg.components.data.in_memory import apply_transforms
from hookreg.components.data.subsets import whole
from hookreg.core.errors import ConfigError

_TRANSFORMS = ("transform", "transforms")  # where torchvision's datasets keep theirs
_PROBED = 8  # samples


def without_augmentation(dataset: Any, for_evaluation: Mapping[str, Any]) -> Any:
    """Return a shallow copy of the dataset that applies no augmentation.

    The copy uses the transforms in `for_evaluation`, or else the dataset's own transform without
    its random steps.
    """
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
    """Return whether reading a sample uses random numbers, from a global or a private generator."""
    first, is_drawn = _draws(partial(_tensors, dataset))
    pairs = zip(first, _tensors(dataset), strict=False)
    return is_drawn or any(
        a.shape != b.shape or not a.isclose(b, 0, 0, True).all() for a, b in pairs
    )


def changed_scale(augmented: Any, plain: Any) -> str | None:
    """Describe both datasets' input mean and std, if augmentation cannot explain the gap."""
    if transforms_of(augmented) == transforms_of(plain):
        return None
    figures = []
    for dataset in (augmented, plain):
        inputs = [x for first in range(_PROBED) for x in _tensors(dataset, first)[:1]]
        if not inputs:
            return None
        both = torch.std_mean(torch.cat([x.flatten().double() for x in inputs]), correction=0)
        figures.append((both[1].item(), both[0].item()))
    (mean, std), (other_mean, other_std) = figures
    narrow, wide = sorted((std, other_std))
    if wide > 2 * narrow or abs(mean - other_mean) > wide:
        return " in training, and ".join(f"mean {x:.3g}, std {y:.3g}" for x, y in figures) + " now"
    return None


def _steps(transform: Any) -> Iterator[Any]:
    is_compose = type(transform).__name__ == "Compose"
    if is_compose or type(transform) in (list, tuple, nn.Sequential):
        for part in transform.transforms if is_compose else transform:
            yield from _steps(part)
    else:
        yield transform


def _drop_random_steps(dataset: Any) -> None:
    steps, random = list(_steps(dataset.transform)), list[Any]()

    def watched(step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result, is_drawn = _draws(partial(step, *arguments, **keywords))
        random.extend([step] * is_drawn)
        return result

    original, spies = dataset.transform, [partial(watched, step) for step in steps]
    dataset.transform = partial(apply_transforms, spies) if len(spies) > 1 else spies[0]
    shapes = [tensor.shape for tensor in _tensors(dataset)]
    if not random:
        dataset.transform = original
        return
    kept = [x for step in steps for x in (_centred(step) if step in random else [step])]
    for dataset.transform in [partial(apply_transforms, kept)] + [None] * (not kept):
        if [tensor.shape for tensor in _tensors(dataset)] == shapes:
            break
    else:
        names = ", ".join(dict.fromkeys(getattr(x, "__name__", type(x).__name__) for x in random))
        raise ConfigError(
            f"DATA.VAL.FRACTION reads its samples without augmentation, and without {names} they "
            "have another shape. Give the test dataset a transform, which they then take."
        )


def _centred(step: Any) -> list[Any]:
    """Return the replacement for a random transform: a center crop, or nothing.

    Only the random crops of torchvision and timm get a center crop.
    """
    name, library = type(step).__name__, type(step).__module__.partition(".")[0]
    is_crop = name.startswith(("RandomCrop", "RandomResizedCrop"))
    if not is_crop or library not in ("torchvision", "timm"):
        return []
    transforms = importlib.import_module("torchvision.transforms")
    crop = transforms.CenterCrop(step.size)
    return [transforms.Resize(max(step.size)), crop] if "Resized" in name else [crop]


def _draws(function: Callable[[], Any]) -> tuple[Any, bool]:
    """Call `function`, and return its result and whether it used a global random generator."""
    before = rng.fingerprint()
    return function(), rng.fingerprint() != before


def _tensors(dataset: Any, first: int = 0) -> list[Tensor]:
    """Return the tensors of the first readable sample, trying a few from index `first`.

    Unreadable samples are left for the run itself to handle.
    """
    for index in range(first, min(len(dataset), _PROBED)):
        with suppress(Exception):
            return [x for x in tensors_in(dataset[index]) if x.layout is torch.strided]
    return []
