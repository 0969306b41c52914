"""Lay sections out as the HTML of a notebook's cell. All text is escaped here."""

import math
from collections.abc import Iterable, Sequence
from html import escape

from autotune.display.text.lines import Line, under_heading
from autotune.display.text.section import Section, TextTable
from autotune.schema.tabular import Row

MOST_ROWS_SHOWN = 60
# Without these classes, Jupyter would set the text between two dollar signs as mathematics.
OPENING_TAG = '<div class="tex2jax_ignore mathjax_ignore">'
TEXT_STYLE = "text-align: left; overflow-wrap: break-word"
FIGURE_STYLE = "text-align: right; white-space: nowrap"
LINES_STYLE = "display: grid; grid-template-columns: max-content 1fr; gap: 0.2em 1em; margin: 1em 0"


def sections_html(sections: Iterable[Section], notes: Iterable[str] = ()) -> str:
    """Return the notes, and then the sections. Commands to type next are for a terminal."""
    preface = Section(title="", lines=under_heading("Notes", notes))
    parts = [part for section in (preface, *sections) for part in _section_parts(section)]
    return "\n".join([OPENING_TAG, *parts, "</div>"])


def table_of_rows(rows: Sequence[Row]) -> TextTable:
    """Return a DataFrame's rows as a table in words."""
    headers = list(dict.fromkeys(name for row in rows for name in row))
    return TextTable(
        headers=headers,
        rows=[[_cell_text(row.get(name)) for name in headers] for row in rows],
        text_columns=[name for name in headers if any(type(row.get(name)) is str for row in rows)],
    )


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:,.6g}"
    return "" if value is None else str(value)


def _section_parts(section: Section) -> list[str]:
    parts = [f"<p>{escape(sentence)}</p>" for sentence in section.opening if sentence]
    if section.table and section.table.rows:
        parts.append(_table_html(section.table))
    if section.lines:
        parts.append(_lines_html(section.lines))
    return parts


def _lines_html(lines: Sequence[Line]) -> str:
    """Return the lines in two columns, so that one with no heading stands under the one before."""
    parts = [f'<div style="{LINES_STYLE}">']
    for heading, text in lines:
        lead = f"{escape(heading)}:" if heading else ""
        parts.append(f'<b>{lead}</b><span style="white-space: pre-wrap">{escape(text)}</span>')
    return "\n".join([*parts, "</div>"])


def _table_html(table: TextTable) -> str:
    styles = [TEXT_STYLE if name in table.text_columns else FIGURE_STYLE for name in table.headers]
    lines = ["<table>", f"<thead><tr>{_cells('th', table.headers, styles)}</tr></thead>", "<tbody>"]
    for index, row in enumerate(table.rows[:MOST_ROWS_SHOWN]):
        opening = '<tr style="font-weight: bold">' if index == table.best_row else "<tr>"
        lines.append(f"{opening}{_cells('td', row, styles)}</tr>")
    lines.append("</tbody></table>")
    if len(table.rows) > MOST_ROWS_SHOWN:
        lines.append(
            f"<p>These are the first {MOST_ROWS_SHOWN} of {len(table.rows):,} rows. "
            "<code>to_dataframe()</code> has them all.</p>"
        )
    return "\n".join(lines)


def _cells(tag: str, texts: Sequence[str], styles: Sequence[str]) -> str:
    cells = []
    for text, style in zip(texts, styles, strict=False):  # A row may end early.
        content = escape(text).replace("\n", "<br>")
        cells.append(f'<{tag} style="{style}">{content}</{tag}>')
    return "".join(cells)
