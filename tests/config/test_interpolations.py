"""Interpolations that multiply are refused before they are resolved."""

import pytest
import yaml
from support import write

import hookreg
from hookreg import ConfigError


def levels(reference, count=9, join="".join, first="x"):
    """Each refers nine times to the one before."""
    rest = {f"a{n}": join([reference.replace("N", str(n - 1))] * 9) for n in range(1, count + 1)}
    return {"a0": first, **rest}


def write_user(values):
    text = yaml.safe_dump({"USER": values}, sort_keys=False)
    return write("conf/experiment/mine.yaml", f"# @package _global_\n{text}")


@pytest.mark.parametrize(
    ("values", "limit"),
    [
        (levels("${USER.aN}"), "10,000 look-ups"),
        (dict(reversed(levels("${.aN}").items())), "10,000 look-ups"),
        (levels("${..aN}", join=list), "10,000 look-ups"),
        (levels("${ USER[aN] }", join=lambda parts: dict(enumerate(parts))), "10,000 look-ups"),
        (levels("${oc.select:USER.aN,0}"), "10,000 look-ups"),
        (levels("${oc.select:absent,${USER.aN}}"), "10,000 look-ups"),
        (levels("${${USER.section}.aN}") | {"section": "USER"}, "10,000 look-ups"),
        ({"in": levels("${USER.alias.aN}"), "alias": "${USER.in}"}, "10,000 look-ups"),
        (levels("${USER.aN}", 3, first="x" * 5000), "1,000,000 added characters"),
        (levels("${USER.aN}", 500, join=min), "32 levels"),
        (dict(reversed(levels("${USER.aN}", 500, join=min).items())), "32 levels"),
        ({"a": "${" * 5000 + "x" + "}" * 5000}, "32 levels"),
    ],
    ids=range(12),
)
def test_a_file_past_a_limit_is_refused(values, limit):
    write_user(values)
    with pytest.raises(ConfigError, match=f"mine.yaml.*over the limit of {limit}"):
        hookreg.compose(["experiment=mine"], config_dir="conf")


def test_overrides_past_a_limit_are_refused(command):
    overrides = [f"+USER.{key}='{value}'" for key, value in levels("${USER.aN}").items()]
    status, _, err = command("train", *overrides, "~USER.a9")
    assert status == 2 and "over the limit of 10,000 look-ups" in err


@pytest.mark.parametrize("flags", [[], ["--cfg", "job", "--resolve"]])
def test_files_and_overrides_count_together(command, flags):
    values = list(levels("${USER.aN}").items())
    write_user(dict(values[::2]))
    overrides = [f"+USER.{key}='{value}'" for key, value in values[1::2]]
    status, _, err = command("train", "--config-dir=conf", "experiment=mine", *overrides, *flags)
    assert status == 2 and "over the limit of 10,000 look-ups" in err


def test_ordinary_interpolations_resolve(monkeypatch):
    monkeypatch.setenv("USER", "me")
    escaped = {f"e{key}": value for key, value in levels("\\${USER.eaN}").items()}
    inner = {"x": 1, "y": "${USER.alias.x}"}
    others = {"who": "${oc.env:USER}", "alias": "${.inner}", "inner": inner}
    write_user(levels("${USER.aN}", 2) | escaped | others)
    user = hookreg.compose(["experiment=mine"], config_dir="conf").USER
    assert (user.a2, user.who, user.alias.y) == ("x" * 81, "me", 1)
