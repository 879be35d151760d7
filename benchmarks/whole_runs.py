"""An epoch against Lightning's, the time to start, and a report of a million steps.

The epoch needs Fashion-MNIST's folder as the argument.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from peers import lightning_loop
from timing import hookreg_loop
from torch import nn
from torch.utils.data import DataLoader

from hookreg.components.data.idx import fashion_mnist

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from pages import long_run

BARE_START = "import torch; torch.optim.SGD(torch.nn.Linear(1, 1).parameters())"


def seconds(action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def command(*arguments: object) -> float:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has bytecode
    line = [sys.executable, *map(str, arguments)]
    return seconds(lambda: subprocess.run(line, check=True, capture_output=True, env=environment))


def epoch(root: Path) -> None:
    """From the model and the tensors to the end, so hookreg's config and checkpoint count."""
    data = fashion_mnist("train", root)

    def mlp() -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def ours() -> None:
        hookreg_loop(mlp(), data, lambda: None, "DATA.TRAIN.BATCHSIZE_PER_REPLICA=64")

    def theirs() -> None:
        lightning_loop(mlp(), DataLoader(data, 64, shuffle=True), lambda: None, hooks=1)

    rounds = [(seconds(ours), seconds(theirs)) for _ in range(5)]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"An epoch: hookreg {own:.2f} s, Lightning {other:.2f} s, {other / own:.2f} times as fast"
    )


def start_up(folder: Path) -> None:
    one_step = "-m", "hookreg", "train", "OPTIMIZER.max_iterations=1"
    rounds = [
        (command("-c", BARE_START), command(*one_step, f"CHECKPOINT.DIR={folder / str(number)}"))
        for number in range(5)
    ]
    bare, own = map(min, zip(*rounds, strict=True))
    print(f"Start-up: torch and an optimizer {bare:.2f} s; a one-step run adds {own - bare:.2f} s")


def report(folder: Path) -> None:
    long_run(folder, 1_000_000)
    taken = min(command("-m", "hookreg", "report", folder) for _ in range(2))
    size = (folder / "report.html").stat().st_size / 1e6
    print(f"A report of a million steps: {taken:.1f} s, {size:.2f} MB")


def main() -> None:
    torch.set_num_threads(1)
    print()
    if sys.argv[1:]:
        epoch(Path(sys.argv[1]))
    else:
        print("An epoch: skipped. Give Fashion-MNIST's folder, as in make bench DATA=FOLDER.")
    with tempfile.TemporaryDirectory() as scratch:
        start_up(Path(scratch))
        report(Path(scratch, "long"))


if __name__ == "__main__":
    main()
