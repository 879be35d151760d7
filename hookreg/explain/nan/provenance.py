"""Where each non-finite value comes from.

Every torch operation is watched, forward and backward. One that gives a non-finite result from
finite operands is an origin; one that only passes such a value on hands its origin to the result.
So a bad loss is traced to its cause, and not to the first NaN or mask that the model means to have.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hookreg._internal import torch_internals
from hookreg._internal.finite import Health, health, largest_magnitude
from hookreg._internal.shards import SHARD_OF
from hookreg._internal.torch_internals import TorchDispatchMode
from hookreg._internal.trees import tensors_in
from hookreg.core.records import BatchRecord
from hookreg.explain.nan.reasons import why_data, why_masked, why_slope, why_value
from hookreg.explain.places import Place, Places
from hookreg.explain.rows import Rows

# Operations that write a constant, by parts of their names.
_WRITE_CONSTANTS = ("fill", "full", "scalar_tensor", "lift_fresh", "pad", "scatter", "where")
# Operations that fill their first argument, which may be memory that was never written.
_OVERWRITE = {
    *("copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "random_"),
    *("exponential_", "geometric_", "log_normal_", "cauchy_"),
}


@dataclass
class Origin:
    """Says which input, state or operation a non-finite value first came from."""

    source: Literal["batch", "state", "statistics", "operation"]
    name: str
    place: Place
    order: int
    # Minus infinity that was put there on purpose. Whatever breaks on it is to blame instead.
    is_mask: bool = False
    mask: Origin | None = None
    largest_operand: float | None = None
    reason: str | None = None  # why, and the fix
    rows: list[int] = field(default_factory=list)
    may_have_more_rows: bool = False


class Provenance(TorchDispatchMode):
    """A dispatch mode that traces each non-finite tensor to its `Origin`."""

    def __init__(self, places: Places) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.places = places
        self.rows = Rows(BatchRecord())
        # By storage, so that views and writes in place share an origin.
        self._origins: dict[StorageWeakRef, Origin] = {}
        # Each with the sample that it comes from, if it is from one item of a list alone.
        self._from_batch: dict[StorageWeakRef, int | None] = {}
        self._scratch: set[StorageWeakRef] = set()
        self._declared: dict[int, tuple[str, str]] = {}
        self._order = itertools.count()
        self._paused = False
        # For code that raises when it is handed a NaN.
        self.last_broken_operand: Origin | None = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def declare_batch(
        self, batch: BatchRecord, sample: Any, tensors: Iterable[tuple[str, Tensor]]
    ) -> None:
        """Register a batch's inputs. `sample` is the copy that is run, and holds `tensors`."""
        self.rows, named = Rows(batch), list(tensors)
        self._from_batch = {_storage(tensor): None for _, tensor in named}
        lists = [
            [(row, x) for row, item in enumerate(items) for x in tensors_in(item)]
            for items in self.rows.lists(sample)
        ]
        for row, tensor in itertools.chain(*lists):
            if _storage(tensor) in self._from_batch:
                self._from_batch[_storage(tensor)] = row
        self.declare("batch", named)
        for items in lists:  # as for a tensor, all of a list's bad rows are named together
            origins = [(row, self._origins.get(_storage(tensor))) for row, tensor in items]
            bad = [(row, origin) for row, origin in origins if origin and not origin.is_mask]
            rows = sorted({row for row, _ in bad})
            for _, origin in bad:
                origin.rows = rows

    def declare(
        self, source: Literal["batch", "state"], tensors: Iterable[tuple[str, Tensor]]
    ) -> None:
        """Register tensors that exist before the step. Each non-finite one becomes an origin."""
        for name, tensor in tensors:
            self._declared[id(tensor)] = source, name
            if (state := health(tensor)) is not Health.FINITE:
                is_named_so = source == "batch" and "mask" in name.lower()
                is_constant = source == "state" and not tensor.requires_grad
                is_mask = state is Health.MASKED and (is_named_so or is_constant)
                reason = why_data(tensor) if source == "batch" and not is_mask else None
                self._mark(tensor, self.new_origin(source, name, is_mask=is_mask, reason=reason))

    def new_origin(self, source: Any, name: str, **details: Any) -> Origin:
        return Origin(source, name, self.places.current(), next(self._order), **details)

    def origin(self, tensor: Tensor) -> Origin:
        """Return the origin of a tensor that is not finite."""
        if _storage(tensor) not in self._origins:
            # From outside torch's operations: a constant, NumPy, a custom kernel.
            is_mask = health(tensor) is Health.MASKED
            source = "operation", "code outside torch"
            # A sharded parameter has values only once it has been gathered.
            base = torch_internals.view_base(tensor)
            source = self._declared.get(id(base), source) if base in SHARD_OF else source
            self._mark(tensor, self.new_origin(*source, is_mask=is_mask))
        return self._origins[_storage(tensor)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = torch_internals.operator_name(func)
        self.places.note_operation()
        # Views and `empty` compute no value, and memory that was never written may hold anything.
        if (
            self._paused
            or (getattr(func, "is_view", False) and name != "lift_fresh")
            or "empty" in name
        ):
            return func(*args, **kwargs)
        # Measured first, because the operation may overwrite them. Some do not read their target.
        operands = tensors_in([args[1:] if name in _OVERWRITE else args, kwargs])
        operands = [tensor for tensor in operands if _storage(tensor) not in self._scratch]
        tainted = [(h, self.origin(t)) for t in operands if (h := health(t)) is not Health.FINITE]
        for kind, origin in tainted:
            if kind is Health.BROKEN:
                self.last_broken_operand = origin
        largest = largest_magnitude(operands)
        result = func(*args, **kwargs)
        results = result
        if "attention" in name and "backward" not in name and isinstance(result, tuple):
            # The rest is for the backward pass. CUDA pads its log-sum-exp with infinity.
            results, *rest = result
            self._scratch.update(map(_storage, tensors_in(rest)))
        owners = {self._from_batch[x] for x in map(_storage, operands) if x in self._from_batch}
        for tensor in tensors_in(args[0] if result is None and args else results):
            if owners:
                owner = next(iter(owners)) if len(owners) == 1 else None
                if self._from_batch.setdefault(_storage(tensor), owner) != owner:
                    self._from_batch[_storage(tensor)] = None
            if (state := health(tensor)) is not Health.FINITE:
                origin = self._blame(name, state, tainted, largest)
                if not tainted and origin.place.backward:
                    origin.reason = why_slope(origin.place.backward, args)
                # An operation in place has written over its first operand.
                if not (tainted or origin.reason or origin.is_mask or name.endswith("_")):
                    origin.reason = why_value(name, args, tensor)
                self._mark(tensor, origin)
        return result

    def _blame(
        self,
        name: str,
        result: Health,
        tainted: Sequence[tuple[Health, Origin]],
        largest: float | None,
    ) -> Origin:
        broken = [origin for state, origin in tainted if state is Health.BROKEN]
        masked = [origin for state, origin in tainted if state is Health.MASKED]
        if masked and not broken and result is Health.MASKED and "softmax" in name:
            return replace(masked[0], is_mask=True)  # whatever made it, it has served as one
        # A fused kernel hides whether its mask or its scores broke it.
        accidents = [] if "attention" in name else [x for x in masked if not x.is_mask]
        if causes := broken or accidents:
            return min(causes, key=lambda origin: origin.order)
        if masked and result is Health.MASKED:
            return masked[0]
        is_mask = result is Health.MASKED and any(part in name for part in _WRITE_CONSTANTS)
        mask = masked[0] if masked else None
        reason = why_masked(name) if masked else None
        return self.new_origin(
            "operation", name, is_mask=is_mask, mask=mask, largest_operand=largest, reason=reason
        )

    def _mark(self, tensor: Tensor, origin: Origin) -> None:
        self._origins[_storage(tensor)] = origin
        # The first tensor with a row for each sample. Later ones may have mixed the rows.
        if _storage(tensor) in self._from_batch and not origin.rows and origin.source != "state":
            owner = self._from_batch[_storage(tensor)]
            origin.rows = self.rows.of(tensor) if owner is None else [owner]


def _storage(tensor: Tensor) -> StorageWeakRef:
    if tensor.is_sparse:
        tensor = torch_internals.uncoalesced_values(tensor)
    elif tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.values()
    return StorageWeakRef(tensor.untyped_storage())
