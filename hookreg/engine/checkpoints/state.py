"""What a checkpoint holds: all that the rest of the run depends on."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from hookreg.core import rng
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook, handles
from hookreg.core.log import log
from hookreg.core.portable import portable
from hookreg.core.weights import describe, load_weights, misfits, plain_state_dict
from hookreg.engine.checkpoints.flags import FlagChanges
from hookreg.engine.checkpoints.optimizer import OptimizerState
from hookreg.engine.checkpoints.parts import describe_resize, part_of

if TYPE_CHECKING:
    from hookreg.engine.engine import Engine

COUNTERS = (
    "train",
    "in_phase",
    "phase_idx",
    "train_phase_idx",
    "epoch",
    "iteration",
    "updates",
    "batches",
)


class RunState:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.task = engine.task
        self.optimizer = OptimizerState(engine.task)
        self.flags = FlagChanges(engine.task, engine.modes)

    def capture_shared(self) -> dict[str, Any]:
        """What is the same on all ranks."""
        task, replicas = self.task, self.engine.update.replicas
        return {
            "model": portable(plain_state_dict(task.base_model), "The model"),
            **self.optimizer.capture(),
            **{name: getattr(task, name) for name in COUNTERS},
            "metrics": portable(task.metrics, "A meter's result"),
            "config": task.config,
            "flags": self.flags.capture(),
            "expected_weight": replicas and replicas.expected_weight,
            **{
                hook.checkpoint_entry: self._capture_hook(hook)
                for hook in self.engine.hooks.hooks
                if hook.checkpoint_entry is not None
            },
        }

    def capture_own(self) -> dict[str, Any]:
        engine, task = self.engine, self.task
        loss = plain_state_dict(task.loss) if isinstance(task.loss, nn.Module) else {}
        feeds = {name: feed.state_dict() for name, feed in engine.feeds.items()}
        random, held = rng.full_state(task.device), engine.phases.held_random
        if held is not None and not task.in_phase:
            random, held = held, None
        return {
            "batches": task.batches,
            "loss": portable(loss, "The loss"),
            "hooks": self.capture_hooks(),
            "data": portable(feeds, "The loader"),
            "tally": self._capture_tally() if task.in_phase else None,
            "random": random,
            "held_random": held,
        }

    def capture_hooks(self, *, shared_too: bool = False) -> dict[str, Any]:
        return {
            hook.name: self._capture_hook(hook)
            for hook in self.engine.hooks.hooks
            if handles(hook, "state_dict") and (shared_too or hook.checkpoint_entry is None)
        }

    def _capture_hook(self, hook: Hook) -> Any:
        return portable(self._call(hook, "state_dict"), f"The hook {hook.name}")

    def _capture_tally(self) -> dict[str, Any]:
        state = self.engine.tally.state_dict()
        for name in list(state["meters"]):
            try:
                state["meters"][name] = portable(state["meters"][name], name)
            except ConfigError:
                # Not worth the checkpoint. The resumed run says that this meter starts anew.
                del state["meters"][name]
        return state

    def restore_model(self, state: dict[str, Any]) -> None:
        if problems := misfits(self.task.base_model, state["model"]):
            raise ConfigError(f"the model has changed: {describe(problems)}")
        load_weights(self.task.base_model, state["model"])
        for name in COUNTERS:
            setattr(self.task, name, state[name])

    def restore(self, state: dict[str, Any]) -> list[str]:
        """All but the hooks and the random state. Returns the changes that were applied."""
        engine, task, own = self.engine, self.task, self.own_part(state)
        self.restore_model(state)
        changes = self.optimizer.restore(state)
        task.metrics, task.batches = dict(state["metrics"]), own["batches"]
        if engine.update.replicas is not None:
            engine.update.replicas.expected_weight = state["expected_weight"] or 1.0
        if problems := self.restore_loss(state):
            raise ConfigError(f"the loss has changed: {describe(problems)}")
        for name in sorted(engine.feeds.keys() & own["data"].keys()):
            engine.feeds[name].load_state_dict(own["data"][name])
        if own["tally"] is not None:
            engine.tally.load_state_dict(own["tally"])
        if task.phase not in engine.feeds:  # it was saved in a test phase, and there are no more
            task.in_phase = False
        return changes

    def restore_loss(self, state: dict[str, Any]) -> dict[str, str]:
        """Returns what does not fit, and in that case restores nothing."""
        loss, saved = self.task.loss, self.own_part(state)["loss"]
        if not isinstance(loss, nn.Module):
            return {}
        if not (problems := misfits(loss, saved)):
            load_weights(loss, saved)
        return problems

    def shared_hook_states(self, state: Mapping[str, Any]) -> dict[str, Any]:
        entries = {hook.name: hook.checkpoint_entry for hook in self.engine.hooks.hooks}
        return {name: state[entry] for name, entry in entries.items() if entry and entry in state}

    def restore_hooks(self, states: dict[str, Any]) -> None:
        for hook in self.engine.hooks.hooks:
            if hook.name in states:
                self._call(hook, "load_state_dict", copy.deepcopy(states[hook.name]))

    def restore_random(self, state: dict[str, Any]) -> None:
        own = self.own_part(state)
        random, held = own["random"], own["held_random"]
        if held is not None and not self.task.in_phase:
            random, held = held, None
        if random is not None:
            rng.set_state(random, self.task.device)
            self.engine.phases.held_random = held

    def warn_of_gaps(self, state: dict[str, Any]) -> None:
        """Say what the checkpoint could not give back."""
        own = self.own_part(state)
        if resize := describe_resize(state, self.task.world_size):
            log.warning("%s", resize)
        stateful = {hook.name for hook in self.engine.hooks.hooks if handles(hook, "state_dict")}
        for name in sorted(stateful - own["hooks"].keys()):
            log.info("The hook %s is new, and starts without state.", name)
        for name in sorted(own["hooks"].keys() - {hook.name for hook in self.engine.hooks.plan}):
            log.info("The hook %s is off now, and its state is dropped.", name)
        if own["tally"] is not None:
            for name in sorted(self.task.meters.keys() - own["tally"]["meters"].keys()):
                log.warning("The meter %s has no saved state, and misses this phase's start.", name)
        doubts = [
            f"For the {feed.name}, {doubt}."
            for feed in self.engine.feeds.values()
            for doubt in feed.doubts()
        ]
        if state["rewound"]:
            doubts.append(
                "It was saved by going back from a bad step, whose start the hooks have seen, and "
                "which may have drawn random numbers in Python, NumPy or your loader."
            )
        for doubt in doubts:
            log.warning("This resume may not be bit-identical. %s", doubt)

    def own_part(self, state: dict[str, Any]) -> dict[str, Any]:
        part = part_of(state, self.task.rank, self.task.world_size)
        return part | {"hooks": part["hooks"] | self.shared_hook_states(state)}

    def _call(self, hook: Hook, method: str, *arguments: object) -> Any:
        try:
            return getattr(hook, method)(*arguments)
        except Exception as error:
            error.add_note(self.engine.hooks.whereabouts(hook, method))
            raise
