"""Read a run table as problems, recipes and measurements. No column of labels is ever read."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from autotune.inputs.config.frameworks import profile_name
from autotune.inputs.config.presets import Presets
from autotune.inputs.config.stored_plugins import plugins_beside
from autotune.inputs.tables.column_names import column_synonyms, with_standard_names
from autotune.inputs.tables.columns import (
    CASE_SENSITIVE_COLUMNS,
    COLUMNS,
    EMPTY_CELLS,
    NUMERIC_COLUMNS,
    RESULT_COLUMNS,
    VALUE_SYNONYMS,
    words_of,
)
from autotune.inputs.tables.csv_file import CsvTable, from_text, read_table
from autotune.inputs.tables.number_formats import normalise_numbers
from autotune.inputs.tables.row_reader import RowReader
from autotune.inputs.tables.run_row import RunRow
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem


def read_run_table(
    path: Path, presets: Presets, *, like: Problem | None = None
) -> tuple[CsvTable, list[RunRow | BadInput]]:
    """Return the table, and for each of its rows either the run or what is wrong with the row.

    A row that names the device or the framework of the problem `like` gets that one's figures.
    """
    as_written = read_table(path, [*COLUMNS, *column_synonyms()])
    table = with_standard_names(path, as_written, partial(_may_be_a_setting, presets))
    normalise_numbers(path, table)

    # Joined tables may have a column under two names. Where a row fills both, the one with the
    # standard name counts, so it is read last.
    reading_order = sorted(
        range(len(table.columns)), key=lambda index: as_written.columns[index] in COLUMNS
    )
    reader = RowReader(presets, like, () if like else plugins_beside(path))
    rows: list[RunRow | BadInput] = []
    for cells in table.rows:
        stated = stated_cells((table.columns[index], cells[index]) for index in reading_order)
        try:
            rows.append(reader.read(stated))
        except BadInput as error:
            rows.append(error)
    return replace(table, notes=(*table.notes, *reader.notes())), rows


def faults_of(table: CsvTable, rows: Sequence[RunRow | BadInput]) -> list[str]:
    """Return a message for each row that is not valid, or finished with an invalid measurement."""
    messages = []
    for line, row in zip(table.lines, rows, strict=True):
        if isinstance(row, BadInput):
            messages.append(f"Line {line}: {row}")
        elif row.finished and row.unread:
            messages.append(f"Line {line}: {row.unread[0]}")
    return messages


def stated_cells(columns_and_cells: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the cells that are not empty, by column and in their standard spelling."""
    stated = {}
    for column, cell in columns_and_cells:
        text = unicodedata.normalize("NFKC", from_text(cell)).strip()
        if column not in CASE_SENSITIVE_COLUMNS or text.lower() in EMPTY_CELLS:
            text = text.lower()
        if text not in EMPTY_CELLS:
            stated[column] = VALUE_SYNONYMS.get(column, {}).get(text, text)
    return stated


def _may_be_a_setting(presets: Presets, column: str, text: str) -> bool:
    """Return whether a cell could be a value of that column, and so change a prediction."""
    if column in RESULT_COLUMNS or text in EMPTY_CELLS:
        return False
    if column == "framework":
        return profile_name(text, presets) is not None
    if text in ("true", "false", "yes", "no"):
        return True
    if column in NUMERIC_COLUMNS:
        return text[0].isdigit()
    words = words_of(column)
    return not words or text in words
