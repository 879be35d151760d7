"""The budget in bytes for the tensors that the observer keeps alive: HOOKS.EVIDENCE_MB."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from hookreg._internal.storage import is_dense

_TRIM_HEAP = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def key_of(tensor: Tensor) -> Hashable:
    """Return a key that only a dense tensor with these very elements has.

    A weak reference to the tensor itself would make `torch.utils.swap_tensors` refuse it.
    """
    place = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return StorageWeakRef(tensor.untyped_storage()), *place


class _Kept(weakref.ref[Tensor]):
    """A weak reference to a kept tensor, which knows the memory that it counts for."""

    __slots__ = ("address", "device", "size")
    __hash__ = object.__hash__  # and not the tensor's, whose comparison is no truth value
    __eq__ = object.__eq__
    device: torch.device
    address: int
    size: int


class Evidence:
    """Keeps tensors alive within a memory budget per device. Each counts until it is freed."""

    def __init__(self, megabytes: float) -> None:
        self.limit = int(megabytes * 2**20)
        self.used = defaultdict[torch.device, int](int)  # bytes
        self._holders: dict[int, int] = {}  # the number of kept tensors, by their storage's address
        self._released = 0  # bytes on the CPU, since the heap was last trimmed
        self._references: set[_Kept] = set()

    def copy(self, tensor: Tensor) -> Tensor | None:
        """Return a detached copy of the tensor, or None if the budget has no room for one."""
        has_room = is_dense(tensor) and self.used[tensor.device] + tensor.nbytes <= self.limit
        return self._counted(tensor.detach().clone()) if has_room else None

    def keep(self, tensor: Tensor) -> Tensor | None:
        """Return the tensor detached, or None if the budget has no room for it."""
        if not is_dense(tensor):
            return None
        if type(tensor) is nn.Parameter:  # which the model keeps alive anyway
            return tensor.detach()
        storage = tensor.untyped_storage()
        is_counted = storage.data_ptr() in self._holders
        if is_counted or self.used[tensor.device] + storage.nbytes() <= self.limit:
            return self._counted(tensor.detach())
        return self.copy(tensor)  # it may be a small view of a large tensor

    def note_released(self, tensors: Iterable[Tensor]) -> None:
        """Count tensors that were held beyond the budget, and return such memory to the system.

        A tensor that is freed late leaves a hole in glibc's heap, which the next may not fit.
        """
        self._released += sum(x.nbytes for x in tensors if x.is_cpu and is_dense(x))
        if self._released > self.limit and _TRIM_HEAP is not None:
            self._released = 0
            _TRIM_HEAP(0)

    def _counted(self, tensor: Tensor) -> Tensor:
        storage, kept = tensor.untyped_storage(), _Kept(tensor, self._free)
        kept.device, kept.address, kept.size = tensor.device, storage.data_ptr(), storage.nbytes()
        if not (holders := self._holders.get(kept.address, 0)):
            self.used[kept.device] += kept.size
        self._holders[kept.address] = holders + 1
        self._references.add(kept)
        return tensor

    def _free(self, kept: Any) -> None:
        self._references.remove(kept)
        if (holders := self._holders.pop(kept.address) - 1) > 0:
            self._holders[kept.address] = holders
        else:
            self.used[kept.device] -= kept.size
