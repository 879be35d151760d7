"""Recording the differentiable torch functions that a script calls between its model and backward.

No value is read, so nothing waits for a device. The mode is off inside models, where it would
change which kernels run.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hookreg._internal import torch_internals
from hookreg._internal.criteria import loss_functions
from hookreg._internal.lines import call_from, users_line
from hookreg._internal.storage import is_dense
from hookreg.core.records import LossOperation, Operand
from hookreg.integrations.observer.entry_points import WRAPPER_CODE
from hookreg.integrations.observer.evidence import Evidence, key_of
from hookreg.integrations.observer.score_code import ScoreCode
from hookreg.integrations.observer.top_level import calling_frame

MAX_OPERATIONS = 1024  # of one loss. The rest of a longer one runs unheard
_MAX_COPIED = 2**14  # elements. A loop may write to one large tensor again and again
_HANDLE = torch.overrides.handle_torch_function.__code__
_FUSING = {
    layer.forward.__code__
    for layer in (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
}
# Functions that make a NaN of some finite values. They are recorded even on data alone.
_PARTIAL = {
    "log",
    "log2",
    "log10",
    "log1p",
    "sqrt",
    "rsqrt",
    "acos",
    "asin",
    "atanh",
    "logit",
    "div",
}
_PLAIN = {type(None), bool, int, float, str}
_IN_PLACE = {f"__i{x}__" for x in ("add", "sub", "mul", "div", "truediv", "pow")} | {"__setitem__"}


class LossCode(TorchFunctionMode):
    """A record of the operations since a model returned, linked through the tensors they share."""

    def __init__(
        self, evidence: Evidence, scores: ScoreCode, on_error: Callable[[Exception], None]
    ) -> None:
        super().__init__()
        self.scores = scores
        self.is_on = False
        self._evidence, self._on_error = evidence, on_error
        self._is_pushed = self._is_hidden_from_dynamo = False
        self._results: dict[tuple[int, int], Operand] = {}  # by autograd node and output
        self._data: dict[Hashable, Operand] = {}  # results with no gradient
        self._telling = _PARTIAL | set(loss_functions())
        self._count = 0
        self._has_torch_function: Any = None  # torch's own, while it is replaced

    def start(self) -> None:
        """Begin or go on recording."""
        if not self._is_hidden_from_dynamo:
            self.hide_from_compiler()
        if self._count < MAX_OPERATIONS:
            self._is_pushed = self._is_pushed or torch_internals.push_function_mode(self)
            self.is_on = self._is_pushed

    def hide_from_compiler(self) -> None:
        """Keep torch.compile, once it is imported, from compiling the observer's own functions."""
        if not self._is_hidden_from_dynamo:
            codes = WRAPPER_CODE, LossCode.__torch_function__.__code__
            self._is_hidden_from_dynamo = all(map(torch_internals.never_compile_alone, codes))

    def stop(self) -> bool:
        """Stop recording, keep the record, and return whether it was on."""
        was_on, self.is_on = self.is_on, False
        if self._has_torch_function is not None:
            torch.overrides.has_torch_function = self._has_torch_function
            self._has_torch_function = None
        # torch has a mode off the stack while that handles a call, and then puts it back.
        if self._is_pushed and torch_internals.remove_function_mode(self):
            self._is_pushed = False
        return was_on

    def clear(self) -> None:
        """Forget the record."""
        self._results, self._data, self._count = {}, {}, 0

    def sources(self, tensors: Iterable[Tensor]) -> list[LossOperation]:
        """Return the recorded operations that have returned these tensors."""
        if not self._results:
            return []
        operands = [self._results.get(_key(x)) for x in tensors if x.grad_fn]
        return [x.source for x in operands if x is not None and x.source is not None]

    def take(self, loss: Tensor, others: Iterable[LossOperation]) -> list[LossOperation] | None:
        """Return the operations behind the loss and `others`, in order, and forget the rest.

        It returns None if the operation that gave the loss was not recorded.
        """
        pending, found = self.sources([loss]), set()
        self.clear()
        pending += others if pending else ()
        while pending:
            if (operation := pending.pop()) not in found:
                found.add(operation)
                pending += [x.source for x in operation.operands if x.source is not None]
        return sorted(found, key=lambda operation: operation.order) or None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or torch_internals.inside_compiled():
            return func(*args, **kwargs)
        caller = calling_frame()
        if caller.f_code is _HANDLE and (python := caller.f_back) and python.f_back:
            caller = python.f_back  # it has called a Python function, which has handed itself over
            kwargs = kwargs | _lost_arguments(python, func, args, kwargs)
        if caller.f_code in _FUSING and not caller.f_locals["self"].training:
            self._leave_before_fusing()
        name = getattr(func, "__name__", "")
        if self.is_on and self.scores.is_on:
            result = call_from(caller, func, args, kwargs)
            self._attempt(self.scores.hear, name, args, kwargs, result, users_line(caller))
            return result
        if not (self.is_on and torch.is_grad_enabled()):
            return call_from(caller, func, args, kwargs)
        written = None
        if (name in _IN_PLACE or (name[-1:] == "_" and name[-2:] != "__")) and args:
            written = self._attempt(self._before_write, args)
        result = call_from(caller, func, args, kwargs)
        returned = args[0] if name == "__setitem__" else result
        if isinstance(returned, Tensor | tuple):
            self._attempt(self._record, name, func, (args, kwargs), returned, written)
        return result

    def _leave_before_fusing(self) -> None:
        """Stop when an attention layer asks whether a mode is on, so that it takes its fused path.

        A script has called the layer's `forward` itself, which no hook hears. A mode cannot leave
        the stack while it handles a call.
        """
        if self._has_torch_function is None:
            self._has_torch_function = ask = torch.overrides.has_torch_function

            def stop_and_ask(args: Iterable[Any]) -> bool:
                self.stop()
                return ask(args)

            torch.overrides.has_torch_function = stop_and_ask

    def _attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return None if torch_internals.is_transforming() else work(*arguments)
        except Exception as error:
            self.is_on = False
            self._on_error(error)
            return None

    def _before_write(self, args: tuple[Any, ...]) -> Operand | None:
        """Return the operand that an operation will write over, with a copy if it is small."""
        tensor = args[0]
        if not (isinstance(tensor, Tensor) and is_dense(tensor)):
            return None
        if not any(isinstance(x, Tensor) and x.requires_grad for x in args):
            return None
        operand = self._results.get(_key(tensor)) if tensor.grad_fn else None
        operand = operand or Operand(None, 0, tensor.requires_grad)
        copy = self._evidence.copy(tensor) if tensor.numel() <= _MAX_COPIED else None
        for each in (operand, *([operand.source.results[operand.place]] if operand.source else ())):
            each.value, each.version = copy, 0
        return operand

    def _record(
        self, name: str, function: Any, arguments: Any, returned: Any, written: Operand | None
    ) -> None:
        tensors = [returned] if isinstance(returned, Tensor) else returned
        is_telling = name in self._telling or (self._data and self._takes_data(arguments[0]))
        tensors = [
            x
            for x in tensors
            if type(x) is Tensor and (x.grad_fn is not None or (is_telling and _is_data(x)))
        ]
        # A function such as `float` or `contiguous` may return the very tensor that it was given.
        if not tensors or (written is None and any(x is tensors[0] for x in arguments[0])):
            return
        operands: list[Operand] = []
        args, kwargs = arguments
        given = (
            self._with_operands(args, operands, written),
            self._with_operands(kwargs, operands, written),
        )
        line = users_line(calling_frame())
        self._count += 1
        operation = LossOperation(name.strip("_"), function, given, operands, [], line, self._count)
        for place, tensor in enumerate(tensors):
            operation.results.append(result := self._new_operand(tensor))
            # A twin, since an operation and its result that held each other would make a cycle.
            twin = Operand(result.value, result.version, result.requires_grad, operation, place)
            if tensor.grad_fn is None:
                self._data[key_of(tensor)] = twin
            else:
                self._results[_key(tensor)] = twin
        self.is_on = self._count < MAX_OPERATIONS

    def _with_operands(self, value: Any, operands: list[Operand], first: Operand | None) -> Any:
        """Return arguments with an operand for each tensor, and append those to `operands`."""
        if isinstance(value, Tensor):
            operands.append(first if first and not operands else self._operand(value))
            return operands[-1]
        if type(value) is dict:
            nested = {key: x for key, x in value.items() if type(x) not in _PLAIN}
            return value | {
                key: self._with_operands(x, operands, first) for key, x in nested.items()
            }
        if type(value) in (list, tuple):
            return type(value)([self._with_operands(x, operands, first) for x in value])
        return value

    def _operand(self, tensor: Tensor) -> Operand:
        known = self._results.get(_key(tensor)) if tensor.grad_fn else self._known_data(tensor)
        return known or self._new_operand(tensor)

    def _known_data(self, tensor: Any) -> Operand | None:
        is_data = self._data and type(tensor) is Tensor and _is_data(tensor)
        return self._data.get(key_of(tensor)) if is_data else None

    def _takes_data(self, args: tuple[Any, ...]) -> bool:
        """Return whether an operation is given a recorded result that has no gradient."""
        return any(map(self._known_data, args[0] if args and type(args[0]) is list else args))

    def _new_operand(self, tensor: Tensor) -> Operand:
        value = None if tensor.is_inference() else self._evidence.keep(tensor)
        version = 0 if value is None else torch_internals.version(value)
        return Operand(value, version, tensor.requires_grad)


def _lost_arguments(frame: FrameType, function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return what a function of torch's has not passed on to the mode, such as l1_loss's weight."""
    if getattr(function, "__code__", None) is not (code := frame.f_code):
        return {}
    end = code.co_argcount + code.co_kwonlyargcount
    names = code.co_varnames[min(len(args), code.co_argcount) : end]
    return {name: frame.f_locals[name] for name in names if name not in kwargs}


def _is_data(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and is_dense(tensor) and not tensor.requires_grad


def _key(tensor: Tensor) -> tuple[int, int]:
    return torch_internals.node_number(tensor.grad_fn), tensor.output_nr
