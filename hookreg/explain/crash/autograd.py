"""Explainers of a backward pass that cannot run. Each watches a second forward pass."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hookreg._internal import torch_internals
from hookreg._internal.graphs import graph_nodes
from hookreg._internal.lines import code_at, short
from hookreg._internal.modules import MODULE_INTERNALS, named_modules
from hookreg._internal.storage import storage_address
from hookreg._internal.trees import named_tensors, tensors_in
from hookreg.core.errors import some
from hookreg.explain.crash.scene import Crash
from hookreg.explain.crash.second_run import backward, from_the_start
from hookreg.explain.places import Place, Places
from hookreg.explain.rewind import addresses_written

Operation = tuple[str, Place]


class _Writes(torch_internals.TorchDispatchMode):
    """Notes the last in-place write to each storage, and finds one that hit a saved tensor."""

    def __init__(self, places: Places) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.places = places
        self.latest: dict[int, Operation] = {}
        self.found: tuple[Operation, Place] | None = None  # the write, and who had saved it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.places.note_operation()
        for address in addresses_written(func, args):
            self.latest[address] = func.overloadpacket.__name__, self.places.current()
        return func(*args, **(kwargs or {}))

    def pack(self, tensor: Tensor) -> Any:
        return tensor.detach(), tensor, torch_internals.version(tensor), self.places.current()

    def unpack(self, packed: Any) -> Any:
        detached, tensor, version, place = packed
        if torch_internals.version(tensor) != version and storage_address(tensor) in self.latest:
            self.found = self.found or (self.latest[storage_address(tensor)], place)
        return detached


def stepped_weight(crash: Crash) -> list[str] | None:
    """Explain a saved tensor whose shape and version are those of a weight that was updated."""
    found = re.search(r"inplace operation: \[\S+ \[([\d, ]+)\].*? is at version (\d+)", crash.text)
    if found is None:
        return None
    shape, version = tuple(map(int, found[1].split(","))), int(found[2])
    script = crash.task.run_state.script
    for optimizer in sorted(script.optimizers, key=lambda x: -x.last_update):
        weights = [
            f"{name} of {model.label}"
            for model in script.models
            for name, p in (model.module() or torch.nn.Module()).named_parameters()
            if id(p) in optimizer.parameter_ids and torch_internals.version(p) == version
            if shape in (p.shape, p.shape[::-1])
        ]
        if weights and optimizer.steps:
            return [
                f"That tensor is {weights[-1]}. The optimizer's step{short(optimizer.step_line)} "
                "has changed it between a forward pass and this backward pass through it.",
                "Step after all backward passes of a graph, or run the forward pass again after "
                "the step. If a tensor is carried from step to step, detach it.",
            ]
    return None


def written_in_place(crash: Crash) -> list[str] | None:
    if not crash.says("modified by an inplace operation"):
        return None
    if crash.can_run_again:
        places = Places(crash.task.base_model)
        writes = _Writes(places)
        saving = torch.autograd.graph.saved_tensors_hooks(writes.pack, writes.unpack)
        with from_the_start(crash) as run, places.following(inspect.currentframe()):
            with saving, writes:
                loss = run()
            backward(crash, loss)
        if writes.found is not None:
            (operation, place), saver = writes.found
            _point_at(crash, place)
            saved = f"{_where(crash, saver)} had saved for the backward pass"
            return [
                f"There {operation} writes in place to a tensor that {saved}.",
                "Make a new tensor instead: x = x + y for x += y, or inplace=False.",
            ]
    return [
        "The write is not in this forward pass. An optimizer's step or a hook may have changed a "
        "weight or a buffer between it and the backward pass, or the graph is an earlier step's."
    ]


def freed_graph(crash: Crash) -> list[str] | None:
    if not crash.says("backward through the graph a second time"):
        return None
    held = {}
    if crash.can_run_again:
        with from_the_start(crash) as run:
            run()
            held = {name: tensor.grad_fn for name, tensor in _attributes(crash) if tensor.grad_fn}
            loss = run()
        nodes = set() if loss is None else set(graph_nodes(loss))
        held = {name: node for name, node in held.items() if node in nodes}
    crash.remarks = []
    if not held:
        twice = (
            "Look for a backward() or autograd.grad() of your own on the same graph: remove it, "
            "or give it retain_graph=True."
        )
        if not (crash.task.iteration or crash.position):
            return ["This is the first step, so the graph was gone through twice in it.", twice]
        return [
            f"A backward pass has freed the graph, in this step or before it. {twice}",
            "Or detach whatever is carried from step to step, such as a hidden state or features "
            "that were computed once.",
        ]
    return [
        f"{some(held)} still holds the graph of an earlier step, and this step's loss uses it.",
        "Keep it with .detach(), or compute it in each step. retain_graph=True only hides this.",
    ]


def _attributes(crash: Crash) -> Iterator[tuple[str, Tensor]]:
    task = crash.task
    owners = {f"model.{n}".rstrip("."): x for n, x in named_modules(task.base_model).items()}
    for owner, holder in (owners | {"loss": task.loss, "task": task}).items():
        for name, value in getattr(holder, "__dict__", {}).items():
            if name not in MODULE_INTERNALS and name != "run_state":
                yield from named_tensors(value, f"{owner}.{name}")
    yield from task.base_model.named_buffers("model")


class _Cuts(TorchFunctionMode):
    """Traces each tensor that was detached from the graph to the operation that detached it."""

    def __init__(self, places: Places) -> None:
        super().__init__()
        self.places = places
        self.origins: dict[int, tuple[Tensor, Operation]] = {}
        self.to_python: Operation | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property, such as `data`
            name = getattr(getattr(func, "__self__", None), "__name__", name)
        operands = tensors_in([args, kwargs])
        earlier = next((self.origins[id(x)][1] for x in operands if id(x) in self.origins), None)
        is_attached = any(tensor.requires_grad for tensor in operands)
        if is_attached and not torch.is_grad_enabled():
            name = "torch.no_grad"
        is_shape_only = name.endswith("_like") or name.startswith("new_")
        origin = (name, self.places.current()) if is_attached and not is_shape_only else None
        if name in ("item", "numpy", "tolist", "__float__"):
            self.to_python = earlier or origin or self.to_python
        for tensor in tensors_in(result):
            if not tensor.requires_grad and (cut := earlier or origin):
                self.origins[id(tensor)] = tensor, cut
        return result


def no_gradient(crash: Crash) -> list[str] | None:
    if not crash.says("does not require grad"):
        return None
    crash.remarks = []
    if not any(parameter.requires_grad for _, parameter in crash.task.trained_parameters):
        return [
            "The loss has no gradient, because every parameter is frozen (requires_grad=False)."
        ]
    if not crash.task.train and crash.task.run_state.rerun.has_loss:
        return [
            "Evaluation runs under torch.no_grad(). Do this only if self.train, or under "
            "torch.enable_grad()."
        ]
    if not torch.is_grad_enabled():
        return ["The loss has no gradient, because the run is inside torch.no_grad or its like."]
    cuts = _Cuts(Places(crash.task.base_model))
    with suppress(Exception), from_the_start(crash) as run:
        with cuts.places.following(inspect.currentframe()), cuts:
            loss = run()
        cuts.to_python = cuts.origins[id(loss)][1] if id(loss) in cuts.origins else cuts.to_python
    if cuts.to_python is None:
        return ["The loss has no gradient: it uses no parameter that is trainable."]
    operation, place = cuts.to_python
    _point_at(crash, place)
    return [
        f"The loss has no gradient, because {operation} cuts it off from the graph there.",
        "Compute the loss with operations that can be differentiated, such as softmax for argmax.",
    ]


def _point_at(crash: Crash, place: Place) -> None:
    crash.line, crash.module_name, crash.inputs = place.line, place.module, None
    modules = named_modules(crash.task.base_model)
    crash.module = None if place.module is None else modules[place.module]


def _where(crash: Crash, place: Place) -> str:
    if place.line is not None:
        return f"line {place.line.rpartition(':')[2]} (`{code_at(place.line):.80}`)"
    module = named_modules(crash.task.base_model).get(place.module or "")
    return "the loss" if place.module is None else f"{place.module} ({type(module).__name__})"


def failing_node(crash: Crash) -> None:
    """Find the autograd node that raised, since a backward traceback has no model frame."""
    if crash.stage != "backward" or not crash.is_reproduced or crash.module is not None:
        return
    places, started = Places(crash.task.base_model), list[Place]()
    with suppress(Exception), from_the_start(crash) as run:
        with places.following(inspect.currentframe()), _Writes(places):
            loss = run()
        assert loss is not None
        for node in graph_nodes(loss):
            node.register_prehook(lambda _: started.append(places.current()))
        backward(crash, loss)
    if started:
        own_line = crash.line
        _point_at(crash, started[-1])
        crash.line = own_line or crash.line
        crash.remarks.append(f"It arose in {started[-1].backward}.")
