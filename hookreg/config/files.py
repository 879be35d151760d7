"""Read one config file, and refuse text that YAML or Hydra would silently misread."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from hookreg.core.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 10_000
STORED_FACTOR = 16  # a run's config.yaml joins several files
FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_PACKAGE_HEADER = re.compile(r"\s*#\s*@package\b")
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0[0-7_]+|[1-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?)")
_NO_BREAK_SPACE_AS_SYNTAX = re.compile(r"(-|(- )?[\w/ ]+:)?\xa0")
_BOOLEAN_WORDS = {"on", "off", "yes", "no", "true", "false"}


def read_stored_text(path: Path) -> str:
    """Read a YAML file that hookreg wrote, whose interpolations have added to its size."""
    text = _read_text(path, STORED_FACTOR * MAX_BYTES)
    _check_structure(path, text, STORED_FACTOR * MAX_VALUES, is_typed=False)
    return text


def _read_text(path: Path, max_bytes: int) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise ConfigError(f"{path} is over the limit of {max_bytes // 1024} KiB for a config.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None


def read_config_text(path: Path) -> str:
    """Read a YAML file that a user wrote."""
    text = _read_text(path, MAX_BYTES)
    if text.lstrip().startswith("```"):
        raise ConfigError(f"{path} is inside a Markdown code fence. Remove the lines with ```.")
    _check_header(path, text)
    try:
        _check_structure(path, text, MAX_VALUES, is_typed=True)
    except yaml.MarkedYAMLError as error:
        _blame_spaces(path, text, error)
        raise
    return text


def _check_header(path: Path, text: str) -> None:
    hidden = False
    for number, line in enumerate(text.splitlines(), 1):
        if hidden and _PACKAGE_HEADER.match(line):
            raise ConfigError(
                f"{path}, line {number}: Hydra ignores an @package header below a comment, a --- "
                "or other text. Move it to the first line."
            )
        hidden = hidden or not re.match(r"\s*(#\s*@|$)", line)


def _blame_spaces(path: Path, text: str, error: yaml.MarkedYAMLError) -> None:
    """Raise a ConfigError if a tab or a no-break space caused the YAML error.

    The line before the error is searched too, because YAML often fails one line late.
    """
    last = error.problem_mark.line + 1 if error.problem_mark else 0
    for number, line in list(enumerate(text.split("\n"), 1))[max(last - 2, 0) : last]:
        if re.match(r" *\t\s*[^\s#]", line):
            raise ConfigError(f"{path}, line {number}: YAML takes no tab to indent. Use spaces.")
        _check_spaces(f"{path}, line {number}", line.lstrip(" "))


def _check_spaces(where: str, text: str) -> None:
    if _NO_BREAK_SPACE_AS_SYNTAX.match(text):
        raise ConfigError(
            f"{where}: YAML reads a no-break space, as copied from a web page, as a letter. Type "
            "the line's spaces again."
        )


@dataclass
class _Collection:
    anchor: str | None
    is_mapping: bool
    values_before: int
    children: int = 0
    height: int = 1


def _check_structure(path: Path, text: str, max_values: int, *, is_typed: bool) -> None:
    """Enforce the limits on depth and size from the parser's events, before aliases expand."""
    stack: list[_Collection] = []
    anchors: dict[str | None, tuple[int, int]] = {}  # the number of values in each, and its height
    values = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader if is_typed else FAST_LOADER):
        assert event.start_mark is not None
        where = f"{path}, line {event.start_mark.line + 1}"
        height = 0
        if isinstance(event, yaml.CollectionEndEvent):
            done = stack.pop()
            height = done.height
            anchors[done.anchor] = values - done.values_before, height
        elif isinstance(event, yaml.NodeEvent):
            if not stack and not isinstance(event, yaml.MappingStartEvent):
                if getattr(event, "value", None) == "":  # a document with nothing in it
                    continue
                raise ConfigError(
                    f"{where}: a config is a mapping, with lines such as 'key: value'."
                )
            is_key = bool(stack) and stack[-1].is_mapping and stack[-1].children % 2 == 0
            if stack:
                stack[-1].children += 1
            values += not is_key
            if isinstance(event, yaml.CollectionStartEvent):
                is_mapping = isinstance(event, yaml.MappingStartEvent)
                stack.append(_Collection(event.anchor, is_mapping, values))
            elif isinstance(event, yaml.AliasEvent):
                if any(collection.anchor == event.anchor for collection in stack):
                    raise ConfigError(f"{where}: *{event.anchor} is nested inside itself.")
                size, height = anchors.get(event.anchor, (0, 0))
                values += size
            elif isinstance(event, yaml.ScalarEvent) and event.implicit[0] and is_typed:
                _check_plain_scalar(where, event.value, is_key=is_key)
            # OmegaConf parses an interpolation by recursion.
            value = event.value if isinstance(event, yaml.ScalarEvent) else ""
            if "${" in value:
                check_depth(where, nesting(value))
        if stack:
            stack[-1].height = max(stack[-1].height, height + 1)
        check_depth(where, len(stack) + height)
        if values > max_values:
            raise ConfigError(f"{where}: the file is over the limit of {max_values:,} values.")


def _check_plain_scalar(where: str, text: str, *, is_key: bool) -> None:
    if is_key or re.match(r"-|\w+:", text):
        _check_spaces(where, text)
    if is_key and text.lower() in _BOOLEAN_WORDS:
        raise ConfigError(f"{where}: YAML reads the key {text} as true or false. Quote it.")
    # 007 is 7 in either base.
    if _OCTAL_OR_BASE_60.fullmatch(text) and len(text.lstrip("-+0")) > 1:
        raise ConfigError(
            f"{where}: YAML reads {text} as {yaml.safe_load(text)}. Write the number plainly, or "
            "quote it if it is text."
        )


def check_depth(where: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(f"{where}: the nesting is over the limit of {MAX_DEPTH} levels.")


def nesting(text: str) -> int:
    """Return how deeply the brackets in `text` are nested."""
    depth = deepest = 0
    for character in text:
        depth += (character in "[{(") - (character in "]})")
        deepest = max(deepest, depth)
    return deepest
