"""The UCI handwritten digits. digits.LICENSE.md has the credit and the licence."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from hookreg.components.data.in_memory import Split, Transforms, labelled_images
from hookreg.core.registry import register_dataset


@register_dataset("digits")
def digits(split: Split, transform: Transforms | None = None) -> Dataset[Any]:
    path = Path(__file__).with_name("digits.csv.gz")
    table = torch.from_numpy(np.loadtxt(path, delimiter=",", dtype=np.int64))
    is_test = torch.arange(len(table)) % 5 == 4
    rows = table[is_test if split == "test" else ~is_test]
    return labelled_images(rows[:, :64].reshape(-1, 1, 8, 8) / 16, rows[:, 64], transform)
