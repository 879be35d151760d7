"""From a template and its contents to a file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2

from hookreg.core.errors import ConfigError
from hookreg.core.files import replacing
from hookreg.engine.checkpoints.store import refuse_overwriting
from hookreg.report.comparison import as_cell


def render(template: str, contents: dict[str, Any], path: Path) -> Path:
    refuse_overwriting(path)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hookreg.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = as_cell
    page = environment.get_template(template).render(contents)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(page.encode(errors="backslashreplace"))
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from error
    return path
