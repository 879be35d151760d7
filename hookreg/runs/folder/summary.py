"""The summary of a run: its lines, as `summary.json` holds them and as they are printed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hookreg._internal.jsonl import read_json, write_json

FILE = "summary.json"
MAX_LINES = 20
TOPICS = ("Model", "Data", "Loss", "Updates", "Evaluation", "Time", "Memory", "Unchecked")
Line = dict[str, Any]  # its `topic`, its `text`, and the figures in that text


def in_order(lines: Iterable[Line]) -> list[Line]:
    """Return the lines by topic, each text once. Passes or updates that repeat are counted."""
    alike = defaultdict[tuple[str, str], list[Line]](list)
    for line in lines:
        alike[line["topic"], line["text"]].append(line)
    distinct = [
        first | {"text": f"{text} (for each of {len(rest) + 1})"}
        if rest and topic in ("Updates", "Evaluation") and "called" not in first
        else first
        for (topic, text), (first, *rest) in alike.items()
    ]
    return sorted(distinct, key=lambda line: TOPICS.index(line["topic"]))


def write(folder: Path, lines: Sequence[Line]) -> None:
    write_json(folder / FILE, {"lines": lines})


def read(folder: Path) -> list[Line]:
    """Return the lines of a folder's summary, or none if it has no readable one."""
    content = read_json(folder / FILE)
    lines = content.get("lines") if isinstance(content, Mapping) else None
    return [
        line
        for line in (lines if isinstance(lines, list) else ())
        if isinstance(line, dict) and line.get("topic") in TOPICS and type(line.get("text")) is str
    ]


def costly_lines(lines: Iterable[Line]) -> list[tuple[float, str, str]]:
    """Return the share of the time, the section and the code of each costly line, by share."""
    found = (x for line in lines if isinstance(line.get("lines"), list) for x in line["lines"])
    costs = (x for x in found if isinstance(x, dict) and type(x.get("share")) is float)
    return sorted(
        ((x["share"], str(x.get("section")), str(x.get("line"))) for x in costs), reverse=True
    )


def rows(lines: Iterable[Line]) -> list[tuple[str, str]]:
    """Return at most MAX_LINES rows of a topic and a text. Only its first row names a topic."""
    topics = defaultdict[str, list[str]](list)
    for line in in_order(lines):
        topics[line["topic"]].append(line["text"])
    limit = MAX_LINES
    while sum(min(len(texts), limit) for texts in topics.values()) > MAX_LINES:
        limit -= 1
    for texts in topics.values():
        if len(texts) > limit:
            texts[limit - 1 :] = [f"and {len(texts) - limit + 1} more, in {FILE}"]
    return [("" if n else key, x) for key, texts in topics.items() for n, x in enumerate(texts)]


def as_text(lines: Iterable[Line]) -> str:
    """Return a heading, and the lines as a table."""
    return "\n".join(["What the run did:", *(f"{key:<11} {text}" for key, text in rows(lines))])
