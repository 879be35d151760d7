"""predictions.csv: a row for each sample, with its class, or with the targets of a table."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from hookreg._internal.files import replacing
from hookreg.components.data.subsets import whole
from hookreg.components.data.table import Table
from hookreg.data.datasets import files_of
from hookreg.runs.commands.predictions_file import Predicted

_FORMULA = ("=", "+", "-", "@", "\t", "\r")  # how a cell begins that a spreadsheet would run


def has_rows(data: Any, classes: list[str] | None) -> bool:
    """Return whether the predictions for this data can be written as CSV."""
    return bool(classes) or isinstance(whole(data), Table)


def write_csv(
    path: Path, batches: Iterator[Predicted], data: Any, classes: list[str] | None
) -> int:
    """Write the predictions, and return the number of samples."""
    table, count = whole(data), 0
    keys = [name for name, _ in table.keys] if isinstance(table, Table) else ["file"]
    classes = table.classes if isinstance(table, Table) else classes
    names = ["class", "probability"] if classes else [x.name for x in table.columns.targets]
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(_as_text, [*keys, *names, "index"]))
        for batch in batches:
            rows = _classes(batch.outputs, classes) if classes else _targets(batch.outputs, table)
            for index, cells in zip(batch.indices.tolist(), rows, strict=True):
                writer.writerow([*map(_as_text, _keys(data, index)), *cells, index])
            count += len(batch.indices)
        text.detach()
    return count


def _keys(data: Any, index: int) -> list[str]:
    """Return the cells that say which sample this is: its file, or its place in a table."""
    if not isinstance(whole(data), Table):
        return files_of(data, index)[:1] or [""]
    if isinstance(data, Subset):
        return _keys(data.dataset, data.indices[index])
    return [str(cells[index]) for _, cells in data.keys]


def _classes(scores: Tensor, classes: list[str]) -> Iterator[list[str]]:
    best = _probabilities(scores.float()).max(1)
    for label, probability in zip(best.indices.tolist(), best.values.tolist(), strict=True):
        yield [_as_text(classes[label]), f"{probability:.6g}"]


def _targets(outputs: Tensor, table: Table) -> Iterator[list[str]]:
    if table.columns.kind == "multilabel":
        return ([f"{x:.6g}" for x in row] for row in outputs.float().sigmoid().tolist())
    return ([f"{x:.10g}" for x in row] for row in outputs.tolist())


def _probabilities(scores: Tensor) -> Tensor:
    """Apply a softmax to the scores, unless the model has already ended in one."""
    is_normalised = scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 0.01
    return scores if is_normalised else scores.softmax(1)


def _as_text(cell: str) -> str:
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA) else cell
