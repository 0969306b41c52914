"""Print tables and lines on the terminal, and name programs as the user can type them."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from textwrap import TextWrapper

from rich import box
from rich.console import Console
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from autotune.display.text.lines import Line

# A file or a pipe has no edge to wrap at, so its tables may be this wide.
FILE_WIDTH = 200
HEADING_WIDTH = 11
WIDEST_TEXT = 120


def new_console(*, stderr: bool = False) -> Console:
    """Return a console that prints text as it is.

    Names and paths are the user's, so nothing in them is markup. A long command stays on one line.
    """
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = FILE_WIDTH
    return console


def new_table(*headers: str, text: Iterable[str] = ()) -> Table:
    """Return an empty table. The columns named in `text` are left-aligned, and may wrap."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        if header in text:
            table.add_column(header, overflow="fold")
        else:
            table.add_column(header, justify="right", no_wrap=True)
    return table


def print_table(console: Console, table: Table) -> None:
    """Print a table between blank lines, without spaces at the ends of its rows."""
    console.print()
    for cells in console.render_lines(table, pad=False):
        print_rendered(console, cells)
    console.print()


def print_rendered(console: Console, cells: Iterable[Segment]) -> None:
    """Print one line of a rendered table, without spaces at its end."""
    line = Text.assemble(*((cell.text, cell.style or "") for cell in cells))
    line.rstrip()
    console.print(line)


def print_line(
    console: Console,
    heading: str,
    text: str,
    style: str | None = None,
    heading_width: int = HEADING_WIDTH,
) -> None:
    """Print a heading, and its text wrapped in a column beside it."""
    lead = f"{heading}:" if heading else ""
    wrapper = TextWrapper(
        width=min(console.width, WIDEST_TEXT),
        initial_indent=lead.ljust(heading_width),
        subsequent_indent=" " * heading_width,
        break_long_words=False,
        break_on_hyphens=False,
    )
    console.print(wrapper.fill(text), style=style)


def print_lines(console: Console, lines: Iterable[Line], style: str | None = None) -> None:
    """Print each line as `print_line` does."""
    for heading, text in lines:
        print_line(console, heading, text, style)


def print_next(console: Console, commands: Iterable[tuple[str, str]], title: str = "Next") -> None:
    """Print the commands to type next. Each follows its purpose, unless that is empty."""
    console.print(f"\n{title}:", style="bold")
    for purpose, command in commands:
        if purpose:
            console.print(f"  # {purpose}", style="dim")
        console.print(f"  {command}")


def print_notes(notes: Iterable[str]) -> None:
    """Print notes on standard error, where they do not mix with a result."""
    for note in notes:
        new_console(stderr=True).print(f"note: {note}", style="yellow")


def autotune_command() -> str:
    """Return what the user types to run this program."""
    # scripts/run sets this, since its environment is not on the user's PATH.
    return os.environ.get("AUTOTUNE_COMMAND") or executable("autotune")


def executable(name: str) -> str:
    """Return the bare name if that finds this environment's program, and otherwise its path."""
    path = Path(sys.executable).parent / name
    on_path = shutil.which(name)
    if not path.exists() or (on_path and path.samefile(on_path)):
        return name
    environment = path.parent.parent
    if environment.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return shlex.quote(str(path))
