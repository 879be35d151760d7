"""Says why a script's model is never updated, or why its optimizer never has a gradient."""

from __future__ import annotations

import math
from collections.abc import Iterable

from hookreg._internal.lines import short
from hookreg.core.errors import some
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.registry import register_hook
from hookreg.core.script import ModelRecord, OptimizerRecord, ScriptRecord, Use
from hookreg.core.task import Task
from hookreg.detect.detector import Detector, Found, finding

KIND = "nothing_trained"
MIN_PASSES = 16  # before a model that has not changed counts
# Why an optimizer has no gradient, its line, the fix, and if that is a fault whatever else trains.
Cause = tuple[str, str | None, str, bool]

define_kind(
    KIND,
    Topic.LEARNING,
    "A watched script's optimizer never steps, or never has a gradient to apply",
    "Build the optimizer from the model that computes the loss, keep the loss's graph whole, and "
    "call `zero_grad`, `backward` and `step` in that order",
    why="The script runs to its end with the weights that it began with",
    example="loss = criterion(model(x).detach(), y).requires_grad_()",
    is_cause=True,
)


@register_hook("untrained")
class Untrained(Detector):
    """Warns, when a script ends, of a model or an optimizer that has never trained."""

    config_switch = True
    before = ("not_learning",)
    first_look = math.inf

    def on_end(self, task: Task) -> None:
        script = task.run_state.script
        if script.has_unscaled and not script.updates:  # a GradScaler has dropped every step
            faults: Iterable[tuple[str, Incident]] = _idle_optimizers(script)
        elif not (script.updates or task.updates):
            faults = list(_idle_optimizers(script))[-1:] or _unchanged_models(script)
        else:
            faults = list(_unchanged_models(script)) or _idle_optimizers(script)
        for place, incident in faults:
            self.warn_of_script(task, place, incident)


def has_tried_to_train(script: ScriptRecord) -> bool:
    """Return whether a script that has made no update shows that it meant to."""
    is_idle = any(x.idle_steps or script.empty_loaders for x in script.optimizers)
    return is_idle or (bool(script.optimizers) and any(_unchanged_models(script)))


def _unchanged_models(script: ScriptRecord) -> Found:
    """Yield a fault for each model that gets gradients in training mode, and has not changed."""
    copies = {copy for copy, _ in script.copies()}
    for model in script.models:
        holders = [x for x in script.optimizers if x.parameter_ids & model.parameter_ids]
        is_trained = min(model.sampled_at, model.backwards, model.uses[Use(True, True)])
        if is_trained < MIN_PASSES or not model.is_trainable or model in copies:
            continue
        if any(x.steps or x.idle_steps for x in holders) or model.moved_from(model) != 0:
            continue
        line = model.lines.get(Use(True, True))
        seen = (
            f"{model.label} gets gradients in {model.backwards} backward passes, and never changes"
        )
        if holders:
            holder = f"{holders[-1].name}{short(holders[-1].line)}"
            what = f"{seen}: step() of its {holder} is never called."
            yield model.label, finding(KIND, what, line, "Call optimizer.step() after backward.")
        elif script.optimizers:
            built = some(dict.fromkeys(f"{x.name}{short(x.line)}" for x in script.optimizers))
            what = f"{seen}: no optimizer has its parameters ({built})."
            fix = (
                "Build an optimizer from this model's parameters, once the model is complete, or "
                "freeze it with requires_grad_(False)."
            )
            incident = finding("unoptimized_parameters", what, line, fix, module=model.label)
            yield model.label, incident


def _idle_optimizers(script: ScriptRecord) -> Found:
    # Beside another optimizer, one may be waiting for its turn, as a late discriminator does.
    for optimizer in script.optimizers:
        if optimizer.idle_steps and not optimizer.steps:
            cause, line, fix, is_certain = _why_idle(script, optimizer)
            if is_certain or not script.updates:
                what = f"{optimizer.name} steps, but {cause}."
                yield optimizer.line or "", finding(KIND, what, line, fix)


def _why_idle(script: ScriptRecord, optimizer: OptimizerRecord) -> Cause:
    events = optimizer.idle_events
    own = [x for x in script.models if x.parameter_ids & optimizer.parameter_ids]
    names, step = [x.name for x in events], events[-1].line if events else None
    if optimizer.is_frozen and not any(x.is_trainable and x.backwards for x in script.models):
        fix = "Call requires_grad_() on those that should train, before the optimizer is built."
        return "every parameter is frozen", optimizer.line, fix, False
    if "backward" not in names:
        return "backward is never called before it", step, "Call loss.backward() first.", False
    since = events[len(names) - names[::-1].index("backward") :]
    cleared = next((x for x in since if x.name == "zero_grad"), None)
    if cleared and "step" not in [x.name for x in since[:-1]] and any(x.backwards for x in own):
        cause = "its gradients are cleared between backward and step"
        return cause, cleared.line, "Call zero_grad before backward, or after step.", True
    if not own and (others := _unheld(script)):
        cause = f"it holds other tensors than {some(x.label for x in others)}, which the loss uses"
        fix = "Build the optimizer from that model, after the model is built, copied or loaded."
        return cause, optimizer.line, fix, True
    if called := [x for x in own if x.uses and not x.backwards]:
        return _cut_off(called[0], step)
    fix = "Build the optimizer from the tensors that the loss is computed from."
    return "none of its parameters has a gradient", optimizer.line, fix, False


def _unheld(script: ScriptRecord) -> list[ModelRecord]:
    held = {x for optimizer in script.optimizers for x in optimizer.parameter_ids}
    return [
        x for x in script.models if x.backwards and x.is_trainable and not x.parameter_ids & held
    ]


def _cut_off(model: ModelRecord, step: str | None) -> Cause:
    cause = f"no backward pass reaches {model.label}"
    if not any(use.has_graph for use in model.uses) and not model.cuts:
        fix = "Call it outside no_grad, and detach nothing inside it."
        return f"{cause}, whose output has no graph", next(iter(model.lines.values())), fix, False
    name, line = next(iter(model.cuts), (None, step))
    how = f"{name}() cuts its output off from the loss" if name else "the loss is cut off from it"
    fix = (
        "Compute the loss from the model's own output, with no detach, .data, argmax or NumPy on "
        "the way. A new tensor with requires_grad=True only hides the error."
    )
    return f"{cause}: {how}", line, fix, model.uses[Use(True, True)] >= MIN_PASSES
