"""Checks that what a script gives to `load_state_dict` really changes its model."""

from __future__ import annotations

import math

from hookreg.core.errors import some
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.registry import register_hook
from hookreg.core.script import LoadRecord, ScriptRecord
from hookreg.core.task import Task
from hookreg.detect.detector import Detector, Found, finding

KIND = "weights_not_loaded"

define_kind(
    KIND,
    Topic.LEARNING,
    "`load_state_dict` has dropped weights whose names differ by a prefix, or was given the "
    "model's own tensors",
    "Rename the keys and check what the call returns. Keep a state with `copy.deepcopy`",
    why="The model goes on with random or with its latest weights, and no error says so",
    example='model.load_state_dict(saved, strict=False)  # its keys begin with "module."',
    is_cause=True,
)


@register_hook("loading")
class Loading(Detector):
    """Warns of a `load_state_dict` that has left the model's weights as they were."""

    config_switch = True
    before = ("not_learning",)

    def next_look(self, task: Task) -> float:
        return math.inf if task.run_state.history.updates else task.iteration

    def on_update(self, task: Task) -> None:
        self.on_end(task)

    def on_end(self, task: Task) -> None:
        for place, incident in failed_loads(task.run_state.script):
            self.warn_of_script(task, place, incident)


def failed_loads(script: ScriptRecord) -> Found:
    """Yield each fault of a `load_state_dict`, with its place."""
    loads = list(script.loads)
    for number, load in enumerate(loads):
        # A script may try several prefixes, or load its model from several files.
        others = [x for x in loads if x is not load and x.module_id == load.module_id]
        is_replaced = any(x.module_id == load.module_id for x in loads[number + 1 :])
        if incident := _aliased(load) or _dropped(load, others, is_replaced):
            yield load.line or "", incident


def _aliased(load: LoadRecord) -> Incident | None:
    if not load.updates_since_alias:
        return None
    what = (
        "this load_state_dict changes nothing. The state_dict was taken "
        f"{load.updates_since_alias} updates ago, but it is no copy: it has the same tensors as "
        "the model, and has changed with it."
    )
    return finding(KIND, what, load.line, "Keep it with copy.deepcopy(model.state_dict()).")


def _dropped(load: LoadRecord, others: list[LoadRecord], is_replaced: bool) -> Incident | None:
    missing = set(load.missing).intersection(*(x.missing for x in others))
    if is_replaced or not missing:
        return None
    tails = {key.split(".", n)[-1]: key for key in sorted(missing) for n in range(key.count("."))}
    renamed = {}
    for key in load.unexpected:
        # The model's name has a prefix that the key lacks, or the reverse, or each has its own.
        own = tails.get(key) or next((x for x in _tails(key) if x in missing), None)
        # A new head may have the inner names of the old one.
        if own := own or (None if load.loaded else tails.get(key.partition(".")[2])):
            renamed[key] = own
    if len(missing) < load.entries and 2 * len(renamed) <= len(missing):
        return None
    what = (
        f"load_state_dict has loaded {load.loaded} of the {load.entries} entries of {load.name}, "
        f"and strict=False hides that. These keep their initial values: {some(sorted(missing), 3)}."
    )
    if renamed:
        key, own = next(iter(renamed.items()))
        fix = f"The keys differ by a prefix: it was given {key} for {own}. Rename them."
    else:
        given = some(load.unexpected, 3) or "no key at all"
        fix = f"It was given {given}. Pass the weights themselves, under the model's names."
    return finding(KIND, what, load.line, fix)


def _tails(key: str) -> list[str]:
    return [key.split(".", n)[-1] for n in range(1, key.count(".") + 1)]
