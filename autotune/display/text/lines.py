"""A summary is made of lines, each with a heading in front of its text."""

from collections.abc import Iterable

Line = tuple[str, str]
"""A heading and its text. A line with an empty heading continues the one before it."""


def under_heading(heading: str, texts: Iterable[str]) -> list[Line]:
    """Return a line for each text. Only the first has the heading."""
    return [(heading if index == 0 else "", text) for index, text in enumerate(texts)]
