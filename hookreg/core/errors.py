"""The errors that users catch, and help with misspelt names."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import SequenceMatcher

from hookreg.core.incident import Incident


class ConfigError(Exception):
    """A bad key, value, name or input file. The message is all that the user needs."""


class TrainingAborted(Exception):
    """An incident with the action `stop` ended the run."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident)
        self.incident = incident


def exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    statuses = {ConfigError: 2, TrainingAborted: 3, KeyboardInterrupt: 130}
    return next((status for kind, status in statuses.items() if isinstance(error, kind)), 1)


def similarity(first: str, second: str) -> float:
    """From 0 to 1, ignoring case."""
    # Matching is quadratic, and no name that was meant is this long.
    return SequenceMatcher(None, first[:200].casefold(), second[:200].casefold()).ratio()


def nearest(name: str, valid: Iterable[str]) -> str | None:
    return max(sorted(valid), key=lambda candidate: similarity(name, candidate), default=None)


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence or two with the nearest valid name, and all of them."""
    names = sorted(valid)
    if not names:
        return "There are none to choose from."
    return f"Did you mean {nearest(name, names)}? Valid: {', '.join(names)}."


def some(items: Iterable[str], limit: int = 6) -> str:
    listed = list(items)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
