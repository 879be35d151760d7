"""Build the HTML report page for one command, from all of the run folders of the command."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np

from hookreg._internal.jsonl import read_json
from hookreg.config.config_file import read_config
from hookreg.config.notices import changed_keys
from hookreg.core.records import POSITION_FIELDS
from hookreg.runs.folder import launches, summary
from hookreg.runs.folder.ranking import is_own, split_of
from hookreg.runs.report.curves import colours_of, draw
from hookreg.runs.report.parts import Command, Finding, Part
from hookreg.runs.report.records import JsonLines, Series, is_curve, joined, series_of
from hookreg.runs.report.rendering import render
from hookreg.runs.report.samples import logged_media, pictures_of

MAX_CURVES = 48
MAX_FURTHER_CURVES = 12
MAX_FURTHER_RUNS = 12
MAX_EVALUATIONS = 50
MAX_INCIDENTS = 100
MAX_LEADING = 5
MAX_PICTURED = 12
_FIRST = {
    "loss": "Loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
}


@dataclass(frozen=True)
class Curve:
    """Holds one plot of the report page, with its image as a data URL in `source`."""

    title: str
    phases: list[str]
    lowest: float
    highest: float
    source: str


@dataclass(frozen=True)
class Charts:
    """Holds the curves of one run folder, and the values that have too few points for a curve."""

    part: Part
    curves: list[Curve]
    colours: dict[str, str]
    actions: set[str]  # of the incidents that are marked
    undrawn: list[str]
    single: dict[str, dict[str, float]]  # by title and split


def report_page(folder: Path) -> str:
    command = Command.read(folder)
    first, findings = command.parts[0], command.findings
    further = [part for part in command.parts[1:] if part.rank == first.rank]
    drawn = [first, *further[:MAX_FURTHER_RUNS]]
    steps = {part: JsonLines(part.folder / "steps.jsonl") for part in drawn}
    metrics = {part: JsonLines(part.folder / "metrics.jsonl") for part in drawn}
    phases = {part: list(file) for part, file in metrics.items()}
    charts = [
        _charts(part, steps[part], phases[part], findings, limit)
        for part, limit in zip(drawn, chain([MAX_CURVES], repeat(MAX_FURTHER_CURVES)), strict=False)
    ]
    incident_files = [JsonLines(part.folder / "incidents.jsonl") for part in command.parts]
    for file in incident_files:
        list(file)  # counts the unreadable lines
    results = {split_of(line): line for line in filter(is_own, phases[first])}
    evaluations = [line for line in phases[first] if not is_own(line)][-MAX_EVALUATIONS:]
    leading, others = _listed(findings)
    with_dump = [x for x in (*others, *leading) if "path" in x.incident][-MAX_PICTURED:]
    contents = _verdict(command, leading) | {
        "shortened": partial(_shortened, folder.absolute()),
        "name": folder.resolve().name,
        "parts": command.parts,
        "summary": summary.rows(x for part in drawn for x in summary.read(part.folder)),
        "costs": summary.costly_lines(summary.read(first.folder)),
        "results": {split: _values(line) for split, line in results.items()},
        "evaluations": [(split_of(line), line, _values(line)) for line in evaluations],
        "kinds": Counter(str(finding.incident.get("kind")) for finding in findings),
        "incident_count": len(findings),
        "leading": leading,
        "others": others,
        "pictures": {x: pictures_of(x.part.folder, x.incident) for x in with_dump},
        "charts": charts,
        "uncharted": [part.subfolder for part in further[MAX_FURTHER_RUNS:]],
        "media": {
            title if part == first else f"{title}, of {part.label}": entries
            for part in drawn
            for title, entries in logged_media(part.folder).items()
        },
        "launches": launches.read(first.folder)[-10:],
        "plan": read_json(first.folder / "hooks.json"),
        "changes": changed_keys(config) if (config := read_config(first.folder)) else None,
        "unreadable": {
            file.path.relative_to(folder).as_posix(): file.unreadable
            for file in (*steps.values(), *metrics.values(), *incident_files)
            if file.unreadable
        },
    }
    return render("page.html.jinja", contents)


def _verdict(command: Command, leading: list[Finding]) -> dict[str, Any]:
    """Return the header's contents. Only a run that has trained with no incident is green."""
    outcome, count = command.outcome, len(command.findings)
    has_ended_well = outcome.status in ("finished", "stopped")
    tone, caveat = outcome.status, ""
    if count and (has_ended_well or outcome.status == "running"):
        only_warned = all(x.incident.get("action") == "warn" for x in command.findings)
        noun = "warning" if only_warned else "incident"
        tone, caveat = "warned", f", with {count:,} {noun}{'s' * (count > 1)}"
    elif has_ended_well and outcome.iteration == 0:
        tone = "idle"
    # A guard's reason is the incident, whose card comes right below the header.
    is_repeated = outcome.status == "aborted" and any(
        x.is_stop and str(outcome.reason).endswith(str(x.incident.get("message"))) for x in leading
    )
    return {
        "outcome": outcome,
        "tone": tone,
        "caveat": caveat,
        "reason": None if is_repeated else outcome.reason,
        "worst": command.worst,
    }


