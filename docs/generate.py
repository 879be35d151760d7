"""Writes the reference pages that follow from the code. Run it with `make docs`."""

import inspect
import re
import runpy
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

import yaml

from hookreg.config.schema import SECTIONS, key_names, schema
from hookreg.core.incident import KINDS, Topic
from hookreg.core.registry import REGISTERED

HEADER = "<!-- Written by docs/generate.py. Change the code, and run `make docs`. -->\n"
KEYS = """
# Config keys

Set a key on the command line, as in `OPTIMIZER.num_epochs=5`, or in a file.
[Configuration](configuration.md) explains groups and components. An optimizer's arguments, such as
`OPTIMIZER.lr`, come with its option. A hook with no keys here takes its options under
`HOOKS.<name>`; see [Built-in hooks](built-in-hooks.md).
"""
INCIDENTS = """
# Incident kinds

An incident is a fault that hookreg has found. It is printed, and added to `incidents.jsonl` in the
run folder. `hookreg explain KIND` prints a kind's row with an example. To silence a warning, list
`kind` or `kind:place` in `HOOKS.IGNORE_INCIDENTS`. A place is a module, a parameter, or a line such
as `train.py:12`. [Guards](guards.md), [Silent faults](silent-faults.md) and [Checking a
setup](check.md) say how each kind is detected.
"""
DETECTORS = """
# Detectors under each training loop

The tests plant each of these faults in a small classifier with DataLoaders, under hookreg's runner,
`attach`, `watch`, Lightning and Hugging Face's Trainer. Under each, it gives that kind of incident
and no other, and its healthy twin gives none. The last column has the loops that do not show what
the detector needs; there the run's summary lists it as unchecked.
"""


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (columns, *rows)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])


def meanings() -> dict[str, str]:
    """From the `Config:` part of the docstring of each section and each hook."""
    owners = {section: key_names(section) for section in SECTIONS}
    owners |= {hook: hook.config_keys for hook in REGISTERED.values()}
    found = {}
    for owner, keys in owners.items():
        entries = inspect.cleandoc(owner.__doc__ or "").partition("Config:\n")[2]
        for name, text in re.findall(r"^ {4}([\w.]+): (.*(?:\n {8}.*)*)", entries, re.MULTILINE):
            found[keys.get(name, name)] = " ".join(text.split()).removesuffix(".")
    return found


def section_of(key: str) -> str:
    return key.partition(".")[0] if "." in key else ""


def keys_page() -> str:
    keys, meaning, page = schema(), meanings(), HEADER + KEYS
    for section, names in groupby(sorted(keys, key=section_of), section_of):
        rows = [(f"`{name}`", default(keys[name].default), meaning[name]) for name in names]
        page += f"\n## {section or 'Top level'}\n\n{table(['Key', 'Default', 'Meaning'], rows)}\n"
    return page


def default(value: object) -> str:
    return f"`{yaml.safe_dump([value], default_flow_style=True, width=200).strip()[1:-1]}`"


def incidents_page() -> str:
    page = HEADER + INCIDENTS
    for topic in Topic:
        kinds = sorted(item for item in KINDS.items() if item[1].topic is topic)
        rows = [(f"`{name}`", kind.meaning, kind.why, kind.remedy) for name, kind in kinds]
        columns = "Kind", "What is detected", "Why it is bad", "What to do"
        page += f"\n## {topic.value}\n\n{table(columns, rows)}\n"
    return page


def detectors_page() -> str:
    cases = runpy.run_path(str(Path(__file__).parents[1] / "tests/detector_cases.py"))
    hosts = list(cases["HOSTS"])
    rows = [
        (f"`{case.hook}`", f"`{case.kind}`", case.fault, ", ".join(filter(case.missing, hosts)))
        for case in cases["CASES"].values()
    ]
    return f"{HEADER}{DETECTORS}\n{table(['Hook', 'Kind', 'Fault', 'Unchecked under'], rows)}\n"


PAGES = {"detectors.md": detectors_page, "keys.md": keys_page, "incidents.md": incidents_page}

if __name__ == "__main__":
    for name, write in PAGES.items():
        Path(__file__).with_name(name).write_text(write(), encoding="utf-8")
