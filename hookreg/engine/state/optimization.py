"""The optimizers, their schedules and the loss scale. No other code steps them."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hookreg._internal import optimizer_list, schedulers, shards, torch_internals
from hookreg._internal.modules import plain_name
from hookreg._internal.optimizer_list import Alternating, needs_closure, parameters_of
from hookreg.core.monitor import metric_value
from hookreg.core.records import Event
from hookreg.core.settings import OptimizerConfig
from hookreg.engine.state.progress import Progress

LrFactor = Callable[[Progress], float]
NamedParameters = list[tuple[str, nn.Parameter]]


class Optimization:
    """Owns a run's optimizer, learning rate schedulers and loss scale, and steps them."""

    stands_in_for: str | None = None  # what really updates, if `optimizer` is a placeholder

    def __init__(
        self,
        config: OptimizerConfig,
        optimizer: Optimizer,
        scheduler: Any = None,
        lr_factor: LrFactor | None = None,
        frozen_norms: Sequence[nn.Module] = (),
        *,
        switches_modes: bool = True,
    ) -> None:
        """Pass `switches_modes=False` if the host calls the optimizer's `train` and `eval`."""
        self._switches_modes = switches_modes
        self.config = config
        self.optimizer = optimizer
        self.scheduler = scheduler
        # Schedulers that a script steps itself. They are held weakly: each holds its optimizer.
        self.observed_schedulers = weakref.WeakSet[Any]()
        self.lr_factor = lr_factor
        self.frozen_norms = frozen_norms  # in eval mode, until a hook thaws them
        # While a schedule-free optimizer has put its averages in their place: the weights, and
        # the BatchNorm statistics, that training goes on with.
        self.training_weights: dict[Tensor, Tensor] | None = None
        # From the runner. It gives BatchNorm statistics that fit the averages.
        self.measure_statistics: Callable[[dict[Tensor, Tensor], bool], None] | None = None
        self.averaged_statistics: dict[Tensor, Tensor] = {}  # the last that it measured
        self.loss_scale: float | None = None
        self.lr: float | None = None  # of the latest step
        self.group_lrs: dict[str, float] = {}  # the same, for the groups that have a name
        self.parameters: NamedParameters = []
        # Parameters that the model has replaced, as under weight_norm, and the optimizer still has.
        self.replaced: set[nn.Parameter] = set()
        # Where optimizers alternate: the parameters that this turn does not update, and the
        # optimizers that have no turn in this step.
        self.idle: set[Tensor] = set()
        self.resting: list[Optimizer] = []
        self._owned: set[nn.Parameter] = set()
        self._groups_listed = -1

    @property
    def needs_closure(self) -> bool:
        return needs_closure(self.optimizer)

    @property
    def alternates(self) -> bool:
        return isinstance(self.optimizer, Alternating)

    def list_parameters(self, model: nn.Module, loss: object) -> None:
        """Name the model's parameters, the loss's, and any others that the optimizer has."""
        named = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
        if isinstance(loss, nn.Module):
            for name, parameter in loss.named_parameters("loss"):
                named.setdefault(parameter, name)
        owned, groups = set(named), self.optimizer.param_groups
        for index, group in enumerate(groups):
            for position, parameter in enumerate(group["params"]):
                named.setdefault(parameter, f"param_groups[{index}][{position}]")
        self.replaced = ((self.replaced | self._owned) - owned).intersection(named)
        self._owned = owned
        self.parameters = [(name, parameter) for parameter, name in named.items()]
        self._groups_listed = len(groups)
        self._named_groups = {
            group["name"]: index
            for index, group in reversed(list(enumerate(groups)))
            if isinstance(group.get("name"), str) and "lr" in group
        }
        if isinstance(self.optimizer, Alternating):
            first = 0
            for name, each in self.optimizer.named.items():
                if "lr" in groups[first]:
                    self._named_groups[name] = first
                first += len(each.param_groups)
        scales = [group.get("lr_scale", 1) if self.config.pass_model else 1 for group in groups]
        self._main_group = scales.index(max(scales))

    def has_new_groups(self) -> bool:
        return len(self.optimizer.param_groups) != self._groups_listed

    def begin_step(self, progress: Progress, events: list[Event]) -> None:
        """Clear the gradients, and set the learning rates of the step."""
        self._clear_gradients(events)
        groups = self.optimizer.param_groups
        if self.lr_factor is not None:
            factor = self.lr_factor(progress)
            for group in groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
        self.read_rates()
        for layer in self.frozen_norms:
            if layer.training and not any(p.requires_grad for p in layer.parameters()):
                layer.eval()

    def read_rates(self) -> None:
        """Note the learning rates, which a hook may change up to the update."""
        groups = self.optimizer.param_groups
        rate = groups[self._main_group].get("lr")
        self.lr = None if rate is None else float(rate)
        for name, index in self._named_groups.items():
            self.group_lrs[name] = float(groups[index]["lr"])

    def _clear_gradients(self, events: list[Event]) -> None:
        self.zero_grad()
        events.append(Event("zero_grad"))

    def zero_grad(self) -> None:
        for _, parameter in self.parameters:
            parameter.grad = None

    def scale(self, loss: Tensor, weight: float, total_weight: float) -> Tensor:
        """Return a batch's loss times its share of the step's weight, times the loss scale."""
        if self.loss_scale is not None:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.loss_scale
        return loss if weight == total_weight else loss / (total_weight / weight)

    def unscale(self, correction: float) -> None:
        """Divide the gradients by the loss scale, and multiply them by `correction`."""
        factor = correction / (self.loss_scale or 1.0)
        if factor != 1 and (grads := [p.grad for _, p in self.parameters if p.grad is not None]):
            torch_internals.foreach_mul_(shards.locals_of(grads), factor)

    def step(self, closure: Callable[[], float] | None) -> None:
        if closure is None:
            self.optimizer.step()
        else:
            self.optimizer.step(closure)

    # Schedulers.

    def after_update(self, progress: Progress, events: list[Event]) -> None:
        """Step the schedulers that count updates, before `progress` has counted this one."""
        for scheduler in () if self.scheduler is None else schedulers.members(self.scheduler):
            if getattr(scheduler, "optimizer", None) in self.resting:
                continue
            if schedulers.is_timms(scheduler):
                scheduler.step_update(progress.updates + 1)
                events.append(Event("scheduler"))
            elif self.config.scheduler_unit == "steps" and not schedulers.plateau_of(scheduler):
                scheduler.step()
                events.append(Event("scheduler"))

    def after_epoch(self, epochs_done: int) -> None:
        for scheduler in schedulers.members(self.scheduler):
            if schedulers.is_timms(scheduler):
                scheduler.step(epochs_done)
            elif self.config.scheduler_unit == "epochs" and not schedulers.plateau_of(scheduler):
                with warnings.catch_warnings():  # the updates may have been before a resume
                    warnings.filterwarnings("ignore", r".*optimizer\.step\(\)")
                    scheduler.step()

    def after_metrics(self, metrics: Mapping[str, Any], progress: Progress) -> None:
        """Step the plateau schedulers with the metrics of the deciding split."""
        name = self.config.scheduler_metric
        for scheduler in filter(schedulers.plateau_of, schedulers.members(self.scheduler)):
            value = metric_value(metrics, name, progress.split, "OPTIMIZER.scheduler_metric")
            epoch = [progress.epoch + 1] if schedulers.is_timms(scheduler) else []
            scheduler.step(*epoch, value)

    # Schedule-free optimizers.

    def _with_modes(self) -> list[Any]:
        return [
            optimizer
            for optimizer in optimizer_list.members(self.optimizer)
            if self._switches_modes
            and all(callable(getattr(optimizer, method, None)) for method in ("train", "eval"))
        ]

    @property
    def has_averages(self) -> bool:
        return bool(self._with_modes())

    def eval(self, *, is_failing: bool = False) -> None:
        """Put a schedule-free optimizer's averaged weights in the model, with BatchNorm to match.

        The weights are copied first, because the optimizer's `train` restores them only up to
        rounding. All ranks must call it together, unless the run `is_failing`.
        """
        if self.training_weights is None and (optimizers := self._with_modes()):
            groups = (group for optimizer in optimizers for group in optimizer.param_groups)
            parameters = (p for x in groups for p in x["params"] if not nn.parameter.is_lazy(p))
            self.training_weights = {p: p.detach().clone() for p in parameters}
            for optimizer in optimizers:
                optimizer.eval()
        if self.measure_statistics and self.training_weights is not None:
            self.measure_statistics(self.training_weights, is_failing)

    def train(self) -> None:
        for optimizer in self._with_modes():
            optimizer.train()
        weights, self.training_weights = self.training_weights or {}, None
        for tensor, value in weights.items():
            if not isinstance(tensor, nn.Parameter):
                self.averaged_statistics[tensor] = tensor.clone()
            tensor.detach().copy_(value)

    @contextmanager
    def evaluating(self, *, is_failing: bool = False) -> Iterator[None]:
        was_training = self.training_weights is None
        try:
            self.eval(is_failing=is_failing)
            yield
        finally:
            if was_training:
                self.train()


class HostsOptimization(Optimization):
    """An `Optimization` for a host that clears, scales and applies the gradients itself."""

    # Where other optimizers may train the rest of the model, the rest is not this one's concern.
    shares_model = False

    @property
    def needs_closure(self) -> bool:
        return False

    def list_parameters(self, model: nn.Module, loss: object) -> None:
        super().list_parameters(model, loss)
        if self.shares_model:
            own = parameters_of(self.optimizer)
            self.parameters = [named for named in self.parameters if named[1] in own]

    def _clear_gradients(self, events: list[Event]) -> None:
        pass

    def zero_grad(self) -> None:
        pass

    def unscale(self, correction: float) -> None:
        pass
