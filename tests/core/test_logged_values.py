import enum
from pathlib import Path

import numpy as np
from support import checkpoints, hook, load, train


def test_logging_over_a_result_gets_one_notice_for_each_name():
    task = train(hooks=[hook(on_phase_end=lambda task: task.log(loss=7.0, samples=1, own=2))])
    log = Path("run/log.txt").read_text()
    assert [log.count(f"task.log({name}=") for name in ("loss", "samples", "own")] == [1, 1, 0]
    assert task.metrics["loss"] == 7


def test_subclasses_of_numbers_and_text_are_logged_as_plain_values():
    given = {
        "level": enum.IntEnum("Level", "low high").high,
        "mode": enum.Enum("Mode", {"warm": "warm"}, type=str).warm,
        "rate": type("Rate", (float,), {})(0.5),
        "wide": np.longdouble(0.25),
        "text": np.str_("a"),
        "flag": np.True_,
    }
    train(hooks=[hook(on_phase_end=lambda task: task.log(**given))])
    saved = [load(checkpoints()[-1])["metrics"][name] for name in given]
    assert list(map(repr, saved)) == ["2", "'warm'", "0.5", "0.25", "'a'", "True"]
