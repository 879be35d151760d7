"""What users subclass and hooks read: the user's parts, and a view of the run's state."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from hookreg._internal import torch_internals
from hookreg._internal.batch_parts import target_of
from hookreg._internal.criteria import criterion_of
from hookreg._internal.deferred_scalars import DeferredScalars
from hookreg._internal.gradients import measure_gradients
from hookreg._internal.log import log
from hookreg._internal.media import Media, image_media
from hookreg._internal.secrets import mask_text
from hookreg._internal.trees import map_tensors, tensors_in
from hookreg.core.collectives import Collectives
from hookreg.core.errors import ConfigError, some
from hookreg.core.incident import Incident
from hookreg.core.protocols import Meter, Services
from hookreg.core.records import POSITION_FIELDS, BatchRecord
from hookreg.core.sections import Sections
from hookreg.core.settings import AmpConfig, OptimizerConfig, Settings

if TYPE_CHECKING:
    from hookreg.engine.state import RunState
    from hookreg.engine.state.optimization import NamedParameters
    from hookreg.engine.state.phase import FromLoss

_NO_AUTOCAST = nullcontext()
# A subclass may assign these, and the run then uses its value.
_REPLACEABLE = ("optimizer", "scheduler", "train_data", "val_data", "test_data", "loss_scale")
# `Task.__init__` sets these, which would hide a subclass's method or class attribute.
_PARTS = (
    *("run_state", "model", "base_model", "loss", "meters", "device", "settings", "config"),
    *("configured_hooks", "notices", "built", "dist"),
)
_PRIVATE_PARTS = ("_autocast_dtype", "_weighing", "_replaced_results")


def own_attributes(task: Task) -> dict[str, Any]:
    """Return the attributes that a subclass or a hook has given to the task."""
    return {name: x for name, x in vars(task).items() if name not in (*_PARTS, *_PRIVATE_PARTS)}


def _clash(task_class: type, name: str) -> ConfigError:
    return ConfigError(
        f"{task_class.__name__} has its own `{name}`, but hookreg sets task.{name} for the run. "
        f"Give yours another name, such as my_{name}."
    )


class _View(property):
    """A property of the task that reads and writes a dotted path inside `run_state`."""

    def __init__(self, path: str) -> None:
        super().__init__(attrgetter(f"run_state.{path}"))
        self._owner, _, self._field = f"run_state.{path}".rpartition(".")

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __set__(self, task: Any, value: Any) -> None:
        # Hooks and hosts may move the run's state. `self.x = ...` in a subclass means its own x.
        caller = sys._getframe(1)  # noqa: SLF001 (documented)
        is_ours = caller.f_globals.get("__name__", "").startswith("hookreg.")
        if not (is_ours or self._name in _REPLACEABLE) and caller.f_locals.get("self") is task:
            raise _clash(type(task), self._name)
        setattr(attrgetter(self._owner)(task), self._field, value)


_view: Callable[[str], Any] = _View


def _plain_scalar(name: str, value: Any) -> int | float | str | None:
    """Convert a value to a built-in scalar: a checkpoint cannot hold a subclass, like an enum."""
    if type(value) is float:
        return value
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return mask_text(str.__str__(value))
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise ValueError(f"log takes single numbers or text, but {name} is {value!r:.80}.")


def _for_meters(tensor: Tensor) -> Tensor:
    """Detach a tensor, and widen 16-bit floats, which NumPy may refuse and sums would round."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def batch_part(batch: Any, key: Literal["input", "target"]) -> Any:
    if isinstance(batch, (list, tuple)):
        if len(batch) == 2:
            return batch[key == "target"]
        found = f"{len(batch)} items"
    elif isinstance(batch, Mapping):
        if key in batch:
            return batch[key]
        found = f"the keys {list(batch)}"
    else:
        found = f"a {type(batch).__name__}"
    raise ConfigError(
        f"A batch is (input, target) or {{'input': ..., 'target': ...}}, but the data gave {found}."
        " For other batches, override Task.forward and Task.compute_loss."
    )


