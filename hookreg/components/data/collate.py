"""Collate functions by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import default_collate

from hookreg.core.batch_parts import TARGET_KEYS
from hookreg.core.registry import COLLATE_FUNCTIONS


@COLLATE_FUNCTIONS.register("pad")
@dataclass
class Pad:
    """Pads each tensor at its ends to the largest in the batch, and stacks them."""

    value: float = 0
    label_value: float = -100

    def __call__(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        if isinstance(first, Mapping):
            if "input_ids" in first and "attention_mask" not in first:
                samples = [{**x, "attention_mask": [1] * len(x["input_ids"])} for x in samples]
            return {key: self._stack([x[key] for x in samples], key) for key in samples[0]}
        if isinstance(first, list | tuple) and not _is_numbers(first):
            keys = ["input", "target"] if len(first) == 2 else [""] * len(first)
            return list(map(self._stack, zip(*samples, strict=True), keys))
        return self._stack(samples, "input")

    def _stack(self, values: Sequence[Any], key: str) -> Any:
        if not all(isinstance(x, Tensor | np.ndarray) or _is_numbers(x) for x in values):
            return default_collate(list(values))
        tensors = [torch.as_tensor(value) for value in values]
        dtype = next((x.dtype for x in tensors if x.numel()), None)  # an empty list has no type
        fill = 0 if str(key).endswith(("mask", "type_ids")) else self.value
        if key in TARGET_KEYS and dtype in (torch.int32, torch.int64):
            fill = self.label_value
        largest = [max(sizes) for sizes in zip(*(x.shape for x in tensors), strict=True)]

        def padded(tensor: Tensor) -> Tensor:
            gaps = [size - own for size, own in zip(largest, tensor.shape, strict=True)]
            ends = [end for gap in reversed(gaps) for end in (0, gap)]
            return F.pad(tensor, ends, value=fill).to(dtype)

        return torch.stack([padded(tensor) for tensor in tensors])


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Number) for item in value[:2])


@COLLATE_FUNCTIONS.register("list")
class AsLists:
    """A list for each field of the samples, with nothing stacked."""

    def __call__(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        if isinstance(first, Mapping):
            return {key: [sample[key] for sample in samples] for key in first}
        if isinstance(first, list | tuple):
            return [list(field) for field in zip(*samples, strict=True)]
        return list(samples)
