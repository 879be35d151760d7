"""Running a step's batches once more, eagerly and without hooks."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from hookreg._internal import rng
from hookreg._internal.graphs import leaves
from hookreg._internal.lines import line_inside_step
from hookreg._internal.losses import split_loss
from hookreg._internal.torch_internals import TorchDispatchMode
from hookreg._internal.trees import map_tensors, named_tensors, tensors_in
from hookreg.core.incident import Incident
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task

_CUTTING = ("argmax", "data", "detach", "item", "long", "tensor", "tolist")


class Rerun:
    """Defines how a batch is rerun. The base class is for a task that can run a whole step."""

    has_loss = True  # False where only the loss's value and gradients are known
    # What the loop's users call the parts of a step, in a note on a crash.
    stage_names: Mapping[str, str] = MappingProxyType({})
    other_source: str | None = None  # of a fault that a second run of this rank's step lacks
    what_is_unchanged = "No weight was changed."  # ends the message of a step that is not applied

    def sample_of(self, batch: BatchRecord) -> Any:
        """Return what `Task.forward` takes to run the batch again, which incident folders store."""
        return batch.sample

    def batch_in(self, sample: Any) -> Any:
        """Return the user's own batch inside a sample from `sample_of`."""
        return sample

    def named_inputs(self, sample: Any) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of a sample from `sample_of`, by the names that incidents use."""
        batch = self.batch_in(sample)
        if type(batch) in (list, tuple) and len(batch) == 2:
            yield from named_tensors(batch[0], "input")
            yield from named_tensors(batch[1], "target")
        else:
            yield from named_tensors(batch, "batch")

    def loss_gradients(self, sample: Any) -> list[Tensor]:
        """Return the recorded gradients of the model's outputs, if the loss cannot be rerun."""
        return []

    def trace_further(self, task: Task, incident: Incident) -> Incident:
        """Return the source of a NaN that has come from outside the model, if more is known."""
        return incident


def inputs_of(task: Task, batch: BatchRecord) -> list[tuple[str, Tensor]]:
    """Return a batch's tensors, by the names that an incident gives them."""
    rerun = task.run_state.rerun
    return list(rerun.named_inputs(rerun.sample_of(batch)))


def computed_inputs(task: Task, batch: BatchRecord) -> list[str]:
    """Return the names of a batch's tensors that another model has computed."""
    return [name for name, tensor in inputs_of(task, batch) if tensor.requires_grad]


@contextmanager
def eagerly(task: Task) -> Iterator[None]:
    """Run the block on the unwrapped model, without torch.compile or an outer autocast.

    Compiled code hides its modules, and a wrapper such as DDP may wait for other ranks.
    """
    wrapped, task.model = task.model, task.base_model
    try:
        with (
            torch.compiler.set_stance("force_eager"),
            torch.autocast(task.device.type, enabled=False),
            torch.set_grad_enabled(task.train),
            # A device's own autograd thread would number its nodes apart from this one's.
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        task.model = wrapped


def batches_run(task: Task) -> list[BatchRecord]:
    """Return the step's batches that the model has seen so far."""
    return [batch for batch in task.step_batches if batch.random and not batch.is_filler]


def fresh_sample(task: Task, batch: BatchRecord) -> Any:
    """Return a copy of the batch's sample, and set torch's RNG state to what it was for it."""
    rng.set_state(batch.random, task.device)
    return map_tensors(_copy, copy.copy(task.run_state.rerun.sample_of(batch)))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def run_forward(task: Task, sample: Any) -> Any:
    # Without the cache, which would hold weights that were cast before anyone was watching.
    with task.autocast(cache_enabled=False):
        return task.forward(sample)


def run_loss(task: Task, output: Any, sample: Any) -> Tensor:
    with task.autocast(cache_enabled=False):
        result = task.compute_loss(output, sample)
    return torch.zeros(()) if result is None and not task.train else split_loss(result)[0]


class _Reads(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: dict[int, bool] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_cut_off = not torch.is_grad_enabled() and _in_checkpoint_without_gradient()
        for tensor in tensors_in([args, kwargs]):
            self.seen[id(tensor)] = is_cut_off or self.seen.get(id(tensor), False)
        return func(*args, **(kwargs or {}))


def _in_checkpoint_without_gradient() -> bool:
    """Return whether the outermost running reentrant checkpoint has no input requiring grad."""
    frame, found = inspect.currentframe(), False
    while frame is not None:
        if frame.f_code is CheckpointFunction.forward.__code__:
            found = not any(frame.f_locals["ctx"].needs_input_grad)
        frame = frame.f_back
    return found


class _Detaching(TorchFunctionMode):
    """Notes, for each parameter, the last call that has taken a function of it out of the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.cuts: dict[Tensor, tuple[str, str]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "__self__", None), "__name__", getattr(func, "__name__", ""))
        if name in _CUTTING and args and (node := getattr(args[0], "grad_fn", None)):
            line = line_inside_step(sys._getframe(1))  # noqa: SLF001 (documented)
            self.cuts |= dict.fromkeys(leaves(node) if line else (), (name, line or ""))
        return func(*args, **(kwargs or {}))


def parameters_detached(task: Task) -> dict[str, tuple[str, str]]:
    """Map each parameter behind a call such as `detach` to that call's name and line."""
    with eagerly(task), _Detaching() as mode:
        for batch in batches_run(task)[-1:]:
            sample = fresh_sample(task, batch)
            run_loss(task, run_forward(task, sample), sample)
    return {name: mode.cuts[p] for name, p in task.trained_parameters if p in mode.cuts}


def parameters_used(task: Task) -> dict[str, bool]:
    """Map each parameter that the step reads to whether checkpointing cuts off its gradient."""
    with eagerly(task), _Reads() as reads:
        for batch in batches_run(task):
            sample = fresh_sample(task, batch)
            run_loss(task, run_forward(task, sample), sample)
    return {name: reads.seen[id(p)] for name, p in task.trained_parameters if id(p) in reads.seen}
