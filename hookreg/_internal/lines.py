"""Telling the user's own lines from those of torch, hookreg and other libraries."""

from __future__ import annotations

import gc
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from hookreg._internal.secrets import mask_text

_OURS = tuple(f"{Path(file).parents[up]}/" for file, up in ((torch.__file__, 0), (__file__, 1)))
_OWN_WORK = tuple(
    _OURS[1] + x
    for x in ("detect/", "explain/", "integrations/observer/", "integrations/watching/")
)
_PASSING_ON = ("_evaluate", "start_and_call")  # these only call the script's own code
_LIBRARIES = tuple({f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")})


@lru_cache(maxsize=4096)
def is_framework(file: str) -> bool:
    return file.startswith((*_OURS, "<frozen", "<eval_with_key"))


def is_hookregs(code: CodeType) -> bool:
    """Return whether a function is one in which hookreg does its own work on a loop's step."""
    return code.co_filename.startswith(_OWN_WORK) and code.co_name not in _PASSING_ON


@lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    return not (is_framework(file) or file.startswith(_LIBRARIES) or "-packages/" in file)


def stack_of(thread: int) -> list[tuple[FrameType, int]]:
    """Return another thread's frames with their line numbers, innermost first."""
    # Before Python 3.12 a collection can start in the walk, and let that thread free its frames.
    is_collecting = sys.version_info < (3, 12) and gc.isenabled()
    if is_collecting:
        gc.disable()
    try:
        # `sys._current_frames` is documented, despite its underscore.
        frame = sys._current_frames().get(thread)  # noqa: SLF001
        return [] if frame is None else list(traceback.walk_stack(frame))
    finally:
        if is_collecting:
            gc.enable()


def users_calls(stack: Sequence[str]) -> list[str]:
    """Return the innermost three calls, preceded by the user's innermost if it is further out."""
    own = [call for call in stack if is_users(call)][-1:]
    innermost = list(stack[-3:])
    return innermost if set(own) <= set(innermost) else own + innermost


def at(line: str) -> str:
    """Return the sentence that quotes a line of code, given as file:number."""
    return f"At {line}: {code_at(line):.200}".rstrip(": ")


def code_at(line: str) -> str:
    """Return the source of a line that is given as file:number."""
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).strip() if number.isdigit() else ""


@lru_cache(maxsize=1024)
def quoted(line: str) -> str:
    """Return `name.py:12: code`, short and without secrets, for a line given as file:number."""
    file, _, number = line.rpartition(":")
    if not number.isdigit():
        return ""
    code = mask_text(code_at(line))
    return f"{Path(file).name:.100}:{number}: {code:.160}".removesuffix(": ")


def users_line(frame: FrameType | None) -> str:
    """Return file:number of the innermost frame, from this one out, not in torch or hookreg."""
    while frame is not None and frame.f_back is not None and is_framework(frame.f_code.co_filename):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def line_inside_step(frame: FrameType | None) -> str | None:
    """Return `users_line`, or None if hookreg's own loop has made the call."""
    while frame is not None and is_framework(file := frame.f_code.co_filename):
        if file.startswith(_OURS[1]):
            return None
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def short(line: str | None) -> str:
    """Return " at name.py:12" for a line that is given as file:number, or nothing for None."""
    return f" at {Path(line).name}" if line else ""


def call_from(frame: FrameType, function: Any, args: Any, kwargs: Any) -> Any:
    """Call a function as if from the frame's line, so that its warnings name that line."""
    code = frame.f_code
    stand_in = _code_at(code.co_filename, code.co_name, frame.f_lineno or code.co_firstlineno)
    return FunctionType(stand_in, frame.f_globals)(function, args, kwargs)


@lru_cache(maxsize=4096)
def _code_at(file: str, name: str, line: int) -> CodeType:
    code = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    return code.replace(co_filename=file, co_name=name, co_qualname=name, co_firstlineno=line)
