"""The models that a script calls, and each call of one."""

from __future__ import annotations

import linecache
import math
import re
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hookreg._internal import torch_internals
from hookreg._internal.buffers import BufferSnapshot
from hookreg._internal.lines import is_framework, is_users
from hookreg._internal.modules import all_parameters, unwrap
from hookreg.core.records import LossOperation, ModelCall
from hookreg.core.script import ModelRecord
from hookreg.core.trace import TracedCall
from hookreg.distributed.group import is_distributed
from hookreg.integrations.observer.loaders import Match

if TYPE_CHECKING:
    from hookreg.integrations.observer.passes import BackwardPass


_MAX_LOOKS = 256  # each waits for the device


@dataclass(eq=False)
class Invocation:
    """One call of a model, or of a part of it, with what ties it to a batch and a loss."""

    model: Model
    name: str  # of the part in the model
    call: ModelCall
    match: Match | None
    sources: list[LossOperation]  # that have computed its arguments
    time: float = field(default_factory=time.perf_counter)
    nodes: frozenset[int] = frozenset()  # the numbers of the autograd nodes of its output
    is_named: bool = False  # a task has put its own name for the module in `call`
    is_reached: bool = False  # by a backward pass
    trace: list[TracedCall] | None = None  # of an evaluation
    graphs_kept: int = 0  # of the calls before it

    def twin(self) -> Invocation:
        """Return a copy whose record of the call is its own, and has no output."""
        twin, call = object.__new__(Invocation), self.call
        vars(twin).update(vars(self))
        twin.call = ModelCall(
            *(call.module, call.training, call.args, call.kwargs, call.random, call.autocast),
            *(None, call.gradients, call.has_graph, call.line, call.has_arguments),
        )
        return twin


class Model:
    """Tracks a top-level module that a script calls, by weak reference so that it can be freed."""

    def __init__(self, root: nn.Module, label: str) -> None:
        self.label = label
        self.record = ModelRecord(root, label)
        self._root = weakref.ref(root)
        self.ddp: Callable[[], DistributedDataParallel | None] = lambda: None
        self.passes: list[BackwardPass] = []  # since the first call after an optimizer's step
        self.last_trained: Callable[[], Invocation | None] = lambda: None  # its call with a graph
        self.backwards = 0  # passes that have reached it while it had trainable parameters
        self._weights: float | None = None  # a sum of some, at its latest call with no optimizer
        self._stamp: tuple[int, int] | None = None
        self.drops = 0  # times in a row that its gradients were cleared with no step
        # The last calls of each part.
        self.recent = defaultdict[str, deque[Invocation]](partial(deque, maxlen=2))
        self.repeats: dict[object, int] = {}  # of its calls without gradients, by mode and line
        self.buffers: BufferSnapshot | None = None  # from before its calls, until it has a run
        self.device = _first_device(root)

    @property
    def root(self) -> nn.Module:
        root = self._root()
        assert root is not None
        return root

    @property
    def is_alive(self) -> bool:
        return self._root() is not None

    def has_lost_gradients(self) -> bool:
        """Return whether the script has cleared the model's gradients."""
        gradients = (p.grad for p in all_parameters(self.root) if p.grad is not None)
        # All ranks must decide alike, and one rank's gradients may well be zero.
        if is_distributed():
            return next(gradients, None) is None
        if self._stamp is not None and self._stamp == self._stamp_of_gradients():
            return False  # and no wait for the device
        return not any(x.is_sparse or x.any() for x in gradients)

    def note_gradients(self) -> None:
        """Remember the gradients as a backward pass has left them."""
        self._stamp = self._stamp_of_gradients()

    def _stamp_of_gradients(self) -> tuple[int, int] | None:
        gradients = (p.grad for p in all_parameters(self.root) if p.is_leaf)
        first = next((x for x in gradients if x is not None), None)
        return None if first is None else (id(first), torch_internals.version(first))

    def is_updated_by_hand(self) -> bool:
        """Return whether the weights have changed since the last such call, early in the script."""
        trained = (
            p for p in all_parameters(self.root) if p.requires_grad and type(p) is nn.Parameter
        )
        if self.backwards > _MAX_LOOKS or (parameter := next(trained, None)) is None:
            return False
        before, self._weights = self._weights, parameter.detach().abs().sum().item()
        return before is not None and before != self._weights and not math.isnan(before)

    def device_for(self, args: tuple[Any, ...]) -> torch.device:
        """Return the model's device at a call with these arguments, since a script may move it."""
        if args and isinstance(args[0], Tensor) and args[0].device != self.device:
            self.device = _first_device(self.root)
        return self.device


def _first_device(module: nn.Module) -> torch.device:
    return next(all_parameters(module), torch.empty(0)).device


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and then its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def outermost(module: nn.Module, frame: FrameType) -> nn.Module:
    """Return the module, or its parent if a method such as `training_step` is calling it."""
    for caller in callers(frame):
        if caller.f_code.co_varnames[:1] == ("self",):
            parent = caller.f_locals.get("self")
            if isinstance(parent, nn.Module) and any(
                x is module for _, x in parent.named_modules()
            ):
                module = unwrap(parent)
    return module


def name_at_call(frame: FrameType) -> str | None:
    """Return the name by which a user's line calls a module, as `target` in `self.target(x)`."""
    caller = next((x for x in callers(frame) if not is_framework(x.f_code.co_filename)), None)
    if caller is None or not is_users(file := caller.f_code.co_filename):
        return None
    line, _, column, _ = next(islice(caller.f_code.co_positions(), caller.f_lasti // 2, None))
    text = linecache.getline(file, line or 0).encode()[column:].decode(errors="ignore")
    found = re.match(r"(?:self\.)?([a-zA-Z_]\w*)\(", text)
    return found[1] if found and found[1] != "self" else None


def label_of(root: nn.Module, called: nn.Module, frame: FrameType) -> str:
    """Return the name of the script's global variable for a model, or else its class's."""
    for caller in callers(frame):
        if caller.f_globals.get("__name__") == "__main__":
            names = (name for name, x in caller.f_globals.items() if x is root or x is called)
            return next(names, type(root).__name__)
    return type(root).__name__
