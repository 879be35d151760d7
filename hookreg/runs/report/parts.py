"""Read the run folders of one command, which has a folder for each optimizer, process and rank."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hookreg._internal.jsonl import read_lines
from hookreg.runs.folder.ranking import is_own
from hookreg.runs.report.outcomes import Outcome, outcome_of

_SIGNS_OF_A_RUN = ("config.yaml", "log.txt", "metrics.jsonl")
_FURTHER_RUN = re.compile(r"[2-9]|[1-9][0-9]+")
_OTHER_RANK = re.compile(r"rank([0-9]+)(?:-([0-9]+))?")
_TAIL_BYTES = 1 << 17


@dataclass(frozen=True)
class Part:
    """Names one run folder of a command. `subfolder` is empty for the command's own folder."""

    folder: Path
    subfolder: str = ""
    rank: int = 0
    number: int = 1  # among the runs of its rank

    @property
    def label(self) -> str:
        if not self.subfolder:
            return "optimizer 1, in the main folder"
        rank = [f"rank {self.rank}"] if self.subfolder.startswith("rank") else []
        optimizer = [f"optimizer {self.number}"] if self.number > 1 else []
        return ", ".join([*rank, *optimizer, f"in {self.subfolder}/"])


@dataclass(frozen=True, eq=False)
class Finding:
    """Holds a line of incidents.jsonl, and the part of the command that wrote the line."""

    part: Part
    incident: dict[str, Any]

    @property
    def rank(self) -> Any:
        return self.part.rank or self.incident.get("rank", 0)

    @property
    def is_stop(self) -> bool:
        return self.incident.get("action") == "stop"

    @property
    def is_explained(self) -> bool:
        details = self.incident.get("details")
        return not (isinstance(details, dict) and details.get("unexplained"))


@dataclass(frozen=True)
class Command:
    """Holds the parts of one command, the findings of all parts, and the worst part's outcome."""

    parts: list[Part]
    findings: list[Finding]
    outcome: Outcome
    worst: Part

    @classmethod
    def read(cls, folder: Path) -> Command:
        parts = parts_of(folder) or [Part(folder)]
        incidents = {part: read_lines(part.folder / "incidents.jsonl") for part in parts}
        findings = _without_echoes([Finding(x, line) for x in parts for line in incidents[x]])
        if len(parts) > 1:
            findings.sort(key=lambda finding: finding.incident["iteration"])
        outcomes = {x: outcome_of(x.folder, incidents[x], _last_iteration(x.folder)) for x in parts}
        # Of parts that ended alike, the part that met the fault has the best reason.
        causes = {x.part: x.is_explained for x in findings if x.is_stop}
        worst = max(parts, key=lambda x: (outcomes[x].severity, causes.get(x, False), x in causes))
        return cls(parts, findings, outcomes[worst], worst)


def is_run(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _SIGNS_OF_A_RUN)


def natural_order(path: Path) -> list[str]:
    """Return a key that sorts the name 2 before the name 10."""
    return [x.zfill(20) if x.isdigit() else x for x in re.split(r"(\d+)", path.name)]


def parts_of(folder: Path) -> list[Part]:
    """Return a command's runs by rank and number, or [] if the folder is not one command's."""
    if (folder / "sweep.jsonl").exists():
        return []
    has_own_run = is_run(folder)
    parts = [Part(folder)] if has_own_run else []
    for inside in folder.glob("*/"):
        if not os.access(inside, os.X_OK) or not is_run(inside):
            continue
        if match := _OTHER_RANK.fullmatch(inside.name):
            parts.append(Part(inside, inside.name, int(match[1]), int(match[2] or 1)))
        elif not has_own_run:
            return []
        elif _FURTHER_RUN.fullmatch(inside.name):
            parts.append(Part(inside, inside.name, number=int(inside.name)))
    return sorted(parts, key=lambda part: (part.rank, part.number))


def _without_echoes(findings: list[Finding]) -> list[Finding]:
    """Drop each unexplained incident at an iteration where another rank has an explained one."""
    explaining: dict[int, set[str]] = {}
    for finding in findings:
        if finding.is_explained:
            explaining.setdefault(finding.incident["iteration"], set()).add(str(finding.rank))
    return [
        x
        for x in findings
        if x.is_explained or explaining.get(x.incident["iteration"], set()) <= {str(x.rank)}
    ]


def _last_iteration(folder: Path) -> int:
    """Return the last iteration that the run has logged, reading only the end of each log."""
    last = 0
    for name in ("steps.jsonl", "metrics.jsonl"):
        with suppress(OSError), (folder / name).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            for line in file:
                with suppress(ValueError, KeyError, TypeError):  # cut short by the seek or a kill
                    if is_own(record := json.loads(line)):
                        last = max(last, int(record["iteration"]))
    return last
