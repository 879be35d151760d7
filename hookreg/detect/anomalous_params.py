"""Names trainable parameters that cannot learn: they get no gradient, or no optimizer has them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from hookreg._internal.lines import at
from hookreg._internal.optimizer_list import parameters_of
from hookreg.core.errors import some
from hookreg.core.hook import Hook, Stage, Switch
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.explain.rerun import parameters_detached, parameters_used

# A model that routes or drops layers at random has more sets than anyone would read.
MAX_SETS = 20
_NOT_REACHING = "Used, but not reaching the loss"
_REENTRANT = (
    "It gives no gradients when none of its inputs requires one, as after frozen layers. Pass "
    "use_reentrant=False to checkpoint, or in transformers' gradient_checkpointing_kwargs."
)

define_kind(
    "unused_parameters",
    Topic.LEARNING,
    "Trainable parameters get no gradient",
    "Use, remove or freeze them, and look for a `detach`",
    why="They keep their initial values, and DDP raises for them",
    example="hidden = self.encoder(x).detach()",
)
define_kind(
    "unoptimized_parameters",
    Topic.LEARNING,
    "The optimizer lacks some trainable parameters",
    "Build the optimizer after the model is complete",
    why="They keep their initial values",
    example="optimizer = Adam(model.parameters())\nmodel.head = nn.Linear(512, 10)",
    is_cause=True,
)


@register_hook("anomalous_params")
class AnomalousParams(Hook):
    """Warns of trainable parameters that get no gradient or are missing from the optimizer.

    Config:
        OPTIMIZER.detect_anomalous_params: Name parameters that get no gradient or that the
            optimizer lacks.
    """

    stage = Stage.CHECK
    reads_checkpoints = False
    optional_events = ("on_phase_start",)
    config_switch = Switch("OPTIMIZER.detect_anomalous_params", default=True)

    def __init__(self) -> None:
        self.unused_sets: set[tuple[str, ...]] = set()
        self.unoptimized: set[str] = set()
        self._trainable_count = -1

    def on_phase_start(self, task: Task) -> None:
        self._trainable_count = -1

    def on_backward(self, task: Task) -> None:
        parameters, idle = task.trained_parameters, task.run_state.optimization.idle
        needs_gradient = [
            p.requires_grad for _, p in parameters if p.grad is None and p not in idle
        ]
        count = len(parameters) - needs_gradient.count(False)
        has_changed = count != self._trainable_count  # as when a hook thaws a layer
        if not (has_changed or task.unused_here or True in needs_gradient):
            return
        replaced = task.run_state.optimization.replaced
        trainable = {
            n: p for n, p in task.trained_parameters if p.requires_grad and p not in replaced
        }
        if has_changed:
            self._trainable_count = count
            self._check_optimizer(task, trainable)
        if not any(batch.weight for batch in task.step_batches):  # this rank is out of data
            return
        # With other ranks, a parameter that is unused here may have their gradient.
        without = (n for n, p in trainable.items() if p.grad is None and p not in idle)
        unused = tuple(task.unused_here or without)
        if unused and unused not in self.unused_sets and len(self.unused_sets) < MAX_SETS:
            self.unused_sets.add(unused)
            self._report_unused(task, {name: trainable[name] for name in unused})

    def _check_optimizer(self, task: Task, trainable: Mapping[str, nn.Parameter]) -> None:
        optimized = parameters_of(task.optimizer)
        missing = {name: p for name, p in trainable.items() if p not in optimized}
        if missing.keys() - self.unoptimized:
            self.unoptimized.update(missing)
            message = (
                f"the optimizer lacks these trainable parameters: {_with_shapes(missing)}.\n"
                "They will not change. Build the optimizer after the model is complete, or freeze "
                "them with requires_grad_(False)."
            )
            task.report(Incident("unoptimized_parameters", message, parameters=list(missing)))

    def _report_unused(self, task: Task, unused: Mapping[str, nn.Parameter]) -> None:
        kinds = {"No gradient": unused}
        cut_off = {}
        # If the step cannot be run again, the names are still worth having.
        with suppress(Exception), task.services.step_rewound():
            used = parameters_used(task)
            cut_off = {n: p for n, p in unused.items() if used.get(n)}
            kinds = {
                "Never used by the forward pass": {
                    n: p for n, p in unused.items() if n not in used
                },
                _NOT_REACHING: {n: p for n, p in unused.items() if used.get(n) is False},
            }
        lines = ["some trainable parameters get no gradient."]
        lines += [f"{kind}: {_with_shapes(named)}." for kind, named in kinds.items() if named]
        cuts = {}
        with suppress(Exception), task.services.step_rewound():
            cuts = parameters_detached(task) if kinds.get(_NOT_REACHING) else {}
        for name, line in list({cuts[n]: n for n in kinds.get(_NOT_REACHING, ()) if n in cuts})[:1]:
            lines += [f"{name} takes what they compute out of the graph.", at(line)]
        if any(kinds.values()):
            lines.append("Use them, remove them, or freeze them with requires_grad_(False).")
        if cut_off:
            lines += [f"Cut off by reentrant checkpointing: {_with_shapes(cut_off)}.", _REENTRANT]
        if len(self.unused_sets) == MAX_SETS:
            lines.append(f"That makes {MAX_SETS} different sets, and no more will be reported.")
        shapes = {name: _shape(parameter) for name, parameter in unused.items()}
        task.report(
            Incident(
                "unused_parameters",
                "\n".join(lines),
                parameters=list(unused),
                details={"shapes": shapes},
            )
        )

    def state_dict(self) -> dict[str, Any]:
        return {"unused_sets": set(self.unused_sets), "unoptimized": set(self.unoptimized)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.unused_sets, self.unoptimized = state["unused_sets"], state["unoptimized"]


def _shape(parameter: nn.Parameter) -> list[int] | None:
    return None if nn.parameter.is_lazy(parameter) else list(parameter.shape)


def _with_shapes(parameters: Mapping[str, nn.Parameter]) -> str:
    return some((f"{name} {_shape(p)}" for name, p in parameters.items()), limit=12)
