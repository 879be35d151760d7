"""Restoring an optimizer and its scheduler without overruling what the user has changed.

Their load_state_dict brings back the old settings along with the state. So a checkpoint also holds
the settings as they were when the objects were new, and a difference from those is the user's.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from hookreg._internal import optimizer_list, schedulers
from hookreg._internal.modules import named_buffers, source_name
from hookreg.checkpoint.portable import portable
from hookreg.core.errors import ConfigError, some
from hookreg.core.task import Task

# Settings that cannot be turned on in the middle of a run.
_NEED_STATE = ("amsgrad", "centered", "momentum")


class OptimizerState:
    """Saves and restores the optimizer and scheduler, keeping settings that the user changed."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.as_built: dict[str, Any] = copy.deepcopy(
            {
                "class": optimizer_list.class_names(task.optimizer),
                "groups": self.settings(),
                "scheduler_class": schedulers.class_names(task.scheduler),
                "scheduler": self._scheduler_state(),
            }
        )
        # In a notebook, the objects from an interrupted run are passed in again.
        self._already_stepped = any(
            getattr(each, "last_epoch", 0) > 0 for each in schedulers.members(task.scheduler)
        )

    def capture(self) -> dict[str, Any]:
        task = self.task
        return {
            "optimizer": portable(task.optimizer.state_dict(), "The optimizer"),
            "scheduler": portable(self._scheduler_state(), "The scheduler"),
            "as_built": portable(self.as_built, "The optimizer"),
            "parameter_names": self._names(),
            **self._replaced(),
            **self._training_weights(),
        }

    def _scheduler_state(self) -> dict[str, Any] | None:
        return None if self.task.scheduler is None else schedulers.state_of(self.task.scheduler)

    def _training_weights(self) -> dict[str, Any]:
        """Return the entry for a schedule-free optimizer's training weights, if there are any.

        The model itself is saved with the optimizer's averaged weights.
        """
        if (kept := self.task.run_state.optimization.training_weights) is None:
            return {}
        named = [*self.task.trained_parameters, *named_buffers(self.task.base_model).items()]
        return {"training_weights": {name: kept[p] for name, p in named if p in kept}}

    def _replaced(self) -> dict[str, list[str]]:
        """Return the entry that names the optimizer's parameters that the model has replaced.

        A newly built model may lack them.
        """
        replaced = self.task.run_state.optimization.replaced
        names = [name for name, parameter in self.task.trained_parameters if parameter in replaced]
        return {"replaced_parameters": names} if names else {}

    def _names(self) -> list[list[str]]:
        self.task.list_parameters()
        names = {parameter: name for name, parameter in self.task.trained_parameters}
        return [[names[p] for p in group["params"]] for group in self.task.optimizer.param_groups]

    def settings(self) -> list[dict[str, Any]]:
        return [
            {
                key: copy.deepcopy(x)
                for key, x in group.items()
                if key not in ("params", "param_names")
            }
            for group in self.task.optimizer.param_groups
        ]

    def add_groups(self, state: Mapping[str, Any]) -> None:
        """Add the saved parameter groups that a hook had added, and has not added again."""
        optimizer, parameters = self.task.optimizer, dict(self.task.trained_parameters)
        for names in state["parameter_names"][len(optimizer.param_groups) :]:
            kept = [name for name in names if name not in state.get("replaced_parameters", ())]
            optimizer.add_param_group({"params": [parameters[name] for name in kept]})

    def _match_groups(self, state: Mapping[str, Any]) -> list[list[str]]:
        """Return each group's parameter names in the saved order, since pruning reorders them."""
        own, saved = self._names(), state["parameter_names"]
        built = len(state["as_built"]["groups"])
        changed = "the optimizer's parameter groups have changed"
        if built != len(self.as_built["groups"]) or len(own) > len(saved):
            raise ConfigError(changed)
        # What a hook made and gave a group of its own, a prepared model has from the start.
        added = {name for names in saved[built:] for name in names}
        replaced, groups = state.get("replaced_parameters", ()), []
        for index, (now, was) in enumerate(zip(own, saved, strict=False)):
            kept = [name for name in was if name not in replaced or name in now]
            members = set(kept)
            if odd := members ^ (set(now) - added if index < built else set(now)):
                cause = f". A hook had replaced {some(replaced)}, and the optimizer never got what "
                cause += "took their place"
                is_cause = any(name not in now for name in replaced) and not added
                raise ConfigError(
                    f"{changed} (group {index}: {some(sorted(odd))}){cause * is_cause}"
                )
            if _layers(kept) != _layers([name for name in now if name in members]):
                raise ConfigError(f"{changed} (group {index} has its layers in another order)")
            groups.append(kept)
        return groups

    def restore(self, state: Mapping[str, Any]) -> list[str]:
        """Load the optimizer's and scheduler's state, and describe the changed settings it kept."""
        old = state["as_built"]
        if self._already_stepped:
            self.as_built = self.as_built | {key: old[key] for key in ("groups", "scheduler")}
        new = portable(self.as_built, "The optimizer")
        for what, key in (("optimizer", "class"), ("scheduler", "scheduler_class")):
            if old[key] != new[key]:
                raise ConfigError(f"the {what} was {old[key]} and is now {new[key]}")
        if changed := differing(old["scheduler"] or {}, new["scheduler"] or {}):
            settings = ", ".join(
                f"{k}: {old['scheduler'].get(k)} -> {x}" for k, x in changed.items()
            )
            raise ConfigError(f"its scheduler cannot resume with other settings ({settings})")

        names = self._match_groups(state)
        changes = []
        groups = copy.deepcopy(state["optimizer"]["param_groups"][: len(names)])
        for index, (was, now) in enumerate(zip(old["groups"], new["groups"], strict=False)):
            changed = differing(was, now)
            if needs := [key for key in _NEED_STATE if changed.get(key) and not was.get(key)]:
                raise ConfigError(f"the optimizer has kept no state for {needs[0]}")
            changes += [
                f"optimizer group {index}, {key}: {was[key]} -> {value}"
                for key, value in changed.items()
                if key in was and key != "initial_lr"
            ]
            # Other keys mean that a schedule has come or gone, and with it the saved rate.
            groups[index].update(changed if was.keys() == now.keys() else now)
        parameters = dict(self.task.trained_parameters)
        for own, group, kept, was in zip(
            self.task.optimizer.param_groups, groups, names, state["parameter_names"], strict=False
        ):
            own["params"][:] = [parameters[name] for name in kept]
            places = {name: place for place, name in enumerate(was)}
            for key in group.keys() & {"params", "param_names"}:
                group[key] = [group[key][places[name]] for name in kept]
        indices = {index for group in groups for index in group["params"]}
        moments = {index: x for index, x in state["optimizer"]["state"].items() if index in indices}
        self.task.optimizer.load_state_dict(
            {"state": copy.deepcopy(moments), "param_groups": groups}
        )
        self.task.list_parameters()
        if self.task.scheduler is not None:
            schedulers.load_state(self.task.scheduler, copy.deepcopy(state["scheduler"]))
        if "training_weights" in state:
            optimization, saved = self.task.run_state.optimization, state["training_weights"]
            tensors = named_buffers(self.task.base_model) | parameters
            optimization.training_weights = {tensors[name]: x for name, x in saved.items()}
            if self.task.train and self.task.in_phase:
                optimization.train()
        return changes


def _layers(names: list[str]) -> list[str]:
    """Return the parameters' layers in order, ignoring pruned and parametrized parameters.

    Pruning or a parametrization may have moved those.
    """
    return list(dict.fromkeys(x.rpartition(".")[0] for x in names if source_name(x) == x))


def differing(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    # By repr, which serves for tensors and NaN too.
    return {key: value for key, value in new.items() if repr(value) != repr(old.get(key))}
