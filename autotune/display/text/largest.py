"""Put the longest context or the largest micro-batch into words."""

from collections.abc import Sequence

from autotune.display.text.section import Section
from autotune.planning.plan import Plan


def largest_sections(plan: Plan, words: Sequence[str], command: Sequence[str]) -> list[Section]:
    return []
