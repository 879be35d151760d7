"""The size of one container, tensor or autograd graph, read without running its class's code."""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn

from hookreg._internal import torch_internals
from hookreg._internal.graphs import graph_nodes
from hookreg._internal.storage import is_dense
from hookreg.explain.memory.keepers import Origin

_MAX_NODES, _MAX_LEAVES = 20_000, 16
_CONTAINERS = dict, list, deque, tuple


@dataclass(frozen=True)
class Size:
    """Holds the size of one variable: a container, a tensor or an autograd graph."""

    count: int
    unit: str  # entries, values or graph nodes
    bytes: int  # as far as they can be seen
    origin: Origin
    has_graph: bool = False
    is_spent: bool = False  # a backward pass has been through that graph
    is_keyed: bool = False  # as a cache is
    is_bounded: bool = False


def size_of(value: Any, origin: Origin) -> Size | None:
    """Return the size of a value that could hold ever more, or None for any other."""
    if _is_tensor(value) and value.grad_fn is not None:
        nodes = sum(1 for _ in islice(graph_nodes(value), _MAX_NODES))
        return Size(nodes, "graph nodes", 0, origin, True, _is_spent(value))
    if _is_tensor(value) or type(value) is np.ndarray:
        count = _memory_of(value)[1]
        return Size(count // value.dtype.itemsize, "values", count, origin) if count else None
    kind: Any = _container_type(value)
    if kind is None or not (length := kind.__len__(value)):
        return None
    if kind is tuple:  # such as a recurrent state
        return size_of(first, origin) if _is_tensor(first := next(_leaves(value), None)) else None
    latest = reversed(dict.values(value)) if kind is dict else kind.__reversed__(value)
    newest, *before = (list(islice(_leaves(x), _MAX_LEAVES)) for x in islice(latest, 2))
    graphs = [x for x in newest if _is_tensor(x) and x.grad_fn is not None]
    # A view keeps its base alive, which costs nothing more if the entry before has it too.
    own, shared = dict(map(_memory_of, newest)), dict(map(_memory_of, before[0] if before else []))
    each = sum(count for place, count in own.items() if place not in shared)
    is_bounded = kind is deque and value.maxlen is not None
    flags = bool(graphs), any(map(_is_spent, graphs)), kind is dict, is_bounded
    return Size(length, "entries", each * length, origin, *flags)


def _is_tensor(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter)


def _container_type(value: Any) -> type | None:
    return next((kind for kind in _CONTAINERS if issubclass(type(value), kind)), None)


def _is_spent(tensor: Tensor) -> bool:
    return any(map(torch_internals.has_freed_tensors, islice(graph_nodes(tensor), 64)))


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    kind: Any = _container_type(value)
    if kind is None or depth > 2:
        yield value
        return
    for member in islice(dict.values(value) if kind is dict else kind.__iter__(value), _MAX_LEAVES):
        yield from _leaves(member, depth + 1)


def _memory_of(value: Any) -> tuple[int, int]:
    """Return the address and the bytes of the memory that an array keeps alive."""
    if issubclass(type(value), np.ndarray):
        if issubclass(type(value.base), np.ndarray | Tensor | mmap.mmap):
            return _memory_of(value.base)
        return id(value), value.nbytes
    if is_dense(value):
        storage = value.untyped_storage()
        return storage.data_ptr(), 0 if value.is_meta else storage.nbytes()
    return id(value), len(value) if type(value) in (bytes, bytearray) else 0
