"""Importing hookreg changes only the Hydra configs that include hookreg's."""

import json
import sys
from pathlib import Path

import hydra
import pytest
from hydra.core.config_store import ConfigStore
from support import SHORT, python, write

from hookreg import ConfigError
from hookreg.config.versions import VERSION_BASE


def compose(name, *overrides):
    with hydra.initialize_config_dir(str(Path("conf").absolute()), **VERSION_BASE):
        return hydra.compose(name, list(overrides))


def write_unrelated():
    write("conf/app.yaml", "# Not hookreg\ndefaults: [_self_, experiment: a]\nMODEL: a")
    write("conf/experiment/a.yaml", "rate: 010")
    write("conf/experiment/broken.yaml", "a: [1")
    write("conf/broken.yaml", "a: [1")


BEFORE_AND_AFTER = """
    import contextlib, io, json, sys
    import hydra

    @hydra.main("conf", "app", version_base="1.3")
    def main(cfg):
        print(cfg)

    def output(arguments):
        sys.argv[1:] = arguments.split()
        text = io.StringIO()
        with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
            with contextlib.suppress(SystemExit):
                main()
        return text.getvalue()

    cases, outputs = sys.argv[1:], []
    for _ in range(2):
        outputs.append({case: output(case) for case in cases})
        import hookreg
    print(json.dumps(outputs))
"""


def test_an_unrelated_app_prints_the_same_with_and_without_the_import():
    write_unrelated()
    write("app.py", BEFORE_AND_AFTER)
    cases = ["", "MODEL=mlp", "--help", "--info searchpath", "--cfg hydra", "+OPTIMIZER=sgd"]
    cases += ["experiment=moco", "experiment=broken", "-cn broken", "-cn absent", "a=[", "-cp none"]
    outcome = python("app.py", *cases, env={"HYDRA_FULL_ERROR": ""})
    before, after = json.loads(outcome.out.splitlines()[-1])
    assert after == before
    assert after[""] == "{'MODEL': 'a', 'experiment': {'rate': 8}}\n"


def test_each_config_in_a_folder_is_treated_as_its_own_defaults_say():
    write_unrelated()
    write("conf/train.yaml", "defaults: [hookreg, _self_]")
    with hydra.initialize_config_dir(str(Path("conf").absolute()), **VERSION_BASE):
        for _ in range(2):
            assert hydra.compose("train", ["OPTIMIZER=adamw"]).OPTIMIZER.name == "adamw"
            with pytest.raises(ConfigError, match="reads 010 as 8"):
                hydra.compose("train", ["experiment=a"])
            assert hydra.compose("app", ["MODEL=mlp"]).MODEL == "mlp"


@pytest.mark.parametrize(
    ("primary", "overrides"),
    [
        ("defaults: [base, _self_]", []),
        ("defaults: [/hookreg.yaml, _self_]", []),
        ("\ufeffdefaults:\r\n  - hookreg # the loop\r\n  - _self_", []),
        ("defaults: [loop: ours]", []),
        ("defaults: [optional loop: [ours]]", []),
        ("defaults: [loop: other]", ["loop=ours"]),
        ("{}", ["+loop=ours"]),
        ("defaults: [far, _self_]\nhydra: {searchpath: ['file://shared']}", []),
    ],
)
def test_hookregs_config_is_found_however_it_is_included(primary, overrides):
    write("conf/app.yaml", primary)
    write("conf/base.yaml", "defaults: [hookreg]")
    write("shared/far.yaml", "defaults: [hookreg]")
    write("conf/loop/ours.yaml", "# @package _global_\ndefaults: [/hookreg]")
    assert compose("app", *overrides).OPTIMIZER.name == "sgd"


def test_hookregs_config_may_be_the_primary_or_in_a_structured_one(monkeypatch):
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    ConfigStore.instance().store("structured", {"defaults": ["hookreg", "_self_"]})
    Path("conf").mkdir()
    assert compose("structured").OPTIMIZER.name == "sgd"
    assert compose("hookreg", "AMP=bf16").AMP.dtype == "bf16"


def test_an_app_that_includes_hookreg_has_its_primary_checked_and_lists_the_groups(
    monkeypatch, capsys
):
    write("conf/app.yaml", "defaults: [hookreg, _self_]\nSEED_VALUE: 010")
    with pytest.raises(ConfigError, match="reads 010 as 8"):
        compose("app")
    write("conf/app.yaml", "defaults: [hookreg, _self_]")
    monkeypatch.setattr(sys, "argv", ["app.py", "--help"])
    with pytest.raises(SystemExit):
        hydra.main(str(Path("conf").absolute()), "app", **VERSION_BASE)(lambda cfg: None)()
    assert "AMP: bf16, fp16, fp32" in capsys.readouterr().out


def test_a_model_may_compose_its_own_config_during_hookreg_train(command):
    write_unrelated()
    write(
        "nets.py",
        """
        import os, hydra, torch
        from hydra.core.global_hydra import GlobalHydra
        from hookreg.config.versions import VERSION_BASE

        def net():
            GlobalHydra.instance().clear()
            with hydra.initialize_config_dir(os.path.abspath("conf"), **VERSION_BASE):
                assert hydra.compose("app").experiment.rate == 8
            return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        """,
    )
    assert command("train", "MODEL=custom", "+MODEL.NET._target_=nets.net", *SHORT).status == 0
