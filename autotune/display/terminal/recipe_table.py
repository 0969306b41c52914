"""Print a table that has a recipe in each row, to suit the width of the terminal."""

from collections.abc import Sequence
from dataclasses import replace
from textwrap import fill

from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.table import Table

from autotune.display.terminal.console import WIDEST_TEXT, new_table, print_rendered, print_table
from autotune.display.text.section import TextTable

RECIPE = "recipe"
INDENT = " " * 4
# A short name, such as "tp2 mb4 zero1 bf16", still reads well if it wraps in a column so wide.
NARROWEST_RECIPE = 20
# A table that is too wide even without its recipes loses these columns, in this order.
SPARE_COLUMNS = "dp", "MFU", "step"


def print_recipe_table(
    console: Console,
    table: TextTable,
    *,
    styles: Sequence[str | None] = (),
    spare: Sequence[str] = (),
) -> None:
    """Print the table, with each recipe under its row if there is no room beside it.

    The recipes are in the column whose header ends in "recipe", if there is one. The `spare`
    columns are left out, in their order, until the rest fit.
    """
    styles = styles or [
        "bold green" if row == table.best_row else None for row in range(len(table.rows))
    ]
    header = next((header for header in table.headers if header.endswith(RECIPE)), None)
    if header is None:
        print_table(console, _laid_out(table, styles))
        return
    recipes = [row[table.headers.index(header)] for row in table.rows]
    if any("=" in recipe for recipe in recipes):  # A fine-tuning tool's keys do not wrap well.
        has_room = _width(console, table) <= min(console.width, WIDEST_TEXT)
        beside = _with_last(table, header)
    else:
        beside = _narrowed(console, table, spare)
        room = console.width - _width(console, _without(beside, header))
        has_room = room >= NARROWEST_RECIPE or _width(console, beside) <= console.width
    if has_room:
        print_table(console, _laid_out(beside, styles))
    else:
        figures = _narrowed(console, _without(table, header), spare or SPARE_COLUMNS)
        _print_with_recipes_under(console, figures, recipes, styles)


def _print_with_recipes_under(
    console: Console, figures: TextTable, recipes: Sequence[str], styles: Sequence[str | None]
) -> None:
    table = _laid_out(figures, styles)
    # A row may take several lines, so its style is marked to tell which lines are its own.
    for number, row in enumerate(table.rows):
        row.style = Style.parse(styles[number] or "none") + Style.from_meta({"row": number})
    lines = console.render_lines(table, pad=False)
    row_of_line = [_marked_row(line) for line in lines]
    console.print()
    for line, index, following in zip(lines, row_of_line, [*row_of_line[1:], None], strict=True):
        print_rendered(console, line)
        if index is not None and index != following and recipes[index]:
            console.print(_wrapped(console, recipes[index]), style=styles[index])
    console.print()


def _marked_row(line: Sequence[Segment]) -> int | None:
    marks = (segment.style.meta for segment in line if segment.style)
    return next((int(mark["row"]) for mark in marks if "row" in mark), None)


def _wrapped(console: Console, recipe: str) -> str:
    return fill(
        recipe,
        width=min(console.width, WIDEST_TEXT),
        initial_indent=INDENT,
        subsequent_indent=INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _narrowed(console: Console, table: TextTable, spare: Sequence[str]) -> TextTable:
    for header in spare:
        if _width(console, table) <= console.width:
            break
        table = _without(table, header)
    return table


def _width(console: Console, table: TextTable) -> int:
    """Return how wide the table is if nothing in it wraps."""
    unlimited = console.options.update_width(10_000)
    return console.measure(_laid_out(table, [None] * len(table.rows)), options=unlimited).maximum


def _without(table: TextTable, header: str) -> TextTable:
    columns = [column for column, name in enumerate(table.headers) if name != header]
    return _with_columns(table, columns)


def _with_last(table: TextTable, header: str) -> TextTable:
    columns = sorted(range(len(table.headers)), key=lambda column: table.headers[column] == header)
    return _with_columns(table, columns)


def _with_columns(table: TextTable, columns: Sequence[int]) -> TextTable:
    headers, *rows = ([row[column] for column in columns] for row in (table.headers, *table.rows))
    return replace(table, headers=headers, rows=rows)


def _laid_out(table: TextTable, styles: Sequence[str | None]) -> Table:
    laid_out = new_table(*table.headers, text=table.text_columns)
    for cells, style in zip(table.rows, styles, strict=True):
        laid_out.add_row(*cells, style=style)
    return laid_out
