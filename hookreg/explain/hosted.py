"""How a step of a loop that is not hookreg's is run again, in the run or from its folder."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from hookreg._internal import rng
from hookreg._internal.finite import Health, health
from hookreg._internal.lines import at
from hookreg._internal.modules import named_modules
from hookreg._internal.trees import map_members, map_tensors, named_tensors, tensors_in
from hookreg.core.errors import ConfigError
from hookreg.core.incident import Incident
from hookreg.core.records import BatchRecord, Unread
from hookreg.core.task import Task
from hookreg.explain.nan.loss_code import first_fault
from hookreg.explain.rerun import Rerun, computed_inputs


class RecordedRerun(Rerun):
    """Runs the calls that a loop made of its model. The loop's own code is not run again."""

    has_loss = False
    what_is_unchanged = "This update was not applied."
    stage_names: Mapping[str, str] = MappingProxyType({"loss": "your loop, after the model"})
    # Explains a NaN in a recent call that is not among this step's, such as another model's.
    explain_other_calls: Callable[[], Incident | None] | None = None

    def sample_of(self, batch: BatchRecord) -> Any:
        if batch.calls is None:  # it is from an incident's folder
            return batch.sample
        keys = "module", "args", "kwargs", "random", "autocast", "gradients", "has_arguments"
        calls = [{key: getattr(call, key) for key in keys} for call in batch.calls]
        loss = torch.zeros(()) if batch.loss is None else batch.loss
        first = next(iter(calls[-1]["args"]), None) if calls else None
        return {"input": first, "calls": calls, "loss": loss, "loss_fault": batch.loss_fault}

    def named_inputs(self, sample: Any) -> Iterator[tuple[str, Tensor]]:
        for number, call in enumerate(sample["calls"]):
            which = call.get("module") or f"call {number}"
            suffix = f" of {which}" if len(sample["calls"]) > 1 else ""
            args = call["args"][0] if len(call["args"]) == 1 else call["args"]
            for name, tensor in [*named_tensors(args, "input"), *named_tensors(call["kwargs"])]:
                yield name.removeprefix("['").replace("']", "", name[0] == "[") + suffix, tensor

    def loss_gradients(self, sample: Any) -> list[Tensor]:
        return [x for call in sample["calls"] for x in call["gradients"] or () if x is not None]

    def trace_further(self, task: Task, incident: Incident) -> Incident:
        if incident.module is not None:
            return incident
        if self.explain_other_calls and (source := self.explain_other_calls()):
            # Only the same rows show that it has led here. A bad input also shows where it entered.
            if incident.kind == "nonfinite_input" or (source.rows or ()) == incident.rows:
                return source
            incident.message += f"\nIn an earlier call, which may be the source, {source.message}"
        for batch in task.step_batches:
            if (key := incident.details.get("key")) in computed_inputs(task, batch):
                incident.message = (
                    f"the {key} is not finite.\nThe script computed it between two calls of modules"
                )
                if fault := first_fault(batch):
                    incident.details |= {"operation": fault["operation"], "line": fault["line"]}
                    incident.message += f". It arose in {fault['operation']}.\n{at(fault['line'])}"
                else:
                    incident.message += ", in code that is not run again."
                break
        return incident


class WatchedRerun(RecordedRerun):
    """Reruns the recorded model calls of a script under `hookreg watch`."""

    stage_names = MappingProxyType({"loss": "the script, after the model", "loop": "the script"})


class TrainerRerun(RecordedRerun):
    """Reruns the recorded model calls of Hugging Face's `Trainer`."""

    stage_names = MappingProxyType(
        {"loss": "training_step, after the model", "loop": "the Trainer"}
    )


class LightningRerun(Rerun):
    """Runs `training_step` again, which is the model and the loss in one."""

    stage_names = MappingProxyType(
        {"forward": "training_step", "loop": "the Trainer, outside training_step"}
    )

    def batch_in(self, sample: Any) -> Any:
        return sample["arguments"][0]


class HostedTask(Task):
    """The task that hooks read in a loop that is not hookreg's."""

    rerun_class: type[Rerun]

    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        self.run_state.rerun = self.rerun_class()

    @property
    def where(self) -> float:
        """The share of training that is done, or NaN without `OPTIMIZER.max_iterations`."""
        return math.nan if self.max_iteration is None else super().where

    def add_loss(self, name: str, tensor: Tensor) -> None:
        raise ConfigError(
            "add_loss is for hookreg's runner. In your own loop a hook's model_output is "
            f"detached, so {name} would not train the model. Add the term in your own loss."
        )


