"""The state of a training run, and what a hook can ask of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from hookreg.core.batch import LastBatch, batch_part, count_samples, named_tensors
from hookreg.core.collectives import Collectives
from hookreg.core.errors import ConfigError
from hookreg.core.gradients import measure_gradients
from hookreg.core.incident import Incident
from hookreg.core.modules import plain_name
from hookreg.core.protocols import Meter, Services
from hookreg.core.readings import Readings
from hookreg.core.sections import Sections
from hookreg.core.settings import Settings

if TYPE_CHECKING:
    from hookreg.core.hook import Hook

# Fields that place a line in the logs, and so cannot be logged as values.
POSITION_FIELDS = ("phase", "phase_idx", "train_phase_idx", "iteration", "batches")

_NO_AUTOCAST = nullcontext()


class Task:
    """Made by `build_task`. Subclass it for batches or losses of another shape."""

    # Provisional: False where a second run of a step has only the value of its loss.
    can_rerun_loss = True

    # Set when the run starts.
    services: Services
    checkpoint_folder: Path

    def __init__(
        self,
        *,
        model: nn.Module,
        base_model: nn.Module,
        loss: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        lr_factor: Callable[[Task], float] | None,
        meters: Mapping[str, Meter],
        train_data: Any,
        test_data: Any,
        device: torch.device,
        settings: Settings,
        config: dict[str, Any],
        hooks: Sequence[Hook],
        notices: Sequence[str],
        built: dict[str, Any],
        dist: Collectives,
    ) -> None:
        self.model = model
        self.base_model = base_model
        self.loss = loss
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.lr_factor = lr_factor
        self.meters = dict(meters)
        self.train_data = train_data
        self.test_data = test_data
        self.device = device
        self.settings = settings
        self.config = config
        self.configured_hooks = list(hooks)
        self.notices = list(notices)
        self.built = built  # what it takes, beside the config, to build this task again
        self.dist = dist
        self.readings = Readings(device)

        self.train = True
        self.in_phase = False
        self.phase_idx = -1
        self.train_phase_idx = -1
        self.epoch = 0
        self.iteration = 0
        self.updates = 0
        self.batches = 0
        self.max_iteration: int | None = None
        self.accumulating = False
        self.rollbacks = 0
        self.loss_scale: float | None = None

        self.last_batch = LastBatch()
        self.step_batches: list[LastBatch] = []
        self.step_lr: float | None = None
        self.step_seconds = 0.0
        # What the ranks have told each other of the latest step.
        self.loss_over_ranks: float | None = None
        self.batches_by_rank: list[int] = []
        self.unused_here: Sequence[str] = ()

        self.metrics: dict[str, Any] = {}
        self.logged: dict[str, Any] = {}
        self.ema_model: nn.Module | None = None
        self.ema_meters: dict[str, Meter] = {}

        # Provisional, for hooks: meters that they feed themselves, each with the phases that it is
        # for; what meters see in place of an output; and the part of the step that is running.
        self.hook_meters: dict[str, tuple[Meter, Sequence[str]]] = {}
        self.meter_filters: list[Callable[[Any], Any]] = []
        self.sections = Sections()

        self.stop_reason: str | None = None
        self.checkpoint_requested = False
        self.trained_parameters: list[tuple[str, nn.Parameter]] = []
        self.measured_norms: dict[str, float] | None = None

    # What a subclass overrides.

    def prepare(self, batch: LastBatch) -> Any:
        """Provisional: the sample to run, made once from the one that has come to the device."""
        return batch.sample

    def forward(self, batch: Any) -> Any:
        """Run the model on a batch."""
        return self.model(batch_part(batch, "input"))

    def compute_loss(self, output: Any, batch: Any) -> Tensor | Mapping[str, Any]:
        """The mean loss of a batch, or a mapping with it under `loss`."""
        loss: Tensor = self.loss(output, batch_part(batch, "target"))
        return loss

    def batch_target(self, batch: Any) -> Any:
        """What the meters compare the output with."""
        if isinstance(batch, (list, tuple)):
            return batch[1] if len(batch) > 1 else None
        return batch.get("target") if isinstance(batch, Mapping) else None

    def batch_weight(self, batch: Any) -> float:
        """How many things the batch's loss is the mean of."""
        samples = count_samples(batch)
        if samples is None:
            raise ConfigError(
                f"A batch ({type(batch).__name__}) holds no tensor to count its samples by. "
                "Override Task.batch_weight."
            )
        return samples

    # What a hook reads.

    @property
    def rank(self) -> int:
        return self.dist.rank

    @property
    def world_size(self) -> int:
        return self.dist.world_size

    @property
    def phase(self) -> str:
        return "train" if self.train else "test"

    @property
    def position(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in POSITION_FIELDS}

    @property
    def where(self) -> float:
        """The share of training that is done: by whole epochs if the data has no length."""
        if self.max_iteration is None:
            return self.epoch / max(self.settings.num_epochs, 1)
        return min(self.iteration / max(self.max_iteration, 1), 1.0)

    @property
    def step_loss(self) -> float:
        """The latest step's loss, over its batches so far; from `on_backward`, on all ranks."""
        if self.train and self.loss_over_ranks is not None:
            return self.loss_over_ranks
        total = weight = 0.0
        for batch in self.step_batches:
            if batch.numbers is not None and batch.weight:
                total += self.readings.arrived(batch.numbers)[0] * batch.weight
                weight += batch.weight
        return total / weight if weight else math.nan

    @property
    def grad_norms(self) -> Mapping[str, float]:
        """The norm of each parameter's gradient, by name. For `on_backward`."""
        if self.measured_norms is None:
            self.measured_norms = measure_gradients(self.trained_parameters, self.readings)
        return self.measured_norms

    # What the engine and the diagnosis share.

    def autocast(self, *, cache_enabled: bool | None = None) -> AbstractContextManager[object]:
        if (dtype := self.settings.autocast_dtype) is None:
            return _NO_AUTOCAST
        return torch.autocast(self.device.type, dtype, cache_enabled=cache_enabled)

    def named_inputs(self, batch: Any) -> Iterator[tuple[str, Tensor]]:
        """The batch's tensors, by the names that an incident gives them."""
        if type(batch) in (list, tuple) and len(batch) == 2:
            yield from named_tensors(batch[0], "input")
            yield from named_tensors(batch[1], "target")
        else:
            yield from named_tensors(batch, "batch")

    def loss_gradients(self, batch: Any) -> list[Tensor]:
        """Where the loss cannot be run again: what it has sent back to the model's outputs."""
        return []

    def update_meters(self, meters: Mapping[str, Meter], output: Any, target: Any) -> None:
        with torch.no_grad():
            output = output.detach() if isinstance(output, Tensor) else output
            for change in self.meter_filters:
                output = change(output)
            for meter in meters.values():
                meter.update(output, target)

    def note_loss(self, batch: LastBatch, loss: Tensor) -> None:
        batch.loss = loss = loss.detach()
        batch.numbers = self.readings.later([loss, *batch.loss_parts.values()])

    def scaled(self, loss: Tensor, weight: float, total_weight: float) -> Tensor:
        """A batch's loss as its share of the step's, times the loss scale."""
        if self.loss_scale is not None:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.loss_scale
        return loss if weight == total_weight else loss / (total_weight / weight)

    def list_parameters(self) -> None:
        """Name the model's parameters, the loss's, and any others that the optimizer has."""
        named = {p: plain_name(name) for name, p in self.base_model.named_parameters()}
        if isinstance(self.loss, nn.Module):
            for name, parameter in self.loss.named_parameters("loss"):
                named.setdefault(parameter, name)
        for index, group in enumerate(self.optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                named.setdefault(parameter, f"param_groups[{index}][{position}]")
        self.trained_parameters = [(name, parameter) for parameter, name in named.items()]

    # What a hook asks for.

    def log(self, **scalars: Any) -> None:
        """Add values to this step's line in steps.jsonl, or in `on_phase_end` to the metrics."""
        for name, value in scalars.items():
            if name in POSITION_FIELDS:
                raise ValueError(f"Every line has {name} already. Log it under another name.")
            if hasattr(value, "item") and math.prod(value.shape) == 1:
                value = value.item()
            if not isinstance(value, int | float | str | None):
                raise ValueError(f"log takes single numbers or text, but {name} is {value!r:.80}.")
            self.logged[name] = value

    def save_checkpoint(self) -> None:
        """Save at the next safe point."""
        self.checkpoint_requested = True

    def stop(self, reason: str = "a hook asked for it") -> None:
        """End the run cleanly at the next safe point."""
        if self.stop_reason is None:
            self.stop_reason = reason

    def report(self, incident: Incident) -> None:
        """Record the incident and carry out its action."""
        self.services.report(incident)
