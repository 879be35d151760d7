import sys
from pathlib import Path
from typing import Literal

import pytest
from support import SHORT, hook, lines, make_task, train, write

import hookreg
from hookreg import ConfigError

MARKER = """
    import hookreg

    @hookreg.register_hook("marker")
    class Marker(hookreg.Hook):
        def __init__(self, text: str = "fired", every: int = 1):
            self.text = text

        def on_end(self, task):
            (task.checkpoint_folder / f"{self.name}.txt").write_text(self.text)
"""


def configured(*overrides, **keywords):
    hooks = hookreg.default_hook_generator(hookreg.compose(overrides, **keywords))
    return {each.name: each for each in hooks}


@pytest.mark.parametrize("entry", ["./my_hooks.py", "my_hooks", "données/my hooks.py", "a/json.py"])
def test_a_hook_is_turned_on_from_the_command_line_alone(command, entry):
    write(entry if entry.endswith(".py") else f"{entry}.py", MARKER)
    assert command("train", f"IMPORTS=[{entry}]", "+HOOKS.marker=true", *SHORT).status == 0
    assert Path("run/marker.txt").read_text() == "fired"


def test_each_job_of_a_sweep_has_its_own_folder_and_hooks(command):
    write("my_hooks.py", MARKER)
    sweep = ["--multirun", "IMPORTS=[my_hooks.py]", "+HOOKS.marker.text=a,b"]
    assert command("train", *sweep, *SHORT).status == 0
    assert [Path(f"run/{job}/marker.txt").read_text() for job in (0, 1)] == ["a", "b"]
    assert lines("run/0/metrics.jsonl") == lines("run/1/metrics.jsonl")
    assert not Path("outputs").exists()

    assert command("train", *sweep, SHORT[0]).status == 0
    assert len(list(Path("outputs").glob("sweep_*/[01]/marker.txt"))) == 2


def test_a_misspelt_hook_gets_the_nearest_name_and_how_to_import(command):
    write("my_hooks.py", MARKER)
    status, _, err = command("train", "IMPORTS=[my_hooks.py]", "+HOOKS.Markr.every=2")
    assert status == 2
    assert "Did you mean HOOKS.marker?" in err and "IMPORTS=" in err


@pytest.mark.parametrize("entry", ["broken.py", "broken"])
def test_an_import_error_inside_the_file_is_shown_as_itself(command, entry):
    write("broken.py", "import not_installed_anywhere")
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        command("train", f"IMPORTS=[{entry}]")


def test_a_clash_names_both_modules():
    write("first.py", MARKER)
    write("second.py", MARKER)
    with pytest.raises(ConfigError, match=r"first\.Marker.*second\.Marker"):
        hookreg.compose(["IMPORTS=[first.py,second.py]"])


def test_a_notebook_cell_can_run_again():
    for version in (1, 2):

        @hookreg.register_hook("cell")
        class Cell(hookreg.Hook):
            edition = version

    assert configured("+HOOKS.cell=true")["cell"].edition == 2


def test_passed_hooks_run_beside_configured_ones_or_replace_them():
    ended = []
    train(hooks=[hook(name, on_end=lambda _, n=name: ended.append(n)) for name in ("metrics", "x")])
    assert ended == ["metrics", "x"]
    assert Path("run/checkpoints").exists() and not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"on_phase_ends": lambda self, task: None}, "Did you mean on_phase_end?"),
        ({"on_step": lambda self: None}, r"must take \(self, task\)"),
        ({"stage": "SAVE"}, "must be a hookreg.Stage"),
        ({"state_dict": lambda self: {}}, "no load_state_dict"),
    ],
)
def test_a_hook_that_would_not_be_called_as_meant_is_refused(members, message):
    faulty = type("Faulty", (hookreg.Hook,), members)
    with pytest.raises(ConfigError, match=message):
        hookreg.register_hook("faulty")(faulty)
    with pytest.raises(ConfigError, match=message):
        train(hooks=[faulty()])


