"""Put the ranking of `plan.prices` into words."""

from collections.abc import Sequence

from autotune.display.text.section import Section
from autotune.planning.plan import Plan


def offer_sections(plan: Plan, words: Sequence[str], command: Sequence[str]) -> list[Section]:
    return []
