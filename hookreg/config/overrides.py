"""Parse and check command-line overrides, and quote values that Hydra's grammar refuses."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from hookreg.config.files import check_depth, nesting
from hookreg.config.interpolations import check_interpolations, put
from hookreg.core.errors import ConfigError


def accept(override: str) -> str:
    """Return the override with its value quoted if Hydra needs that, as for many paths."""
    check_depth(f"{override:.60}...", nesting(override))
    key, equals, value = override.partition("=")
    if parse(override) is not None:
        return override
    if not equals or parse(f"{key}=0") is None:
        raise ConfigError(f"{override!r} is not an override. The form is SECTION.key=value.")
    # Quoting is safe only where nothing in the value can have been meant as syntax.
    if not re.search(r"""[][{},'"]|^\w+\(""", value):
        return f"{key}={_quoted(value)}"
    if re.fullmatch(r"""\[[^][{}'"]*\]""", value):
        items = (item.strip() for item in value[1:-1].split(","))
        return f"{key}=[{','.join(x if parse(f'x=[{x}]') else _quoted(x) for x in items)}]"
    raise ConfigError(
        f"Hydra cannot read the value in {override}\nCheck its brackets and quotes. If it is "
        f'text, quote it: "{key}={_quoted(value)}"'
    )


def check_together(overrides: Sequence[str]) -> None:
    """Check the interpolation limits across overrides, which Hydra resolves as it merges them."""
    tree: dict[str, Any] = {}
    for override in filter(None, (parse(text) for text in overrides if "${" in text)):
        if not override.is_sweep_override():
            tree = put(tree, override.key_or_group, override.value())
    check_interpolations(tree)


def parse(override: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        return None


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