def unknown_size(batch: Any, remedy: str) -> ConfigError:
    """Make the error for a batch whose weight is its number of samples, which is not known."""
    shapes = [list(x.shape) for x in tensors_in(batch) if not x.is_nested]
    has = f"the shapes {some(map(str, shapes))}" if shapes else "no tensor"
    return ConfigError(
        f"A batch ({type(batch).__name__}) with {has} does not show how many samples it has, and "
        f"its loss is weighed by that. Read it with a DataLoader that has a batch_size, or "
        f"{remedy}."
    )


def keeps_default(task: Task, method: str) -> bool:
    """Return whether the task has `Task`'s own version of a method."""
    return getattr(getattr(task, method), "__func__", None) is getattr(Task, method)


@dataclass(frozen=True)
class Traits:
    """What a built-in task tells the rest of hookreg."""

    collate: str | None = None  # the default
    meter_splits: Sequence[str] | None = None  # the default, where not all give predictions
    evaluates_loss: bool = True
    follows_loss: bool = True  # a torch loss that `compute_loss` returns sets the batch's weight
    weight_unit: str | None = None  # what `batch_weight` counts, to log its rate
    from_loss: FromLoss = field(default_factory=dict)  # metrics that rise with the loss


class Task:
    """Holds a run's model, loss and state, for hooks to read. `build_task` makes one.

    Subclass it for batches or losses of another shape.
    """

    train: bool = _view("progress.train")
    phase: str = _view("progress.phase")
    phase_idx: int = _view("progress.phase_idx")
    train_phase_idx: int = _view("progress.train_phase_idx")
    epoch: int = _view("progress.epoch")
    iteration: int = _view("progress.iteration")
    updates: int = _view("progress.updates")
    batches: int = _view("progress.batches")
    max_iteration: int | None = _view("progress.max_iteration")
    rollbacks: int = _view("progress.rollbacks")
    optimizer: torch.optim.Optimizer = _view("optimization.optimizer")
    scheduler: Any = _view("optimization.scheduler")
    loss_scale: float | None = _view("optimization.loss_scale")
    last_batch: BatchRecord = _view("step.last_batch")
    accumulating: bool = _view("step.accumulating")
    ema_model: nn.Module | None = _view("from_hooks.ema_model")
    ema_meters: dict[str, Meter] = _view("from_hooks.ema_meters")
    metrics: dict[str, Any] = _view("metrics")
    checkpoint_folder: Path = _view("folder.path")
    train_data: Any = _view("splits.train")
    test_data: Any = _view("splits.test")
    val_data: Any = _view("splits.val")
    split: str = _view("progress.split")

    optimizer_name: str | None = None  # whose turn it is, where optimizers alternate

    # Provisional, as is all that docs/hooks.md does not name.
    in_phase: bool = _view("progress.in_phase")
    position: dict[str, Any] = _view("progress.position")
    trained_parameters: NamedParameters = _view("optimization.parameters")
    step_lr: float | None = _view("optimization.lr")
    step_batches: list[BatchRecord] = _view("step.batches")
    step_loss: float = _view("step.loss")
    step_seconds: float = _view("step.seconds")
    batches_by_rank: Sequence[int] = _view("step.batches_by_rank")
    unused_here: Sequence[str] = _view("step.unused_here")
    readings: DeferredScalars = _view("step.readings")
    # Meters that a hook feeds, and that the engine resets, saves and combines, with their splits.
    hook_meters: dict[str, tuple[Meter, Sequence[str] | None]] = _view("from_hooks.meters")
    # Functions that change an output before the meters see it.
    meter_filters: list[Callable[[Any], Any]] = _view("from_hooks.meter_filters")
    stop_reason: str | None = _view("from_hooks.stop_reason")
    logged: dict[str, Any] = _view("logged")
    sections: Sections = _view("sections")
    services: Services = _view("services")
    mixes_labels: bool | None = None  # whether the batch transform gives class probabilities
    task_traits = Traits()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        views = [name for name, member in vars(Task).items() if isinstance(member, _View)]
        for name in (*views, *_PARTS):
            own = getattr(cls, name, None)
            if own is None or (type(own) is int and own == 0):  # it only declares the attribute
                if name in views:
                    setattr(cls, name, vars(Task)[name])
            elif isinstance(own, property) and own.fset and name in (*_REPLACEABLE, *_PARTS):
                continue  # it is given the run's value
            elif own is not vars(Task).get(name):
                raise _clash(cls, name)

    def __init__(
        self,
        *,
        model: nn.Module,
        base_model: nn.Module,
        loss: Callable[..., Any],
        run_state: RunState,
        meters: Mapping[str, Meter],
        device: torch.device,
        settings: Settings,
        config: dict[str, Any],
        hooks: Sequence[Any],
        notices: Sequence[str],
        built: dict[str, Any],
        dist: Collectives,
    ) -> None:
        # One attribute, so that plain names such as `step` stay free for subclasses.
        self.run_state = run_state
        self.model = model
        self.base_model = base_model
        self.loss = loss
        self.meters = dict(meters)
        self.device = device
        self.settings = settings
        self.config = config
        self.configured_hooks = list(hooks)
        self.notices = list(notices)
        self.built = built  # what it takes, beside the config, to build this task again
        self.dist = dist
        self._autocast_dtype = settings[AmpConfig].autocast_dtype
        self._weighing = BatchRecord()
        self._replaced_results: set[str] = set()

    # What a subclass overrides.

    def prepare(self, batch: BatchRecord) -> Any:
        """Provisional: return the sample to run. Called once, after it has reached the device."""
        return batch.sample

    def forward(self, batch: Any) -> Any:
        """Run the model on a batch."""
        return self.model(batch_part(batch, "input"))

    def compute_loss(self, output: Any, batch: Any) -> Tensor | Mapping[str, Any] | None:
        """Return the batch's mean loss, or a mapping with it under `loss`.

        In evaluation it may return None.
        """
        loss: Tensor = self.loss(output, batch_part(batch, "target"))
        return loss

    def batch_target(self, batch: Any) -> Any:
        """Return the batch's target, which the meters compare the output with."""
        if isinstance(batch, (list, tuple)):
            return batch[1] if len(batch) > 1 else None
        return batch.get("target") if isinstance(batch, Mapping) else None

    def batch_weight(self, batch: Any) -> float:
        """Return what the batch's loss divides by: by default, the number of samples.

        For one of torch's losses the default is that loss's own divisor.
        """
        if (divisor := self.loss_divisor(batch)) is not None:
            return divisor
        known = self._weighing
        if known.sample is not batch:
            self.run_state.sizer.measure(known := BatchRecord(), batch)
        if known.size is not None:
            return known.size
        if known is not self._weighing or not keeps_default(self, "batch_weight"):
            raise unknown_size(batch, "override Task.batch_weight")
        known.lacks_weight = True  # the loss may yet show it
        return 1.0

    def loss_divisor(self, batch: Any) -> float | None:
        """Provisional: return what the loss divides by, or None if the batch does not show it."""
        if (criterion := criterion_of(self.loss)) is None:
            return None
        target = target_of(batch)
        if keeps_default(self, "compute_loss"):
            return criterion.divisor(target)
        # A subclass may use the loss in any way, and the default loss perhaps not at all. Unless
        # it returns the loss's own result, each element of the target counts.
        is_chosen = "loss" in self.built["given"] or "_target_" in self.config["LOSS"]
        is_mean = criterion.reduction == "mean" and criterion.unit != "samples"
        if not (is_chosen and is_mean and isinstance(target, Tensor)) or target.is_nested:
            return None
        if self._weighing.size not in target.shape[:2]:
            return None
        has_labels = criterion.unit == "labels" and not target.is_floating_point()
        return target.numel() if has_labels else criterion.divisor(target)

    # What a hook reads.

    @property
    def rank(self) -> int:
        return self.dist.rank

    @property
    def world_size(self) -> int:
        return self.dist.world_size

    @property
    def where(self) -> float:
        """The fraction of training that is done, by whole epochs if the data has no length."""
        if self.max_iteration is None:
            return self.epoch / max(self.settings[OptimizerConfig].num_epochs, 1)
        return min(self.iteration / max(self.max_iteration, 1), 1.0)

    @property
    def grad_norms(self) -> Mapping[str, float]:
        """The norm of each parameter's gradient, by name. Read it in `on_backward`."""
        step = self.run_state.step
        if step.grad_norms is None:
            step.grad_norms = measure_gradients(self.trained_parameters, step.readings)
        return step.grad_norms

    # What the engine and the diagnosis share.

    def weigh_batch(self, batch: BatchRecord) -> None:
        """Set `batch.weight` from `batch_weight`. The batch's size must have been measured."""
        idle, self._weighing = self._weighing, batch
        try:
            batch.weight = float(self.batch_weight(batch.sample))
        finally:
            self._weighing = idle

    def autocast(self, *, cache_enabled: bool | None = None) -> AbstractContextManager[object]:
        if (dtype := self._autocast_dtype) is None:
            return _NO_AUTOCAST
        return torch.autocast(self.device.type, dtype, cache_enabled=cache_enabled)

    def update_meters(self, meters: Mapping[str, Meter], output: Any, target: Any) -> None:
        step = self.run_state.step
        if step.is_open and not step.last_batch.weight and not self._has_labels(step.last_batch):
            return
        was_enabled = torch_internals.swap_grad_mode(False)
        try:
            output, target = map_tensors(_for_meters, output), map_tensors(_for_meters, target)
            for change in self.meter_filters:
                output = change(output)
            for meter in meters.values():
                meter.update(output, target)
        finally:
            torch_internals.swap_grad_mode(was_enabled)

    def _has_labels(self, batch: BatchRecord) -> bool:
        """Return whether a batch of weight 0 has labels, all of classes whose weight is 0."""
        criterion = criterion_of(self.loss) if keeps_default(self, "batch_weight") else None
        is_labelled = criterion is not None and criterion.has_labels(batch.target)
        return (is_labelled or batch.has_labels) and not batch.is_filler

    def root_modules(self) -> list[nn.Module]:
        """Return the model, and the loss if it is a module."""
        return [root for root in (self.base_model, self.loss) if isinstance(root, nn.Module)]

    def list_parameters(self) -> None:
        self.run_state.optimization.list_parameters(self.base_model, self.loss)

    # What a hook asks for.

    def add_loss(self, name: str, tensor: Tensor) -> None:
        """Add a term, which is a mean over the batch, to the loss, and log it as `loss.<name>`."""
        if not str(self.sections.detail).endswith((", on_forward", ", on_loss_and_meter")):
            raise ConfigError(
                "add_loss is for a hook's on_forward or on_loss_and_meter. A Task adds a term in "
                "its compute_loss."
            )
        if not (isinstance(tensor, Tensor) and tensor.numel() == 1):
            got = f"the shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else repr(tensor)
            raise ConfigError(f"add_loss takes a tensor of one number, but {name} has {got:.80}.")
        terms, key = self.last_batch.added_losses or {}, f"loss.{name}"
        term = tensor.reshape(())
        self.last_batch.added_losses = terms | {key: terms[key] + term if key in terms else term}

    def log(self, **scalars: Any) -> None:
        """Add values to this step's line in steps.jsonl, or in `on_phase_end` to the metrics."""
        for name, value in scalars.items():
            if name in POSITION_FIELDS:
                raise ValueError(f"Every line has {name} already. Log it under another name.")
            name, value = str.__str__(name), _plain_scalar(name, value)
            is_result = self.logged is self.metrics and name in self.run_state.phase.measured
            if is_result and name not in self._replaced_results and value != self.logged.get(name):
                self._replaced_results.add(name)
                log.warning(
                    "Notice: task.log(%s=...) in on_phase_end replaces the phase's own %s, in the "
                    "metrics and for all that reads them. To keep both, log it under a new name.",
                    *(name, name),
                )
            self.logged[name] = value

    def log_image(self, name: str, tensor: Tensor) -> None:
        """Add an image, or a batch of them, to the run folder and the trackers."""
        if self.rank == 0:
            self.services.log_media(image_media(str(name), tensor))

    def log_text(self, name: str, text: str) -> None:
        """Add text, such as a generated sample, to the run folder and the trackers."""
        if not isinstance(text, str):
            raise ValueError(f"log_text takes text, but {name} is {text!r:.80}.")
        if self.rank == 0:
            self.services.log_media(Media(str(name), text=mask_text(text)))

    def save_checkpoint(self) -> None:
        """Ask for a checkpoint, which is saved at the next safe point between steps."""
        self.run_state.save_requested = True

    def stop(self, reason: str = "a hook asked for it") -> None:
        """End the run cleanly at the next safe point."""
        if self.stop_reason is None:
            self.stop_reason = reason

    def report(self, incident: Incident) -> None:
        """Record the incident and carry out its action."""
        self.services.report(incident)
