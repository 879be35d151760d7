"""A dataset of the rows of a CSV file."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from hookreg.components.data import csv_numbers
from hookreg.components.data.columns import Column, Columns, Kind
from hookreg.components.data.csv_file import OPTIONS, Sheet, clean, read_sheet
from hookreg.components.data.csv_numbers import Decimal, Numbers
from hookreg.core.errors import ConfigError, some
from hookreg.core.registry import register_dataset

MAX_CATEGORIES = 100  # of a column that `categories` does not name
_LABELS = {"1": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "false": 0.0, "no": 0.0}
Mask = NDArray[np.bool_]


class Table(TensorDataset):
    """A dataset of (inputs, target) pairs, one for each row of a CSV file.

    `keys` tells the rows apart: it has each row's line, and its cells in the ignored columns.
    """

    def __init__(
        self, inputs: Tensor, targets: Tensor, columns: Columns, keys: list[tuple[str, list[Any]]]
    ) -> None:
        super().__init__(inputs, targets)
        self.columns, self.keys = columns, keys
        self.classes = columns.targets[0].categories
        self.notices: list[str] = []

    def hold_out(self, fraction: float) -> tuple[Table, Table]:
        """Split the rows into a training part, and the `fraction` that is held out."""
        is_held = _held_out(len(self), fraction)
        return self._rows(~is_held), self._rows(is_held)

    def _rows(self, chosen: Mask) -> Table:
        inputs, targets = (tensor[torch.from_numpy(chosen)] for tensor in self.tensors)
        keys = [(name, list(compress(cells, chosen))) for name, cells in self.keys]
        return Table(inputs, targets, self.columns, keys)


def _held_out(count: int, fraction: float) -> Mask:
    """Return which rows are held out. Rows that are appended change none of the earlier ones.

    Multiples of the golden ratio spread them evenly over a sorted file, with no period.
    """
    return np.arange(1, count + 1) * (math.sqrt(5) - 1) / 2 % 1 < fraction


@register_dataset("csv")
@dataclass(frozen=True)
class CsvFile:
    """Names a CSV file, the columns to learn from and to predict, and how its text is written."""

    root: Path
    target: str | Sequence[str] | None = None
    kind: Kind = "classification"
    features: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    categories: Sequence[str] = ()
    decimal: Decimal | None = None
    encoding: str = "utf-8-sig"

    def choices(self) -> dict[str, Any]:
        """Return the options that decide the model's inputs and outputs."""
        lists = {key: self._names(key) for key in ("target", "features", "ignore", "categories")}
        return {"kind": self.kind, **lists}

    def read(
        self, columns: Columns | None, *, fraction: float = 0.0, has_targets: bool = True
    ) -> Table:
        """Read the file. Without `columns`, fit them to the rows that `fraction` leaves."""
        if columns is None:
            sheet = read_sheet(self.root, self.encoding, self._needed())
            features, numeric = self._choose(sheet)
        else:
            used = columns.features + columns.targets * has_targets
            sheet = read_sheet(self.root, self.encoding, [x.name for x in used])
            numeric = [x.name for x in used if x.categories is None]
        numbers = self._numbers(sheet, numeric)
        if columns is None:
            columns = self._fit(sheet, features, numbers, ~_held_out(len(sheet.lines), fraction))
            sheet.notices.extend(_described(sheet, columns, numbers))
        inputs = np.concatenate([_inputs(sheet, x, numbers) for x in columns.features], 1)
        targets = _targets(sheet, columns, numbers) if has_targets else torch.zeros(len(inputs))
        keys: list[tuple[str, list[Any]]] = [("line", sheet.lines)]
        keys += [(x, sheet.columns[x]) for x in self._names("ignore") if x in sheet.columns]
        table = Table(torch.from_numpy(inputs).float(), targets, columns, keys)
        table.notices = sheet.notices
        return table

    def _names(self, option: str) -> list[str]:
        names = getattr(self, option) or ()
        return list(dict.fromkeys(map(clean, [names] if isinstance(names, str) else names)))

    def _needed(self) -> list[str]:
        targets = self._names("target")
        if not targets:
            raise ConfigError(f"Name the column to predict: add {OPTIONS}.target=COLUMN.")
        if self.kind == "classification" and targets[1:]:
            raise ConfigError(
                f"{OPTIONS}.target: a classifier has one column of classes. For several targets, "
                "use experiment=multilabel or experiment=regression."
            )
        if both := set(targets) & set(self._names("features")):
            raise ConfigError(f"{OPTIONS}: {some(sorted(both))} is both a target and a feature.")
        return targets + self._names("features") + self._names("ignore") + self._names("categories")

    def _choose(self, sheet: Sheet) -> tuple[list[str], list[str]]:
        """Return the names of the features, and of the features and targets that are numbers."""
        targets, as_text = self._names("target"), self._names("categories")
        left_out = targets + self._names("ignore")
        features = [x for x in self._names("features") or sheet.columns if x not in left_out]
        if not features:
            raise ConfigError(f"{self.root} has no column left to learn from.")
        numeric = [
            x for x in features if x not in as_text and csv_numbers.is_numeric(sheet.columns[x])
        ]
        return features, numeric + targets * (self.kind != "classification")

    def _numbers(self, sheet: Sheet, names: Sequence[str]) -> dict[str, Numbers]:
        decimal = self.decimal or csv_numbers.find_decimal(sheet, names)
        numbers = {}
        for name in names:
            if name not in self._names("target"):
                advice = f"Correct or empty it, or add {name} to {OPTIONS}.categories or .ignore."
            elif self.kind == "regression":
                advice = "Correct it, or delete the row."
            else:
                numbers[name] = _labels(sheet, name, decimal)
                continue
            numbers[name] = csv_numbers.read_numbers(sheet, name, decimal, advice)
        return numbers

    def _fit(
        self, sheet: Sheet, features: Sequence[str], numbers: dict[str, Numbers], trains: Mask
    ) -> Columns:
        def fitted(name: str, *, is_target: bool = False) -> Column:
            if is_target and self.kind == "multilabel":
                return Column(name)
            if name in numbers:
                return Column.of_numbers(name, numbers[name][trains])
            cells = sheet.columns[name]
            # A class keeps its output even if all its rows are held out.
            column = Column.of_text(name, cells if is_target else list(compress(cells, trains)))
            count, limit = len(set(cells)), min(max(len(cells) // 2, 10), MAX_CATEGORIES)
            if count > limit and name not in self._names("categories"):
                advice = (
                    "To predict a number, use experiment=regression"
                    if is_target
                    else f"If it is an id, a date or free text, add it to {OPTIONS}.ignore=[...]"
                )
                problem = (
                    f"one of {count:,} different values in {len(cells):,} rows. {advice}. To keep "
                    f"them all as categories, add it to {OPTIONS}.categories=[...]."
                )
                raise sheet.error(name, next(filter(None, cells)), problem)
            return column

        targets = [fitted(name, is_target=True) for name in self._names("target")]
        return Columns(self.kind, list(map(fitted, features)), targets, self.choices())


def _labels(sheet: Sheet, name: str, decimal: Decimal) -> Numbers:
    cells = sheet.columns[name]
    labels = {
        x: _LABELS.get(x.lower(), csv_numbers.parse(x, decimal)) for x in dict.fromkeys(cells)
    }
    for cell in (cell for cell, label in labels.items() if label not in (0, 1)):
        raise sheet.error(name, cell, "and a label is 1 or 0, true or false, or yes or no.")
    return np.array([labels[cell] for cell in cells], dtype=np.float64)


def _inputs(sheet: Sheet, column: Column, numbers: dict[str, Numbers]) -> NDArray[Any]:
    """Return a feature's inputs for each row, and add a notice of cells that tell nothing."""
    name, cells = column.name, sheet.columns[column.name]
    if column.categories is None:
        if count := np.isnan(numbers[name]).sum():
            sheet.notices.append(f"{sheet.path}: {name} gets its mean in {count:,} empty cells.")
        return column.standardised(numbers[name]).astype(np.float32)
    indices = column.indices(cells)
    if new := dict.fromkeys(f"{cell!r:.40}" for cell in compress(cells, indices < 0)):
        sheet.notices.append(
            f"{sheet.path}: no training row has the {name} {some(new)}, which gets no category."
        )
    return np.asarray(indices[:, None] == np.arange(len(column.categories)))


def _targets(sheet: Sheet, columns: Columns, numbers: dict[str, Numbers]) -> Tensor:
    for name in (column.name for column in columns.targets):
        for cell in sheet.columns[name]:
            if not cell or (name in numbers and csv_numbers.is_empty(cell)):
                raise sheet.error(name, cell, "and every row needs a target. Delete such rows.")
    if columns.kind != "classification":
        parts = [column.standardised(numbers[column.name]) for column in columns.targets]
        return torch.from_numpy(np.concatenate(parts, 1)).float()
    [column] = columns.targets
    labels = column.indices(cells := sheet.columns[column.name])
    for cell in compress(cells, labels < 0):
        raise sheet.error(
            column.name, cell, f"and the classes are {some(column.categories or ())}."
        )
    return torch.from_numpy(labels)


def _described(sheet: Sheet, columns: Columns, numbers: dict[str, Numbers]) -> Iterator[str]:
    """Yield notices of how the features are read, and of any that seems to number the rows."""
    described = (
        f"{x.name} ({len(x.categories)} categories)" if x.categories else x.name
        for x in columns.features
    )
    yield f"{sheet.path}: the features are {some(described, 20)}."
    for name in (x.name for x in columns.features if x.categories is None):
        if len(numbers[name]) > 10 and (np.diff(np.sort(numbers[name])) == 1).all():
            yield f"{name} numbers the rows. If it is an id, add it to {OPTIONS}.ignore=[...]."
