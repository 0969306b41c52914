"""The terminal, tables on it, and commands that the user can paste into it."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from autotune.display.text.problem import describe as describe
from autotune.display.text.problem import describe_job as describe_job


def plain_console(*, stderr: bool) -> Console:
    """Names and paths are the user's, so nothing in them is markup, and a long command stays on one line."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200  # a file has no edge to wrap at
    return console


def new_table(*headers: str, text: Iterable[str] = ()) -> Table:
    """The columns named in `text` are left-aligned, and wrap if they must."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        if header in text:
            table.add_column(header, overflow="fold")
        else:
            table.add_column(header, justify="right", no_wrap=True)
    return table


def print_table(console: Console, table: Table) -> None:
    console.print()
    for cells in console.render_lines(table, pad=False):
        line = Text.assemble(*((cell.text, cell.style or "") for cell in cells))
        line.rstrip()
        console.print(line)
    console.print()


def autotune_command() -> str:
    # scripts/run sets this, since its environment is not on the user's PATH.
    return os.environ.get("AUTOTUNE_COMMAND") or executable("autotune")


def executable(name: str) -> str:
    """The bare name if that finds this environment's program, and otherwise its path."""
    ours = Path(sys.executable).parent / name
    found = shutil.which(name)
    if not ours.exists() or (found and ours.samefile(found)):
        return name
    return shlex.quote(
        str(ours.relative_to(Path.cwd()) if ours.parent.parent.is_relative_to(Path.cwd()) else ours)
    )