class RecordedTask(HostedTask):
    """A task whose batch is the calls that a loop made of the model, and their loss's value.

    The gradients that the loss has sent to the outputs stand in for its code.
    """

    rerun_class: type[Rerun] = RecordedRerun
    drops_unused_outputs = False

    def forward(self, batch: Any) -> Any:
        if not batch["calls"]:
            raise RuntimeError("the loop did not call the model itself, as model(...)")
        outputs = _Outputs()
        for call in batch["calls"]:
            if not call.get("has_arguments", True):
                raise RuntimeError(
                    "HOOKS.EVIDENCE_MB had no room for the inputs of an earlier batch"
                )
            rng.set_state(call["random"], self.device)
            name, dtype = call.get("module"), call["autocast"]
            module = named_modules(self.base_model)[name] if name else self.model
            # A leaf that requires a gradient cannot be written to.
            args, kwargs = map_tensors(_writable, (call["args"], call["kwargs"]))
            args, kwargs = (map_members(Unread.unwrap, given) for given in (args, kwargs))
            with torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False):
                outputs.append(module(*args, **kwargs))
            tensors, gradients = tensors_in(outputs[-1]), call["gradients"] or ()
            if self.drops_unused_outputs and any(x is not None for x in gradients):
                pairs = zip(tensors, gradients, strict=False)
                outputs[-1] = [tensor for tensor, gradient in pairs if gradient is not None]
            # Later calls were given this fault in their recorded inputs, and would take the blame.
            if len(batch["calls"]) > 1 and Health.BROKEN in map(health, tensors_in(outputs[-1])):
                break
            # Here, so that autograd goes through the calls last to first, as it did in the loop.
            outputs.losses.append(_stand_in(tensors, gradients))
        return outputs

    def compute_loss(self, output: Any, batch: Any) -> Tensor:
        loss: Tensor = sum(output.losses, batch["loss"].detach().clone())
        return loss


class _Outputs(list[Any]):
    def __init__(self) -> None:
        self.losses: list[Tensor] = []


def _writable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.requires_grad else tensor


def _stand_in(outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> Tensor:
    """Return a loss of 0, whose backward pass gives the outputs these gradients."""
    pairs = zip(outputs, gradients, strict=False)
    reached = [(output, x) for output, x in pairs if x is not None and output.requires_grad]
    function: Any = _GivenGradients
    loss: Tensor = function.apply([x for _, x in reached], *(output for output, _ in reached))
    return loss


class _GivenGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: list[Tensor], *_outputs: Tensor) -> Tensor:
        context.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient.clone() for gradient in context.gradients)


class WatchedTask(RecordedTask):
    """The task of a script under `hookreg watch`. Its reruns ignore outputs with no gradient."""

    rerun_class: type[Rerun] = WatchedRerun
    drops_unused_outputs = True  # one that the loss ignores may well be NaN


class TrainerTask(WatchedTask):
    """The task of a run inside Hugging Face's `Trainer`."""

    rerun_class = TrainerRerun


class LightningTask(HostedTask):
    """A task whose batch is the arguments of a LightningModule's `training_step`."""

    rerun_class = LightningRerun
    weight_function: Callable[[Any], float] | None = None  # of `Guards`

    def forward(self, batch: Any) -> None:
        return None

    def batch_weight(self, batch: Any) -> float:
        weight = self.weight_function
        return 1.0 if weight is None else weight(batch["arguments"][0])

    def compute_loss(self, output: None, batch: Any) -> Any:
        module: Any = self.base_model
        with _unrecorded(module):
            return module.training_step(*batch["arguments"])


@contextmanager
def _unrecorded(module: Any) -> Iterator[None]:
    """Keep a rerun's `self.log` calls and metrics from counting, or waiting for other ranks."""
    metrics = [part for part in module.modules() if hasattr(part, "add_state")]
    before = [dict(vars(part)) for part in (module, *metrics)]
    module.log = lambda *_, **__: None
    for metric in metrics:
        vars(metric).update(copy.deepcopy(metric.metric_state), dist_sync_on_step=False)
    try:
        yield
    finally:
        for part, attributes in zip((module, *metrics), before, strict=True):
            vars(part).clear()
            vars(part).update(attributes)


# By the name of the loop, as checkpoints and incident folders store it.
HOSTED_TASKS: dict[str, type[HostedTask]] = {
    "attach": RecordedTask,
    "watch": WatchedTask,
    "Trainer": TrainerTask,
    "Lightning": LightningTask,
}
