import re
from pathlib import Path

import pytest
from killing import assert_resumes_exactly
from support import ROOT, lines, python


def test_the_custom_hook(command):
    imports = f"IMPORTS=['{ROOT / 'examples/weight_norm.py'}']"
    run = ["OPTIMIZER.max_iterations=11", "CHECKPOINT.DIR=run"]
    assert command("train", imports, "+HOOKS.weight_norm.every=5", *run).status == 0
    logged = [line["iteration"] for line in lines("run/steps.jsonl") if "weight_norm" in line]
    assert logged == [1, 6, 11]


def test_a_project_with_its_own_hydra_main(tmp_path):
    status, out, err = python(ROOT / "examples/project/train.py", "experiment=long")
    assert (status, err) == (0, "")
    assert "top1 has reached 0.99" in out and re.search(r"Accuracy: (99|100)\.", out)
    assert [path.name for path in tmp_path.iterdir()] == ["outputs"]


@pytest.mark.slow
def test_distillation_with_mixup_learns_and_resumes_exactly(command):
    Path("examples").symlink_to(ROOT / "examples")
    teacher = "MODEL=convnet", "OPTIMIZER.num_epochs=1", "CHECKPOINT.DIR=teacher"
    assert command("train", *teacher).status == 0
    assert command("export", "teacher", "--out", "teacher.pt").status == 0
    student = "--config-dir", "examples/distillation", "experiment=distillation"
    *_, trained, tested = assert_resumes_exactly(
        *student, "OPTIMIZER.num_epochs=3", kill_at=70, save_every=20
    )
    assert 0 < trained["loss.distillation"] < trained["loss"] and tested["top1"] > 0.9
