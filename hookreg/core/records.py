"""The records of a step, which every training loop fills and everything else reads.

A field has the same meaning under every loop. One that a loop cannot see is None.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hookreg._internal.deferred_scalars import DeferredScalars, Reading
from hookreg.core.incident import Incident
from hookreg.core.trace import TracedCall

# Fields that place a line in the logs, and so cannot be logged as values.
POSITION_FIELDS = ("phase", "phase_idx", "train_phase_idx", "iteration", "batches")
COUNTERS = ("in_phase", "phase_idx", "train_phase_idx", "epoch", "iteration", "updates", "batches")
NO_LOADER = "evaluation without a loader"  # the split of a script's other calls of its model
PROBED_STEPS = 8  # a script's first, whose events have `norms`
# Where the samples lie: along the first dimension, along the second, or as the items of a list.
Layout = Literal["rows", "columns", "items"]


# The fields that a hook may name in its `needs`.
FIELDS = frozenset(
    {"inputs", "target", "indices", "loader", "model_output", "loss_with_graph", "weight"}
    | {"calls", "loss_operations", "grad_norms", "events", "batches_by_rank", "other_ranks"}
    | {"trace"}
)


@dataclass(frozen=True, eq=False)
class LoaderRecord:
    """Facts about the loader or dataset that a batch came from."""

    dataset: Callable[[], Any]  # returns the dataset, or None if the script has freed it
    dataset_id: int  # the same for two loaders that read all of one dataset
    cut_from: tuple[int, ...] = ()  # the ids of the datasets that its dataset is a Subset of
    size: int | None = None  # the number of samples in the dataset
    batches: int | None = None  # in one pass
    batch_size: int | None = None
    collates: bool = True  # False if each item of the dataset is used as it is, often as a batch
    drops_last: bool = False
    is_shuffled: bool | None = None
    workers: int = 0
    workers_option: str = "your loader's num_workers"  # the setting that changes `workers`
    is_stream: bool = False  # an IterableDataset, which each worker runs from its start
    covers_dataset: bool = True  # an epoch reads every sample
    may_repeat: bool = False  # hookreg shares out the draws of the user's sampler
    has_transform: bool = False  # a batch transform changes training batches on the device
    # What the data is declared to be for: train, val, test or extra. A script declares nothing.
    role: str | None = None


class Unread:
    """Wraps an argument of a call that is too large or too odd to search for tensors each time."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @staticmethod
    def unwrap(argument: Any) -> Any:
        """Return an argument of a recorded call as the script gave it."""
        return argument.value if isinstance(argument, Unread) else argument


@dataclass(slots=True, eq=False)
class ModelCall:
    """One call of a module by a training script, with all that it takes to run it again."""

    module: str  # its name in the model
    training: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random: dict[str, Any]  # torch's state before the call
    autocast: torch.dtype | None
    output: Any = None
    # What the backward pass has sent to each tensor of the output.
    gradients: list[Tensor | None] = field(default_factory=list)
    has_graph: bool = False  # its output requires a gradient
    line: str | None = None  # file:number, for an evaluation
    has_arguments: bool = True  # False once HOOKS.EVIDENCE_MB has had no room for them


@dataclass(slots=True, eq=False)
class Operand:
    """A tensor that an operation of the loss's code has read or returned."""

    value: Tensor | None  # None if HOOKS.EVIDENCE_MB had no room for it
    version: int  # how often it had been written in place by then
    requires_grad: bool
    source: LossOperation | None = None
    place: int = 0  # among the results of its source


