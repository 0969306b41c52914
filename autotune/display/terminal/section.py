"""Print a section of an answer."""

from rich.console import Console

from autotune.display.terminal.console import print_lines
from autotune.display.terminal.recipe_table import print_recipe_table
from autotune.display.text.section import Section


def print_section(console: Console, section: Section) -> None:
    """Print all of a section but its commands, which go at the end of the whole answer."""
    for sentence in section.opening:
        console.print(sentence)
    if section.table:
        print_recipe_table(console, section.table)
    print_lines(console, section.lines)