def _listed(findings: list[Finding]) -> tuple[list[Finding], list[Finding]]:
    """Return the few findings that open the page, and the findings that are folded below them.

    The latest stop comes first, and then the first finding of each other kind.
    """
    stops = [finding for finding in findings if finding.is_stop]
    latest = stops and [max(stops, key=lambda x: (x.incident["iteration"], x.is_explained))]
    by_kind: dict[str, Finding] = {}
    for finding in (*latest, *findings):
        by_kind.setdefault(str(finding.incident.get("kind")), finding)
    leading = list(by_kind.values())[:MAX_LEADING]
    others = [finding for finding in findings if finding not in leading]
    if len(findings) <= MAX_LEADING:
        return leading + others, []
    # The first show how trouble began, and the last how it ended.
    half = MAX_INCIDENTS // 2
    return leading, others if len(others) <= MAX_INCIDENTS else others[:half] + others[-half:]


def _charts(
    part: Part, steps: JsonLines, phases: list[dict[str, Any]], findings: list[Finding], limit: int
) -> Charts:
    series = _in_order(series_of(steps.chunks()), series_of([phases]))
    # Each rank counts the same optimizer's steps alike, so all ranks' incidents are marked.
    incidents = [x.incident for x in findings if x.part.number == part.number]
    logged = (iterations[-1] for _, by_phase in series for iterations, _ in by_phase.values())
    end = int(max([0, *logged, *(incident["iteration"] for incident in incidents)]))
    lines = [(title, by_split) for title, by_split in series if is_curve(by_split)]
    single = {
        title: {split: float(y) for split, (_, x) in by_split.items() for y in x[np.isfinite(x)]}
        for title, by_split in series
        if not is_curve(by_split)
    }
    colours = colours_of([split for _, by_split in lines for split in by_split])
    return Charts(
        part,
        [_curve(*each, colours, incidents, end) for each in lines[:limit]],
        colours,
        {str(incident.get("action")) for incident in incidents},
        [title for title, _ in lines[limit:]] + list(single)[limit:],
        dict(list(single.items())[:limit]),
    )


def _values(line: dict[str, Any]) -> dict[str, Any]:
    """Return a line of metrics.jsonl without the fields that say where it belongs."""
    hidden = {*POSITION_FIELDS, *(() if is_own(line) else ("test_only", "overrides"))}
    if line.get("split") == split_of(line):
        hidden.add("split")
    return {name: value for name, value in line.items() if name not in hidden}


def _in_order(
    steps: dict[str, dict[str, Series]], phases: dict[str, dict[str, Series]]
) -> list[tuple[str, dict[str, Series]]]:
    """Return titled curves in page order: loss, phase metrics, other loop values, hooks' values."""
    # The scale is logged where it changes, and at each phase's end.
    if scales := [part for x in (steps, phases) for part in x.pop("loss_scale", {}).values()]:
        steps["loss_scale"] = {"train": joined(scales)}
    by_step = [(_FIRST[name], steps[name]) for name in _FIRST if name in steps]
    by_phase = [(f"{name}, by phase", x) for name, x in phases.items()]
    others = [(name, x) for name, x in steps.items() if name not in _FIRST]
    return [
        (title, series)
        for title, series in [*by_step[:1], *by_phase[:12], *by_step[1:], *by_phase[12:], *others]
        if any(np.isfinite(values).any() for _, values in series.values())
    ]


def _curve(
    title: str, by_phase: dict[str, Series], colours: dict[str, str], incidents: list[Any], end: int
) -> Curve:
    values = np.concatenate([values for _, values in by_phase.values()])
    lowest, highest = float(np.nanmin(values)), float(np.nanmax(values))
    return Curve(title, list(by_phase), lowest, highest, draw(by_phase, colours, incidents, end))


def _shortened(folder: Path, text: object) -> str:
    """Make paths in the text start at the run folder's name, because reports get shared."""
    return str(text).replace(f"{folder}{os.sep}", f"{folder.name}{os.sep}")