def test_passed_hooks_must_be_instances_with_distinct_names():
    with pytest.raises(ConfigError, match="Two hooks are named probe"):
        train(hooks=[hook(), hook()])
    with pytest.raises(ConfigError, match="instances"):
        train(hooks=[hookreg.Hook])


def test_groups_of_hooks_compose_into_their_union():
    write("my_hooks.py", MARKER)
    write("conf/HOOKS/mine.yaml", "marker: {text: from_file}")
    hooks = configured(
        "IMPORTS=[my_hooks.py]",
        "HOOKS=[early_stopping,mine]",
        "HOOKS.early_stopping.patience=7",
        "+HOOKS.progress.enabled=false",
        "+HOOKS.second={hook:marker,text:other}",
        "+HOOKS.third={_target_:my_hooks.Marker,enabled:true}",
        config_dir="conf",
    )
    assert hooks.keys() - configured().keys() == {"early_stopping", "marker", "second", "third"}
    assert configured().keys() - hooks.keys() == {"progress"}
    assert hooks["early_stopping"].patience == 7
    assert [hooks[name].text for name in ("marker", "second", "third")] == [
        "from_file",
        "other",
        "fired",
    ]


def test_options_are_converted_or_refused_by_the_constructor_signature():
    @hookreg.register_hook("typed")
    class Typed(hookreg.Hook):
        def __init__(
            self,
            rate: float,
            pair: tuple[int, int] = (0, 0),
            side: Literal["left", "right"] = "left",
            flag=True,
            later: "NotImported" = None,  # noqa: F821
        ):
            self.got = rate, pair, side, flag, later

    options = "+HOOKS.typed={rate:'1e-4',pair:[1,2],flag:off,later:x}"
    assert configured(options)["typed"].got == (1e-4, (1, 2), "left", False, "x")
    assert "typed" not in configured("+HOOKS.typed=off")
    for bad, message in {
        "+HOOKS.typed=true": "HOOKS.typed.rate is required",
        "+HOOKS.typed.rate=fast": "HOOKS.typed.rate: 'fast'",
        "+HOOKS.typed.rate=true": "HOOKS.typed.rate: true",
        "+HOOKS.typed={rate:1,side:up}": "'left' or 'right'",
        "+HOOKS.typed={rate:1,RATTE:1}": "Did you mean HOOKS.typed.rate?",
        "+HOOKS.typed={enabled:false,ratte:1}": "Did you mean HOOKS.typed.rate?",
        "+HOOKS.typed={rate:1,enable:true}": "Did you mean HOOKS.typed.enabled?",
    }.items():
        with pytest.raises(ConfigError, match=message):
            configured(bad)


def test_installed_packages_register_through_entry_points(tmp_path):
    write("site/plugin.py", MARKER + "\n    class Bare(hookreg.Hook): pass\n")
    write("site/plugin-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: plugin\nVersion: 1\n")
    write(
        "site/plugin-1.dist-info/entry_points.txt",
        "[hookreg.hooks]\nmodule = plugin\nbare = plugin:Bare\nbroken = plugin:Missing\n",
    )
    sys.path.append(str(tmp_path / "site"))
    assert {"marker", "bare"} <= configured("+HOOKS.marker=true", "+HOOKS.bare=true").keys()
    assert any("broken" in notice for notice in make_task().notices)


def test_a_misspelt_method_or_key_ends_the_command(command):
    write(
        "mine.py", "import hookreg\nclass Mine(hookreg.Hook):\n  def on_phase_ends(self, task): ..."
    )
    method = command("train", "+HOOKS.mine._target_=mine.Mine")
    assert method.status == 2 and "Did you mean on_phase_end?" in method.err
    key = command("train", "+HOOKS.CHECK_NANS=false")
    assert key.status == 2 and "Did you mean HOOKS.CHECK_NAN?" in key.err
