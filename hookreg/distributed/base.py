"""The interface for coordinating ranks, with its implementation for a single process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

from torch import Tensor

from hookreg.core.hook import Hook
from hookreg.core.incident import Incident
from hookreg.core.protocols import Meter
from hookreg.core.records import BatchRecord, StepRecord
from hookreg.core.task import Task
from hookreg.data.feed import BatchSource
from hookreg.distributed.fillers import left_out_of_statistics
from hookreg.distributed.flags import Exchange, Flags, Load, SyncPoint

Value = TypeVar("Value")


# What the gradients should have been divided by (0 if no rank had any data), the ranks' flags, and
# what is wrong with the gradients.
Reduction = tuple[float, list[Flags], list[Incident]]


class Parallelism:
    """The interface through which the loop coordinates ranks, implemented here for one process.

    All ranks call each method together, unless its docstring says otherwise.
    """

    is_distributed = False
    needs_shared_folder = False  # whether every rank must see what rank 0 writes
    has_failed = False  # then tearing a group down could wait for ranks that are gone
    is_model_sharded = False  # whether the ranks must run the model together, also in an evaluation
    # The last step's weight, summed over all ranks. It is the estimate for the next step.
    step_weight: float | None = None
    # From `Control`, for the syncs that travel with the data and the gradients.
    take_flags: Callable[[], Flags]
    apply_flags: Callable[[Sequence[Flags]], None]

    def __init__(self, task: Task) -> None:
        self.task = task
        self.is_primary = task.rank == 0
        self._filler: ExitStack | None = None  # open while a padding batch is run

    def close(self, *, failed: bool) -> None:
        """Undo all changes that were made to the user's objects."""
        self._end_filler()

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def gather_on_primary(self, value: Value) -> list[Value]:
        """Return every rank's `value` on rank 0, and an empty list on the other ranks."""
        return [value]

    def broadcast(self, value: Value, source: int = 0) -> Value:
        return value

    def barrier(self) -> None:
        pass

    def exchange(self, point: SyncPoint, flags: Flags, load: Load) -> Exchange:
        return Exchange([load], [flags])

    def drop_out(self, flags: Flags, seconds: float) -> list[Flags] | None:
        """Leave the step on this rank alone, by joining whichever sync the others reach next.

        Return all ranks' flags, or None if that fails.
        """
        return [flags]

    def balance(self, feed: BatchSource, batches: list[BatchRecord]) -> list[BatchRecord]:
        """Return a train step's batches, padded with fillers so that all ranks run equally many.

        The list is empty on all ranks when the epoch is over.
        """
        return batches

    def balance_test(self, batches: list[BatchRecord]) -> list[BatchRecord]:
        """Return a test step's batches, with a filler if the ranks must run the model together."""
        return batches

    def begin_batch(self) -> None:
        self._end_filler()
        if self.task.last_batch.is_filler and self.task.train:
            self._filler = ExitStack()
            self._filler.enter_context(left_out_of_statistics(self.task.root_modules()))

    def _end_filler(self) -> None:
        if (filler := self._filler) is not None:
            self._filler = None
            filler.close()

    def end_test_batch(self) -> None:
        pass

    def reshard(self) -> None:
        """Free FSDP's gathered parameters, after a forward pass that no backward pass follows."""

    def abandon_step(self) -> None:
        """Forget a step that may have been cut short."""
        self._end_filler()

    def take_turns(self, work: Callable[[], object] | None) -> bool:
        """Run each rank's `work` in turn until one returns true, and return whether one did.

        `work` may run the step again.
        """
        return bool(work and work())

    def running_again(self) -> AbstractContextManager[None]:
        """Return a context in which one rank alone can run the step a second time."""
        return nullcontext()

    def whole(self, tensor: Any) -> Any:
        """Return the unsharded form of a tensor. One rank calls it, inside `running_again`."""
        return tensor

    def begin_train_phase(self, feed: BatchSource) -> None:
        pass

    def check_same_plan(self, hooks: Sequence[Hook]) -> None:
        """Refuse ranks that would not come to the same sync points."""

    def wrap_model(self) -> None:
        """Wrap the model in DDP where that is needed.

        It is called before each train step, because a hook may have frozen or unfrozen parameters.
        """

    def expected_weight(self, own_weight: float) -> float:
        """Return what to divide a step's losses by, if this rank's batches weigh `own_weight`."""
        return own_weight or 1.0

    def before_hosts_backward(self) -> None:
        """Prepare for a backward pass in which a loop's own DDP waits for the other ranks."""

    def backward(self, loss: Tensor, step: StepRecord) -> None:
        if step.last_batch.weight:  # else its loss is the mean of nothing
            loss.backward()

    def reduce(self, step: StepRecord) -> Reduction:
        """Finish the gradient reduction after the step's last backward pass.

        All ranks then have the same gradients.
        """
        self._end_filler()
        return step.divisor(step.weight), [], []

    def all_reduce_gradients(self) -> None:
        """All-reduce the gradients of a step that ends after a backward pass that did not sync."""

    def broadcast_buffers(self, source: int = 0) -> None:
        pass

    def prepare_meters(self, meters: Mapping[str, Meter]) -> None:
        """Keep meters from syncing by themselves, and refuse any that cannot be combined."""

    def combine_meters(self, meters: Mapping[str, Meter]) -> None:
        """Merge all ranks' state into each meter."""


class Independent(Parallelism):
    """One rank of a job, which cannot count on the others. It keeps a run folder of its own."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.is_primary = True
