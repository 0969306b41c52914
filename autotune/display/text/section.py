"""A section is one part of an answer, which the terminal and the report each lay out."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.display.text.lines import Line


@dataclass(frozen=True, kw_only=True)
class TextTable:
    """This is a table whose cells are already in words."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: Sequence[str] = ()
    """The headers of the columns that hold words, and not figures."""
    best_row: int | None = None
    """The index of the row to highlight."""


@dataclass(frozen=True, kw_only=True)
class Section:
    """A section has opening sentences, a table and lines under it. Each may be absent."""

    title: str
    """Its heading in a report."""
    opening: Sequence[str] = ()
    table: TextTable | None = None
    lines: Sequence[Line] = ()
    next_commands: Sequence[tuple[str, str]] = ()
    """Each command to type next, as its purpose and the arguments after `autotune`."""
