"""The blocks that a page is made of. The template escapes all of their text."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from autotune import __version__
from autotune.schema.errors import BadInput
from autotune.storage.files import write_text

MARK = '<meta name="generator" content="autotune'
HEAD_BYTES = 1024  # which hold the mark


class Tile(NamedTuple):
    figure: str
    name: str
    detail: str = ""


class Cell(NamedTuple):
    text: str
    order: float | None = None  # what a figure sorts by


@dataclass(frozen=True)
class HtmlRow:
    cells: Sequence[Cell]
    style: str = ""  # winner or failed
    note: str = ""  # shown under its name


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[HtmlRow]
    caption: str = ""
    name_column: int = 0

    def is_text(self, column: int) -> bool:
        return all(row.cells[column].order is None for row in self.rows)


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    figure: dict[str, Any]  # for plotly.js


@dataclass(frozen=True)
class Lines:
    lines: Sequence[tuple[str, str]]  # a heading, which may be empty, and its text


@dataclass(frozen=True)
class Commands:
    commands: Sequence[tuple[str, str]]  # each after its purpose


Block = Table | Chart | Lines | Commands


@dataclass(frozen=True, kw_only=True)
class Page:
    subject: str
    kicker: str  # over the headline
    headline: str
    tiles: Sequence[Tile]
    sections: dict[str, Sequence[Block]]  # by title. An empty one is left out

    def html(self) -> str:
        from jinja2 import Environment, StrictUndefined
        from plotly.offline import get_plotlyjs

        def asset(suffix: str) -> str:
            return files(__package__).joinpath(f"page.{suffix}").read_text(encoding="utf-8")

        environment = Environment(
            autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters["kind"] = lambda block: type(block).__name__
        return environment.from_string(asset("html")).render(
            page=self,
            sections={title: blocks for title, blocks in self.sections.items() if blocks},
            version=__version__,
            style=asset("css"),
            scripts=[get_plotlyjs(), asset("js")],
        )

    def write(self, path: Path) -> None:
        """Only an earlier report is replaced."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and not (path.is_file() and _is_a_report(path)):
                raise BadInput(
                    f"{path} is not a report, and would be overwritten. Move it away, or name another out=."
                )
        except OSError as error:
            raise BadInput(
                f"{path} cannot be written: {error.strerror}. Choose another out=."
            ) from error
        write_text(path, self.html())


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    return not head or MARK.encode() in head
