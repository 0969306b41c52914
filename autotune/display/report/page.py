"""A page is made of these blocks. The template escapes all of their text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from autotune import __version__
from autotune.display.report.charts import PlotlyJson
from autotune.display.text.launch import NextCommand
from autotune.display.text.lines import Line
from autotune.schema.errors import BadInput
from autotune.storage.files import write_text

# A file is one of our reports if it has this tag within its first HEAD_BYTES.
GENERATOR_TAG = b'<meta name="generator" content="autotune'
HEAD_BYTES = 1024


class Tile(NamedTuple):
    """A tile is a large figure at the top of the page."""

    figure: str
    name: str
    detail: str = ""


class Cell(NamedTuple):
    """A cell of a table sorts by `order` if it is a figure, and otherwise by its text."""

    text: str
    order: float | None = None
    note: str = ""
    """The small text under it."""


@dataclass(frozen=True)
class HtmlRow:
    """This is one row of a table."""

    cells: Sequence[Cell]
    style: str = ""
    """The row's CSS class: "winner", "failed" or none."""
    note: str = ""
    """The small text under the row's name."""


@dataclass(frozen=True)
class Table:
    """This is a table that the reader can sort by any column."""

    headers: Sequence[str]
    rows: Sequence[HtmlRow]
    caption: str = ""
    name_column: int = 0
    """The column under which each row's note is shown."""

    def is_text(self, column: int) -> bool:
        """Return whether the column has no figure in any row."""
        return all(row.cells[column].order is None for row in self.rows)


@dataclass(frozen=True)
class Chart:
    """This is a figure that plotly.js draws, between its title and its caption."""

    title: str
    caption: str
    figure: PlotlyJson
    is_wide: bool = False
    """Whether it needs the page's whole width. Otherwise two charts share a row."""


@dataclass(frozen=True)
class Text:
    """This is a paragraph."""

    text: str


@dataclass(frozen=True)
class Lines:
    """This is a list of headings with their texts."""

    lines: Sequence[Line]


@dataclass(frozen=True)
class Commands:
    """This is a block of shell commands, each under a comment with its purpose."""

    commands: Sequence[NextCommand]


Content = Table | Chart | Text | Lines | Commands


@dataclass(frozen=True, kw_only=True)
class Page:
    """A page is a whole report: its header, then its sections."""

    subject: str
    """The sentence under the headline, which describes the problem."""
    kicker: str
    """The few words above the headline."""
    headline: str
    recipe: str = ""
    """The recipe behind the headline, if that is not itself the recipe."""
    tiles: Sequence[Tile]
    sections: Mapping[str, Sequence[Content]]
    """The blocks of each section, by its title. An empty section is left out."""

    def html(self) -> str:
        """Return the page as one document, with its styles and scripts inside it."""
        from jinja2 import Environment, StrictUndefined
        from plotly.offline import get_plotlyjs

        environment = Environment(
            autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters["kind"] = lambda block: type(block).__name__
        return environment.from_string(_read_asset("page.html")).render(
            page=self,
            sections={title: blocks for title, blocks in self.sections.items() if blocks},
            version=__version__,
            style=_read_asset("page.css"),
            scripts=[get_plotlyjs(), _read_asset("page.js")],
        )

    def write(self, path: Path) -> None:
        """Write the page. Raise BadInput if that would replace anything but an earlier report."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and not _is_replaceable(path):
                raise BadInput(
                    f"{path} is not a report, and would be overwritten. "
                    "Move it away, or name another out=."
                )
        except OSError as error:
            raise BadInput(
                f"{path} cannot be written: {error.strerror}. Choose another out=."
            ) from error
        write_text(path, self.html())


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _is_replaceable(path: Path) -> bool:
    """Return whether the path is an empty file or an earlier report."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    return not head or GENERATOR_TAG in head
