"""A CSV file as people and spreadsheets save it."""

import csv
import io
import re
import sys
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from autotune.schema.errors import BadInput
from autotune.schema.text import decode
from autotune.schema.units import MIB

MAX_TABLE_BYTES = 256 * MIB
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 20  # titles may stand above the header
FEWEST_KNOWN_COLUMNS = 3
PUNCTUATION = re.compile(r"[\W_]+")
FORMULA = re.compile(
    r"'*(\s*[=+@-]|[\t\r])"
)  # the start of one, to a spreadsheet; or of a text that guards one


@dataclass(frozen=True)
class CsvTable:
    header: list[str]  # as written
    columns: list[str]  # the same, in lower case with underscores
    rows: list[list[str]]  # each at least as long as the header
    lines: list[int]  # where each row ends in the file
    delimiter: str = ","
    notes: tuple[
        str, ...
    ] = ()  # for the user: what was read under another name, assumed or not used


def read_table(path: Path, known: Collection[str]) -> CsvTable:
    """`-` is standard input. The header is the first line with a few of the known columns."""
    lines = io.StringIO(_read_text(path)).readlines()
    start, delimiter = _find_header(path, lines, known)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(reader)
        numbered = [
            (row, start + reader.line_num) for row in reader if any(cell.strip() for cell in row)
        ]
    except csv.Error as error:
        raise BadInput(
            f"{path}, line {start + reader.line_num}, is not valid CSV: {error}."
        ) from error
    columns = _columns(header, known)
    if twice := [name for name in known if columns.count(name) > 1]:
        raise BadInput(f"{path} has the column {twice[0]} twice. Keep one.")
    for row, line in numbered:
        if any(cell.strip() for cell in row[len(header) :]):
            raise BadInput(
                f"{path}, line {line}, has {len(row)} cells, and the header has {len(header)}."
            )
    rows = [(row + [""] * len(header))[: len(header)] for row, _ in numbered]
    return CsvTable(header, columns, rows, [line for _, line in numbered], delimiter)


def as_text(cell: str) -> str:
    """Behind an apostrophe, if a spreadsheet would take it for a formula."""
    return f"'{cell}" if FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    return cell.removeprefix("'") if FORMULA.match(cell) else cell


def _read_text(path: Path) -> str:
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            content = file.read(MAX_TABLE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from error
    if len(content) > MAX_TABLE_BYTES:
        raise BadInput(f"{path} is over {MAX_TABLE_BYTES // MIB} MiB. Split it.")
    try:
        text = decode(content)
    except UnicodeDecodeError:
        text = content.decode(
            "cp1252", errors="replace"
        )  # Excel's; only labels have letters beyond ASCII
    if "\0" in text:
        raise BadInput(f"{path} is not a text file. Save it as CSV.")
    return text


def _find_header(path: Path, lines: list[str], known: Collection[str]) -> tuple[int, str]:
    for index, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        for delimiter in DELIMITERS:
            if (
                sum(name in known for name in _columns(line.split(delimiter), known))
                >= FEWEST_KNOWN_COLUMNS
            ):
                return index, delimiter
    raise BadInput(
        f"{path} has no header line with a run table's columns, such as layers, hidden, seq_len and device."
    )


def _columns(header: list[str], known: Collection[str]) -> list[str]:
    run_together = {PUNCTUATION.sub("", name): name for name in known}
    names = (re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower()) for cell in header)
    return [run_together.get(PUNCTUATION.sub("", name), name) for name in names]
