"""The page that overlays several runs' curves."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hookreg._internal.jsonl import read_lines
from hookreg.runs.report.comparison import Comparison, Run
from hookreg.runs.report.curves import draw
from hookreg.runs.report.records import Series, is_curve, series_of
from hookreg.runs.report.rendering import render

MAX_CURVES = 9
_POINTS = 20_000  # of steps.jsonl, over all runs
_COLOURS = ("#2563a8", "#e07b1a", "#1a8a5a", "#c62828", "#8a4fbf", "#17a2b8", "#8c564b", "#c9a227")
_GREY = "#c4c9cf"
_BY_STEP = {"loss": "loss, by step", "lr": "learning rate", "grad_norm": "gradient norm"}


def comparison_page(comparison: Comparison) -> str:
    runs, by_title = comparison.runs, dict[str, dict[str, Series]]()
    for run in runs:
        for title, series in _series(run, min(max(_POINTS // len(runs), 100), 1000)):
            if np.isfinite(series[1]).any():
                by_title.setdefault(title, {})[run.name] = series
    by_title = {title: by_run for title, by_run in by_title.items() if is_curve(by_run)}
    first = comparison.criterion and f"{comparison.criterion.metric} on {comparison.split}"
    titles = sorted(by_title, key=lambda title: (title != first, title not in _BY_STEP.values()))
    settings = comparison.settings
    legend = {setting.name: colour for setting, colour in zip(settings, _COLOURS, strict=False)}
    colours = {setting.name: _GREY for setting in settings} | legend
    colours |= {run.name: colours[setting.name] for setting in settings for run in setting.runs}
    end = max((x[0][-1] for by_run in by_title.values() for x in by_run.values()), default=0)
    header, rows = comparison.table()
    contents = {
        "title": comparison.title,
        "caption": comparison.caption,
        "legend": legend | ({"the others": _GREY} if len(settings) > len(legend) else {}),
        "colours": colours,
        # The best is drawn last, and so on top.
        "curves": {
            title: draw(dict(reversed(by_title[title].items())), colours, [], int(end))
            for title in titles[:MAX_CURVES]
        },
        "header": header,
        "rows": rows,
        "failed": {setting.name for setting in settings if setting.has_failed},
    }
    return render("comparison.html.jinja", contents)


def _series(run: Run, points: int) -> Iterator[tuple[str, Series]]:
    trained = [line for line in run.lines if line.get("phase") == "train"]
    for lines in (run.deciding, trained):
        for name, by_split in series_of([lines]).items():
            yield from ((f"{name} on {split}", series) for split, series in by_split.items())
    steps = series_of([read_lines(run.folder / "steps.jsonl", points)])
    for name, title in _BY_STEP.items():
        if series := steps.get(name, {}).get("train"):
            yield title, series
