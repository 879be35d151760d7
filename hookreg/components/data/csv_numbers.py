"""Read the numbers in a CSV file's cells, with a decimal point or a decimal comma."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hookreg.components.data.csv_file import OPTIONS, Sheet

Decimal = Literal["point", "comma"]
Numbers = NDArray[np.float64]

_EMPTY = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
_CURRENCY = re.compile(r" ?([$€£¥₹]) ?")
_MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}(?P<group>[{group} '\u2019])\d{{3}}"
        rf"((?P=group)\d{{3}})*)([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for decimal, (mark, group) in _MARKS.items()
}


def is_empty(cell: str) -> bool:
    return cell.lower() in _EMPTY


def is_numeric(cells: Sequence[str]) -> bool:
    """Return whether at least half of the cells that are not empty hold numbers."""
    counts = {cell: count for cell, count in Counter(cells).items() if not is_empty(cell)}
    numbers = [n for x, n in counts.items() if any(parse(x, mark) is not None for mark in _MARKS)]
    return bool(numbers) and 2 * sum(numbers) >= sum(counts.values())


def parse(cell: str, decimal: Decimal) -> float | None:
    """Return a cell's finite number, or None. It may have a currency sign or a percent sign."""
    text = _CURRENCY.sub("", cell, 1).replace("\u2212", "-").removesuffix("%").rstrip()
    if not (match := _PATTERNS[decimal].fullmatch(text)):
        return None
    text = text.replace(match["group"] or " ", "").replace(",", ".")
    number = float(text) / (100 if cell.endswith("%") else 1)
    return number if math.isfinite(number) else None


def find_decimal(sheet: Sheet, names: Iterable[str]) -> Decimal:
    """Return the decimal mark that most cells of these columns show. Refuse if none shows it."""
    votes, unclear = Counter[Decimal](), []
    for name in names:
        for cell in dict.fromkeys(x for x in sheet.columns[name] if "," in x or "." in x):
            point, comma = parse(cell, "point"), parse(cell, "comma")
            is_plain = sheet.delimiter == "," and "," not in cell
            if point is not None and (comma is None or is_plain):
                votes["point"] += 1
            elif point is not None:
                unclear.append((name, cell, f"which may be {point:g} or {comma:g}."))
            elif comma is not None:
                votes["comma"] += 1
    if unclear and not votes:
        name, cell, problem = unclear[0]
        advice = f"Give the decimal mark, as {OPTIONS}.decimal=point or comma."
        raise sheet.error(name, cell, f"{problem} {advice}")
    return "comma" if votes["comma"] > votes["point"] else "point"


def read_numbers(sheet: Sheet, name: str, decimal: Decimal, advice: str) -> Numbers:
    """Return a column's numbers, with NaN for an empty cell. Any other cell is an error."""
    numbers, currency = {}, None
    for cell in dict.fromkeys(sheet.columns[name]):
        numbers[cell] = math.nan if is_empty(cell) else parse(cell, decimal)
        if numbers[cell] is None:
            for other in (mark for mark in _MARKS if parse(cell, mark) is not None):
                advice = (
                    f"Use one mark in all the file, and set {OPTIONS}.decimal={other} for this."
                )
                raise sheet.error(name, cell, f"and the decimal mark is a {decimal}. {advice}")
            raise sheet.error(name, cell, f"which is not a number. {advice}")
        if (sign := _CURRENCY.search(cell)) and sign[1] != (currency := currency or sign[1]):
            raise sheet.error(name, cell, f"and earlier rows are in {currency}. Use one currency.")
    return np.array([numbers[cell] for cell in sheet.columns[name]], dtype=np.float64)
