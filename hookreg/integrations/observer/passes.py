"""Grouping a script's calls of its models by the backward pass that reaches them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor

from hookreg._internal import torch_internals
from hookreg._internal.graphs import walk
from hookreg._internal.modules import all_parameters
from hookreg._internal.shards import is_shard
from hookreg.core.records import LossOperation
from hookreg.core.trace import TracedCall
from hookreg.integrations.observer.entry_points import FAILED, After
from hookreg.integrations.observer.listener import Listener
from hookreg.integrations.observer.models import Invocation, Model
from hookreg.integrations.observer.observer import Observer
from hookreg.integrations.weighing import is_mean_of_nothing

MAX_PASSES = 256  # that wait for an optimizer's step, before they count as dropped


@dataclass(eq=False)
class BackwardPass:
    """One call of `backward` by a script."""

    loss: Tensor | None  # as the loop has divided and scaled it
    invocations: list[Invocation] = field(default_factory=list)  # that it has reached
    reached: set[Invocation] = field(default_factory=set)  # the same, to look up
    operations: list[LossOperation] | None = None
    trace: list[TracedCall] | None = None
    cleared: list[Model] = field(default_factory=list)  # whose earlier gradients it found gone
    seen_by: set[int] = field(default_factory=set)  # the ids of runs
    is_used: bool = False  # by an optimizer's step
    has_no_labels: bool = False  # so its loss is the mean of nothing
    is_skipped: bool = False
    is_models_loss: bool = False  # so the model's other outputs get their gradients from it alone


class PassListener(Listener):
    """A listener that also hears of the script's backward passes."""

    def before_backward(self, each: BackwardPass) -> None:
        """Handle a backward pass before it runs, while its graph still has its saved tensors."""

    def after_backward(self, each: BackwardPass) -> None:
        """Handle a backward pass that has run without an error."""


class PassObserver(Observer):
    """Observes a loop that calls `backward` itself, and lists each model's backward passes."""

    listener: PassListener
    _announced: BackwardPass | None = None  # from the script's call until autograd begins it
    _pass: BackwardPass | None = None  # while it runs
    _unseen: BackwardPass | None = None
    _pass_id: int | None = None
    has_missed_a_call = False  # it began to observe between a forward pass and its backward pass

    def before_backward(self, roots: Sequence[Tensor]) -> After | None:
        each = _pass_from(roots)
        if each.loss is None:
            return super().before_backward(roots)
        self.has_missed_a_call |= self.event_count == 1 and not self.models
        reached = self.reached_by(each.loss)
        each.operations, each.trace = self.end_loss(each.loss, reached)
        each.has_no_labels = is_mean_of_nothing(each.loss)
        for invocation in reached:
            _join(invocation, each)
        if reached:
            self.listener.before_backward(each)
        if not each.seen_by:  # a run does so itself, once its hooks have seen them
            self.limit_outputs([x.call for x in reached])
        self._announced = each
        return partial(self._after_backward, each)

    def _after_backward(self, each: BackwardPass, result: object) -> None:
        self._announced = None
        for model in {x.model for x in each.invocations if x.model.is_alive}:
            model.note_gradients()
        if result is not FAILED:
            self.listener.after_backward(each)
        # A graph holds the script's inputs. One that no run has seen waits for the next step.
        for done in filter(None, [self._unseen, each if each.seen_by else None]):
            done.loss = None if done.loss is None else done.loss.detach()
        self._unseen = None if each.seen_by else each

    def take_gradient(self, invocation: Invocation, place: int, gradient: Tensor) -> None:
        if (number := torch_internals.backward_pass_id()) != self._pass_id:
            self._pass_id, self._pass, self._announced = number, self._new_pass(), None
            torch_internals.call_after_backward(self._forget_pass)  # which holds the graph
        current = self._pass
        if current is None or (current.is_models_loss and invocation in current.reached):
            return
        if invocation not in current.reached:  # as with a second pass through one graph
            _join(invocation, current)
        super().take_gradient(invocation, place, gradient)
        if not gradient.ndim and current.loss is not None:
            current.is_models_loss = _is_only_source(torch_internals.running_node(), current.loss)

    def _forget_pass(self) -> None:
        self._pass = None

    def _new_pass(self) -> BackwardPass | None:
        """Return the pass that autograd has begun, or None for one of `autograd.grad`."""
        if self._announced is not None:
            return self._announced
        roots = torch_internals.backward_roots(self.calls.thread)
        return None if roots is None else _pass_from(roots)


def _pass_from(roots: Sequence[Tensor]) -> BackwardPass:
    is_loss = len(roots) == 1 and roots[0].numel() == 1 and roots[0].is_floating_point()
    return BackwardPass(roots[0] if is_loss and not is_shard(roots[0]) else None)


def _join(invocation: Invocation, current: BackwardPass) -> None:
    """Add a call to a backward pass, and that pass to the passes of the call's model."""
    current.invocations.append(invocation)
    current.reached.add(invocation)
    model = invocation.model
    if model.passes and model.passes[-1] is current:
        return
    if model.passes and (len(model.passes) >= MAX_PASSES or model.has_lost_gradients()):
        current.cleared.append(model)
        model.drops += not model.passes[-1].is_used
        model.passes.clear()
    for earlier in model.passes[-1].invocations if model.passes else ():
        if earlier.model is model and earlier is not invocation:
            earlier.call.output = None
    if any(parameter.requires_grad for parameter in all_parameters(model.root)):
        model.passes.append(current)
        model.backwards += 1


def _is_only_source(node: Any, loss: Tensor) -> bool:
    """Whether the loss is the node's result, times or over some constants."""
    nodes = list(islice(walk(loss.grad_fn, lambda other: other is not node), 8))
    return nodes[-1:] == [node] and all(_inputs(other) == 1 for other in nodes[:-1])


def _inputs(node: Any) -> int:
    return sum(following is not None for following, _ in node.next_functions)
