"""Hearing the calls of modules that a script makes itself, and not those inside its models.

torch's global hook is taken off for the length of each such call. So the layers run at full speed,
torch.compile sees no hook in a model, and between calls no module has a trace of hookreg on it.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from hookreg._internal import torch_internals

OnReturn = Callable[[Any], None]
# Given a module, its arguments and the frame of the call. With None, the calls inside are heard.
OnCall = Callable[[nn.Module, tuple[Any, ...], FrameType], OnReturn | None]


class TopLevelCalls:
    """A global forward hook that hears only the outermost call of nested modules."""

    def __init__(
        self,
        on_call: OnCall,
        on_unheard: Callable[[], object],
        on_error: Callable[[Exception], None],
    ) -> None:
        """Store the callbacks. `on_error` gets the errors that `on_call` or its result raises.

        `on_unheard` runs before a module call that must be left untouched.
        """
        self._on_unheard, self._on_error = on_unheard, on_error
        self.thread = threading.get_ident()
        self._on_call = on_call
        self._is_on = False
        self._running: object = None  # the id and the code of the frame of the call in hand
        self._on_return: RemovableHandle | None = None
        # Always under one key, or compiled functions would be compiled again.
        self._hook = self._before
        self._handle = register_module_forward_pre_hook(self._hook)
        self._hooks: Any = self._handle.hooks_dict_ref()
        self._handle.remove()

    def start(self) -> None:
        self.thread = threading.get_ident()
        self.listen(True)

    def stop(self) -> None:
        self.listen(False)

    def recover(self) -> None:
        """Listen again if a call has been left by a KeyboardInterrupt, which runs no hook."""
        if self._on_return is not None:
            frames = (frame for frame, _ in traceback.walk_stack(None))
            if not any((id(x), x.f_code) == self._running for x in frames):
                self.listen(True)

    def listen(self, is_on: bool) -> bool:
        """Put the global hook on or take it off, and return whether it was on."""
        if self._on_return is not None:
            self._on_return.remove()
        was_on, self._is_on, self._on_return = self._is_on, is_on, None
        if is_on:
            self._hooks[self._handle.id] = self._hook
        else:
            self._hooks.pop(self._handle.id, None)
        return was_on

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        # Activation checkpointing calls modules again in the backward pass.
        if threading.get_ident() != self.thread or torch_internals.backward_pass_id() is not None:
            return
        # With a hook of its own, this layer would leave its fused path and round differently.
        is_fused = type(module) is nn.TransformerEncoderLayer and not module.training
        if is_fused or torch_internals.is_transforming():
            self._on_unheard()
            return
        # Under DDP, Lightning has `forward` stand for `training_step` for a moment.
        if "forward" in vars(module) and hasattr(module, "training_step"):
            return
        frame = calling_frame()
        try:
            on_return = self._on_call(module, args, frame)
        except Exception as error:
            self._on_error(error)
            return
        if on_return is not None:
            self._hooks.pop(self._handle.id, None)
            self._running = id(frame), frame.f_code
            hook = _AfterCall(frame, partial(self._after, on_return))
            # Unbound, because a scripted module refuses the method, though it runs the hooks.
            self._on_return = nn.Module.register_forward_hook(module, hook, always_call=True)

    def _after(self, on_return: OnReturn, output: Any) -> None:
        self.listen(True)
        try:
            on_return(output)
        except Exception as error:
            self._on_error(error)


class _AfterCall:
    def __init__(self, frame: FrameType, listener: OnReturn) -> None:
        # By id, because the frame will hold this hook, and a cycle would keep the output alive.
        self._own_frames = id(frame), id(frame.f_back)
        self._listener = listener

    def __call__(self, _module: nn.Module, _args: object, output: Any) -> None:
        if id(calling_frame()) in self._own_frames:  # and not a call of the module from within
            self._listener(output)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle this hook as one that does nothing, since a Ctrl-C leaves it on the model."""
        return getattr, (nullcontext(), "__exit__")


# Returns the frame of the caller's caller. `sys._getframe` is documented, despite its underscore.
calling_frame: Callable[[], FrameType] = partial(sys._getframe, 1)  # noqa: SLF001
