"""Build a model whose parameters take no memory until each one is initialised."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hookreg._internal import rng, torch_internals


class DeferredInit(torch_internals.TorchDispatchMode):
    """This dispatch mode postpones `uniform_` and `normal_` on each parameter until `fill`.

    It suits constructors that fill whole parameters at random and never read them, as the built-in
    models do. Unwritten memory is not resident. The random generator advances as it would have.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fills: dict[StorageWeakRef, tuple[Tensor, Callable[[Tensor], object]]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_internals.operator_name(func) not in ("uniform_", "normal_"):
            return func(*args, **(kwargs or {}))
        target, *rest = args

        def fill(tensor: Tensor) -> None:
            func(tensor, *rest, **(kwargs or {}))

        self._fills[StorageWeakRef(target.untyped_storage())] = torch.get_rng_state(), fill
        fill(torch.empty_like(target))
        return target

    def fill(self, parameter: Tensor) -> None:
        if deferred := self._fills.pop(StorageWeakRef(parameter.untyped_storage()), None):
            with rng.preserved():
                torch.set_rng_state(deferred[0])
                deferred[1](parameter.detach())
