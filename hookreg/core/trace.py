"""A close look at one forward pass: its calls of layers and of `torch.nn.functional`.

It uses Python's profile function, so no module gets a hook, no function is replaced, and the same
kernels run as without it.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

from hookreg._internal import torch_internals
from hookreg._internal.criteria import loss_functions
from hookreg._internal.lines import line_inside_step

TRACED_PASSES = frozenset({0, 1, 2, 16})  # of each model, counting its backward passes
RESHAPING = frozenset({"view", "view_as", "reshape", "reshape_as"})
CUTTING = frozenset({"argmax", "detach", "item", "long", "numpy", "tensor", "tolist"})
_METHODS = RESHAPING | CUTTING
_MAX_CALLS, _MAX_EVENTS = 2048, 200_000
_MAX_ELEMENTS = 2**16  # that are copied of one tensor
_MAX_BYTES = 2**22  # of all copies, but for those of losses' arguments


@dataclass(slots=True, eq=False)
class TensorRecord:
    """Facts about a tensor that a traced call has taken or returned."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    node: int | None  # the number of the autograd node that has computed it
    storage: StorageWeakRef
    is_contiguous: bool
    # A copy of data, and of what a loss is given. Of a large tensor it is a corner, in which
    # dimension 1 is whole.
    value: Tensor | None = None

    @property
    def whole(self) -> Tensor | None:
        """The copy, if it is of all of the tensor."""
        return self.value if self.value is not None and self.value.shape == self.shape else None


@dataclass(slots=True, eq=False)
class TracedCall:
    """One call of a layer's `forward`, of a function, or of a method that reshapes or detaches."""

    name: str  # a function's or method's, or `forward`
    layer: Callable[[], nn.Module | None]  # that is called, or else the innermost that is running
    layer_type: type  # which outlives a layer that is built for one call
    arguments: dict[str, Any]  # by name, with a `TensorRecord` for each tensor
    line: str | None  # file:number
    has_parameters: bool = False  # it is the call of a layer with parameters of its own
    result: TensorRecord | None = None  # the first tensor that it has returned

    @property
    def input(self) -> TensorRecord | None:
        """The first argument that is a tensor."""
        return next((x for x in self.arguments.values() if isinstance(x, TensorRecord)), None)


def _no_layer() -> None:
    return None


