"""How many samples a batch has, and where they lie in it. Nothing else decides that.

The batch's shapes say which sizes fit. The choice among them goes to the loader, then to the
batch's other parts, then to the model's layers. With no evidence it is the first dimension.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from hookreg.core.batch import LastBatch, Layout, Size
from hookreg.core.batch_parts import first_tensor, is_uniform, length, members, parts, target_of
from hookreg.core.input_layers import InputLayers
from hookreg.core.log import log

_PLACES: dict[Layout, str] = {
    "rows": "along its first dimension",
    "columns": "along its second dimension, with time first",
    "items": "as the items of a list",
}


def loader_sizes(loader: Any) -> Callable[[int], int | None]:
    """The samples that a loader puts in its n-th batch, if it says. A stream may end on fewer."""
    size = getattr(loader, "batch_size", None)
    size = size or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    if not isinstance(size, int) or size < 1:
        return lambda _: None
    last, rest = -1, 0
    with suppress(TypeError, AttributeError, NotImplementedError):
        last, rest = divmod(len((loader.batch_sampler or loader).sampler), size)
    return lambda number: rest if number == last and rest else size


class BatchSizer:
    def __init__(self, model: nn.Module) -> None:
        self.layers = InputLayers(model)
        self._layout: Layout | None = None  # of the last batch that left no doubt. It breaks ties.
        self._has_warned = False

    def measure(self, batch: LastBatch, value: Any, expected: int | None = None) -> None:
        """Give `batch` the size of `value`. `expected` is what the sampler or the loader says."""
        if not self.layers.time_first and (rows := _plain_size(value, expected)):
            batch.size = rows
            return
        sizes = self._sizes(value, expected)
        if not sizes:
            batch.size = expected
            return
        batch.size, batch.layout = sizes[0]
        batch.other_size = sizes[1] if len(sizes) > 1 else None
        if len(sizes) == 1:
            self._layout = batch.layout

    def confirm(self, batch: LastBatch, remedy: str | None) -> None:
        """After the forward pass of a batch that two sizes fit. `remedy` is for a notice."""
        other, seen = batch.other_size, self.layers.seen
        assert other is not None and batch.size is not None
        is_known = other.samples == batch.size
        if "columns" in (other.layout, batch.layout) and seen is not None:
            is_known = True
            if other.samples != batch.size:
                self._layout = other.layout if seen.sequences == other.samples else batch.layout
            elif seen.is_input_of(batch.sample):
                self._layout = "columns"
        if is_known:
            self.follow(batch)
        elif remedy is not None and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Notice: the size of a batch is ambiguous: it has %d samples %s, or %d %s. It "
                "counts as %d. To weigh its loss otherwise, or to silence this, %s.",
                *(batch.size, _PLACES[batch.layout], other.samples, _PLACES[other.layout]),
                *(batch.size, remedy),
            )
        batch.other_size = None

    def follow(self, batch: LastBatch) -> None:
        """Where two sizes fit, take the one that is laid out as in the batches before."""
        if (other := batch.other_size) is not None and other.layout == self._layout:
            assert batch.size is not None
            batch.other_size = Size(batch.size, batch.layout)
            batch.size, batch.layout = other

    def _sizes(self, value: Any, expected: int | None) -> list[Size]:
        """Those that fit equally well, the likeliest first."""
        found = list(parts(value))
        if is_uniform(value) and not self._is_list_of_samples(value, expected):
            found = [part for member in value for part in parts(member)]
        elif is_uniform(value) and not _may_be_fields(value, expected, self.layers):
            return [Size(len(value), "items")]
        lead = next((part for part in found if first_tensor(part) is not None), None)
        if lead is None:
            return [Size(len(found[0]), "items")] if found else []
        if isinstance(lead, Tensor | PackedSequence):
            return self._of_tensor(lead, target_of(value), expected)
        others = [part for part in found if part is not lead]
        return self._of_list(lead, others, None if lead is value else target_of(value), expected)

    def _is_list_of_samples(self, batch: Any, expected: int | None) -> bool:
        """Whether it could be one. A batch of like things is more often an input and a target."""
        firsts = [first_tensor(item) for item in batch]
        if not isinstance(first := firsts[0], Tensor):
            return first is None and not is_uniform(batch[0])
        if len(batch) == 2 and any(map(is_uniform, parts(batch[0]))) and expected != 2:
            return False  # such as images and their masks
        if expected == len(batch):
            return True
        if expected is not None and expected in _dimensions(first):
            return False
        if self.layers.is_one_sample(first):
            return len(batch) != 2
        is_shared = len({length(x) for x in firsts if x is not None}) == 1
        return len(batch) > (3 if is_shared else 2)

    def _of_tensor(self, tensor: Any, target: Any, expected: int | None) -> list[Size]:
        rows = Size(length(tensor), "rows")
        if len(shape := _dimensions(tensor)) < 2 or self.layers.is_batch_of_images(tensor):
            return [rows]
        columns, has_layers = Size(shape[1], "columns"), bool(self.layers.time_first)
        if rows.samples == columns.samples:
            return [rows, columns] if has_layers or self._layout == "columns" else [rows]
        lead: Any = next(parts(target), None)
        labels = (len(lead),) if is_uniform(lead) and not _holds_batches(lead) else ()
        labels_shape = labels or _dimensions(first_tensor(lead))
        # Labels for each step of each sequence, in any order or flattened, fit both.
        fits_both = labels_shape in (shape, shape[::-1]) or shape[0] * shape[1] in labels_shape[:1]
        leading = None if fits_both or not labels_shape else labels_shape[0]
        if rows.samples in (expected, leading) and not (has_layers and expected == shape[1]):
            return [rows]
        is_sequence = tensor.ndim == 3 or (tensor.ndim == 2 and not tensor.is_floating_point())
        if columns.samples == expected and (is_sequence or has_layers or leading == expected):
            return [columns]
        if columns.samples == leading and (is_sequence or has_layers):
            return [columns]
        if has_layers:
            return [rows, columns]
        is_short = expected is not None and columns.samples < expected
        return [columns if is_short and self._layout == "columns" else rows]

    def _of_list(
        self, items: Any, others: list[Any], target: Any, expected: int | None
    ) -> list[Size]:
        """Its items are samples, or else each is a whole batch: a view, or one of many inputs."""
        first = first_tensor(items[0])
        listed = Size(len(items), "items")
        if not isinstance(first, Tensor) or first.is_nested:
            return [listed] if first is None else [Size(length(first), "rows")]
        inner = next(part for part in parts(items[0]) if first_tensor(part) is not None)
        if isinstance(inner, Tensor):
            inside = self._of_tensor(inner, target, expected)
        else:
            inside = self._of_list(inner, others, target, expected)
            if inside[0].layout == "items" and inside[0].samples == listed.samples:
                return [listed]
        sizes = [*inside, listed]

        def keep(test: Callable[[Size], object]) -> None:
            sizes[:] = [size for size in sizes if test(size)] or sizes

        keep(lambda size: size.samples == expected)
        votes = {size: sum(_agrees(part, size) for part in others) for size in sizes}
        keep(lambda size: votes[size] == max(votes.values()))
        if self.layers.is_one_sample(first) or any(map(_are_annotations, others)):
            keep(lambda size: size == listed)
        if self.layers.is_batch_of_images(first):
            keep(lambda size: size != listed)
        keep(lambda size: size.layout == "items" or _holds(items, size))
        if listed in sizes and _are_images(items):
            return [listed]
        keep(lambda size: size.layout == self._layout)
        return sizes


def _plain_size(batch: Any, expected: int | None) -> int | None:
    """A short cut for ordinary batches, where the loader or the target confirms the rows."""
    kind = type(batch)
    try:
        if kind is list or kind is tuple:
            if type(first := batch[0]) is not Tensor:
                return None
            shape, count = first.shape, len(batch)
            if (rows := shape[0]) == expected and rows != count:
                return rows
            if type(second := batch[1]) is Tensor and (other := second.shape)[0] == rows:
                is_pair = count == 2 or len(shape) != len(other)
                return rows if is_pair and (expected is None or expected == rows) else None
        elif kind is dict and batch:
            first = batch["input"] if "input" in batch else next(iter(batch.values()))
            return expected if type(first) is Tensor and first.shape[0] == expected else None
    except (IndexError, RuntimeError):  # too few items or dimensions; a nested tensor has no shape
        pass
    return None


def _may_be_fields(batch: Any, expected: int | None, layers: InputLayers) -> bool:
    """Whether a uniform batch that could be a list of samples could also be something else."""
    first = first_tensor(batch)
    if first is None:
        return False
    return (
        expected != len(batch) or expected in _dimensions(first) or layers.is_batch_of_images(first)
    )


def _dimensions(tensor: Any) -> tuple[int, ...]:
    """The sizes of the first two, where samples may lie."""
    if tensor is None:
        return ()
    if isinstance(tensor, PackedSequence) or tensor.is_nested:
        return (length(tensor),)
    return tuple(tensor.shape[:2])


def _holds_batches(items: Any) -> bool:
    return len({_dimensions(first_tensor(item))[:1] for item in items} - {()}) == 1


def _agrees(part: Any, size: Size) -> bool:
    if isinstance(part, Tensor | PackedSequence):
        return size.samples in _dimensions(part)[: 2 if size.layout == "columns" else 1]
    if len(part) == size.samples:
        return True
    return size.layout != "items" and _holds(part, size)


def _holds(items: Any, size: Size) -> bool:
    """Whether each item is a batch of that size."""
    return all(x is not None and _agrees(x, size) for x in map(first_tensor, items))


def _are_annotations(part: Any) -> bool:
    """torchvision's detection targets: one dict for each image."""
    first = members(part)[0] if is_uniform(part) else None
    return isinstance(first, Mapping) and "boxes" in first


def _are_images(items: Any) -> bool:
    """Grey or colour, and of several heights and widths, as no views of sequences are."""
    tensors = [first_tensor(item) for item in items]
    shapes = [x.shape for x in tensors if isinstance(x, Tensor) and x.ndim == 3]
    if len(shapes) < len(items) or not {shape[0] for shape in shapes} <= {1, 3}:
        return False
    return all(len({shape[side] for shape in shapes}) > 1 for side in (1, 2))
