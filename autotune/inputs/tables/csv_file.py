"""Read a CSV file as people and spreadsheets save it."""

import csv
import io
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from autotune.schema.errors import BadInput
from autotune.schema.text import decode
from autotune.schema.units import MIB

MAX_TABLE_BYTES = 256 * MIB
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 20  # titles may stand above the header
MIN_KNOWN_COLUMNS = 3
PUNCTUATION = re.compile(r"[\W_]+")
# A spreadsheet takes a cell that starts like this for a formula, unless an apostrophe escapes it.
FORMULA_START = re.compile(r"'*(\s*[=+@-]|[\t\r])")


class NoHeader(BadInput):
    """The file is not a run table at all."""


@dataclass(frozen=True)
class CsvTable:
    """The cells of a CSV file, as text."""

    header: list[str]
    """The column names as they are written."""
    columns: list[str]
    """The same names in lower case, with underscores."""
    rows: list[list[str]]
    """The rows that are not blank, each as long as the header."""
    lines: list[int]
    """The line of the file on which each row ends."""
    delimiter: str = ","
    notes: tuple[str, ...] = ()
    """What the user should know was read under another name, assumed, or not used."""
    titles: tuple[str, ...] = ()
    """The lines above the header, if the reader keeps them."""


def read_table(path: Path, known: Collection[str]) -> CsvTable:
    """Return the table in a file, or in standard input if the path is `-`.

    The header is the first line that has a few of the `known` column names.
    """
    lines = read_lines(path)
    start, delimiter = _find_header(path, lines, known)
    return table_under_header(path, lines[start:], delimiter, known, header_line=start + 1)


def read_lines(path: Path) -> list[str]:
    """Return the lines of a file, or of standard input if the path is `-`, with their ends."""
    return io.StringIO(_read_text(path)).readlines()


def table_under_header(
    path: Path, lines: list[str], delimiter: str, known: Collection[str] = (), *, header_line: int
) -> CsvTable:
    """Return the table whose header is the first of the lines, and has that number in the file."""
    start = header_line - 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(reader)
        numbered_rows = [(start + reader.line_num, row) for row in reader if not _is_blank(row)]
    except csv.Error as error:
        raise BadInput(
            f"{path}, line {start + reader.line_num}, is not valid CSV: {error}."
        ) from error

    columns = _normalised_names(header, known)
    for name in known:
        if columns.count(name) > 1:
            raise BadInput(f"{path} has the column {name} twice. Keep one.")
    width = len(header)
    rows = []
    for line, row in numbered_rows:
        if not _is_blank(row[width:]):
            raise BadInput(
                f"{path}, line {line}, has {len(row)} cells, and the header has {width}."
            )
        padding = [""] * (width - len(row))
        rows.append(row[:width] + padding)
    return CsvTable(header, columns, rows, [line for line, _ in numbered_rows], delimiter)


def as_text(cell: str) -> str:
    """Return the cell behind an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{cell}" if FORMULA_START.match(cell) else cell


def from_text(cell: str) -> str:
    """Return the cell without the apostrophe that escapes a formula."""
    return cell.removeprefix("'") if FORMULA_START.match(cell) else cell


def _read_text(path: Path) -> str:
    try:
        content = _read_bytes(path, MAX_TABLE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from error
    if len(content) > MAX_TABLE_BYTES:
        raise BadInput(f"{path} is over {MAX_TABLE_BYTES // MIB} MiB. Split it.")
    try:
        text = decode(content)
    except UnicodeDecodeError:
        # This is Excel's encoding. A wrong guess does no harm, as only labels go beyond ASCII.
        text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise NoHeader(f"{path} is not a text file. Save it as CSV.")
    return text


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    if str(path) == "-":
        return sys.stdin.buffer.read(max_bytes)
    with path.open("rb") as file:
        return file.read(max_bytes)


def _find_header(path: Path, lines: list[str], known: Collection[str]) -> tuple[int, str]:
    """Return the index of the header line, and its delimiter."""
    for index, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        for delimiter in DELIMITERS:
            names = _normalised_names(line.split(delimiter), known)
            if sum(name in known for name in names) >= MIN_KNOWN_COLUMNS:
                return index, delimiter
    raise NoHeader(
        f"{path} has no header line with a run table's columns, "
        "such as layers, hidden, seq_len and device."
    )


def _normalised_names(header: list[str], known: Collection[str]) -> list[str]:
    """Return the names in snake case. A known name is matched whatever its punctuation."""
    known_by_letters = {PUNCTUATION.sub("", name): name for name in known}
    names = []
    for cell in header:
        name = re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower())
        names.append(known_by_letters.get(PUNCTUATION.sub("", name), name))
    return names


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)
