"""Lay out a table that has a recipe in each row, to suit the width of the terminal."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table

from autotune.display.terminal.console import new_table

RECIPE = "recipe"
TEXT_COLUMNS = (RECIPE, "fit", "")

Row = tuple[Mapping[str, str], str | None]
"""A row's cells by their headers, and its style."""


def recipe_table(
    console: Console, rows: Sequence[Row], *, in_tool_keys: bool, spare: Sequence[str] = ()
) -> Table:
    """Return the table, without as many of the `spare` columns as there is no room for.

    A recipe that is `in_tool_keys` is long, so it moves to the last column and wraps there.
    """
    headers = list(rows[0][0])
    if in_tool_keys:
        headers.append(headers.pop(headers.index(RECIPE)))
    longest_key = max(len(word) for cells, _ in rows for word in cells[RECIPE].split())
    unlimited = console.options.update_width(10_000)
    for header in spare:
        narrowest = _table_of(headers, rows)
        if in_tool_keys:
            narrowest.columns[-1].max_width = longest_key  # It wraps between keys, and not within.
        if console.measure(narrowest, options=unlimited).maximum <= console.width:
            break
        headers.remove(header)
    return _table_of(headers, rows)


def _table_of(headers: Sequence[str], rows: Sequence[Row]) -> Table:
    table = new_table(*headers, text=TEXT_COLUMNS)
    for cells, style in rows:
        table.add_row(*(cells[header] for header in headers), style=style)
    return table
