"""How many samples a batch has, and where they lie in it.

A loader with a batch size says how many. Otherwise the size is the only one that the input and the
target both allow. Where they allow several or none, the size is unknown, and nothing guesses it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from hookreg._internal.batch_parts import first_tensor, is_uniform, length, parts, target_of
from hookreg.core.records import BatchRecord, Layout

Sizes = set[tuple[int, Layout]]


def loader_sizes(loader: Any) -> Callable[[int], int | None]:
    """Return a function that gives the samples in a loader's n-th batch, if the loader says.

    A stream's last batch may have fewer.
    """
    size = getattr(loader, "batch_size", None)
    size = size or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    if not isinstance(size, int) or size < 1:
        return lambda _: None
    last, rest = -1, 0
    with suppress(TypeError, AttributeError, NotImplementedError):
        last, rest = divmod(len((loader.batch_sampler or loader).sampler), size)
    return lambda number: rest if number == last and rest else size


class BatchSizer:
    """Measures the batches of one model, whose layers say whether time may come first."""

    def __init__(self, model: nn.Module) -> None:
        self._may_be_time_first = any(
            isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention)
            and not getattr(module, "batch_first", False)
            for module in model.modules()
        )

    def measure(self, batch: BatchRecord, value: Any, loaded: int | None = None) -> None:
        """Set `batch.size` and `batch.layout` from `value`, of which the loader read `loaded`."""
        if not self._may_be_time_first and (rows := _rows_of_pair(value, loaded)):
            batch.size, batch.layout = rows, "rows"
            return
        inputs, target = _input_of(value), target_of(value)
        sizes = self._sizes(inputs)
        # A list of like things may be the samples themselves, but a pair is an input and a target.
        may_be_samples = is_uniform(value) and not _of_count(sizes, loaded)
        if may_be_samples and (len(value) == loaded or len(value) != 2):
            sizes.add((len(value), "items"))
        if not (chosen := _of_count(sizes, loaded)):
            # A stream's last batch is short, and a collate function may drop or repeat samples.
            chosen = self._allowed_by(target, inputs, sizes)
        counts = {count for count, _ in chosen}
        batch.size = counts.pop() if len(counts) == 1 else loaded
        batch.layout = chosen.pop()[1] if len(chosen) == 1 else None

    def _sizes(self, part: Any) -> Sizes:
        """Return each number of samples that a tensor or a list may hold, with its layout."""
        if part is None:
            return set()
        if isinstance(part, Tensor | PackedSequence):
            sizes: Sizes = {(length(part), "rows")}
            if self._may_be_time_first and isinstance(part, Tensor) and _may_be_sequences(part):
                sizes.add((part.shape[1], "columns"))
            return sizes
        # Its items are samples, or else each is a whole batch: a view, or one of many inputs.
        inner = [self._sizes(next(parts(item), None)) for item in part]
        return {(len(part), "items"), *set.intersection(*inner)}

    def _allowed_by(self, target: Any, inputs: Any, sizes: Sizes) -> Sizes:
        """Return those of the inputs' possible `sizes` that the target's shape agrees with."""
        labels = next(parts(target), None)
        if labels is None or labels is inputs:
            return sizes
        first = first_tensor(inputs)
        counts = {count for count, _ in self._sizes(labels)}
        if isinstance(labels, Tensor) and self._may_be_time_first and not labels.is_nested:
            counts.update(labels.shape[:2])
        agreed = {size for size in sizes if size[0] in counts}
        # Labels for each step of each sequence may be flattened, and then allow both.
        if not agreed and isinstance(first, Tensor) and not first.is_nested and first.ndim > 1:
            return sizes if first.shape[:2].numel() in counts else set()
        return agreed


def _of_count(sizes: Sizes, count: int | None) -> Sizes:
    return {size for size in sizes if size[0] == count}


def _input_of(batch: Any) -> Any:
    """Return the first tensor or list in a batch. A top-level list counts as a list of fields."""
    has_fields = isinstance(batch, list | tuple) and not isinstance(batch, PackedSequence)
    found = [part for field in (batch if has_fields else [batch]) for part in parts(field)]
    return next((part for part in found if first_tensor(part) is not None), next(iter(found), None))


def _may_be_sequences(tensor: Tensor) -> bool:
    """Return whether a tensor has the shape of a batch of sequences, of vectors or of tokens."""
    if tensor.is_nested:
        return False
    return tensor.ndim == 3 or (tensor.ndim == 2 and not tensor.is_floating_point())


def _rows_of_pair(batch: Any, loaded: int | None) -> int | None:
    """Return the rows of an ordinary (input, target) batch that leaves no doubt, quickly."""
    if type(batch) is dict and len(batch) == 2:
        batch = batch.get("input"), batch.get("target")
    if not (type(batch) in (list, tuple) and batch and (rows := _rows(batch[0]))):
        return None
    is_confirmed = len(batch) == 2 and _rows(batch[1]) == rows if loaded is None else rows == loaded
    return rows if is_confirmed else None


def _rows(value: Any) -> int | None:
    return value.shape[0] if type(value) is Tensor and value.ndim and not value.is_nested else None
