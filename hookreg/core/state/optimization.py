"""The optimizer, its schedule and the loss scale. No other code steps them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hookreg.core import torch_internals
from hookreg.core.direct_sgd import stepper
from hookreg.core.modules import plain_name
from hookreg.core.state.progress import Progress

LrFactor = Callable[[Progress], float]
NamedParameters = list[tuple[str, nn.Parameter]]


@dataclass(frozen=True)
class OptimizerConfig:
    num_epochs: PositiveInt = 20
    max_iterations: PositiveInt | None = None
    accumulate_steps: PositiveInt = 1
    regularize_bn: bool = True
    regularize_bias: bool = True
    # Here and not in a default option, which would overrule a schedule in an optimizer's file.
    lr_schedule: dict[str, Any] = field(
        default_factory=lambda: {"name": "constant", "warmup_steps": 0}
    )


@dataclass(frozen=True)
class AmpConfig:
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.dtype)


class Optimization:
    def __init__(self, optimizer: Optimizer, scheduler: Any, lr_factor: LrFactor | None) -> None:
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.lr_factor = lr_factor
        self.loss_scale: float | None = None
        self.lr: float | None = None  # of the latest step
        self.parameters: NamedParameters = []
        # Those that the model has given up, as under weight_norm, and the optimizer still has.
        self.replaced: set[nn.Parameter] = set()
        self._owned: set[nn.Parameter] = set()
        self._groups_listed = -1

    @property
    def needs_closure(self) -> bool:
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    def list_parameters(self, model: nn.Module, loss: object) -> None:
        """Name the model's parameters, the loss's, and any others that the optimizer has."""
        named = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
        if isinstance(loss, nn.Module):
            for name, parameter in loss.named_parameters("loss"):
                named.setdefault(parameter, name)
        owned = set(named)
        for index, group in enumerate(self.optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                named.setdefault(parameter, f"param_groups[{index}][{position}]")
        self.replaced = ((self.replaced | self._owned) - owned).intersection(named)
        self._owned = owned
        self.parameters = [(name, parameter) for parameter, name in named.items()]
        self._groups_listed = len(self.optimizer.param_groups)
        self._step_optimizer = stepper(self.optimizer)

    def has_new_groups(self) -> bool:
        return len(self.optimizer.param_groups) != self._groups_listed

    def begin_step(self, progress: Progress) -> None:
        self.zero_grad()
        groups = self.optimizer.param_groups
        if self.lr_factor is not None:
            factor = self.lr_factor(progress)
            for group in groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
        rate = groups[0].get("lr")
        self.lr = None if rate is None else float(rate)

    def zero_grad(self) -> None:
        for _, parameter in self.parameters:
            parameter.grad = None

    def scale(self, loss: Tensor, weight: float, total_weight: float) -> Tensor:
        """A batch's loss as its share of the step's, times the loss scale."""
        if self.loss_scale is not None:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.loss_scale
        return loss if weight == total_weight else loss / (total_weight / weight)

    def unscale(self, correction: float = 1.0) -> None:
        factor = correction / (self.loss_scale or 1.0)
        if factor != 1 and (grads := [p.grad for _, p in self.parameters if p.grad is not None]):
            torch_internals.foreach_mul_(grads, factor)

    def step(self, closure: Callable[[], float] | None) -> None:
        if closure is None:
            self._step_optimizer()
        else:
            self.optimizer.step(closure)

    def step_scheduler(self) -> None:
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()

    def step_plateau_scheduler(self, loss: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(loss)