class Tracer:
    """Records this thread's calls between `start` and `stop`, unless a profiler is running."""

    def __init__(self, evidence_mb: float) -> None:
        self.is_on = False
        self._limit = min(int(evidence_mb * 2**20) // 16, _MAX_BYTES)
        self._losses = loss_functions()
        self._calls: list[TracedCall] = []
        self._running: list[tuple[int, TracedCall]] = []  # each with the id of its frame
        self._events_left, self._bytes = _MAX_EVENTS, 0

    def start(self) -> None:
        """Begin or go on recording."""
        if self._events_left > 0 and sys.getprofile() is None:
            self.is_on = True
            sys.setprofile(self._hear)

    def stop(self) -> bool:
        """Stop recording, keep the record, and return whether it was on."""
        was_on, self.is_on = self.is_on, False
        if was_on and sys.getprofile() == self._hear:
            sys.setprofile(None)
        return was_on

    def pause(self) -> object:
        """Stop recording, and return what `resume` takes."""
        self.stop()
        return self._calls

    def resume(self, paused: object) -> None:
        """Go on recording, unless the calls have been taken since the pause."""
        if paused is self._calls:
            self.start()

    def take(self) -> list[TracedCall] | None:
        """Stop, and return and forget the calls. The result is None if there were none."""
        self.stop()
        calls, self._calls, self._running = self._calls, [], []
        self._events_left, self._bytes = _MAX_EVENTS, 0
        return calls or None

    @contextmanager
    def recording(self, record: Any) -> Iterator[None]:
        """Record the block's calls, and set the batch record's `trace` to them."""
        self.start()
        try:
            yield
        finally:
            record.trace = self.take()

    def _hear(self, frame: FrameType, event: str, argument: Any) -> None:
        self._events_left -= 1
        try:
            if event == "call":
                code = frame.f_code
                if code.co_name == "forward" or frame.f_globals is _FUNCTIONAL:
                    self._begin(frame)
                elif code.co_filename.endswith(torch_internals.COMPILER_FILE):
                    # torch.compile would compile this function too.
                    self._events_left *= not torch_internals.may_enter_compiler(frame)
            elif event == "return":
                if self._running and self._running[-1][0] == id(frame):
                    self._end(argument)
            elif event == "c_call" and argument.__name__ in _METHODS:
                self._note_method(frame, argument)
        except Exception:  # which would be raised in the script
            self._events_left = 0
        if self._events_left <= 0 or not self.is_on:
            self.is_on = False
            sys.setprofile(None)

    def _begin(self, frame: FrameType) -> None:
        code, outer = frame.f_code, self._running[-1][1] if self._running else None
        if (outer is not None and outer.name != "forward") or code.co_name[0] in "_<":
            return
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        given = frame.f_locals
        layer = _no_layer if outer is None else outer.layer
        if code.co_name == "forward":
            if not (names and isinstance(given.get(names[0]), nn.Module)):
                return
            layer, names = weakref.ref(given[names[0]]), names[1:]
        is_loss = code.co_name in self._losses
        with torch_internals.no_torch_function():
            arguments = {name: self._argument(given.get(name), is_loss) for name in names}
        call = self._add(code.co_name, layer, arguments, frame.f_back)
        if code.co_name == "forward":
            call.has_parameters = bool(torch_internals.parameter_dict(given[code.co_varnames[0]]))
        self._running.append((id(frame), call))

    def _end(self, result: Any) -> None:
        while isinstance(result, tuple | list) and result:
            result = result[0]
        with torch_internals.no_torch_function():
            self._running.pop()[1].result = describe(result)

    def _note_method(self, frame: FrameType, method: Any) -> None:
        if frame.f_globals.get("__name__", "").startswith(("torch.", "hookreg.")):
            return
        with torch_internals.no_torch_function():
            tensor = describe(method.__self__)
        if tensor is not None or method is getattr(torch, method.__name__, None):
            layer = self._running[-1][1].layer if self._running else _no_layer
            self._add(method.__name__, layer, {"input": tensor}, frame)

    def _add(
        self, name: str, layer: Any, arguments: dict[str, Any], frame: FrameType | None
    ) -> TracedCall:
        call = TracedCall(name, layer, type(layer()), arguments, line_inside_step(frame))
        self._calls.append(call)
        if len(self._calls) >= _MAX_CALLS:
            self._events_left = 0
        return call

    def _argument(self, value: Any, is_for_loss: bool) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if is_for_loss and type(value) in (list, tuple) and {*map(type, value)} == {int}:
            value = torch.tensor(value, device="cpu")  # such as the lengths of sequences
        if (record := describe(value)) is None:
            return ...
        is_data = not value.requires_grad and type(value) is Tensor
        if (is_data or is_for_loss) and self._bytes < self._limit * (1 + is_for_loss):
            corner = _corner(value.detach())
            if corner.numel() <= _MAX_ELEMENTS and corner.nbytes <= self._limit:
                record.value = corner.clone()
                self._bytes += corner.nbytes
        return record


_FUNCTIONAL = vars(F)


def describe(tensor: Any) -> TensorRecord | None:
    """Return the record of an ordinary tensor, with no copy, or None for anything else."""
    if type(tensor) not in (Tensor, nn.Parameter) or torch_internals.is_transforming():
        return None
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    node = tensor.grad_fn
    return TensorRecord(
        tuple(tensor.shape),
        tensor.dtype,
        tensor.requires_grad,
        None if node is None else torch_internals.node_number(node),
        StorageWeakRef(tensor.untyped_storage()),
        tensor.is_contiguous(),
    )


def _corner(tensor: Tensor) -> Tensor:
    """Return a view that is small enough to copy, if halving dimensions other than 1 gives one."""
    while tensor.numel() > _MAX_ELEMENTS:
        dim = max((x for x in range(tensor.ndim) if x != 1), key=tensor.size)
        if tensor.size(dim) == 1:
            break
        tensor = tensor.narrow(dim, 0, tensor.size(dim) // 2)
    return tensor


def cuts_in(trace: list[TracedCall]) -> list[tuple[str, str | None]]:
    """Return the name and line of each call that may have taken a value out of the graph."""
    return [
        (call.name, call.line)
        for call in trace
        if call.name in CUTTING and (call.input is None or call.input.requires_grad)
    ]
