"""Checks that a copy of a trained model, such as a target network or an average, follows it."""

from __future__ import annotations

import math

from hookreg._internal.lines import short
from hookreg.core.incident import Topic, define_kind
from hookreg.core.registry import register_hook
from hookreg.core.script import LoadRecord, ModelRecord, ScriptRecord
from hookreg.core.task import Task
from hookreg.detect.detector import Detector, Found, finding

KIND = "stale_copy"
MIN_PASSES = 200
LAGGING = 0.1  # of the distance that the trained model has moved

define_kind(
    KIND,
    Topic.LEARNING,
    "A target network is never updated, or the copy that a script evaluates has hardly left its "
    "initial weights, or is only partly loaded",
    "Update the copy, or lower the average's decay to fit the run's length",
    why="Targets or results then come from a model that has not been trained",
    example="target = copy.deepcopy(policy)  # and never again",
    is_cause=True,
)


@register_hook("copies")
class Copies(Detector):
    """Warns, when a script ends, of a copy of its model that has not followed the training."""

    config_switch = True
    before = ("not_learning",)
    first_look = math.inf

    def on_end(self, task: Task) -> None:
        for place, incident in stale_copies(task.run_state.script):
            self.warn_of_script(task, place, incident)


def stale_copies(script: ScriptRecord) -> Found:
    """Yield each fault of a copy of a trained model, with its place."""
    for copy, source in script.copies():
        is_long = min(source.backwards, copy.sampled_at) >= MIN_PASSES
        loads = [x for x in script.loads if x.module_id in copy.module_ids]
        if fault := _half_loaded(copy, source, loads) or (
            is_long and _fault(copy, source, bool(script.datasets_read))
        ):
            line = copy.last_line or next(iter(copy.lines.values()), None)
            yield copy.label, finding(KIND, fault[0], line, fault[1], module=copy.label)


def _half_loaded(
    copy: ModelRecord, source: ModelRecord, loads: list[LoadRecord]
) -> tuple[str, str] | None:
    """Return the fault of a new model that is evaluated after only a part of it was loaded."""
    loaded = sum(x.loaded for x in loads)
    is_last = copy.last_call > source.last_call and not (copy.backwards or copy.gives_targets)
    if not (is_last and 0 < loaded < len(copy.shapes)):
        return None
    if copy.weights is None or copy.is_like(source):  # a part of a deep copy may be replaced
        return None
    return (
        f"{copy.label} has the shapes of {source.label}, and is evaluated with only {loaded} of "
        f"its {len(copy.shapes)} parameter tensors loaded{short(loads[-1].line)}. The rest are "
        "untrained.",
        "Save and load the state_dict of the whole model.",
    )


def _fault(copy: ModelRecord, source: ModelRecord, has_loaders: bool) -> tuple[str, str] | None:
    if (share := copy.followed(source)) is None or copy.sampled_at < source.sampled_at / 2:
        return None
    who = f"{copy.label}, a copy of {source.label},"
    # A reference model or a teacher is given the same inputs as the model that trains.
    if copy.gives_targets:
        is_never_updated = copy.moved_from(copy) == 0 and copy.has_own_inputs
        # So is a teacher that gets cleaner inputs than its student. But an agent also acts.
        is_never_updated &= source.uses.total() > 1.1 * source.backwards and not has_loaders
        if is_never_updated and copy.uses.total() >= 0.9 * source.backwards and share == 0:
            return (
                f"{who} gives the targets, and is never updated in {source.backwards} steps.",
                "Copy the weights into it every so often, or move it towards them after each step.",
            )
    elif share < LAGGING and copy.last_call > source.last_call and not source.evaluations.total():
        if share == 0:
            return (
                f"{who} is the one that is evaluated, and is never updated.",
                "Evaluate the model that trains.",
            )
        return (
            f"{who} is the one that is evaluated, but this average has moved only {share:.1%} as "
            f"far from the initial weights in {source.backwards} steps.",
            "Its decay is too slow for the run. Lower it, or warm it up.",
        )
    return None
