"""Hold what a run learnt from its training data, to rebuild the run without that data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hookreg.components.data.columns import Columns


@dataclass(frozen=True)
class Trained:
    sizes: Mapping[str, Any] = field(default_factory=dict)  # the network's sizes from the data
    classes: list[str] | None = None
    predicts: bool = False  # for `predict`, which needs no labels and no training data
    whites: dict[str, int] | None = None  # the pixel scale of training images of over 8 bits
    columns: Columns | None = None  # of a table
