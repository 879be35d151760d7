"""Hearing what a training loop does: its calls of models, its loaders, its loss and its events."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from types import FrameType
from typing import Any

from torch import Tensor, nn

from hookreg._internal import torch_internals
from hookreg._internal.deferred_scalars import Reading
from hookreg._internal.lines import users_line
from hookreg._internal.trees import tensors_in
from hookreg.core.records import Event
from hookreg.integrations.observer.entry_points import FAILED, LOOP, After
from hookreg.integrations.observer.listener import Listener
from hookreg.integrations.observer.model_calls import ModelCalls
from hookreg.integrations.observer.top_level import calling_frame

MAX_EVENTS = 256  # of one step


class Observer(ModelCalls):
    """Follows one thread of a training loop, between `start` and `stop`."""

    def __init__(
        self, listener: Listener, evidence_mb: float, *, is_for_detectors: bool = True
    ) -> None:
        super().__init__(listener, evidence_mb, is_for_detectors=is_for_detectors)
        # Each with the norms of the probes' gradients, by the keys of `probes`.
        self.events: deque[tuple[Event, dict[int, list[Reading]]]] = deque(maxlen=MAX_EVENTS)
        # Each measures one gradient.
        self.probes = weakref.WeakValueDictionary[int, Callable[[], Reading]]()
        self.event_count = 0
        self._running: set[str] = set()  # the events that are under way
        self.pauses = 0
        self._listening = ExitStack()

    def start(self, *, hears_calls: bool = True) -> None:
        """Wrap torch's entry points and, with `hears_calls`, observe the calls of modules too."""
        self.stop()
        self.calls.thread = threading.get_ident()
        self._listening.enter_context(LOOP.listening(self._hear))
        if hears_calls:
            self.calls.start()

    def stop(self) -> None:
        """Remove this observer's hooks and wrappers from torch."""
        self.calls.stop()
        self.loss_code.stop()
        self.tracer.take()
        self._listening.close()

    def paused(self) -> Paused:
        """Observe nothing inside the block, where hookreg and the hooks do their own work."""
        return Paused(self)

    # torch's entry points.

    def note_event(self, name: str, frame: FrameType | None, value: Any = None) -> After | None:
        """Add an event, with the line of the script that has led to this frame.

        While there are probes, it returns a function to call once the event is over.
        """
        norms = {key: [measure()] for key, measure in self.probes.items()} if self.probes else {}
        self.events.append((Event(name, users_line(frame) or None, value), norms))
        self.event_count += 1
        return partial(self._measure_again, norms) if norms else None

    def _measure_again(self, norms: dict[int, list[Reading]], _result: object) -> None:
        for key in norms.keys() & self.probes.keys():
            norms[key].append(self.probes[key]())

    def _hear(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> After | None:
        if self.pauses or threading.get_ident() != self.calls.thread or name in self._running:
            return None
        if torch_internals.backward_pass_id() is not None:  # as in activation checkpointing
            return None
        self.calls.recover()
        was_recording, after = self.loss_code.stop(), None
        try:
            after = self._before_entry_point(name, args, kwargs)
        except Exception as error:
            self.listener.on_error(error)
        self._running.add(name)
        self._timing.before_entry_point(name, args)
        return partial(self._after_entry_point, name, after, was_recording)

    def _before_entry_point(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> After | None:
        match name:
            case "iterate":
                self.script.note_loader(args[0], calling_frame())
                return self.loaders.before_iterating(args[0])
            case "draw":
                return self.loaders.before_drawing(args[0])
            case "read":
                self.tracer.stop()
                self._end_evaluations()
                return self.loaders.before_reading(args[0])
            case "tensor_backward" | "script":  # heard only to take the mode and any hook off
                return None
            case "leave":
                self.listener.before_leaving(next(chain(args, kwargs.values()), None))
                return None
            case "state_dict":
                return self.script.note_state_dict
            case "optimizer":
                line = users_line(calling_frame())
                return _on_success(lambda _: self.script.optimizer(args[0], line))
            case "scale" if not args[0].is_enabled():
                return None
        afters = self._before_event(name, args, kwargs, calling_frame())
        return partial(_call_each, afters) if any(afters) else None

    def _before_event(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> list[After | None]:
        second = next(islice(chain(args, kwargs.values()), 1, None), None)
        value: Any = None
        own: After | None = None
        if name == "scheduler":
            self.listener.on_scheduler(args[0])
            self.script.note_scheduler(args[0], second, users_line(frame))
        elif name == "clip" and len(args) > 2 and type(args[2]) is Tensor:  # and not by value
            value = args[2].detach(), float(args[1])
        elif name == "unscale":
            self.script.record.has_unscaled = True
        elif name == "load" and isinstance(args[0], nn.Module):
            own = _on_success(partial(self.script.note_load, args[0], second, users_line(frame)))
        measure = self.note_event(name, frame, value)
        if name == "backward":
            own = self.before_backward(tensors_in(args[0] if args else kwargs.get("tensors")))
        return [measure, own]

    def before_backward(self, roots: Sequence[Tensor]) -> After | None:
        """Handle a backward pass that the script is about to run itself."""
        self._evaluations.clear()
        self.tracer.take()
        return None

    def _after_entry_point(
        self, name: str, after: After | None, was_recording: bool, result: Any
    ) -> None:
        self._running.discard(name)
        self._timing.after_entry_point(name)
        try:
            if after is not None:
                after(result)
        except Exception as error:
            self.listener.on_error(error)
        if was_recording and result is not FAILED and not name.endswith("backward"):
            self.loss_code.start()


def _call_each(afters: Iterable[After | None], result: Any) -> None:
    for after in filter(None, afters):
        after(result)


def _on_success(after: Callable[[Any], object]) -> After:
    return lambda result: None if result is FAILED else _call_each([after], result)  # type: ignore[list-item]


class Paused:
    """The context manager of `Observer.paused`: a class, as each step enters it several times."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def __enter__(self) -> None:
        observer = self._observer
        observer.pauses += 1
        self._was_recording = observer.loss_code.stop()
        self._trace = observer.tracer.pause() if observer.tracer.is_on else None
        self._was_listening = observer.calls.listen(False)

    def __exit__(self, *_: object) -> None:
        observer = self._observer
        observer.calls.listen(self._was_listening)
        if self._trace is not None:
            observer.tracer.resume(self._trace)
        observer.pauses -= 1
        if self._was_recording and (observer.awaits_backward or observer.loss_code.scores.is_on):
            observer.loss_code.start()
