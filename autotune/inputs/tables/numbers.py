"""A table's numbers, with decimal commas and thousands separators, as plain ones.

1,234 and 1.234 each have two readings. The table's other cells decide: 0,5 or a count of 4.096 has only one.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from autotune.inputs.tables.csv_file import CsvTable
from autotune.schema.errors import BadInput

SPACERS = " \u00a0\u202f\u2009'\u2019"  # between thousands, whichever the decimal mark
MARKED = re.compile(f"[.,{SPACERS}]")
# By the decimal mark. India's groups before the last have two digits.
NUMBERS = {
    mark: re.compile(
        rf"(-?\d+|[1-9]\d{{0,2}}(?:[{other}{SPACERS}]\d{{3}})+|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}})"
        rf"(?:[{mark}](\d+))?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def write_plainly(path: Path, table: CsvTable, is_count: Mapping[str, bool]) -> None:
    """Rewrite the cells of the numeric columns. Any that are no number stay, for their row to be refused."""
    numeric = [
        (index, is_count[column])
        for index, column in enumerate(table.columns)
        if column in is_count
    ]
    marked = [
        (row, line, index, readings)
        for row, line in zip(table.rows, table.lines, strict=True)
        for index, whole in numeric
        if MARKED.search(cell := row[index].strip()) and (readings := _readings(cell, whole))
    ]
    shown = {mark for *_, readings in marked if len(readings) == 1 for mark in readings}
    for row, line, index, readings in marked:
        cell, column = row[index].strip(), table.columns[index]
        if len(set(readings.values())) == 1:
            row[index] = next(iter(readings.values()))
        elif mark := _decimal_mark(cell, shown, table.delimiter, is_count[column]):
            row[index] = readings[mark]
        elif "." in cell:  # if it stayed, it would be read one way in silence
            raise BadInput(
                f"{path}, line {line}: {column}={cell} may be {readings['.']} or {readings[',']}. "
                "Save the table without thousands separators, and with one decimal mark."
            )


def _decimal_mark(cell: str, shown: set[str], delimiter: str, is_count: bool) -> str | None:
    """For a cell with two readings, given the marks that other cells show."""
    if shown == {","}:  # between commas, that may be one slip in a table of decimal points
        return "," if delimiter != "," or "," in cell else None
    has_point = "." in cell
    if shown == {
        "."
    }:  # between semicolons, the points may be in cells that a spreadsheet kept as text
        return "." if delimiter != ";" or has_point or is_count else None
    if delimiter == ",":
        return "." if has_point != is_count else None
    return "." if not shown and delimiter != ";" and has_point and not is_count else None


@lru_cache(maxsize=2**12)
def _readings(cell: str, is_count: bool) -> dict[str, str]:
    readings = {}
    for mark, number in NUMBERS.items():
        if (found := number.fullmatch(cell)) and not (
            is_count and (found[2] or "").strip("0") and not found[3]
        ):
            readings[mark] = (
                MARKED.sub("", found[1]) + (f".{found[2]}" if found[2] else "") + (found[3] or "")
            )
    return readings
