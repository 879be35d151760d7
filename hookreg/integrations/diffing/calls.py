"""Sketching the inputs and outputs of every module in one call of a model."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from hookreg._internal import rng, torch_internals
from hookreg._internal.lines import quoted, users_line
from hookreg._internal.trees import tensors_in
from hookreg.core.records import ModelCall, Unread
from hookreg.explain.diff.recording import Entry, Pass, Role, Sketch
from hookreg.explain.diff.sketches import can_sketch, sketch_of
from hookreg.explain.diff.tolerance import coarsest
from hookreg.integrations.diffing.settings import uses_tf32
from hookreg.integrations.observer.top_level import calling_frame

_MAX_TENSORS = 4  # of one module's inputs or outputs, where the script has not called it itself
_ENTRY = 16  # the room of an entry, in numbers


@dataclass
class Room:
    """How many more numbers an update's record may have."""

    numbers: int
    was_short: bool = False

    def take(self, count: int) -> bool:
        self.was_short |= self.numbers < count
        self.numbers -= count * (self.numbers >= count)
        return not self.was_short

    def take_for(self, sketch: Sketch) -> bool:
        return self.take(len(sketch.sums) * (len(sketch.sums[0]) + 1) + len(sketch.values) + _ENTRY)


class CallRecorder:
    """Records the tensors of each module in one call of a model, from `start` until `finish`."""

    def __init__(self, names: Mapping[nn.Module, str], device: torch.device, room: int) -> None:
        self._names, self._device, self.room = names, device, Room(room)
        self.record = Pass()
        self._thread = threading.get_ident()
        self._hooks = ExitStack()
        self._numbers: dict[tuple[int, int], tuple[weakref.ref[Tensor], int]] = {}

    def start(self, name: str, root: nn.Module, call: ModelCall, line: str) -> None:
        """Record the inputs of the script's own call, and listen to the modules inside it."""
        given = [*call.args, *call.kwargs.values()]
        tensors = [x for each in given if not isinstance(each, Unread) for x in tensors_in(each)]
        self.record.samples = next((len(x) for x in tensors if can_sketch(x) and x.ndim), 0)
        self._outer = name, root, line
        places = {key: tensors_in(x) for key, x in call.kwargs.items() if not isinstance(x, Unread)}
        first = len(tensors) - sum(map(len, places.values())) or 1
        keywords = [f"{key} {n}" for key, own in places.items() for n in range(len(own))]
        keys = [*map(str, range(first)), *keywords[len(keywords) - len(tensors) + first :]]
        self._add("batch", dict(zip(keys, tensors, strict=False)), *self._outer, is_outer=True)
        self._hooks.enter_context(register_module_forward_pre_hook(self._before))
        self._hooks.enter_context(register_module_forward_hook(self._after))

    def stop(self) -> None:
        self._hooks.close()

    def finish(self, output: Any) -> None:
        """Stop listening, and record the output of the script's own call."""
        self.stop()
        self._add("output", _by_place(tensors_in(output)), *self._outer, is_outer=True)
        self._numbers.clear()

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling() and self._is_followed(module):
            frame = calling_frame()
            tensors = tensors_in(args or list(torch_internals.call_keywords(frame).values()))
            line = quoted(users_line(frame))
            self._add("input", _by_place(tensors[:1]), self._names[module], module, line)

    def _after(self, module: nn.Module, _args: object, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._is_followed(module):
            line = quoted(users_line(calling_frame()))
            self._add("output", _by_place(tensors_in(output)), self._names[module], module, line)

    def _is_followed(self, module: nn.Module) -> bool:
        is_inner = self._names.get(module, self._outer[0]) != self._outer[0]
        is_plain = threading.get_ident() == self._thread and not torch_internals.is_transforming()
        return is_inner and is_plain and not self.room.was_short

    def _add(
        self,
        role: Role,
        tensors: Mapping[str, Tensor],
        name: str,
        module: nn.Module,
        line: str,
        *,
        is_outer: bool = False,
    ) -> None:
        kind = self._device.type
        used = [str(torch.get_autocast_dtype(kind))[6:]] * torch.is_autocast_enabled(kind)
        used += ["tf32"] * (role == "output" and uses_tf32(module, self._device))
        states = rng.torch_state(self._device).values()
        random = crc32(b"".join(x.numpy().tobytes() for x in states))
        for place, tensor in tensors.items():
            if (number := self._number_of(tensor, is_outer)) is not None:
                precision = coarsest([self.record.sketches[number].dtype, *used])
                fields: Any = {"line": line, "precision": precision, "random": random}
                entry = Entry(
                    role=role, module=name, place=place, sketch=number, is_outer=is_outer, **fields
                )
                self.record.entries.append(entry)

    def _number_of(self, tensor: Tensor, is_needed: bool) -> int | None:
        """Return the number of a tensor's sketch. One module's output is often the next's input."""
        if not can_sketch(tensor) or tensor.is_inference():
            return None
        key = id(tensor), torch_internals.version(tensor)
        reference, number = self._numbers.get(key, (None, 0))
        if reference is not None and reference() is tensor:
            return number if self.room.take(_ENTRY) or is_needed else None
        sketch = sketch_of(tensor, self.record.samples)
        if not (self.room.take_for(sketch) or is_needed):
            return None
        self._numbers[key] = weakref.ref(tensor), len(self.record.sketches)
        self.record.sketches.append(sketch)
        return len(self.record.sketches) - 1


def _by_place(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Name tensors by their order, with scalars apart, since a loss may come first or last."""
    arrays, scalars = ([x for x in tensors if bool(x.ndim) == has] for has in (True, False))
    found = {str(n): x for n, x in enumerate(arrays[:_MAX_TENSORS])}
    return found | {f"scalar {n}": x for n, x in enumerate(scalars[:_MAX_TENSORS])}
