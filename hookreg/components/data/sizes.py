"""The sizes that a registered network takes from the data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from hookreg._internal.criteria import criterion_of, ignored_label
from hookreg.components.data.subsets import whole
from hookreg.components.data.text import TokenBlocks
from hookreg.core.errors import ConfigError
from hookreg.core.splits import Splits, data_name

MAX_SCANNED_SAMPLES = 20_000
VOID = 255  # the usual label of pixels that have no class


def input_shape(data: Any) -> tuple[int, ...]:
    dataset = _samples(data, "input_shape")
    first = next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[0]
    given = _pair(first, "input_shape")[0]
    has_views = isinstance(given, list | tuple) and isinstance(given[0], Tensor) and given[0].ndim
    return tuple(torch.as_tensor(given[0] if has_views else given).shape)


def num_classes(data: Any, loss: object = None) -> int:
    """Return the number of outputs: one for each class, or for each value of another target."""
    dataset = whole(_samples(data, "num_classes"))
    if isinstance(classes := getattr(dataset, "classes", None), Sized):
        return len(classes)
    targets, criterion = _targets(dataset), criterion_of(loss)
    if (first := targets[0][0]).is_floating_point():
        are_probabilities = criterion is not None and criterion.unit == "labels" and first.ndim
        return len(first) if are_probabilities else first.numel()
    if criterion is not None and not criterion.picks_class:
        return first.numel()
    ignored = ignored_label(loss)
    labels = {int(x) for part in targets for x in part.unique().tolist() if x != ignored}
    if max(labels, default=-1) < 0:
        raise _unknown("num_classes")
    if first.ndim > 1 and max(labels) == VOID and VOID - 1 not in labels:
        raise ConfigError(
            f"The masks have the label {VOID}, which the loss does not ignore. If it marks void "
            f"pixels, give the loss ignore_index={VOID}. Otherwise set +MODEL.NET.num_classes=..."
        )
    return max(labels) + 1


def _targets(dataset: Any) -> list[Tensor]:
    """Return all targets, in batches. Masks and sequences may differ in size."""
    if isinstance(dataset, TensorDataset):
        return [_pair(dataset.tensors, "num_classes")[1]]
    if hasattr(dataset, "targets"):
        try:
            return [torch.as_tensor(dataset.targets)]
        except (TypeError, ValueError):  # a list of tensors or of paths
            pass
    if isinstance(dataset, IterableDataset) or len(dataset) > MAX_SCANNED_SAMPLES:
        raise _unknown("num_classes")
    pairs = (_pair(dataset[index], "num_classes") for index in range(len(dataset)))
    return [torch.as_tensor(target)[None] for _, target in pairs]


def vocab_size(data: Any) -> int:
    """Return the data's vocabulary size, rounded up to a multiple of 64 and at least 256.

    That is faster, and leaves room for token ids that were missed when a large file was sampled.
    """
    if (size := known_vocab_size(data)) is None:
        raise _unknown("vocab_size")
    return max(size + -size % 64, 256)


def known_vocab_size(data: Any) -> int | None:
    dataset = whole(data.dataset if isinstance(data, DataLoader) else data)
    if isinstance(size := getattr(dataset, "vocab_size", None), int):
        return size
    return len(x) if isinstance(x := getattr(dataset, "tokenizer", None), Sized) else None


def check_vocabulary(model: nn.Module, splits: Splits) -> None:
    try:
        tables = [model.get_input_embeddings()]  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    rows = max((getattr(table, "num_embeddings", 0) for table in tables), default=0)
    for split, data in splits.by_name.items():
        collate = getattr(data, "collate_fn", None) or splits.batching_of(split).collate
        size = known_vocab_size(data) or known_vocab_size(collate)
        if rows and size and size > rows:
            raise ConfigError(
                f"The tokenizer of the {data_name(split)} has a vocabulary of {size:,} tokens, and "
                f"the model's embedding has only {rows:,} rows. Use the model's own tokenizer, or "
                "enlarge the embedding: MODEL.NET.vocab_size, or resize_token_embeddings."
            )


def context(data: Any) -> int:
    if not isinstance(dataset := whole(data), TokenBlocks):
        raise _unknown("context")
    return dataset.length


MEASURES: dict[str, Callable[..., Any]] = {
    measure.__name__: measure for measure in (input_shape, num_classes, vocab_size, context)
}


def _samples(data: Any, size: str) -> Any:
    if isinstance(data, DataLoader):
        if data.batch_sampler is None:
            raise _unknown(size)
        data = data.dataset
    if not (isinstance(data, IterableDataset) or hasattr(data, "__getitem__")):
        raise _unknown(size)
    return data


def _pair(sample: Any, size: str) -> tuple[Any, Any]:
    if isinstance(sample, Mapping) and {"input", "target"} <= sample.keys():
        return sample["input"], sample["target"]
    if isinstance(sample, list | tuple) and len(sample) >= 2:
        return sample[0], sample[1]
    raise _unknown(size)


def _unknown(size: str) -> ConfigError:
    return ConfigError(f"The network cannot take {size} from this data. Set +MODEL.NET.{size}=...")
