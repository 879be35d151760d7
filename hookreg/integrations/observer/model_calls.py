"""Recording a training loop's calls of its models, and the gradients that reach them."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, count
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hookreg._internal import rng, torch_internals
from hookreg._internal.graphs import walk
from hookreg._internal.lines import users_line
from hookreg._internal.modules import all_parameters, named_modules, unwrap, wrappers
from hookreg._internal.storage import is_dense
from hookreg._internal.trees import map_tensors, tensors_in
from hookreg.core.records import LossOperation, ModelCall
from hookreg.core.script import MAX_RECORDS, ModelRecord, Use
from hookreg.core.trace import TRACED_PASSES, TracedCall, Tracer, cuts_in
from hookreg.integrations.observer.arguments import find_tensors, kept_argument
from hookreg.integrations.observer.evidence import Evidence
from hookreg.integrations.observer.listener import Listener
from hookreg.integrations.observer.loaders import LoaderWatch, Match
from hookreg.integrations.observer.loss_code import LossCode
from hookreg.integrations.observer.models import (
    Invocation,
    Model,
    label_of,
    name_at_call,
    outermost,
)
from hookreg.integrations.observer.score_code import ScoreCode
from hookreg.integrations.observer.script_watch import ScriptWatch
from hookreg.integrations.observer.timing import LoopTiming
from hookreg.integrations.observer.top_level import OnReturn, TopLevelCalls

MAX_CALLS = 1024  # that are kept whole for one backward pass, each with 5 kB of random state
_CLOSE_LOOKS = 64  # at the calls without gradients from one line
_ROUTINE_SHARE = 256  # a tensor of more than one part in so many of the budget has to be counted


class ModelCalls:
    """Records the calls of models, their losses and their evaluations. `Observer` starts it."""

    def __init__(
        self, listener: Listener, evidence_mb: float, *, is_for_detectors: bool = True
    ) -> None:
        self.listener, self._is_for_detectors = listener, is_for_detectors
        self.evidence = Evidence(evidence_mb)
        self.loaders = LoaderWatch(self.evidence.limit)
        self.tracer, self.script = Tracer(evidence_mb), ScriptWatch()
        self._timing = LoopTiming(self.script.record, self.loaders)
        self.loss_code = LossCode(self.evidence, ScoreCode(self.script.record), listener.on_error)
        self.calls = TopLevelCalls(self._before_call, self.loss_code.stop, listener.on_error)
        self.models: list[Model] = []
        self.latest: Invocation | None = None
        self.awaits_backward = False  # the latest call has a graph, and no backward pass yet
        self._owners = weakref.WeakKeyDictionary[nn.Module, tuple[Model | None, str] | None]()
        self._wrappers = weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]]()
        # Each lives as long as its graph, whose hooks hold it.
        self._awaiting = weakref.WeakSet[Invocation]()
        self._over_budget = weakref.WeakSet[Invocation]()  # they hold tensors that had no room
        self._evaluations: dict[Model, Invocation] = {}  # unless a backward pass follows

    def add_model(self, root: nn.Module, label: str, called_as: str | None = None) -> Model:
        """Follow a module and its parts from now on, in place of any model inside it.

        `called_as` is a name for messages, if `label` is only that of its class.
        """
        model, modules = Model(root, label), named_modules(root)
        for name, module in modules.items():
            self._owners[module] = model, name
        self.models = [x for x in self.models if x.is_alive and self._owners[x.root] == (x, "")]
        self.models.append(model)
        records = self.script.record.models
        parts = set(modules.values())
        records[:] = [x for x in records if x.module() not in parts]
        name = label if label and label != type(root).__name__ else called_as or type(root).__name__
        names = chain([name], (f"{name} {number}" for number in count(2)))
        model.record.label = next(x for x in names if all(x != y.label for y in records))
        records[MAX_RECORDS - 1 :] = [model.record]
        return model

    # Calls of modules.

    def _before_call(
        self, called: nn.Module, args: tuple[Any, ...], frame: FrameType
    ) -> OnReturn | None:
        if isinstance(called, DistributedDataParallel):
            self._wrappers[unwrap(called)] = weakref.ref(called)
            return None
        if type(called).__hash__ is None:  # a dataclass, which can hold no trained model
            return None
        try:
            owner = self._owners[called]
        except KeyError:
            owner = self._discover(called, frame)
        if owner is None:
            return None
        (model, name), was_recording = owner, self.loss_code.stop()
        if model is None or not model.is_alive or model.device_for(args).type == "meta":
            return partial(self._after_call, None, was_recording)
        root, has_graph = model.root, torch.is_grad_enabled()
        if self._wrappers and (wrapper := self._wrappers.get(root)):
            model.ddp = wrapper
        self.listener.before_call(model)
        # A part may be evaluated alone. One that is kept in eval mode still trains with its model.
        use = Use((root.training and has_graph) or unwrap(called).training, has_graph)
        kwargs, line = torch_internals.call_keywords(frame), None if all(use) else users_line(frame)
        if is_routine := not has_graph and self._is_routine(model, use, line, args, kwargs):
            copies = tuple(map(Tensor.clone, args))
            call = ModelCall(name, use.training, copies, {}, *_conditions(model), line=line)
            self.latest = Invocation(model, name, call, None, [])
        else:
            self.latest = self._record(model, name, args, kwargs)
            self.latest.call.training, self.latest.call.line = use.training, line
        model.recent[name].append(self.latest)
        self.awaits_backward = False
        self.script.note_call(model.record, use, line)
        self._timing.before_call(model.record)
        if is_routine:
            return partial(self._after_routine_call, model.record, was_recording)
        first = next((x for x in args[:1] if line and isinstance(x, Tensor) and is_dense(x)), None)
        self.script.note_place(self.latest, first, frame)
        if self._is_for_detectors:
            self._start_tracing(self.latest)
        else:
            self.listener.on_call(self.latest, users_line(frame))
        return partial(self._after_call, self.latest, was_recording)

    def _is_routine(
        self, model: Model, use: Use, line: str | None, args: tuple[Any, ...], kwargs: object
    ) -> bool:
        """Return whether a call without gradients has nothing new to show, as in a rollout.

        It is only counted, and its few small arguments are copied to trace a NaN or a crash.
        """
        kind = use, line, model.record.backwards > 0
        model.repeats[kind] = repeats = model.repeats.get(kind, 0) + 1
        if repeats <= _CLOSE_LOOKS or kwargs or self._evaluations or not self._is_for_detectors:
            return False
        for x in args:
            if (
                not is_dense(x)
                or x.requires_grad
                or x.nbytes * _ROUTINE_SHARE > self.evidence.limit
            ):
                return False
        return not self.loss_code.scores.is_on and self.loaders.match(args) is None

    def _after_routine_call(self, record: ModelRecord, was_recording: bool, _: object) -> None:
        self._timing.after_call(record)
        record.uses[record.last_use] += 1
        record.evaluations[record.last_use] += record.backwards > 0
        if was_recording:
            self.loss_code.start()

    def _start_tracing(self, invocation: Invocation) -> None:
        """Trace a few of a model's training passes, and its first evaluation in each mode."""
        record = invocation.model.record
        use = record.last_use
        self.loss_code.hide_from_compiler()  # now, since a call into the compiler ends a trace
        if record.backwards and not all(use) and not record.evaluations[use]:
            if not self.tracer.is_on:
                self.tracer.take()
                invocation.trace = []
                self.tracer.start()
        elif use.has_graph and record.is_trainable and self._is_due(record):
            if not self._awaiting:
                self.tracer.take()
            self.tracer.start()

    def _is_due(self, record: ModelRecord) -> bool:
        """Return whether to trace the operations of a model's next forward pass.

        Backward passes set the schedule, or forward calls if no backward pass reaches the model.
        """
        passes = record.backwards or record.uses[record.last_use] // 4
        return passes - record.stages[-1] in TRACED_PASSES

    def _discover(self, called: nn.Module, frame: FrameType) -> tuple[Model | None, str] | None:
        """Return a new module's model and its name there, or None to observe the calls inside."""
        if next(all_parameters(called), None) is None:
            return None
        if (module := unwrap(called)) not in self._owners:
            if self.listener.accepts(root := outermost(module, frame)):
                called_as = name_at_call(frame) if root is module else None
                self.add_model(root, label_of(root, called, frame), called_as)
            else:
                holds_ours = any((self._owners.get(x) or [None])[0] for x in module.modules())
                self._owners[module] = None if holds_ours else (None, "")
        for ddp in (x for x in wrappers(called) if isinstance(x, DistributedDataParallel)):
            self._wrappers[module] = weakref.ref(ddp)
        owner = self._owners[called] = self._owners[module]
        return owner

    def _record(
        self, model: Model, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Invocation:
        tensors = [x for given in (*args, *kwargs.values()) for x in find_tensors(given) or ()]
        match = self.loaders.match(tensors)
        self._end_evaluations(unless=match)
        if self._over_budget:
            self._let_go(model)
        fits, is_copied = [], torch.is_grad_enabled()

        def keep(tensor: Tensor) -> Tensor:
            # Data is copied, since the model or the loader may write over it.
            is_data = is_copied and not tensor.requires_grad
            kept = (self.evidence.copy if is_data else self.evidence.keep)(tensor)
            fits.append(kept is not None or not is_dense(tensor))
            kept = tensor.detach() if kept is None else kept
            return kept.requires_grad_() if tensor.requires_grad else kept

        random, cast = _conditions(model)
        call = ModelCall(name, True, (), {}, {}, cast, has_arguments=False)
        if len(self._awaiting) < MAX_CALLS:
            call.args = tuple([kept_argument(keep, value) for value in args])
            call.kwargs = {key: kept_argument(keep, value) for key, value in kwargs.items()}
            call.random, call.has_arguments = random, True
        invocation = Invocation(model, name, call, match, self.loss_code.sources(tensors))
        if not all(fits):
            self._over_budget.add(invocation)
        return invocation

    def _let_go(self, model: Model) -> None:
        """Free the over-budget arguments of the model's calls that await no backward pass."""
        for earlier in [x for x in self._over_budget if x.model is model]:
            if earlier not in self._awaiting:
                self._over_budget.remove(earlier)
                call = earlier.call
                self.evidence.note_released(tensors_in((call.args, call.kwargs)))
                call.args, call.kwargs, call.has_arguments, earlier.match = (), {}, False, None

    def _after_call(self, noted: Invocation | None, was_recording: bool, output: Any) -> None:
        if noted is not None:
            self._timing.after_call(noted.model.record)
            tensors = tensors_in(output)
            # `noted` stays among the model's recent calls, which keep no output.
            invocation = noted.twin()
            invocation.call.output = map_tensors(Tensor.detach, output)
            if noted.trace is not None:
                noted.trace, invocation.trace = None, self.tracer.take()
            if noted in self._over_budget:
                self._over_budget.add(invocation)
            if torch.is_grad_enabled() and any(tensor.grad_fn for tensor in tensors):
                self._await_gradients(invocation, tensors)
            invocation.call.has_graph = noted.call.has_graph = bool(invocation.nodes)
            record = noted.model.record
            use = Use(noted.call.training, bool(invocation.nodes))
            if not tensors:  # it has failed, or has returned an object such as a distribution
                use = record.last_use
            record.uses[use] += 1
            if not all(use):
                record.evaluations[use] += record.backwards > 0
                record.needs_training_mode |= bool(tensors) and not any(x.ndim for x in tensors)
                self._note_evaluation(invocation, is_first=record.evaluations[use] == 1)
            self.listener.after_call(invocation, output)
            scores = self.loss_code.scores
            if use.has_graph and scores.is_on:
                scores.end()
            elif record.backwards and not (use.has_graph or self._awaiting):
                was_recording = scores.follow(record, tensors)
            was_recording |= bool(invocation.nodes)
        if was_recording:
            self.loss_code.start()

    def _await_gradients(self, invocation: Invocation, tensors: Sequence[Tensor]) -> None:
        if not self._awaiting:
            self.loss_code.clear()
        # Only a model's latest output may exceed the budget, until the hooks have seen it.
        if (earlier := invocation.model.last_trained()) is not None and earlier in self._awaiting:
            self.limit_outputs([earlier.call])
        invocation.model.last_trained = weakref.ref(invocation)
        invocation.call.gradients = [None] * len(tensors)
        invocation.nodes = frozenset(
            torch_internals.node_number(x.grad_fn) for x in tensors if x.grad_fn is not None
        )
        for place, tensor in enumerate(tensors):
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(_on_gradient, weakref.ref(self), invocation, place))
        self._awaiting.add(invocation)
        self.awaits_backward = True

    def take_gradient(self, invocation: Invocation, place: int, gradient: Tensor) -> None:
        """Record the gradient that a backward pass has sent to one of a call's outputs."""
        invocation.is_reached, self.awaits_backward = True, False
        self._awaiting.discard(invocation)
        kept = self.evidence.keep(gradient) if is_dense(gradient) else gradient.detach()
        if kept is None:  # each row keeps its largest magnitude, and so any NaN
            lowest, highest = torch.atleast_1d(gradient.detach()).aminmax(dim=-1, keepdim=True)
            kept = torch.maximum(-lowest, highest).expand(gradient.shape or 1).view(gradient.shape)
        invocation.call.gradients[place] = kept

    def reached_by(
        self, loss: Tensor, candidates: Sequence[Invocation] | None = None
    ) -> list[Invocation]:
        """Return the candidates that the loss depends on: by default, calls awaiting backward."""
        by_node = defaultdict[int, list[Invocation]](list)
        missing = set(self._awaiting if candidates is None else candidates)
        for invocation in missing:
            for number in invocation.nodes:
                by_node[number].append(invocation)
        first, number_of = min(by_node, default=0), torch_internals.node_number
        found: set[Invocation] = set()
        # Autograd numbers its nodes in order, so an earlier one cannot lead to these.
        for node in walk(loss.grad_fn, lambda node: number_of(node) > first) if by_node else ():
            found.update(by_node.get(number_of(node), ()))
            if len(found) == len(missing):
                break
        return sorted(found, key=lambda x: x.time)

    def end_loss(
        self, loss: Tensor, reached: Sequence[Invocation]
    ) -> tuple[list[LossOperation] | None, list[TracedCall] | None]:
        """Return the operations of a loss that is about to be trained on, and any trace of it."""
        self.loss_code.stop()
        self._evaluations.clear()
        self.loaders.after_backward()
        trace = self.tracer.take()
        self.script.note_backward(reached, self.models)
        if trace is not None and self.latest is not None:
            self.latest.model.record.cuts = cuts_in(trace)
        return self.loss_code.take(loss, [x for each in reached for x in each.sources]), trace

    def limit_outputs(self, calls: Iterable[ModelCall]) -> None:
        """Free the outputs that exceed the evidence budget, once the hooks have seen them."""

        def keep(tensor: Tensor) -> Tensor:
            kept = self.evidence.keep(tensor) if is_dense(tensor) else tensor
            return tensor.new_empty(0) if kept is None else kept

        for call in calls:
            call.output = map_tensors(keep, call.output)

    # Evaluation.

    def _note_evaluation(self, invocation: Invocation, *, is_first: bool) -> None:
        """Keep the inputs of a model's first call on a batch, and its latest 2-D output.

        Of the calls that are for no loaded batch, as in a rollout, only the first is kept.
        """
        match = invocation.match
        if (not is_first) if match is None else True in match.loaded.source.epochs:
            return
        scores = next((x for x in tensors_in(invocation.call.output) if x.ndim == 2), None)
        own = invocation.twin()
        own.graphs_kept = len(self._awaiting)
        first = self._evaluations.setdefault(invocation.model, own)
        first.call.output = first.call.output if scores is None else self.evidence.keep(scores)

    def _end_evaluations(self, unless: Match | None = None) -> None:
        for model, invocation in list(self._evaluations.items()):
            if not (unless and invocation.match and unless.loaded is invocation.match.loaded):
                del self._evaluations[model]
                self.listener.on_evaluation(invocation)

    def end_batch(self) -> None:
        """Pass the last evaluation batch to the listener, since no later call may come to do so."""
        self.loss_code.stop()
        self._end_evaluations()


def _conditions(model: Model) -> tuple[rng.RandomState, torch.dtype | None]:
    """Return the random state and the autocast type that a model is about to be called with."""
    kind = model.device.type
    cast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return rng.torch_state(model.device), cast


def _on_gradient(
    observer: weakref.ref[ModelCalls], invocation: Invocation, place: int, gradient: Tensor | None
) -> None:
    """Give an output's gradient to the observer. A cycle through a graph would never be freed."""
    if not torch.compiler.is_compiling() and gradient is not None and (alive := observer()):
        alive.take_gradient(invocation, place, gradient)
