"""Going back to the start of a step for a while, so that it can be run again."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hookreg._internal import rng, torch_internals
from hookreg._internal.buffers import BufferSnapshot
from hookreg._internal.modules import MODULE_INTERNALS, all_parameters
from hookreg._internal.shards import SHARD_OF, is_shard
from hookreg._internal.storage import storage_address
from hookreg._internal.torch_internals import TorchDispatchMode
from hookreg._internal.trees import tensors_in
from hookreg.core.collectives import Alone
from hookreg.core.task import Task


@contextmanager
def rewound(task: Task, buffers: BufferSnapshot) -> Iterator[None]:
    """Run the block on this rank alone, with the buffers that the step began with.

    Afterwards the weights, gradients, buffers, attributes and random state are as they were.
    """
    others = (p for p in all_parameters(task.base_model) if not is_shard(p))  # another optimizer's
    gradients = {p: p.grad for p in [*(p for _, p in task.trained_parameters), *others]}
    for parameter in gradients:
        parameter.grad = None
    ranks, task.dist = task.dist, Alone(*task.dist.place)
    try:
        with rng.preserved(task.device), buffers.swapped_in(), attributes_preserved(task):
            buffers.restore_attributes()
            for module in _modules(task):
                if isinstance(module, nn.SyncBatchNorm):  # it would wait for the other ranks
                    vars(module)["forward"] = partial(torch_internals.local_batch_norm, module)
            with _Contained(gradients):
                yield
    finally:
        task.dist = ranks
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


def addresses_written(operator: Any, args: Any) -> list[int]:
    """Return the `storage_address` of each tensor that a dispatched call writes to in place."""
    targets = tensors_in(args[:1]) if torch_internals.mutates_arguments(operator) else []
    return [storage_address(target) for target in targets]


class _Contained(TorchDispatchMode):
    """Keeps a rerun from reaching other ranks, and from changing a parameter for good.

    Some forward passes do write to a parameter, such as a codebook. It is copied only then.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # What FSDP has gathered is a copy already.
        own = (p for p in parameters if not (is_shard(p) or p in SHARD_OF))
        self._data = {p: p.data for p in own if not nn.parameter.is_lazy(p)}
        self._unwritten = {data.untyped_storage().data_ptr(): data for data in self._data.values()}
        self._written: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("it calls torch.distributed, and this rank is alone in running it")
        for address in addresses_written(func, args):
            if (data := self._unwritten.pop(address, None)) is not None:
                self._written.append((data, data.clone()))
        return func(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for data, original in self._written:
            data.copy_(original)
        for parameter, data in self._data.items():
            parameter.data = data


def _modules(task: Task) -> Iterator[nn.Module]:
    return (module for root in task.root_modules() for module in root.modules())


def attributes_preserved(task: Task) -> AbstractContextManager[None]:
    """Restore modules' plain attributes after the block: counters, caches and generators."""
    return restoring_attributes(_modules(task))


@contextmanager
def restoring_attributes(objects: Iterable[object]) -> Iterator[None]:
    """Give objects their attributes back after the block, and copies of containers inside it."""
    originals = [(vars(each), dict(vars(each))) for each in objects if hasattr(each, "__dict__")]
    generators = {}
    for now, attributes in originals:
        for name in attributes.keys() - MODULE_INTERNALS:
            value = attributes[name]
            if isinstance(value, torch.Generator):
                generators[value] = value.get_state()
            elif isinstance(value, list | dict | set | deque):
                now[name] = copy.copy(value)
    try:
        yield
    finally:
        for now, attributes in reversed(originals):
            now.clear()
            now.update(attributes)
        for generator, state in generators.items():
            generator.set_state(state)


@contextmanager
def state_preserved(task: Task) -> Iterator[None]:
    """Restore weights, gradients, buffers, module modes and attributes, and RNG state on exit."""
    roots = task.root_modules()
    parameters = {p for root in roots for p in root.parameters()}
    parameters.update(p for group in task.optimizer.param_groups for p in group["params"])
    parameters = {parameter for parameter in parameters if not is_shard(parameter)}
    before = {p: (p.data, p.data.to("cpu", copy=True), p.grad, p.requires_grad) for p in parameters}
    buffers = BufferSnapshot(*roots)
    buffers.take()
    try:
        with rng.preserved(task.device), attributes_preserved(task), buffers.swapped_in():
            for parameter in parameters:
                parameter.grad = None
            for module in _modules(task):
                for name, value in vars(module).items():
                    if type(value) is Tensor and not value.requires_grad:  # such as a queue
                        vars(module)[name] = value.clone()
            yield
    finally:
        for parameter, (data, value, gradient, requires_grad) in before.items():
            parameter.data = data.copy_(value)
            parameter.requires_grad_(requires_grad).grad = gradient
