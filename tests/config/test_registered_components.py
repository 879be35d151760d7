"""Models, datasets, losses, optimizers and meters by name."""

import sys
from pathlib import Path

import pytest
import torch
from support import SHORT, lines, make_task, write

import hookreg
from hookreg import ConfigError

MINE = """
    import torch, hookreg

    @hookreg.register_model("my_net")
    def my_net(input_shape, num_classes, width: int = 8):
        return torch.nn.Sequential(
            torch.nn.Linear(input_shape[0], width), torch.nn.Linear(width, num_classes)
        )

    @hookreg.register_dataset("my_data")
    def my_data(split):
        size = {"train": 40, "val": 6, "test": 5}[split]
        return torch.utils.data.TensorDataset(torch.randn(size, 7), torch.arange(size) % 2)

    @hookreg.register_loss("my_loss")
    def my_loss(output, target, offset: float = 0.0):
        return torch.nn.functional.cross_entropy(output, target) + offset

    @hookreg.register_optimizer("my_optimizer")
    class MyOptimizer(torch.optim.SGD):
        def __init__(self, params, rate: float):
            super().__init__(params, rate)

    @hookreg.register_meter("my_meter")
    class Count:
        def reset(self): self.count = 0
        def update(self, output, target): self.count += len(target)
        def compute(self): return self.count
"""


def test_a_run_is_made_of_registered_parts_from_the_command_line(command):
    write("mine.py", MINE)
    outcome = command(
        *("train", "IMPORTS=[mine.py]", *SHORT, "MODEL=custom", "+MODEL.NET.name=my_net"),
        *("DATA=custom", *(f"+DATA.{x}.DATASET.name=my_data" for x in ("TRAIN", "VAL", "TEST"))),
        *("LOSS.name=my_loss", "+LOSS.offset=100", "+METERS.seen.name=my_meter"),
        *("OPTIMIZER=custom", "+OPTIMIZER.name=my_optimizer", "+OPTIMIZER.rate=0.1"),
    )
    assert (outcome.status, outcome.err) == (0, "")
    metrics = lines("run/metrics.jsonl")
    assert [line["seen"] for line in metrics] == [40, 6, 32, 6, 5] and metrics[0]["loss"] > 100


def test_help_lists_what_is_registered(command):
    write("mine.py", MINE)
    shown = command("train", "IMPORTS=[mine.py]", "--help").out
    assert "models: convnet, gan, gpt, mlp, my_net, pooled_convnet" in shown
    assert (
        "tasks: causal_lm, detection, gan, own_loss" in shown and "check_nan, checkpoint" in shown
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+MODEL.NET.name=my_nett", "Did you mean my_net"),
        ("+MODEL.NET={name:my_net,widht:3}", "Did you mean MODEL.NET.width"),
        ("+MODEL.NET={name:my_net,width:wide}", "MODEL.NET.width: 'wide' is not valid"),
    ],
)
def test_a_registered_part_is_checked(override, message):
    write("mine.py", MINE)
    with pytest.raises(ConfigError, match=message):
        hookreg.compose(["IMPORTS=[mine.py]", "MODEL=custom", override])


def test_a_newer_built_in_gives_up_its_name_and_a_basic_one_does_not():
    hookreg.register_model("gpt")(lambda: torch.nn.Linear(4, 3))
    assert (
        type(make_task("MODEL=custom", "+MODEL.NET.name=gpt", model=None).model) is torch.nn.Linear
    )
    with pytest.raises(ConfigError, match="Two models are registered as mlp"):
        hookreg.register_model("mlp")(torch.nn.Linear)
    with pytest.raises(ConfigError, match=r"register_loss takes a name"):
        hookreg.register_loss(torch.nn.MSELoss)


def test_an_entry_point_registers_a_component():
    write(
        "site/plugged.py",
        "import torch\ndef net(num_classes): return torch.nn.Linear(4, num_classes)",
    )
    write("site/plugged-1.dist-info/METADATA", "Name: plugged\nVersion: 1")
    write("site/plugged-1.dist-info/entry_points.txt", "[hookreg.models]\nplugged = plugged:net")
    sys.path.append(str(Path("site").absolute()))
    assert make_task("MODEL=custom", "+MODEL.NET.name=plugged", model=None).model.out_features == 3
