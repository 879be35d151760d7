"""Config files that were pasted from elsewhere, or named on another system."""

import pytest
from support import write

import hookreg

CLEAN = "# @package _global_\nUSER:\n  first: 1\n  last: 2\n"


def user_section(text, name="mine.yaml"):
    write(f"conf/experiment/{name}", text)
    return hookreg.compose(["experiment=mine"], config_dir="conf").USER


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"```yaml\n{CLEAN}```", "Markdown code fence"),
        (CLEAN.replace("  first", "\tfirst"), "line 3: YAML takes no tab"),
        (CLEAN.replace("first: ", "first:\xa0"), "line 3: YAML reads a no-break space"),
        (CLEAN.replace("last: ", "last:\xa0"), "line 4: YAML reads a no-break space"),
        (CLEAN.replace("  ", " \xa0"), "line 3: YAML reads a no-break space"),
    ],
    ids=range(5),
)
def test_what_came_with_the_paste_is_named(text, cause):
    with pytest.raises(hookreg.ConfigError, match=f"mine.yaml.*{cause}"):
        user_section(text)


def test_a_no_break_space_in_a_value_is_text():
    assert user_section(CLEAN.replace("2", "2\xa0km")).last == "2\xa0km"


def test_an_ending_in_capitals_is_found():
    assert user_section(CLEAN, "mine.YAML") == {"first": 1, "last": 2}
