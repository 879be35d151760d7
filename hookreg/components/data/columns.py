"""How a table's columns become a model's inputs and targets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hookreg.components.data.csv_numbers import Numbers

Kind = Literal["classification", "regression", "multilabel"]


@dataclass(frozen=True)
class Column:
    """Holds a column's name, and either its categories or the scale of its numbers."""

    name: str
    categories: list[str] | None = None
    mean: float = 0.0
    std: float = 1.0
    marks_empty: bool = False  # a second input is 1 where the cell is empty

    @classmethod
    def of_numbers(cls, name: str, numbers: Numbers) -> Column:
        known = numbers[~np.isnan(numbers)]
        mean = float(known.mean()) if len(known) else 0.0
        std = float(known.std()) if len(known) and np.ptp(known) else 1.0
        return cls(name, None, mean, std, len(known) < len(numbers))

    @classmethod
    def of_text(cls, name: str, cells: Sequence[str]) -> Column:
        spellings = {cell.casefold(): cell for cell in sorted(set(cells), reverse=True)}
        return cls(name, [spellings[key] for key in sorted(spellings)])

    def standardised(self, numbers: Numbers) -> Numbers:
        """Return the column's inputs, a row for each number. An empty cell gets the mean."""
        scaled = np.nan_to_num((numbers - self.mean) / self.std)
        return np.stack([scaled, np.isnan(numbers)] if self.marks_empty else [scaled], 1)

    def indices(self, cells: Sequence[str]) -> NDArray[np.int64]:
        """Return each cell's place among the categories, whatever its case, or else -1."""
        places = {name.casefold(): place for place, name in enumerate(self.categories or ())}
        return np.array([places.get(cell.casefold(), -1) for cell in cells], dtype=np.int64)


@dataclass(frozen=True)
class Columns:
    """Holds the columns of a run's inputs and targets, in order. Checkpoints save it as a dict."""

    kind: Kind
    features: list[Column]
    targets: list[Column]
    chosen_by: dict[str, Any]  # the options that these columns follow from

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Columns:
        features, targets = ([Column(**x) for x in saved[key]] for key in ("features", "targets"))
        return cls(saved["kind"], features, targets, saved["chosen_by"])

    def in_units(self, values: Tensor) -> Tensor:
        """Convert a regression's standardised outputs or targets to the units of the file."""
        # float32 would round a target that varies little for its size. Apple's GPUs have no other.
        values = values.float() if values.is_mps else values.double()
        parts = zip(values.reshape(len(values), -1).unbind(1), self.targets, strict=True)
        return torch.stack([part * column.std + column.mean for part, column in parts], -1)
