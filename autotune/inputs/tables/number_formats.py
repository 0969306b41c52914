"""Rewrite a table's numbers with a decimal point and no thousands separators.

1,234 and 1.234 each have two readings, one for each decimal mark. The table's other cells decide
between them: 0,5 has only one reading, and so has 4.096 in a column of whole numbers.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from autotune.inputs.tables.columns import FLOAT_COLUMNS, NUMERIC_COLUMNS
from autotune.inputs.tables.csv_file import CsvTable
from autotune.schema.errors import BadInput

# Spaces and apostrophes separate thousands, whichever the decimal mark is.
SPACERS = " \u00a0\u202f\u2009'\u2019"
ANY_MARK = re.compile(f"[.,{SPACERS}]")


def _number_pattern(decimal_mark: str, separator: str) -> re.Pattern[str]:
    ungrouped = r"-?\d+"
    in_thousands = rf"[1-9]\d{{0,2}}(?:[{separator}{SPACERS}]\d{{3}})+"
    # In India, the groups before the last have two digits: 12,34,567.
    in_lakhs = rf"[1-9]\d?(?:[{separator}]\d\d)+[{separator}]\d{{3}}"
    return re.compile(
        rf"(?P<whole>{ungrouped}|{in_thousands}|{in_lakhs})"
        rf"(?:[{decimal_mark}](?P<fraction>\d+))?"
        r"(?P<exponent>[eE][+-]?\d+)?"
    )


NUMBER_BY_DECIMAL_MARK = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class _MarkedCell(NamedTuple):
    """A number that has a decimal mark or a separator in it, and its place in the table."""

    row: list[str]
    line: int
    position: int
    readings: dict[str, str]


def normalise_numbers(path: Path, table: CsvTable) -> None:
    """Rewrite the cells of the numeric columns in place.

    A cell that is not a number, or is ambiguous, stays as it is, and its row is refused later. An
    ambiguous cell with a point would pass for a number, so for that this raises BadInput.
    """
    cells = _marked_cells(table)
    marks_seen: set[str] = set()
    for cell in cells:
        if len(cell.readings) == 1:
            marks_seen.update(cell.readings)

    for row, line, position, readings in cells:
        text = row[position].strip()
        column = table.columns[position]
        if len(set(readings.values())) == 1:
            row[position] = next(iter(readings.values()))
            continue
        mark = _decimal_mark(text, marks_seen, table.delimiter, column not in FLOAT_COLUMNS)
        if mark:
            row[position] = readings[mark]
        elif "." in text:
            raise BadInput(
                f"{path}, line {line}: {column}={text} may be {readings['.']} or {readings[',']}. "
                "Save the table without thousands separators, and with one decimal mark."
            )


def possible_values(texts: Sequence[str], delimiter: str) -> list[list[float]]:
    """Return what each number in a column of fractions may be.

    A text that is no number has no value, and one whose decimal mark cannot be told has two.
    """
    all_readings = [_readings(text, is_count=False) for text in texts]
    marks_seen = {mark for readings in all_readings if len(readings) == 1 for mark in readings}
    values = []
    for text, readings in zip(texts, all_readings, strict=True):
        mark = _decimal_mark(text, marks_seen, delimiter, is_count=False)
        numbers = [readings[mark]] if mark and mark in readings else readings.values()
        values.append(sorted(set(map(float, numbers))))
    return values


def _marked_cells(table: CsvTable) -> list[_MarkedCell]:
    numeric = [(index, name) for index, name in enumerate(table.columns) if name in NUMERIC_COLUMNS]
    cells = []
    for row, line in zip(table.rows, table.lines, strict=True):
        for position, column in numeric:
            text = row[position].strip()
            if not ANY_MARK.search(text):
                continue
            readings = _readings(text, is_count=column not in FLOAT_COLUMNS)
            if readings:
                cells.append(_MarkedCell(row, line, position, readings))
    return cells


@lru_cache(maxsize=2**12)
def _readings(text: str, is_count: bool) -> dict[str, str]:
    """Return the number that the text is under each decimal mark that makes sense of it."""
    readings = {}
    for mark, pattern in NUMBER_BY_DECIMAL_MARK.items():
        match = pattern.fullmatch(text)
        if not match:
            continue
        whole, fraction, exponent = match.groups(default="")
        if is_count and fraction.strip("0") and not exponent:
            continue
        number = ANY_MARK.sub("", whole)
        if fraction:
            number += f".{fraction}"
        readings[mark] = number + exponent
    return readings


def _decimal_mark(text: str, marks_seen: set[str], delimiter: str, is_count: bool) -> str | None:
    """Return the decimal mark of a cell that has two readings, or None if it cannot be told.

    `marks_seen` are the decimal marks of the table's cells that have only one reading.
    """
    has_point = "." in text
    if marks_seen == {","}:
        # In a comma-separated file, that comma may be one slip in a table of decimal points.
        return "," if delimiter != "," or "," in text else None
    if marks_seen == {"."}:
        # Between semicolons, those points may be in cells that a spreadsheet kept as text.
        return "." if delimiter != ";" or has_point or is_count else None

    # The other cells show neither mark, or both. 1.234 then passes as a fraction, and 1,234 as a
    # count, if the delimiter suggests a decimal point.
    is_fraction_with_point = has_point and not is_count
    is_count_with_comma = is_count and not has_point
    if delimiter == ",":
        return "." if is_fraction_with_point or is_count_with_comma else None
    return "." if is_fraction_with_point and not marks_seen and delimiter != ";" else None
