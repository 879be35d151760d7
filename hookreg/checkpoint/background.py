"""Writing a large checkpoint while training goes on."""

from __future__ import annotations

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from hookreg._internal.shards import is_shard, local
from hookreg._internal.trees import tensors_in
from hookreg.checkpoint.portable import is_own_copy

# Below this, a file is written about as soon as a thread could be started and waited for.
LARGE_BYTES = 16 << 20


class BackgroundWriter:
    """Writes checkpoints in a thread, one at a time, so at most one copy of the state is held."""

    def __init__(self) -> None:
        self._writing: Future[None] | None = None

    def write(
        self, write: Callable[[dict[str, Any]], None], state: dict[str, Any], *, in_background: bool
    ) -> None:
        self.wait()
        if not in_background or _size(state) < LARGE_BYTES:
            write(state)
            return
        state = _detached(state)
        worker = ThreadPoolExecutor(1, "hookreg-checkpoint")
        self._writing = worker.submit(write, state)
        worker.shutdown(wait=False)

    def wait(self) -> None:
        """Wait for the current write, and raise any error that it raised."""
        if (writing := self._writing) is not None:
            writing.exception()  # a Ctrl-C here leaves the write to be waited for again
            self._writing = None
            writing.result()

    def is_writing(self) -> bool:
        return (writing := self._writing) is not None and not writing.done()

    def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()


def _detached(state: dict[str, Any]) -> dict[str, Any]:
    """Deep-copy `state`, since tensors that were on the CPU already are still the live ones.

    Tensors that `portable` has copied are not copied again, and tied tensors stay tied.
    """
    done = {
        id(x): x if is_own_copy(local(x)) else x.clone()
        for x in tensors_in(state)
        # deepcopy cannot copy a sparse one, and would copy a shard's mesh.
        if is_own_copy(x) or is_shard(x) or x.layout != torch.strided
    }
    return copy.deepcopy(state, done)


def _size(state: dict[str, Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(state))
