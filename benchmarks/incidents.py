"""What an incident costs: the size of its folder, and the time to find its rows."""

import logging
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hookreg


def measure(inputs: torch.Tensor, targets: torch.Tensor) -> tuple[list[int], float, int]:
    """The rows that are blamed, the seconds that the run takes, and its incident's bytes."""
    with tempfile.TemporaryDirectory() as folder:
        task = hookreg.build_task(
            hookreg.compose([f"CHECKPOINT.DIR={folder}"]),
            model=nn.Linear(inputs.shape[1], 1),
            loss=F.mse_loss,
            train_data=DataLoader([(inputs, targets)], batch_size=None),
        )
        began = time.perf_counter()
        try:
            hookreg.run(task)
        except hookreg.TrainingAborted as stop:
            seconds, files = time.perf_counter() - began, Path(folder, stop.incident.path).iterdir()
            return stop.incident.rows, seconds, sum(file.stat().st_size for file in files)
    raise AssertionError("The fault was not noticed.")


def main() -> None:
    torch.set_num_threads(1)
    logging.disable()
    table = torch.randn(1_000_000, 10)
    table[3, 0] = torch.nan
    _, _, size = measure(table[:8, :9], table[:8, 9:])
    print(f"The incident of 8 rows of a million: {size / 1000:.0f} kB")
    for fault, value in (("NaN target", torch.nan), ("loss that overflows", 1e30)):
        targets = torch.zeros(200_000, 1)
        targets[123_456] = value
        rows, seconds, _ = measure(torch.randn(200_000, 9), targets)
        assert rows == [123_456]
        print(f"Finding one {fault} among 200,000 rows: {seconds:.2f} s")


if __name__ == "__main__":
    main()
