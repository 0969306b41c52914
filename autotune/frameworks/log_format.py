"""A log format finds the figures of a training step in one line of a log."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from autotune.schema.logs import NAMES

NUMBER = r"(?:[\d.,]+(?:[eE][+-]?\d+)?|nan|NAN|-?inf|-?INF)"
THOUSANDS_SEPARATOR = re.compile(r",(?=\d{3}\b)")  # as in 6,512, but not in 0,5

LogReading = dict[str, float]
"""The figures that one line gives, under the names in `autotune.schema.logs`."""


@dataclass(frozen=True)
class LogFormat:
    """This is one kind of log line. The named groups of its pattern are the figures."""

    pattern: re.Pattern[str]
    markers: tuple[str, ...] = ("",)
    """A line that matches has one of these, which is far quicker to check than the pattern."""
    unlogged_steps: int = 0
    """The steps that run before the first such line."""

    def may_match(self, text: str) -> bool:
        """Return whether the text is worth searching."""
        return any(marker in text for marker in self.markers)

    def readings(self, line: str) -> list[LogReading]:
        """Return all readings in the line, since ranks that print at once may share one."""
        return [numbers_in(match.groupdict()) for match in self.pattern.finditer(line)]


def numbers_in(figures: Mapping[str, object]) -> LogReading:
    """Return the figures that have a known name and can be read as a number."""
    reading = {}
    for name in figures.keys() & NAMES:
        with suppress(ValueError):
            reading[name] = float(THOUSANDS_SEPARATOR.sub("", str(figures[name])))
    return reading
