"""Lay out on a page the sections that the terminal also prints."""

import re

from autotune.display.report.page import Cell, Commands, Content, HtmlRow, Lines, Table, Text
from autotune.display.text.section import Section, TextTable
from autotune.schema.units import GIB, MIB, TIB

FIGURE = re.compile(r"(?P<number>[+-]?\d+(\.\d+)?(e[+-]\d+)?) ?(?P<unit>[A-Za-z]*)")
# A column may mix these units, so its cells sort by their bytes or their seconds.
UNIT_SIZES = {"MiB": MIB, "GiB": GIB, "TiB": TIB, "ms": 1e-3, "min": 60, "h": 3600, "days": 86_400}


def section_blocks(section: Section) -> list[Content]:
    """Return the blocks of a section. Its opening sentences are the first."""
    blocks: list[Content] = []
    if section.opening:
        blocks.append(Text(" ".join(section.opening)))
    if section.table:
        blocks.append(_table(section.table))
    if section.lines:
        blocks.append(Lines(section.lines))
    if section.next_commands:
        commands = [(purpose, f"autotune {rest}") for purpose, rest in section.next_commands]
        blocks.append(Commands(commands))
    return blocks


def figure_cell(text: str) -> Cell:
    """Return a cell that sorts by the first figure in its text, such as days before their range."""
    figure = FIGURE.search(text.replace(",", ""))
    if figure is None:
        return Cell(text)
    return Cell(text, float(figure["number"]) * UNIT_SIZES.get(figure["unit"], 1))


def _table(table: TextTable) -> Table:
    rows = []
    for index, texts in enumerate(table.rows):
        cells = [
            Cell(text) if header in table.text_columns else figure_cell(text)
            for header, text in zip(table.headers, texts, strict=True)
        ]
        rows.append(HtmlRow(cells, style="winner" if index == table.best_row else ""))
    return Table(table.headers, rows)
