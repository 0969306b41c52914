"""`job.lengths`: a file of lengths, or a mean and a maximum."""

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

MOST_FILE_BYTES = 256 * MIB
LONGEST = 2**24
FORMS = "Give a file with one length a line, or a mean and a maximum, such as job.lengths=600,4096."
HEADINGS = (
    "^length$",
    "(?<![a-z])(seq)?len(gths?)?(?![a-z])",
    "tokens",
)  # of a table's column, the surest first
COUNT = re.compile(r"[0-9]+(\.[0-9]*)?([eE]\+?[0-9]+)?")  # as NumPy and spreadsheets write one too
NUMBER = r"\s*(-?[\d.]+)\s*"
PAIR = re.compile(rf"[\[{{(]?\s*(?:mean\s*[:=])?{NUMBER},\s*(?:max\s*[:=])?{NUMBER}[\]}})]?")


def build_lengths(given: Any) -> Lengths | None:
    match given:
        case None:
            return None
        case str(text) if (pair := PAIR.fullmatch(text)) and not exists(user_path(text)):
            if re.fullmatch(r"\d{1,3},0\d\d", text):  # 4,096 is no mean of 4 with a maximum of 96
                raise BadInput(
                    f"job.lengths={text} looks like one number with a thousands separator. {FORMS}"
                )
            return build_lengths(list(pair.groups()))
        case str(text):
            return _read(user_path(text))
        case {"max": _, "strata": _} if len(given) == 2:  # as a saved config has it
            return build(Lengths, "job.lengths", given)
        case [mean, most] | {"mean": mean, "max": most} if len(given) == 2:
            return Lengths.assumed(
                convert("job.lengths.mean", mean, float), convert("job.lengths.max", most, int)
            )
    raise BadInput(f"job.lengths={given} is not valid. {FORMS}")


def _read(path: Path) -> Lengths:
    try:
        if path.stat().st_size > MOST_FILE_BYTES:
            raise BadInput(
                f"job.lengths={path} is too large. Keep a sample of it, with the longest sequence."
            )
        text = decode(path.read_bytes())
    except OSError as error:
        raise BadInput(f"job.lengths={path} cannot be read: {error.strerror}. {FORMS}") from error
    except UnicodeDecodeError as error:
        raise BadInput(
            f"job.lengths={path} is not UTF-8 text (see byte {error.start}). {FORMS}"
        ) from error
    lengths = []
    for line, cell in _cells(path, text):
        if not (COUNT.fullmatch(cell) and float(cell).is_integer() and float(cell) <= LONGEST):
            raise BadInput(
                f"job.lengths={path}, line {line}: {cell[:40]!r} is not a count of tokens. {FORMS}"
            )
        lengths.append(int(float(cell)))
    if not any(lengths):
        raise BadInput(f"job.lengths={path} has no length above 0. {FORMS}")
    return Lengths.of_sample(
        [length for length in lengths if length]
    )  # an empty sequence is in no batch


def _cells(path: Path, text: str) -> Iterator[tuple[int, str]]:
    """With their lines: those of a JSON list, of one column or one row, or of a table's column of lengths."""
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), start=1)]
    lines = [
        (number, line) for number, line in lines if line.strip(",;") and not line.startswith("#")
    ]
    if len(lines) <= 1 or lines[0][1].startswith("["):
        yield from (
            (number, cell) for number, line in lines for cell in re.findall(r'[^\s,;"\[\]]+', line)
        )
        return
    delimiter = next((mark for mark in ",;\t" if mark in lines[0][1]), ",")
    try:
        rows = [(number, next(csv.reader([line], delimiter=delimiter))) for number, line in lines]
    except csv.Error as error:
        raise BadInput(f"job.lengths={path} is not a table: {error}. {FORMS}") from error
    header = rows[0][1]
    by_pattern = (
        [at for at, name in enumerate(header) if re.search(each, name.strip().lower())]
        for each in HEADINGS
    )
    named = next(filter(None, by_pattern), [])
    if len(header) > 1 and len(named) != 1:
        raise BadInput(
            f"job.lengths={path} has several columns, so exactly one must be headed `length`."
        )
    for number, cells in rows[bool(named) :]:
        if len(cells) != len(header):
            raise BadInput(
                f"job.lengths={path}, line {number}, has {len(cells)} cells and not {len(header)}."
            )
        if (number, cells) == rows[-1] and {cell.strip().lower() for cell in cells} & {
            "total",
            "sum",
        }:
            raise BadInput(
                f"job.lengths={path}, line {number}, is a total and not a sequence. Remove it."
            )
        yield number, cells[named[0] if named else 0].strip()
