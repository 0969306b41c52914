"""Print a section of an answer."""

from rich.console import Console

from autotune.display.terminal.console import new_table, print_lines, print_table
from autotune.display.text.section import Section


def print_section(console: Console, section: Section) -> None:
    """Print all of a section but its commands, which go at the end of the whole answer."""
    for sentence in section.opening:
        console.print(sentence)
    if section.table:
        table = new_table(*section.table.headers, text=section.table.text_columns)
        for index, cells in enumerate(section.table.rows):
            table.add_row(*cells, style="bold green" if index == section.table.best_row else None)
        print_table(console, table)
    print_lines(console, section.lines)
