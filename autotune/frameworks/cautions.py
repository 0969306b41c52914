"""A caution is a mix of settings that a framework runs, but that its own checks warn of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice, Recipe

WayOut = Mapping[str, tuple[Choice, ...]]
"""Values of recipe fields. A recipe that keeps to them does not have the caution."""


@dataclass(frozen=True)
class Caution:
    """An export avoids this where the user left the choice open, and otherwise warns of it."""

    sentence: str
    applies: Callable[[Problem, Recipe], object]
    ways_out: Sequence[WayOut] = ()
