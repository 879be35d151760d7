from pathlib import Path

import pytest
from support import write

import hookreg

EXPERIMENT = """\
# @package _global_
# Réglages d'été, 実験
defaults:
  - override /OPTIMIZER: adamw
OPTIMIZER:
  lr: 1e-4
USER:
  note: données
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_people_save_it_gives_the_same_config(encoding, newline):
    path = write("conf/experiment/mine.yaml", "")
    path.write_bytes(EXPERIMENT.replace("\n", newline).encode(encoding))
    expected = hookreg.compose(["OPTIMIZER=adamw", "OPTIMIZER.lr=1e-4", "+USER.note=données"])
    assert hookreg.compose(["experiment=mine"], config_dir="conf") == expected


def aliases(levels, width):
    rows = [f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * width)}]" for n in range(1, levels)]
    return "\n".join(["USER:", "  a0: &a0 [x]", *rows])


HEADER = "# @package _global_\n"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("experiment/mine.yaml", "LOG_FREQUENCY: 5", "first line must be '# @package _global_'"),
        ("experiment/mine.yaml", f"# Mine\n{HEADER}LOG_FREQUENCY: 5", "line 2: Hydra ignores"),
        ("experiment/mine.yaml", f"---\n{HEADER}LOG_FREQUENCY: 5", "line 2: Hydra ignores"),
        ("experiment/mine.yml", f"{HEADER}LOG_FREQUENCY: 5", "end in .yaml"),
        ("OPTIMIZER/adamw.yaml", "name: adamw\nlr: 0.5", "shadowed by the built-in"),
        ("OPTIMIZER/adamw.yml", "name: adamw\nlr: 0.5", "end in .yaml"),
        ("experiment/mine.yaml", f"{HEADER}a: [1\nb: 2", "line 3"),
        ("experiment/mine.yaml", f"{HEADER}USER:\n\ta: 1", "line 3"),
        ("experiment/mine.yaml", f"{HEADER}TASK: a\nTASK: b", "duplicate key TASK"),
        ("experiment/mine.yaml", f"{HEADER}- 1", "a config is a mapping"),
        ("experiment/mine.yaml", f"{HEADER}SEED_VALUE: 010", "reads 010 as 8"),
        ("experiment/mine.yaml", f"{HEADER}LOG_FREQUENCY: 1:30", "reads 1:30 as 90"),
        ("experiment/mine.yaml", f"{HEADER}USER: {{on: 1}}", "reads the key on"),
        ("experiment/mine.yaml", HEADER + "#" * 300_000, "limit of 256 KiB"),
        ("experiment/mine.yaml", f"{HEADER}USER: {'[' * 50_000}", "limit of 32 levels"),
        ("experiment/mine.yaml", HEADER + aliases(100, 1), "limit of 32 levels"),
        ("experiment/mine.yaml", HEADER + aliases(12, 9), "limit of 10,000 values"),
        ("experiment/mine.yaml", f"{HEADER}USER: &a [*a]", "inside itself"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(command, name, text, cause):
    path = write(f"conf/{name}", text)
    status, _, err = command("train", "--config-dir", "conf", f"{path.parent.name}={path.stem}")
    assert str(path) in err and cause in err
    assert status == 2


def test_a_file_that_is_not_utf8_is_named(command):
    write("conf/experiment/mine.yaml", "").write_text(EXPERIMENT, encoding="utf-16")
    status, _, err = command("train", "--config-dir", "conf", "experiment=mine")
    assert status == 2 and "mine.yaml is not UTF-8" in err


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("experiment", f"{HEADER}LOG_FREQUENZY: 5", "Did you mean LOG_FREQUENCY?"),
        ("experiment", f"{HEADER}HOOKS: {{CHECK_NANS: false}}", "Did you mean HOOKS.CHECK_NAN?"),
        ("experiment", f"{HEADER}OPTIMIZER.lr: 5", "nest the parts"),
        ("experiment", f"{HEADER}OPTIMIZER: {{lr: 2**16}}", "OPTIMIZER.lr: '2**16'"),
        ("experiment", f"{HEADER}CHECKPOINT: {{BEST_METRIC: None}}", "BEST_METRIC: None is just"),
        ("experiment", HEADER + r'DATA: {ROOT: "C:\temp\new"}', "use single quotes"),
        ("experiment", f"{HEADER}my_setting: 1", "go under USER"),
        ("OPTIMIZER", "OPTIMIZER: {name: sgd}", "start the file with '# @package _global_'"),
    ],
)
def test_a_bad_key_or_value_in_a_file_is_refused(command, name, text, expected):
    write(f"conf/{name}/mine.yaml", text)
    status, _, err = command("train", "--config-dir", "conf", f"{name}=mine")
    assert expected in err
    assert status == 2 and not Path("outputs").exists()


def test_a_primary_config_of_the_users_includes_hookregs():
    write("conf/mine.yaml", "defaults: [hookreg, _self_]\nLOG_FREQUENCY: 7")
    cfg = hookreg.compose(["OPTIMIZER=adamw"], config_dir="conf", config_name="mine")
    assert (cfg.LOG_FREQUENCY, cfg.OPTIMIZER.name) == (7, "adamw")


@pytest.mark.parametrize("text", ["", "# Nothing yet\n", f"{HEADER}USER:\n  # note: none yet\n"])
def test_an_experiment_with_nothing_in_it_changes_nothing(text):
    write("conf/experiment/mine.yaml", text)
    cfg = hookreg.compose(["experiment=mine"], config_dir="conf")
    assert cfg.OPTIMIZER == hookreg.compose().OPTIMIZER


def test_a_schedule_in_an_optimizers_file_holds_until_another_is_chosen():
    write("conf/OPTIMIZER/mine.yaml", "{name: sgd, lr: 0.1, lr_schedule: {name: cosine}}")
    for chosen, name in (([], "cosine"), (["OPTIMIZER/lr_schedule=linear"], "linear")):
        cfg = hookreg.compose(["OPTIMIZER=mine", *chosen], config_dir="conf")
        assert cfg.OPTIMIZER.lr_schedule.name == name
