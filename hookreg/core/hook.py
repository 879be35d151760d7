"""The base class of hooks."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from hookreg.core.errors import ConfigError, suggest
from hookreg.core.incident import Incident
from hookreg.core.records import FIELDS, BatchRecord
from hookreg.core.task import Task


class Stage(enum.IntEnum):
    """A hook's role, which decides the order in which hooks run within each event."""

    PREPARE = 10
    CHECK = 20
    MODIFY = 30
    REPORT = 40
    SAVE = 50


@dataclass(frozen=True)
class Switch:
    """Turns a hook on while `key` equals or satisfies `when` or, without one, is truthy.

    With a `default`, the hook brings the key into the config. Without one, it follows a key that
    is there already.
    """

    key: str
    default: bool | None = None
    when: object = None

    def is_on(self, value: object) -> bool:
        if callable(self.when):
            return bool(self.when(value))
        return bool(value) if self.when is None else value == self.when


# This is not a config key, because a launcher may decide the number of ranks.
MANY_RANKS = Switch("is_distributed")


class Hook:
    """The base class of hooks. Override the events that you need, as docs/hooks.md describes."""

    name: str = "Hook"
    stage: Stage = Stage.MODIFY
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    primary_only: bool = False
    # True if `on_backward` may veto the step on some ranks only. It costs the ranks a wait.
    rank_local: bool = False
    # Events that it handles, but can do without in a loop that cannot supply them.
    optional_events: Sequence[str] = ()

    # Provisional, for a hook that is configured outside HOOKS.<name>: what turns it on (True is
    # "on unless disabled"; of several, any), and the config key of each constructor argument that
    # has one.
    config_switch: ClassVar[Switch | tuple[Switch, ...] | bool] = False
    config_keys: ClassVar[Mapping[str, str]] = {}
    # Provisional: the fields of the step's records that it reads. A loop that lacks one leaves the
    # hook out, and logs it as unchecked.
    needs: Sequence[str] = ()
    # Provisional: it only reads. So its events run without gradients or autocast, and an error in
    # one turns it off with a notice. It must not call collectives, which a rank could then miss.
    only_reads: bool = False
    # Provisional: it needs test phases, the data or a rollback, and so hookreg's own loop.
    needs_runner: bool = False
    # Provisional: its phase events may open the newest checkpoint, so they wait for the file.
    reads_checkpoints: ClassVar[bool] = True
    # Provisional: globs of the files that it writes in the run folder. A new run sets those aside.
    output_files: Sequence[str] = ()
    # Provisional: it takes part in every evaluation of a closure, even if it left the first alone.
    repeats_in_closure: bool = False
    # Provisional: where optimizers alternate, it gets the events of the leading one's turn alone.
    follows_one_loss: bool = False
    # Provisional: the config leaves the hook off in a run with no GPU.
    needs_gpu: ClassVar[bool] = False
    # Provisional: if set, `state_dict` is the same on all ranks, and is saved once under this name
    # at the top of a checkpoint.
    checkpoint_entry: str | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # An inherited name or switch would make the subclass stand in for its parent unasked.
        own = {"name": cls.__name__, "config_switch": False, "config_keys": {}}
        for attribute, value in (own | {"reads_checkpoints": True}).items():
            if attribute not in vars(cls):
                setattr(cls, attribute, value)

    def check_start(self, task: Task) -> None:
        """Provisional: refuse or stop a launch before a resumed run's folder is written to.

        It is called after `on_start` of the hooks whose stage is earlier than SAVE.
        """

    def see_batch(self, task: Task, batch: BatchRecord) -> None:
        """Provisional: look at a batch that has been run, in training or in any evaluation.

        Unlike `on_step`, it also gets the batches of an evaluation that a script runs by itself.
        """

    def see_trace(self, task: Task, batch: BatchRecord) -> None:
        """Provisional: look at a batch that has a `trace`, in training while it has its graph."""

    def see_changed_loss(self, task: Task) -> None:
        """Provisional: look at the latest batch again, after hooks have changed its loss."""

    def on_start(self, task: Task) -> None:
        """Called once, after any checkpoint is restored."""

    def on_phase_start(self, task: Task) -> None:
        """Called before each train and test phase."""

    def on_batch_start(self, task: Task) -> None:
        """Called before the model runs on a batch. It may replace `task.last_batch.sample`."""

    def on_forward(self, task: Task) -> None:
        """Called after the model has run on a batch."""

    def on_loss_and_meter(self, task: Task) -> None:
        """Called after the loss and the meters have seen a batch."""

    def on_backward(self, task: Task) -> None:
        """Called once per update, on accumulated, unscaled gradients."""

    def on_update(self, task: Task) -> None:
        """Called only if the optimizer really stepped."""

    def on_step(self, task: Task) -> None:
        """Called after each batch, when the counters have advanced."""

    def on_phase_end(self, task: Task) -> None:
        """Called after each phase, with its results in `task.metrics`."""

    def on_log(self, task: Task, values: Mapping[str, Any]) -> None:
        """Called on rank 0 with each line of steps.jsonl and metrics.jsonl."""

    def on_end(self, task: Task) -> None:
        """Called once at the end of the run, unless the run fails."""

    def on_incident(self, task: Task, incident: Incident) -> None:
        """Called when any hook reports an incident."""

    def on_exception(self, task: Task, error: BaseException) -> None:
        """Called on any failure, Ctrl-C included. The hook cannot mask the error."""

    def state_dict(self) -> dict[str, Any]:
        """Return what must survive a resume: tensors, numbers, text, and lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""


EVENTS = tuple(name for name in vars(Hook) if name.startswith("on_"))


def switches_of(hook_class: type[Hook]) -> tuple[Switch, ...]:
    switch = hook_class.config_switch
    return () if isinstance(switch, bool) else (switch,) if isinstance(switch, Switch) else switch


def handles(hook: Hook | type[Hook], method: str) -> bool:
    """Return whether the hook overrides this method of `Hook`."""
    implementation = getattr(hook, method)
    return getattr(implementation, "__func__", implementation) is not getattr(Hook, method)


def names_by_event(plan: Sequence[Hook]) -> dict[str, list[str]]:
    return {event: [hook.name for hook in plan if handles(hook, event)] for event in EVENTS}


def check_hook(hook: Hook | type[Hook]) -> None:
    """Refuse a hook, or its class, that would not be called as its author meant."""
    hook_class = hook if isinstance(hook, type) else type(hook)
    label = hook_class.__qualname__
    for field in sorted(set(hook.needs) - FIELDS):
        raise ConfigError(f"{label}.needs: there is no field {field}. {suggest(field, FIELDS)}")
    for name in dir(hook):
        member = inspect.getattr_static(hook, name)
        if not name.startswith("on_") or not inspect.isroutine(member):
            continue
        if name not in EVENTS:
            raise ConfigError(f"{label}.{name} is not an event. {suggest(name, EVENTS)}")
        if inspect.isfunction(member) and member is getattr(hook_class, name):
            expected = list(inspect.signature(getattr(Hook, name)).parameters)
            try:
                inspect.signature(member).bind(*expected)
            except TypeError:
                raise ConfigError(f"{label}.{name} must take ({', '.join(expected)}).") from None
    if not isinstance(hook.stage, Stage):
        raise ConfigError(f"{label}.stage must be a hookreg.Stage, not {hook.stage!r}.")
    if handles(hook, "state_dict") and not handles(hook, "load_state_dict"):
        raise ConfigError(f"{label} has state_dict but no load_state_dict, so it cannot resume.")
