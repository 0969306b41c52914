"""Read `job.lengths`, which is a file of sequence lengths, or their mean and maximum."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.inputs.config.typed import build, convert
from autotune.inputs.files import exists, user_path
from autotune.schema.errors import BadInput
from autotune.schema.lengths import Lengths
from autotune.schema.text import decode
from autotune.schema.units import MIB

MAX_FILE_BYTES = 256 * MIB
MAX_LENGTH = 2**24
USE_A_DATASET = "A file of the examples themselves goes in job.dataset."
USAGE = (
    "Give a file with one length a line, or a mean and a maximum, such as job.lengths=600,4096. "
    f"{USE_A_DATASET}"
)
# These match the heading of a table's column of lengths. The surest comes first.
HEADING_PATTERNS = ("^length$", "(?<![a-z])(seq)?len(gths?)?(?![a-z])", "tokens")
# NumPy and spreadsheets write a count as 512.0 or 5.12e+02 too.
COUNT = re.compile(r"[0-9]+(\.[0-9]*)?([eE]\+?[0-9]+)?")
NUMBER = r"\s*(-?[\d.]+)\s*"
# This matches 600,4096, [600, 4096] and {mean: 600, max: 4096}.
MEAN_AND_MAX = re.compile(
    rf"[\[{{(]?\s*(?:mean\s*[:=])?{NUMBER},\s*(?:max\s*[:=])?{NUMBER}[\]}})]?"
)

NumberedText = tuple[int, str]
"""A line's number in the file, and that line or one of its cells."""


def build_lengths(given: Any) -> Lengths | None:
    """Return the distribution of sequence lengths that a value of `job.lengths` describes."""
    match given:
        case None:
            return None
        case str(text):
            return _from_text(text)
        case {"max": _, "strata": _} if len(given) == 2:  # as a saved config has it
            return build(Lengths, "job.lengths", given)
        case [mean, longest] | {"mean": mean, "max": longest} if len(given) == 2:
            return _from_mean_and_max(mean, longest)
    raise BadInput(f"job.lengths={given} is not valid. {USAGE}")


def _from_text(text: str) -> Lengths:
    pair = MEAN_AND_MAX.fullmatch(text)
    if not pair or exists(user_path(text)):
        return _from_file(user_path(text))
    if re.fullmatch(r"\d{1,3},0\d\d", text):  # 4,096 is not a mean of 4 and a maximum of 96
        raise BadInput(
            f"job.lengths={text} looks like one number with a thousands separator. {USAGE}"
        )
    return _from_mean_and_max(*pair.groups())


def _from_mean_and_max(mean: Any, longest: Any) -> Lengths:
    return Lengths.assumed(
        convert("job.lengths.mean", mean, float), convert("job.lengths.max", longest, int)
    )


def _from_file(path: Path) -> Lengths:
    lengths = []
    for line, cell in _cells(path, _read_text(path)):
        if not (COUNT.fullmatch(cell) and float(cell).is_integer() and float(cell) <= MAX_LENGTH):
            raise BadInput(
                f"job.lengths={path}, line {line}: {cell[:40]!r} is not a count of tokens. {USAGE}"
            )
        length = int(float(cell))
        if length > 0:  # an empty sequence is in no batch
            lengths.append(length)
    if not lengths:
        raise BadInput(f"job.lengths={path} has no length above 0. {USAGE}")
    return Lengths.of_sample(lengths)


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(
                f"job.lengths={path} is too large. Keep a sample of it, with the longest sequence. "
                f"{USE_A_DATASET}"
            )
        return decode(path.read_bytes())
    except OSError as error:
        raise BadInput(f"job.lengths={path} cannot be read: {error.strerror}. {USAGE}") from error
    except UnicodeDecodeError as error:
        raise BadInput(
            f"job.lengths={path} is not UTF-8 text (see byte {error.start}). {USAGE}"
        ) from error


def _cells(path: Path, text: str) -> Iterator[NumberedText]:
    """Yield the cells of a JSON list, of one row, or of a table's column of lengths."""
    lines = []
    for number, line in enumerate(text.split("\n"), start=1):
        line = line.strip()
        is_blank = not line.strip(",;")  # a spreadsheet saves an empty row as its delimiters
        if not is_blank and not line.startswith("#"):
            lines.append((number, line))

    is_table = len(lines) > 1 and not lines[0][1].startswith("[")
    if is_table:
        yield from _cells_of_table(path, lines)
        return
    for number, line in lines:
        for cell in re.findall(r'[^\s,;"\[\]]+', line):
            yield number, cell


def _cells_of_table(path: Path, lines: list[NumberedText]) -> Iterator[NumberedText]:
    """Yield the cells of the column of lengths. A table of one column needs no header."""
    _, first_line = lines[0]
    delimiter = next((mark for mark in ",;\t" if mark in first_line), ",")
    try:
        rows = [(number, next(csv.reader([line], delimiter=delimiter))) for number, line in lines]
    except csv.Error as error:
        raise BadInput(f"job.lengths={path} is not a table: {error}. {USAGE}") from error

    _, first_row = rows[0]
    headed_columns = _columns_headed_as_lengths(first_row)
    if len(first_row) > 1 and len(headed_columns) != 1:
        raise BadInput(
            f"job.lengths={path} has several columns, so exactly one must be headed `length`. "
            f"{USE_A_DATASET}"
        )
    column = 0
    if headed_columns:
        column = headed_columns[0]
        rows = rows[1:]

    last_number, _ = rows[-1]
    for number, cells in rows:
        if len(cells) != len(first_row):
            raise BadInput(
                f"job.lengths={path}, line {number}, "
                f"has {len(cells)} cells and not {len(first_row)}."
            )
        if number == last_number and _is_total(cells):
            raise BadInput(
                f"job.lengths={path}, line {number}, is a total and not a sequence. Remove it."
            )
        yield number, cells[column].strip()


def _columns_headed_as_lengths(header: list[str]) -> list[int]:
    names = [name.strip().lower() for name in header]
    for pattern in HEADING_PATTERNS:
        columns = [index for index, name in enumerate(names) if re.search(pattern, name)]
        if columns:
            return columns
    return []


def _is_total(cells: list[str]) -> bool:
    return any(cell.strip().lower() in ("total", "sum") for cell in cells)
