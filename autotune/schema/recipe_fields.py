"""A recipe field describes itself in a declaration. Every list of fields is derived from those."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

Choice = int | float | bool | str | None
"""A value of a recipe field."""

CostPart = Literal["layer", "weights"]
"""A part of the time model: the work inside a layer, or the moving and stepping of its weights."""

Value = TypeVar("Value")


@dataclass(frozen=True)
class Label:
    """This is how a field appears in a recipe's short name, such as "mb4 tp2+sp zero3 bf16"."""

    text: str | Mapping[Choice, str] | Callable[[str], str]
    """A format string for the value, a word for each value that has one, or a function of it."""
    place: int = 1000
    """Words are sorted by this."""
    shown: Literal["when_on", "always", "when_not_default"] | Callable[[Any, Any], bool] = "when_on"
    """When the word appears. A function gets the recipe and the framework's default recipe."""

    def word(self, value: Choice) -> str:
        """Return the word for this value, which may be empty."""
        if isinstance(self.text, str):
            return self.text.format(value)
        if callable(self.text):
            return self.text(str(value))
        return self.text.get(value, "")


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """This is all that is known of a recipe field, apart from its rule and its cost formula."""

    label: Label
    refines: str | None = None
    """The field without which this one means nothing. Its word is joined to that field's."""
    implies: str | None = None
    """The later field that this one decides, unless it is null."""
    lossy: tuple[Choice, ...] = ()
    """The values that change what is learned."""
    positive: bool = False
    """It is a size or a share, and must be above zero."""
    costs: tuple[CostPart, ...] = ("layer", "weights")
    """The parts of the time model that read it. Each runs once for each mix of its fields."""
    may_always_be_off: bool = False
    """No rule or limit forbids its simplest value, so a space that leaves it off asks none."""
    last_resort: int | None = None
    """Its rank among the techniques that an engineer avoids, with 0 for the most avoided."""
    saves_memory: bool = False
    """Searching it may make a job fit, without changing what is learned."""
    searched_when_memory_is_short: bool = False
    """A plan searches it unasked if the default axes leave too little memory."""
    settled_by_trial: bool = False
    """It may gain or lose time in ways that the prior cannot know, so a sweep tries each value."""
    changes_checkpoints: bool = False
    """A checkpoint that was saved under another value may not load."""


def recipe_field(simplest: Value, label: Label, **declared: Any) -> Value:
    """Declare a recipe field whose default is its simplest value. `Declaration` has the rest."""
    return field(default=simplest, metadata={"declaration": Declaration(label=label, **declared)})
