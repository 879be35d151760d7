"""Buffers that hold a setting, such as a loss's class weights, which no checkpoint overrules.

A checkpoint has the fingerprint of each buffer as it was first built. A saved buffer that still
has that fingerprint is a constant. If it is now built with other values, the user has changed it.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from hookreg._internal.modules import named_buffers, named_modules
from hookreg.checkpoint.trainable_only import can_fingerprint, fingerprint
from hookreg.core.errors import ConfigError
from hookreg.core.task import Task

ENTRY = "built_buffers"
State = Mapping[str, Any]
_TORCHS_LOSSES = tuple(x for name, x in vars(nn).items() if name.endswith("Loss"))


class Constants:
    """Finds constant buffers that the user has changed, and keeps their new values on resume."""

    def __init__(self, task: Task, modules: Sequence[nn.Module]) -> None:
        """Fingerprint the buffers of `modules`: the model and the loss, if hookreg loads them."""
        self._task = task
        self._parts = dict(zip(("model", "loss"), modules, strict=False))
        self.fingerprints = {
            part: {name: fingerprint(x) for name, x in _dense_buffers(module).items()}
            for part, module in self._parts.items()
        }
        self.changed: dict[str, dict[str, Tensor]] = {part: {} for part in self._parts}

    def find_changes(self, state: State, reconfigured: Collection[str]) -> list[str]:
        """Note the constants that have new values, before `state` is loaded, and describe them.

        `reconfigured` has the parts, `model` or `loss`, whose config has changed.
        """
        saved = {"model": state["model"], "loss": state["ranks"][0]["loss"]}
        for part, module in self._parts.items():
            first, modules = state.get(ENTRY, {}).get(part, {}), named_modules(module)
            buffers, kinds = _dense_buffers(module), {}
            for name, now in buffers.items():
                was = saved[part].get(name)
                if not can_fingerprint(was) or was.shape != now.shape or _equal(was, now):
                    continue
                if isinstance(modules.get(name.rpartition(".")[0]), _TORCHS_LOSSES):
                    kinds[name] = "changed"
                elif first.get(name) == fingerprint(was):
                    # As in torch, a model's buffers come from the file. They are often random.
                    unasked = "unclear" if part == "loss" else "restored"
                    kinds[name] = "changed" if part in reconfigured else unasked
            # Other ranks may have drawn other random values.
            kinds = self._task.dist.gather_objects(kinds)[0]
            if unclear := [name for name, kind in kinds.items() if kind == "unclear"]:
                raise ConfigError(
                    f"the loss's buffer {unclear[0]} is built with other values than the run had. "
                    "If they are random, seed them, or load the checkpoint's ranks[0]['loss'] "
                    "into the loss"
                )
            changed = {name for name, kind in kinds.items() if kind == "changed"}
            self.changed[part] = {name: buffers[name].detach().cpu().clone() for name in changed}
            self.fingerprints[part] |= {n: x for n, x in first.items() if n not in changed}
        return [
            f"the {part}'s {x} has new values"
            for part, names in self.changed.items()
            for x in sorted(names)
        ]

    def applied_to(self, state: State) -> dict[str, Any]:
        """Return the checkpoint with the new values in place of its own."""
        ranks = [
            x | {"loss": _updated(x["loss"], self.changed.get("loss", {}))} for x in state["ranks"]
        ]
        return {**state, "model": _updated(state["model"], self.changed["model"]), "ranks": ranks}


def _updated(weights: dict[str, Any], values: Mapping[str, Tensor]) -> dict[str, Any]:
    weights = copy.copy(weights)  # which keeps a state dict's metadata
    weights.update({name: x for name, x in values.items() if name in weights})
    return weights


def _dense_buffers(module: nn.Module) -> dict[str, Tensor]:
    stored = {id(x) for x in module.state_dict(keep_vars=True).values()}
    buffers = named_buffers(module).items()
    return {name: x for name, x in buffers if id(x) in stored and can_fingerprint(x)}


def _equal(saved: Tensor, built: Tensor) -> bool:
    return fingerprint(saved.to(built.dtype)) == fingerprint(built)
