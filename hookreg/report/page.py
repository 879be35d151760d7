"""Putting the page together."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import yaml

from hookreg.config.notices import changed_keys
from hookreg.core.errors import ConfigError
from hookreg.core.files import replacing
from hookreg.core.jsonl import read_json
from hookreg.core.state.progress import POSITION_FIELDS
from hookreg.report.curves import colours_of, draw
from hookreg.report.records import JsonLines, Series, joined, outcome_of, series_of, split_of
from hookreg.report.samples import pictures_of

MAX_CURVES = 48
MAX_INCIDENTS = 100
MAX_PICTURED = 12
_FIRST = {
    "loss": "Loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
}


@dataclass(frozen=True)
class Curve:
    title: str
    phases: list[str]
    lowest: float
    highest: float
    source: str


def write_report(folder: Path) -> Path:
    if not any((folder / name).is_file() for name in ("config.yaml", "log.txt", "metrics.jsonl")):
        inside = sorted(path.parent for path in folder.glob("*/log.txt"))
        hint = f" Did you mean {inside[0]}?" if inside else ""
        raise ConfigError(f"{folder} is not a run folder: it has no log.txt.{hint}")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hookreg.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    environment.filters["shortened"] = partial(_shortened, folder.absolute())
    page = environment.get_template("page.html.jinja").render(_contents(folder))
    path = folder / "report.html"
    try:
        with replacing(path) as file:
            file.write(page.encode(errors="backslashreplace"))
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from error
    return path


def _contents(folder: Path) -> dict[str, Any]:
    files = [JsonLines(folder / f"{name}.jsonl") for name in ("steps", "metrics", "incidents")]
    steps, phases, incidents = series_of(files[0].chunks()), list(files[1]), list(files[2])
    series = _in_order(steps, series_of([phases]))
    logged = (iterations[-1] for _, by_phase in series for iterations, _ in by_phase.values())
    last = int(max(logged, default=0))
    outcome = outcome_of(folder, incidents, last)
    end = max([last, *(incident["iteration"] for incident in incidents)])
    # The first show how trouble began, and the last how it ended.
    half = MAX_INCIDENTS // 2
    listed = incidents if len(incidents) <= MAX_INCIDENTS else incidents[:half] + incidents[-half:]
    pictured = [incident for incident in listed if "path" in incident][-MAX_PICTURED:]
    results = {split_of(line.get("phase"), line.get("split")): line for line in phases}
    colours = colours_of([*results, *(split for _, by_split in series for split in by_split)])
    return {
        "name": folder.resolve().name,
        "outcome": outcome,
        "results": {
            phase: {
                n: x
                for n, x in line.items()
                if n not in POSITION_FIELDS and (n, x) != ("split", phase)
            }
            for phase, line in results.items()
        },
        "kinds": Counter(str(incident.get("kind")) for incident in incidents),
        "incident_count": len(incidents),
        "incidents": [(x, pictures_of(folder, x) if x in pictured else []) for x in listed],
        "colours": colours,
        "curves": [_curve(*each, colours, incidents, end) for each in series[:MAX_CURVES]],
        "undrawn": [title for title, _ in series[MAX_CURVES:]],
        "plan": read_json(folder / "hooks.json"),
        "changes": _changes(folder / "config.yaml"),
        "unreadable": {file.path.name: file.unreadable for file in files if file.unreadable},
    }


def _in_order(
    steps: dict[str, dict[str, Series]], phases: dict[str, dict[str, Series]]
) -> list[tuple[str, dict[str, Series]]]:
    """The loss, the phases' results, the loop's other values, and then what hooks have logged."""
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


def _changes(path: Path) -> dict[str, tuple[Any, Any]] | None:
    """Read as plain YAML, so that nothing in it is imported or resolved."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return None
    return changed_keys(config) if isinstance(config, dict) else None


def _shortened(folder: Path, text: object) -> str:
    """With paths that start at the run folder, since a page gets passed around."""
    return str(text).replace(f"{folder}{os.sep}", f"{folder.name}{os.sep}")


def _number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    return f"{value:,}" if isinstance(value, int) else f"{value!s:.300}"
