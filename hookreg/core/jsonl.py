"""Lines of strict JSON."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO


def jsonable(value: Any) -> Any:
    """`value` in JSON's own types. JSON has no NaN or infinity, so those become null."""
    if type(value) in (int, str):
        return value
    if type(value) is not float and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    return value if value is None or isinstance(value, str | int) else str(value)


def read_json(path: Path) -> Any:
    """None for a file that is missing or cut short."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def append_line(path: Path, record: Mapping[str, Any], *, durable: bool = False) -> None:
    line = json.dumps(jsonable(record), allow_nan=False).encode() + b"\n"
    with path.open("a+b", buffering=4096) as file:
        file.write(b"\n" + line if _ends_mid_line(file) else line)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _ends_mid_line(file: BinaryIO) -> bool:
    """A kill or a full disk can leave half a line, which must not spoil the next."""
    if file.tell() == 0:
        return False
    file.seek(-1, os.SEEK_END)
    return file.read(1) != b"\n"
