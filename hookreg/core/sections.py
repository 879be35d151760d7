"""Which part of a step is running, for hooks that time or label it."""

from __future__ import annotations

from collections.abc import Callable

OTHER = "other"


class Sections:
    """Sections do not nest: each lasts until the next is entered."""

    def __init__(self) -> None:
        self.current = OTHER
        self.listeners: list[Callable[[str], None]] = []

    def enter(self, name: str) -> None:
        self.current = name
        for listener in self.listeners:
            listener(name)
