"""Training from outside the checkout, after each way of installing."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import ROOT, SHORT, lines


def call(*arguments, **options):
    done = subprocess.run(arguments, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", "git", "editable"])
def test_an_installed_hookreg_trains(tmp_path, monkeypatch, way):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source = tmp_path / "source"
    for name in ("hookreg", "hookreg_command", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)

    venv.create("env", symlinks=True)
    python = tmp_path / "env/bin/python"
    # It borrows this environment's packages, but not its link to the checkout.
    [packages] = Path("env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(
        "\n".join(x for x in sys.path if x.endswith("site-packages"))
    )
    pip = [python, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if way == "wheel":
        call(*pip, "wheel", *offline, source)
        requirement = list(tmp_path.glob("*.whl"))
    elif way == "git":
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Add the source"]):
            call(*git, *arguments)
        requirement = [f"git+{source.as_uri()}"]
    else:
        requirement = ["--editable", source]
    call(*pip, "install", "--ignore-installed", *offline, *requirement)
    if way != "editable":
        shutil.rmtree(source)
        for shipped in ("py.typed", "components/data/digits.LICENSE.md"):
            assert (packages / "hookreg" / shipped).is_file()

    where = "import importlib.util; print(importlib.util.find_spec('hookreg').origin)"
    assert call(python, "-c", where).startswith(str(tmp_path))
    call(tmp_path / "env/bin/hookreg", "train", "MODEL=convnet", *SHORT)
    assert lines("run/metrics.jsonl")[-1]["samples"] == 359
    assert call(tmp_path / "env/bin/hookreg", "--version") == "hookreg 0.2.0\n"
    if way != "editable":
        program, script = tmp_path / "env/bin/hookreg", f"{python} {ROOT}/examples/compare/train.py"
        call(program, "watch", "--", *script.split())
        assert list(Path(".hookreg").glob("*/summary.json"))
        assert "identical" in call(program, "diff", script).lower()


def test_the_help_imports_no_torch():
    code = "import sys, hookreg_command; hookreg_command.main(); assert 'torch' not in sys.modules"
    assert call(sys.executable, "-c", code, "--help").startswith("usage: hookreg")
