"""Recording the models' settings, buffers, weights and gradients around one update."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hookreg._internal.modules import named_modules, plain_name
from hookreg._internal.shards import is_shard
from hookreg.distributed.group import own_rank
from hookreg.explain.diff import sketches
from hookreg.explain.diff.names import owner_of
from hookreg.explain.diff.recording import Sketch, State, Update
from hookreg.explain.ranks.snapshots import joint_checksum, spread_over
from hookreg.integrations.diffing import settings
from hookreg.integrations.observer.models import Model
from hookreg.integrations.observer.observer import Observer

_MAX_MODULES = 4096


class StateRecorder:
    """Fills an update's `modules`, `buffers` and `parameters`, with about `numbers` numbers.

    A `turn` is an optimizer's place, from 1, among those that step in this update.
    """

    def __init__(self, update: Update, observer: Observer, numbers: int) -> None:
        self._update, self._observer, self._numbers = update, observer, numbers
        self._noted: set[Model] = set()

    def note_model(self, model: Model) -> None:
        """Record the settings and the buffers of a model, unless the update has them already."""
        if model in self._noted or own_rank():
            return
        self._noted.add(model)
        for module, name in list(module_names(model).items())[:_MAX_MODULES]:
            self._update.modules[name] = settings.of_module(module, is_root=module is model.root)
        for name, buffer in _buffers(model):
            self._update.buffers[name] = State(before=sketches.sketch_of(buffer, width=64))

    def before_step(self, optimizer: Optimizer, turn: int) -> None:
        """Record the weights, and the gradients that the optimizer is about to use."""
        update, groups = self._update, settings.of_groups(optimizer)
        held, script = list(groups), self._observer.script.record
        scale = getattr(optimizer, "grad_scale", None)
        chosen = [held[n].grad for n in spread_over(held) if not is_shard(held[n])]
        update.gradients = update.gradients or joint_checksum(chosen)
        for name, parameter in self._parameters(held, turn).items():
            state = update.parameters.get(name)
            if state is None and (before := self._sketch(parameter)) is not None:
                state = update.parameters[name] = State(before=before)
            # Another optimizer's gradients may be left over, to be cleared before its step.
            is_loose = not any(id(parameter) in x.parameter_ids for x in script.optimizers)
            if parameter in groups or (is_loose and turn == 1):
                gradient = self._sketch(parameter.grad)
                if gradient is not None and scale is not None:
                    gradient = sketches.combined(gradient, (1 / float(scale), gradient))
                if state is not None:
                    state.gradient, state.group = gradient, groups.get(parameter)

    def after_step(self, held: Sequence[Tensor], turn: int) -> None:
        """Record the weights after a step of the optimizer that has the parameters `held`."""
        for name, parameter in self._parameters(held, turn).items():
            after = self._sketch(parameter)
            if name in self._update.parameters:
                self._update.parameters[name].after = after

    def finish(self) -> None:
        """Record the buffers at the end of the update."""
        for model in (x for x in self._observer.models if x.is_alive):
            self.note_model(model)  # its calls may have been compiled, or have had no gradients
            for name, buffer in _buffers(model):
                if name in self._update.buffers:
                    self._update.buffers[name].after = sketches.sketch_of(buffer, width=64)

    def _parameters(self, held: Sequence[Tensor], turn: int) -> dict[str, Tensor]:
        """Return the parameters of all models, and any others that are held, in order of use."""
        names: dict[Tensor, str] = {}
        for model in (x for x in self._observer.models if x.is_alive):
            for name, parameter in model.root.named_parameters():
                names.setdefault(parameter, full_name(model, plain_name(name)))
        loose = [p for p in held if p not in names]
        names |= {p: f"optimizer {turn}.{n}" for n, p in enumerate(loose)}
        used = [
            x.module for each in self._update.passes[:1] for x in each.entries if x.role == "output"
        ]
        places = {name: number for number, name in reversed(list(enumerate(used)))}

        def place(name: str) -> int:
            if name in places or not name:
                return places.get(name, len(used))
            return place(owner_of(name))

        self._width = max(min(self._numbers // 3 // len(names) - 48, sketches.WIDTH), 16)
        self._width = 1 << self._width.bit_length() - 1
        room = self._numbers // 3 // (self._width + 48)
        self._update.is_cut |= len(names) > room
        return {name: p for p, name in sorted(names.items(), key=lambda x: place(x[1]))[:room]}

    def _sketch(self, tensor: Any) -> Sketch | None:
        """Return a parameter's sketch on rank 0. All ranks must come here, to gather any shards."""
        if is_shard(tensor):
            with torch.no_grad():
                tensor = tensor.full_tensor()
        is_wanted = tensor is not None and not own_rank() and sketches.can_sketch(tensor)
        return sketches.sketch_of(tensor, width=self._width) if is_wanted else None


def full_name(model: Model, name: str) -> str:
    """Return the name of a model's part in a recording, which begins with the model's label."""
    return f"{model.record.label}.{name}".rstrip(".")


def module_names(model: Model) -> dict[nn.Module, str]:
    return {module: full_name(model, name) for name, module in named_modules(model.root).items()}


def _buffers(model: Model) -> Iterator[tuple[str, Tensor]]:
    for name, buffer in list(model.root.named_buffers())[:_MAX_MODULES]:
        if sketches.can_sketch(buffer):
            yield full_name(model, plain_name(name)), buffer
