"""Read a CSV file, as a spreadsheet saves it, into named columns of text."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from hookreg.core.errors import ConfigError, did_you_mean, some

OPTIONS = "DATA.TRAIN.DATASET"
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # rows
_TOTAL = re.compile(r"(?i)(grand |sub)?totals?:?|sum:?|average:?")

Row = tuple[int, list[str]]  # the line on which it begins, and its cells


@dataclass(frozen=True)
class Sheet:
    """Holds a CSV file's cells by column name, and the line on which each row begins."""

    path: Path
    delimiter: str
    columns: dict[str, list[str]]
    lines: list[int]
    notices: list[str]

    def error(self, name: str, cell: str, problem: str) -> ConfigError:
        """Return an error about the first place at which the column `name` has this cell."""
        line = self.lines[self.columns[name].index(cell)]
        found = f"{cell!r:.80}" if cell else "empty"
        return ConfigError(f"{self.path}, line {line}: {name} is {found}, {problem}")


def clean(text: str) -> str:
    """Return text in Unicode NFC form, with single plain spaces and none at its ends."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def read_sheet(path: Path, encoding: str, needed: Collection[str]) -> Sheet:
    """Read a CSV file. The `needed` column names reveal its header row and its delimiter."""
    text = _read_text(path, encoding)
    delimiter, (first, header) = _find_header(path, text, needed)
    rows = [row for row in _rows(path, text, delimiter) if row[0] != first]
    notices = [f"{path}: the header is on line {first}. The lines above it are left out."]
    notices *= any(line < first for line, _ in rows)
    rows = [row for row in rows if row[0] > first]
    if not rows:
        raise ConfigError(f"{path} has a header and no rows.")
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ConfigError(f"{path}, line {first}: {some(repeated)} names several columns.")
    width = max(place for place, name in enumerate(header, 1) if name)
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise ConfigError(
                f"{path}, line {line}: {delimiter.join(cells)!r:.80} has {len(cells)} cells, and "
                f"the header names {width}. Put a cell that holds {delimiter!r} in double quotes, "
                "and delete any notes."
            )
    line, last = rows[-1]
    if _TOTAL.fullmatch(label := next(filter(None, last))) and not any(
        label in cells for _, cells in rows[:-1]
    ):
        raise ConfigError(f"{path}, line {line}: {label!r} begins a row of totals. Delete it.")
    columns = {}
    for place, name in enumerate(header[:width]):
        cells = [row[place] for _, row in rows]
        if name:
            columns[name] = cells
        elif any(cells):
            notices.append(f"{path}: column {place + 1} has no name, and is left out.")
    return Sheet(path, delimiter, columns, [line for line, _ in rows], notices)


def _read_text(path: Path, encoding: str) -> str:
    if not path.is_file():
        raise ConfigError(f"{path} is not a file. DATA.ROOT names a CSV file.")
    try:
        return path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise ConfigError(
            f"{path} cannot be read as text: {error}. Save it as CSV UTF-8, or name its encoding, "
            f"as in {OPTIONS}.encoding=cp1252 or utf-16."
        ) from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cells := list(map(clean, row))):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{path}, line {line}: {error}. Check its double quotes.") from None


def _find_header(path: Path, text: str, needed: Collection[str]) -> tuple[str, Row]:
    """Return the delimiter and the row that give the most `needed` names, then the most cells."""
    candidates: list[tuple[str, Row]] = []
    for delimiter in _DELIMITERS:
        with suppress(ConfigError):  # under another delimiter, quotes are out of place
            for row in islice(_rows(path, text, delimiter), _HEADER_WITHIN):
                candidates.append((delimiter, row))  # one by one, to keep those before an error
    if not candidates:
        list(_rows(path, text, ","))  # raises, if quotes are the cause
        raise ConfigError(f"{path} is empty.")

    spellings = {name.casefold(): name for name in needed}

    def fit(candidate: tuple[str, Row]) -> tuple[int, int]:
        cells = candidate[1][1]
        return len(spellings.keys() & set(map(str.casefold, cells))), sum(map(bool, cells))

    delimiter, (line, header) = max(candidates, key=fit)
    in_other_case = {key: name for key, name in spellings.items() if name not in header}
    header = [x if x in needed else in_other_case.get(x.casefold(), x) for x in header]
    if missing := [name for name in needed if name not in header]:
        raise ConfigError(
            f"{path} has no column {some(missing)}.{did_you_mean(missing[0], header)} Its header "
            f"seems to be line {line}: {some(filter(None, header), 30):.600}."
        )
    return delimiter, (line, header)
