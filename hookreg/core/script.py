"""The record of what a script does around its steps: its models, optimizers and loaded weights.

It keeps none of them alive. In hookreg's own loop it is nearly empty.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookreg._internal.modules import all_parameters, named_modules
from hookreg.core.history import can_sample, sample_weights
from hookreg.core.memory import MemoryRecord
from hookreg.core.records import Event
from hookreg.core.timeline import Timeline

MAX_RECORDS = 32  # of each kind
_LAST = 32  # of the sampled weights, which begin with the last matrix's
_SAMPLED = 6  # parameters of a model


class Use(NamedTuple):
    """The way in which a model is called."""

    training: bool
    has_graph: bool


class ModelRecord:
    """Facts about a top-level module that a script calls."""

    def __init__(self, root: nn.Module, label: str) -> None:
        self.label, self.module = label, weakref.ref(root)
        parameters = list(all_parameters(root))
        self.parameter_ids = frozenset(map(id, parameters))
        self.shapes = [tuple(p.shape) for p in parameters if can_sample(p)]
        self.size = sum(p.numel() for p in parameters if not nn.parameter.is_lazy(p))
        self.module_ids = tuple(map(id, named_modules(root).values()))  # its own is the first
        self.is_trainable = any(p.requires_grad for p in parameters)
        self.uses = Counter[Use]()
        self.evaluations = Counter[Use]()  # calls that are no training, since it was first trained
        self.lines: dict[Use, str] = {}  # of the first call of each kind
        self.backwards = 0  # passes that have reached it
        self.stages = [0]  # their number when each of its first few optimizers began
        # Its latest call: its number among all models' calls, its kind, and outside training its
        # line.
        self.last_call, self.last_use = 0, Use(True, True)
        self.last_line: str | None = None
        # Outside training it has repeated an input, returned only losses, or run under update_bn.
        self.needs_training_mode = False
        self.is_optimized = False  # by an optimizer that has stepped
        self.is_scored = False  # its first evaluation is over
        self.gives_targets = False  # it is called between a trained model's steps, with no update
        self.has_own_inputs = False  # then it gets other inputs than the model that trains
        # The calls that leave autograd's graph, with their lines, in its latest traced pass.
        self.cuts: list[tuple[str, str | None]] = []
        # Some of its weights, and the script's `backwards` when they were last sampled.
        self.first_weights = self.weights = _sample(root)
        self.sampled_at = 0
        self.first_seen = math.inf  # the script's `backwards` at its first call

    def resample(self, backwards: int) -> None:
        """Sample the weights if the count of backward passes has grown by a fifth."""
        self.first_seen = min(self.first_seen, backwards)
        if backwards > 1.2 * self.sampled_at and (root := self.module()) is not None:
            self.weights, self.sampled_at = _sample(root), backwards

    def followed(self, source: ModelRecord) -> float | None:
        """Return this copy's distance from the source's first weights, over the source's own."""
        own, whole = self.moved_from(source), source.moved_from(source)
        return own / whole if own is not None and whole else None

    def is_like(self, other: ModelRecord) -> bool:
        """Return whether the last matrix resembles the other model's first or latest one."""
        own = self.weights
        return own is not None and any(
            float(torch.cosine_similarity(own[:_LAST].cpu(), x[:_LAST].cpu(), 0)) > 0.5
            for x in (other.first_weights, other.weights)
            if x is not None and x.shape == own.shape
        )

    def moved_from(self, other: ModelRecord) -> float | None:
        """Return the distance from another model's first weights, or None if it is unknown."""
        now, first = self.weights, other.first_weights
        if now is None or first is None or now.shape != first.shape:
            return None
        return float((now.cpu() - first.cpu()).norm())


