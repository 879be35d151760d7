"""Noting how a loop calls its model, so that a bad step can be run again."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hookreg.core import rng
from hookreg.core.batch import named_tensors
from hookreg.core.task import Task

Call = dict[str, Any]
# A loop that evaluates without no_grad calls the model any number of times between two steps.
MAX_CALLS = 16


class CallRecorder:
    """It keeps no autograd graph alive. A call counts for the loss whose gradient reaches it."""

    def __init__(self, task: Task, on_call: Callable[[], None]) -> None:
        model, self.device, self.sections = task.model, task.device, task.sections
        self.on_call = on_call
        self.calls: deque[Call] = deque(maxlen=MAX_CALLS)
        self.output: Any = None
        self.in_own_step = False
        self._handles = ExitStack()
        before = model.register_forward_pre_hook(_Tap(self._before), prepend=True, with_kwargs=True)
        self._handles.enter_context(before)
        self._handles.enter_context(model.register_forward_hook(_Tap(self._after)))

    def remove(self) -> None:
        self._handles.close()
        self.calls.clear()

    def _before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.in_own_step or not torch.is_grad_enabled():
            return
        self.on_call()
        self.sections.enter("forward")
        kind = self.device.type
        self.calls.append(
            {
                "args": tuple(map(_detached, args)),
                "kwargs": {name: _detached(value) for name, value in kwargs.items()},
                "random": rng.torch_state(self.device),
                "autocast": torch.get_autocast_dtype(kind)
                if torch.is_autocast_enabled(kind)
                else None,
                "gradients": None,
            }
        )

    def _after(self, _args: object, output: Any) -> None:
        if self.in_own_step or not (torch.is_grad_enabled() and self.calls):
            return
        tensors = [tensor for _, tensor in named_tensors(output)]
        gradients = self.calls[-1]["gradients"] = [None] * len(tensors)
        for place, tensor in enumerate(tensors):
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self._keep, gradients, place))
        self.output = _detached(output)
        self.sections.enter("loss")

    def _keep(self, gradients: list[Tensor | None], place: int, gradient: Tensor) -> None:
        if self.in_own_step:
            gradients[place] = gradient

    @contextmanager
    def own_step(self) -> Iterator[list[Call]]:
        """The calls since the last one. What runs the model inside is not recorded."""
        self.in_own_step = True
        try:
            yield [call for call in self.calls if call["gradients"] is not None]
        finally:
            self.in_own_step, self.output = False, None
            self.calls.clear()


class _Tap:
    """A module hook that is dead in a copy or a pickle of the model."""

    def __init__(self, listener: Callable[..., None] | None = None) -> None:
        self.listener = listener
        self.uncompiled = listener and torch.compiler.disable(listener)

    def __call__(self, _module: nn.Module, *seen: Any) -> None:
        if self.listener is None or self.uncompiled is None:
            return
        if torch.compiler.is_compiling():
            self.uncompiled(*seen)
        else:
            self.listener(*seen)

    def __reduce__(self) -> tuple[type[_Tap], tuple[()]]:
        return _Tap, ()


def _detached(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach()
    return tree_map_only(Tensor, Tensor.detach, value)
