import re
import runpy

import pytest
from drill import FAULTS
from manual import BLOCK, run_page
from support import ROOT, make_task

import hookreg
from hookreg.config.search_path import CONF
from hookreg.core.hook import EVENTS
from hookreg.core.incident import KINDS
from hookreg.core.registry import REGISTERED

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def table(page, heading):
    """The rows of the first table under a heading, by their first cell."""
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1]
    rows = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()[2:]
    cells = ([cell.strip() for cell in row.strip("|").split("|")] for row in rows)
    return {first.strip("`"): rest for first, *rest in cells}


def test_the_generated_pages_are_up_to_date():
    for name, write in runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == write(), "Run `make docs`."


def test_every_kind_of_incident_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "hookreg").rglob("*.py"))
    reported = set(re.findall(r'(?:(?:Incident|finding)\(\s*|KIND = )"(\w+)"', source))
    assert reported == KINDS.keys()


def test_a_misspelt_kind_gets_a_notice():
    task = make_task("HOOKS.IGNORE_INCIDENTS=[not_lerning,stall,mine]")
    assert [x.rpartition(". ")[2] for x in task.notices] == ["Did you mean not_learning?"]


def test_the_group_table_is_the_conf_folder():
    shipped = {}
    for path in CONF.glob("*/**/*.yaml"):
        shipped.setdefault(path.parent.relative_to(CONF).as_posix(), set()).add(path.stem)
    rows = table("configuration.md", "Groups and overrides")
    assert {group: set(re.findall(r"`(\w+)`", row[0])) for group, row in rows.items()} == shipped


def test_every_event_hook_and_public_name_is_documented():
    assert {name.partition("(")[0] for name in table("hooks.md", "Events")} == set(EVENTS)
    hooks = "".join((ROOT / "docs" / x).read_text() for x in ("built-in-hooks.md", "detectors.md"))
    first_cells = "".join(re.findall(r"^\|([^|]*)", hooks, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(REGISTERED)
    text = "".join(page.read_text() for page in PAGES)
    documented = {name.partition("(")[0] for name in table("training.md", "Python API")}
    documented |= set(re.findall(r"\bhookreg\.(\w+)", text))
    documented |= set(re.findall(r"`([A-Z][a-z]\w*)\.[A-Z]+`", text))  # an enum, by its members
    assert set(hookreg.__all__) - documented == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)", BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text() if anchor else "", re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
        assert not anchor or anchor in anchors, link


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if "```" in x.read_text()], ids=lambda x: x.name)
def test_every_block_runs(page):
    run_page(page)


def test_the_drill_names_tests_that_exist():
    for test in FAULTS.values():
        file, _, name = test.partition("[")[0].partition("::")
        assert f"def {name}(" in (ROOT / "tests" / file).read_text()