def _sample(root: nn.Module) -> Tensor | None:
    parameters = [p for p in all_parameters(root) if can_sample(p)]
    parameters = [p for p in parameters if p.ndim > 1] or parameters
    chosen = parameters[::-1][:: len(parameters) // _SAMPLED | 1]
    if not chosen or len({p.device for p in chosen}) > 1:
        return None
    return torch.cat([x.float() for x in sample_weights(chosen)])


@dataclass(eq=False)
class OptimizerRecord:
    """Facts about an optimizer that a script has built or stepped."""

    name: str
    line: str | None  # where it was built
    parameter_ids: frozenset[int]
    has_state: bool = False  # such as momentum
    steps: int = 0  # with a gradient
    step_line: str | None = None  # of the latest of those
    last_update: int = 0  # that step's number among all optimizers' steps
    idle_steps: int = 0  # without one, since the last of those
    is_frozen: bool = False  # at its latest idle step, none of its parameters required a gradient
    idle_events: list[Event] = field(default_factory=list)  # that came before that step
    scheduler: tuple[str, str | None] | None = None  # its class, and where it was built
    scheduler_steps: int = 0
    scheduler_line: str | None = None  # where it is stepped
    scheduler_mode: str | None = None  # of a ReduceLROnPlateau
    scheduler_arguments: list[float] = field(default_factory=list)  # of its first steps


@dataclass(eq=False)
class LoadRecord:
    """One call of a module's `load_state_dict`."""

    name: str  # of the module's class
    module_id: int
    line: str | None
    entries: int  # of the module
    missing: list[str]
    unexpected: list[str]
    # Updates since the state dict was taken, if its tensors are the module's own.
    updates_since_alias: int = 0

    @property
    def loaded(self) -> int:
        return self.entries - len(self.missing)


@dataclass(eq=False)
class Score:
    """A tensor in a script's evaluation: a model's output, data, or a function of an output."""

    name: str  # `output`, `data`, or the torch function that has returned it
    shape: tuple[int, ...]
    model: ModelRecord | None  # from whose output it comes
    values: Tensor | None = None  # the first few
    operands: list[Score] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)  # the other arguments, such as a dimension
    line: str | None = None


@dataclass
class ScriptRecord:
    """Facts about a whole script, which the runs of all its optimizers share."""

    models: list[ModelRecord] = field(default_factory=list)
    optimizers: deque[OptimizerRecord] = field(default_factory=lambda: deque(maxlen=MAX_RECORDS))
    loads: deque[LoadRecord] = field(default_factory=lambda: deque(maxlen=MAX_RECORDS))
    datasets_read: set[int] = field(default_factory=set)  # by any loader, as ids
    # The datasets whose DistributedSampler is read again at epoch 0, each with the loop's line.
    unset_epochs: dict[int, str] = field(default_factory=dict)
    empty_loaders: dict[str, int] = field(default_factory=dict)  # their sizes, by the loop's line
    scores: list[Score] = field(default_factory=list)  # of each model's first evaluation
    backwards: int = 0
    updates: int = 0
    calls: int = 0
    has_unscaled: bool = False  # a GradScaler has been asked to step an optimizer
    is_shared_pass: bool = False  # the latest of the first passes reached several optimizers
    is_adversarial: bool = False  # a backward pass has reached the models of several optimizers
    reported: set[tuple[str, str]] = field(default_factory=set)  # so that one run alone says it
    has_several_runs: bool = False  # or may have, so none of them prints the summary
    summaries: dict[Path, list[dict[str, Any]]] = field(default_factory=dict)  # by run folder
    timeline: Timeline = field(default_factory=Timeline)
    memory: MemoryRecord = field(default_factory=MemoryRecord)

    def optimized(self) -> set[int]:
        """Return the ids of the parameters of all optimizers that have stepped."""
        return {x for each in self.optimizers if each.steps for x in each.parameter_ids}

    def copies(self) -> list[tuple[ModelRecord, ModelRecord]]:
        """Return each untrained model with a trained one that has parameters of the same shapes."""
        optimized = self.optimized()
        trained = [x for x in self.models if x.backwards and x.is_optimized]
        others = (
            x
            for x in self.models
            if x.shapes and not (x.is_optimized or x.parameter_ids & optimized)
        )
        pairs = []
        for copy in others:
            if sources := [x for x in trained if x.shapes == copy.shapes]:
                pairs.append((copy, min(sources, key=lambda x: copy.moved_from(x) or 0.0)))
        return pairs
