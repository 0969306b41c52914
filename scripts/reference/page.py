"""The reference page: its template, filled in with what the code declares."""

import re
import textwrap
from pathlib import Path

import jinja2

from autotune.inputs.config.presets import find_presets
from reference.commands import commands
from reference.settings import settings_of

PAGE = Path(__file__).parents[2] / "docs/reference.md"
LINE_LENGTH = 100
# Markdown would take these for tags or emphasis, outside a span of code.
SPECIAL = re.compile(r"(`[^`]*`)|([<*])")


def bullet(text: str) -> str:
    """Return the text as one wrapped item of a Markdown list."""
    escaped = SPECIAL.sub(lambda match: match[1] or f"\\{match[2]}", text)
    return textwrap.fill(
        " ".join(escaped.split()),
        LINE_LENGTH,
        initial_indent="- ",
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def render() -> str:
    """Return the page's text."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        # The page shows the braces of trainer.command, so Jinja's own would clash.
        variable_start_string="<<",
        variable_end_string=">>",
    )
    environment.filters["bullet"] = bullet
    return environment.get_template("template.md").render(
        commands=commands(), settings_of=settings_of, presets=find_presets()
    )
