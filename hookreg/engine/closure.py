"""Which hooks take part when an optimizer such as L-BFGS evaluates a step again.

A hook that changed the output, the loss or a gradient in the first evaluation is called again, or
the optimizer would see another function each time. A hook that only reads gets each event once.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from hookreg._internal.trees import named_tensors
from hookreg.core.hook import Hook
from hookreg.core.task import Task

EVENTS = ("on_forward", "on_loss_and_meter", "on_backward")
Handler = Callable[[Task], None]


def repeated_if_it_modifies(hook: Hook, handler: Handler) -> Handler:
    def call(task: Task) -> None:
        step = task.run_state.step
        if not step.is_open:
            if hook.repeats_in_closure or handler in step.modifiers:
                handler(task)
            return
        before = {name: tensor.detach().clone() for name, tensor in _results(task).items()}
        handler(task)
        after = _results(task)
        if before.keys() != after.keys() or not all(_same(before[x], after[x]) for x in after):
            step.modifiers = (*step.modifiers, handler)

    return call


def _results(task: Task) -> dict[str, Tensor]:
    gradients = {name: parameter.grad for name, parameter in task.trained_parameters}
    batch = task.last_batch
    losses = batch.loss_with_graph, batch.added_losses
    return dict(named_tensors([batch.model_output, losses, gradients]))


def _same(first: Tensor, second: Tensor) -> bool:
    return first.to_dense().equal(second.detach().to_dense())
