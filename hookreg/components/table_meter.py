"""A wrapper that gives a meter a table's targets as the file has them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from hookreg.components.data.columns import Columns


class TableMeter(nn.Module):
    """Gives a meter a regression in the target's units, or labels as probabilities and integers."""

    def __init__(self, meter: Any, columns: Columns) -> None:
        super().__init__()
        self.meter = meter
        self.higher_is_better = getattr(meter, "higher_is_better", None)
        self._convert = partial(_converted, columns)  # a callable is not saved as a meter's state

    def update(self, output: Tensor, target: Tensor) -> None:
        self.meter.update(*self._convert(output, target))

    def compute(self) -> Any:
        return self.meter.compute()

    def reset(self) -> None:
        self.meter.reset()

    def merge_state(self, others: Sequence[TableMeter]) -> None:
        self.meter.merge_state([other.meter for other in others])


def _converted(columns: Columns, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if columns.kind == "regression":
        return columns.in_units(output).squeeze(1), columns.in_units(target).squeeze(1)
    # torchmetrics would take a batch of logits that happen to lie in [0, 1] for probabilities.
    return output.sigmoid(), target.long()