@dataclass(slots=True, eq=False)
class LossOperation:
    """One differentiable torch function that a script has called outside its models."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, Any]  # args and kwargs, with an `Operand` for each tensor
    operands: list[Operand]
    results: list[Operand]
    line: str  # file:number
    order: int


class Event(NamedTuple):
    """A call that moves training on, such as zero_grad, backward, clip, step or scheduler."""

    name: str
    line: str | None = None  # file:number, where a script has made the call
    value: Any = None  # for clip: the norm before it, and the limit
    # In a script's first steps: the norm of one of the optimizer's gradients, before and after.
    norms: Sequence[Reading] = ()


@dataclass(slots=True)
class BatchRecord:
    """What is known of one batch. The fields fill in as its step goes on."""

    sample: Any = None
    target: Any = None
    weight: float = 0.0  # what its loss divides by
    is_filler: bool = False  # run only to keep other ranks company
    indices: Sequence[int] | None = None  # in the loader's dataset
    random: dict[str, Any] = field(default_factory=dict)  # torch's state before the forward pass
    model_output: Any = None
    loss: Tensor | None = None  # detached
    loss_with_graph: Tensor | None = None  # during `on_loss_and_meter` only
    loss_parts: dict[str, Tensor] = field(default_factory=dict)
    added_losses: dict[str, Tensor] | None = None  # from `Task.add_loss`, until they join the loss
    numbers: list[float] | None = None  # the loss and its parts, from `Task.readings`
    size: int | None = None  # the number of samples
    layout: Layout | None = None  # None if the tensors do not show where the samples lie

    # Where it came from.
    loader: LoaderRecord | None = None
    split: str = "train"
    epoch: int = 0  # the number of earlier passes over its data
    number: int | None = None  # of the batch in its pass
    on_host: Any = None  # the sample as it was read, which outlives a fault of the device
    arriving: Callable[[], Any] | None = None  # gives its copy on the device, once that has begun
    unreadable: Mapping[int, str] = field(default_factory=dict)  # samples left out, with errors
    has_target_as_read: bool = True  # no transform or `Task.prepare` has changed it
    lacks_weight: bool = False  # its size is unknown, so `weight` is only a placeholder
    has_labels: bool = False  # although its weight is 0, because their classes weigh 0
    # The indices of `on_host`, where it is not yet known that the model got its rows in order.
    unconfirmed_indices: Sequence[int] | None = None

    # What was done with it.
    inputs: Any = None  # what the model was given. Its nesting varies, so read it with `tensors_in`
    calls: list[ModelCall] | None = None
    loss_operations: list[LossOperation] | None = None  # in order, so the loss's own is last
    trace: list[TracedCall] | None = None  # in the few passes that get a close look
    graphs_kept: int = 0  # in evaluation, of earlier calls that no backward pass has reached
    loss_fault: dict[str, Any] | None = None  # the loss operation that has made a NaN
    has_own_backward: bool = False  # the loop runs it, and may ignore parts of the output
    awaits_gradients: bool = False  # backward has not run, so its calls cannot be rerun yet

    @property
    def has_whole_graph(self) -> bool:
        """Whether the loss's graph still has the tensors that it saved for the backward pass."""
        return self.awaits_gradients or not self.has_own_backward


class StepRecord:
    """One attempt at an update: its batches, its events, and what hooks have asked of it."""

    # Losses are divided by this before the step's weight is known. The gradients are corrected.
    expected_weight = 1.0
    is_summed = False  # its loss has reduction="sum", so each batch weighs 1 and they are added
    is_open = False  # until it is committed or skipped
    is_updating = False  # from the optimizer's step until the counters have advanced
    # The size of the batch before, that batch on the host, and its step's seconds. For a crash.
    previous: tuple[int | None, Any, float] = (None, None, 0.0)
    accumulating = False
    dropped_batch: int | None = None  # the `number` of the latest batch that a script has dropped
    vetoes = 0  # requests to skip it, roll back or stop
    vetoes_seen = 0  # vetoes already noted. Those of rank_local hooks sync after the last such hook
    rollback: Incident | None = None
    grad_norms: dict[str, float] | None = None
    modifiers: tuple[object, ...] = ()  # hooks that a closure has to call again
    seconds = 0.0
    data_seconds = 0.0  # the part of `seconds` spent waiting for data
    # To undo it, beside the model's buffers: the batches done, the meters, and the random state.
    before: tuple[int, dict[str, Any], dict[str, Any] | None]
    # From the other ranks, with their gradients.
    loss_over_ranks: Reading | None = None
    batches_by_rank: Sequence[int] = ()  # in this epoch
    # Its batches' weight, its seconds but for waiting for others, and those of them for data.
    work_by_rank: Sequence[tuple[float, float, float]] = ()
    unused_here: Sequence[str] = ()
    # Where optimizers alternate, each one's turn has a record, and the leading one is the step's.
    is_leading = True
    turns_left: Sequence[str] = ()  # the optimizers that come after this record's
    other_turns: Sequence[StepRecord] = ()  # once the step is over

    def __init__(self, readings: DeferredScalars, batches: list[BatchRecord]) -> None:
        self.readings = readings
        self.batches = batches
        self.events: list[Event] = []  # in order, since the step before
        self.last_batch = batches[0] if batches else BatchRecord()

    @property
    def loss(self) -> float:
        """The mean loss of the batches so far, or of all ranks once gradients are reduced."""
        if self.loss_over_ranks is not None:
            return self.readings.arrived(self.loss_over_ranks)[0]
        total = weight = 0.0
        for batch in self.batches:
            if batch.numbers is not None and batch.weight:
                total += self.readings.arrived(batch.numbers)[0] * batch.weight
                weight += batch.weight
        return total / self.divisor(weight) if weight else math.nan

    @property
    def weight(self) -> float:
        """The sum of the weights of this rank's batches."""
        return sum([batch.weight for batch in self.batches])

    def divisor(self, weight: float) -> float:
        """Return what the weighted sum of losses is divided by, given the total weight."""
        return min(weight, 1.0) if self.is_summed else weight

    def record_loss(self, loss: Tensor) -> None:
        batch = self.last_batch
        batch.loss = loss = loss.detach()
        parts = map(torch.as_tensor, batch.loss_parts.values()) if batch.loss_parts else ()
        batch.numbers = self.readings.later([loss, *parts])
