import re
import shlex

import pytest
import yaml
from drill import FAULTS
from support import ROOT

import hookreg
from hookreg.config.schema import schema
from hookreg.config.search_path import CONF
from hookreg.core.hook import EVENTS, handles
from hookreg.core.registry import REGISTERED

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def table(page, heading):
    """The rows of the first table under a heading, by their first cell."""
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1]
    rows = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()[2:]
    cells = ([cell.strip() for cell in row.strip("|").split("|")] for row in rows)
    return {first.strip("`"): rest for first, *rest in cells}


def test_the_key_table_is_the_schema():
    documented = {
        key: {} if default == "by group" else yaml.safe_load(default.strip("`"))
        for key, (default, _) in table("configuration.md", "Keys").items()
    }
    assert documented == {name: key.default for name, key in schema().items()}


def test_the_group_table_is_the_conf_folder():
    shipped = {}
    for path in CONF.glob("*/**/*.yaml"):
        shipped.setdefault(path.parent.relative_to(CONF).as_posix(), set()).add(path.stem)
    rows = table("configuration.md", "Groups and overrides")
    assert {group: set(re.findall(r"`(\w+)`", row[0])) for group, row in rows.items()} == shipped


def test_every_event_hook_and_public_name_is_documented():
    assert {name.partition("(")[0] for name in table("hooks.md", "Events")} == set(EVENTS)
    assert {name: row[1] for name, row in table("built-in-hooks.md", "Reference").items()} == {
        name: ", ".join(event[3:] for event in EVENTS if handles(hook, event))
        for name, hook in REGISTERED.items()
    }
    text = "".join(page.read_text() for page in PAGES)
    documented = {name.partition("(")[0] for name in table("training.md", "Python API")}
    documented |= set(re.findall(r"\bhookreg\.(\w+)", text))
    documented |= set(re.findall(r"`([A-Z][a-z]\w*)\.[A-Z]+`", text))  # an enum, by its members
    assert set(hookreg.__all__) - documented == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readmes_python_runs():
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL):
        exec(code, namespace)
    assert namespace["run"].task.updates == 20 and "weight_norm" in REGISTERED
    assert namespace["metrics"]["iteration"] == 24


@pytest.mark.filterwarnings("ignore::UserWarning:torchmetrics")
def test_the_component_commands_run(command):
    text = (ROOT / "docs/configuration.md").read_text().replace("\\\n", "")
    examples = re.findall(r"^hookreg (train (?!.*my_module).*)", text, re.MULTILINE)
    assert len(examples) == 4
    for example in examples:
        assert command(*shlex.split(example), "OPTIMIZER.max_iterations=2").status == 0


def test_the_drill_names_tests_that_exist():
    for test in FAULTS.values():
        file, _, name = test.partition("[")[0].partition("::")
        assert f"def {name}(" in (ROOT / "tests" / file).read_text()
