"""Tasks for a loop that is not hookreg's, which know how to run one of its steps again."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hookreg.core import rng
from hookreg.core.batch import named_tensors
from hookreg.core.settings import Host
from hookreg.core.task import Task


class HostedTask(Task):
    host: Host

    @property
    def where(self) -> float:
        """Not a number unless `OPTIMIZER.max_iterations` gives the length of the run."""
        return math.nan if self.max_iteration is None else super().where


class RecordedTask(HostedTask):
    """A batch is the calls that the user's loop made to the model, and the loss that came of them.

    The code between the two is out of reach. Its value and its gradients stand in for it.
    """

    host = Host(
        "attach",
        missing_events=dict.fromkeys(
            ("on_phase_start", "on_phase_end"), "it does not see your loop's epochs"
        ),
        stage_names={"loss": "your loop, after the model"},
    )
    can_rerun_loss = False

    def forward(self, batch: Any) -> Any:
        if not batch["calls"]:
            raise RuntimeError("the loop did not call the attached model itself, as model(...)")
        outputs = []
        for call in batch["calls"]:
            rng.set_state(call["random"], self.device)
            dtype = call["autocast"]
            with torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False):
                outputs.append(self.model(*call["args"], **call["kwargs"]))
        return outputs

    def compute_loss(self, output: Any, batch: Any) -> Tensor:
        pairs = [
            (tensor, gradient)
            for call, own in zip(batch["calls"], output, strict=True)
            for (_, tensor), gradient in zip(named_tensors(own), call["gradients"], strict=True)
            if gradient is not None and tensor.requires_grad
        ]
        gradients = [gradient for _, gradient in pairs]
        stand_in: Any = _UsersLoss
        loss: Tensor = stand_in.apply(batch["loss"], gradients, *(x for x, _ in pairs))
        return loss

    def named_inputs(self, batch: Any) -> Iterator[tuple[str, Tensor]]:
        for number, call in enumerate(batch["calls"]):
            suffix = f" of call {number}" if len(batch["calls"]) > 1 else ""
            args = call["args"][0] if len(call["args"]) == 1 else call["args"]
            for name, tensor in [*named_tensors(args, "input"), *named_tensors(call["kwargs"])]:
                yield name.removeprefix("['").replace("']", "", name[0] == "[") + suffix, tensor

    def loss_gradients(self, batch: Any) -> list[Tensor]:
        return [x for call in batch["calls"] for x in call["gradients"] if x is not None]


class _UsersLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: list[Tensor], *_outputs: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient.clone() for gradient in context.gradients)


class LightningTask(HostedTask):
    """`training_step` is the model and the loss in one."""

    host = Host(
        "Lightning",
        missing_events={"on_forward": "training_step does not show the model's output"},
        stage_names={"forward": "training_step", "loop": "the Trainer, outside training_step"},
    )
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

    def named_inputs(self, batch: Any) -> Iterator[tuple[str, Tensor]]:
        return super().named_inputs(batch["arguments"][0])


@contextmanager
def _unrecorded(module: Any) -> Iterator[None]:
    """What a second run logs or measures must not count, nor wait for other ranks."""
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


HOSTED_TASKS: dict[str, type[HostedTask]] = {t.host.name: t for t in (RecordedTask, LightningTask)}
