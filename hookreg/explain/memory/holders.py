"""Listing a script's variables and attributes that could hold ever more, with their sizes."""

from __future__ import annotations

import ctypes
import dis
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from hookreg._internal import torch_internals
from hookreg._internal.lines import is_users
from hookreg._internal.modules import MODULE_INTERNALS, named_modules
from hookreg.core.task import Task
from hookreg.explain.memory.keepers import Origin
from hookreg.explain.memory.sizes import Size, size_of

_MAX_MEMBERS, _MAX_VALUES, _MAX_DEPTH = 32, 4096, 3
_SCALARS = frozenset({type(None), bool, int, float, str})
_MODULE_HOOKS = [name for name in MODULE_INTERNALS if name.endswith("hooks")]
Named = tuple[str, Any, Origin]


def attributes(task: Task, owners: Mapping[str, Any] | None = None) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of the task, its loss, its hooks and its model's modules, by name."""
    for owner, holder in (owners or _owners(task)).items():
        own = getattr(holder, "__dict__", {})
        for name in [*sorted(own.keys() - MODULE_INTERNALS), *filter(own.get, _MODULE_HOOKS)]:
            if type(value := own[name]) not in _SCALARS and value is not task.config:
                yield f"{owner}.{name}", value
        buffers = torch_internals.buffer_dict(holder) if isinstance(holder, nn.Module) else {}
        for name, buffer in buffers.items():
            yield f"{owner}.{name}", buffer


def _owners(task: Task) -> dict[str, Any]:
    owners: dict[str, Any] = {"task": task, "loss": task.loss}
    owners |= {f"model.{n}".rstrip("."): x for n, x in named_modules(task.base_model).items()}
    hooks = (x for x in task.services.hooks() if not type(x).__module__.startswith("hookreg."))
    return owners | {f"the hook {hook.name}": hook for hook in hooks}


def sizes_of(task: Task) -> dict[str, Size]:
    """Return the size of each attribute, and of each variable of the user's running code."""
    frames, owners = list(_users_frames()), _owners(task)
    dataset = None if (loader := task.last_batch.loader) is None else loader.dataset()
    files = [x for owner in (dataset, *owners.values()) for x in files_of(owner)]
    files += [x.f_code.co_filename for x in frames]
    named = [(name, x, Origin()) for name, x in (*attributes(task, owners), ("dataset", dataset))]
    named += (x for n, frame in enumerate(frames) for x in _variables(frame, frames[n + 1 :]))
    found = list(_with_members(named))
    files += (file for _, value, _ in found for file in files_of(value))
    everywhere, sizes = tuple(dict.fromkeys(files)), {}
    for name, value, origin in found:
        # Of several with one name, as the hooks of one class have, the oldest counts.
        with suppress(RuntimeError):  # as from a view whose base has been written to
            if name not in sizes and (size := size_of(value, origin)):
                sizes[name] = replace(size, origin=origin._replace(files=everywhere))
    return sizes


def files_of(instance: object) -> tuple[str, ...]:
    """Return the file of an object's class, if that is the user's."""
    return _files_of_class(type(instance))  # type: ignore[arg-type]  # a class has a hash


@lru_cache(maxsize=256)
def _files_of_class(kind: type) -> tuple[str, ...]:
    functions = (x for x in vars(kind).values() if type(x) is FunctionType)
    code = next((x.__code__ for x in functions), None)
    return (code.co_filename,) if code is not None and is_users(code.co_filename) else ()


def _users_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) is not None:
        # Those that `call_from` makes stand for a line, and have none of its variables.
        is_stand_in = frame.f_code.co_varnames == ("function", "args", "kwargs")
        if is_users(frame.f_code.co_filename) and not is_stand_in:
            yield frame


def _variables(frame: FrameType, callers: Sequence[FrameType]) -> Iterator[Named]:
    code, own = frame.f_code, {}
    if code.co_flags & inspect.CO_OPTIMIZED and not _may_hold_its_locals(code):
        own = dict(copy := frame.f_locals)
        if sys.version_info < (3, 13) and frame.f_trace is None:
            # The frame keeps that copy, and with it this step's tensors, and a profiler renews it.
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                copy.pop(name, None)
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    lines = tuple((x.f_code.co_filename, x.f_lineno) for x in callers)
    local = Origin(function=(code.co_filename, frame.f_lineno), callers=lines)
    for variables, origin in ((own, local), (dict(frame.f_globals), Origin(is_global=True))):
        for name, value in variables.items():
            if not (name.startswith("__") or issubclass(type(value), ModuleType | type)):
                yield name, value, origin


@lru_cache(maxsize=64)
def _may_hold_its_locals(code: CodeType) -> bool:
    """Return whether a function calls `locals()` or `vars()`, whose dict a reading would change."""
    steps = [x for x in dis.get_instructions(code) if x.opname not in ("PRECALL", "PUSH_NULL")]
    calls = (x.argval for x, call in pairwise(steps) if (call.opname, call.arg) == ("CALL", 0))
    return any(name in ("locals", "vars") for name in calls)


def _with_members(named: Iterable[Named]) -> Iterator[Named]:
    """Yield values, and then what they hold, a few levels deep and each once."""
    pending = deque((each, 0) for each in named)
    seen: set[int] = set()
    while pending and len(seen) < _MAX_VALUES:
        (name, value, origin), depth = pending.popleft()
        if type(value) not in _SCALARS and id(value) not in seen:
            seen.add(id(value))
            yield name, value, origin
            if depth < _MAX_DEPTH:
                members = _members(name, value)
                pending += [((key, x, Origin()), depth + 1) for key, x in members]


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a small container's items, a hook's own state, or the attributes of a user's object."""
    kind = type(value)
    if issubclass(kind, dict):
        items = dict.items(value) if dict.__len__(value) <= _MAX_MEMBERS else ()
        yield from ((f"{name}[{key!r}]", x) for key, x in list(items) if type(key) in (str, int))
    elif kind is list and len(value) <= _MAX_MEMBERS:
        yield from ((f"{name}[{n}]", x) for n, x in enumerate(value) if files_of(x))
    elif kind is MethodType:
        yield from _members(type(value.__self__).__name__, value.__self__)
    elif kind is FunctionType and is_users(value.__code__.co_filename):
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not set yet
                yield key, cell.cell_contents
    elif kind.__dictoffset__ and files_of(value):
        skipped = MODULE_INTERNALS if issubclass(kind, nn.Module) else ()
        with suppress(AttributeError):
            own = object.__getattribute__(value, "__dict__")
            yield from ((f"{name}.{key}", x) for key, x in dict(own).items() if key not in skipped)
