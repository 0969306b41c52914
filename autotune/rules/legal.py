"""A rule is a function that returns the legal values of one recipe field.

Its first parameter is the problem. The others name the earlier recipe fields that it reads.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeVar

from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice, as_typed

Result = TypeVar("Result")


@dataclass(frozen=True)
class Legal:
    """These are the values that one recipe field may have, with the rule that excludes the rest."""

    values: tuple[Choice, ...]
    """The simplest comes first."""
    rule: str = ""
    searched: tuple[Choice, ...] | None = None
    """The values that `auto` tries, if it does not try them all."""
    alike: bool = False
    """They all run the same here, so one stands for the rest."""
    has_no_effect: bool = False
    """The field means nothing here. So any value is taken, and of several only the default."""
    null_means: Choice = None
    """The value that null stands for here. Only one of the two is tried."""
    default: Choice = None
    """The default here, if an earlier field overrules the framework's."""
    allows_any: bool = False
    """The values are only examples."""
    implied: bool = False
    """An earlier field has decided this one, so a profile's choices for it do not count."""
    is_long: bool = False
    """The values are too many to list in a message, which lists those that are searched."""
    broken_rule: Callable[[Choice], str | None] | None = None
    """For a field whose values cannot be listed: the rule that one besides `values` breaks, if any.
    It is never asked about null."""
    wider: "Legal | None" = None
    """What was legal before this rule narrowed it."""

    def allows(self, value: Choice) -> bool:
        """Return whether the value is legal."""
        if self.allows_any or value in self.values:
            return True
        return value is not None and self.broken_rule is not None and not self.broken_rule(value)

    def check(self, field: str, value: Choice) -> None:
        """Raise BadInput unless the value is legal."""
        if not self.allows(value):
            raise BadInput(self.refusal(field, value))

    def narrowed(self, allowed: Collection[Choice], rule: str) -> "Legal":
        """Return the values that a further rule allows too."""
        values = tuple(value for value in self.values if value in allowed)
        if values == self.values and not self.broken_rule:
            return self
        return replace(
            self, values=values, allows_any=False, broken_rule=None, rule=rule, wider=self
        )

    def without(self, refused: Choice, rule: str) -> "Legal":
        """Return the values but for one, which a further rule refuses."""
        return self.narrowed([value for value in self.values if value != refused], rule)

    def where(self, test: Callable[[Choice], object], rule: str) -> "Legal":
        """Return the values that pass a further rule's test too, be they listed or not."""
        narrowed = self.narrowed(list(filter(test, self.values)), rule)
        earlier_rule = self.broken_rule
        if earlier_rule is None:
            return narrowed
        return replace(
            narrowed,
            rule=self.rule if narrowed.values == self.values else rule,
            broken_rule=lambda value: earlier_rule(value) or (None if test(value) else rule),
        )

    def widest_refusing(self, *refused: Choice) -> "Legal":
        """Return what was legal after the first rule that refused all these values."""
        broken = self
        while broken.wider and not any(map(broken.wider.allows, refused)):
            broken = broken.wider
        return broken

    def refusal(self, field: str, *refused: Choice) -> str:
        """Return the message for these values. It quotes the widest rule that refuses them all."""
        if not refused:
            return f"No value of recipe.{field} is legal: {self.rule}."
        broken = self.widest_refusing(*refused)
        illegal = f"recipe.{field}={as_typed(*refused)} is illegal"
        if broken.broken_rule is None:
            return f"{illegal}: {broken.rule}. {self._listed()}"
        if refused[0] is None:
            return f"{illegal}: {broken.rule}."
        return f"{illegal}: {broken.broken_rule(refused[0])}. With auto it is chosen for you."

    def _listed(self) -> str:
        if not self.values:
            return "No value is legal."
        if self.is_long:
            examples = filter(self.allows, self.searched or ())
            return f"Legal values include: {as_typed(*examples)}."
        return f"Legal values: {as_typed(*self.values)}."


@cache
def fields_read_by_rule(rule: Callable[..., object]) -> tuple[str, ...]:
    """Return the names of the earlier fields that a rule takes."""
    return tuple(inspect.signature(rule).parameters)[1:]


def apply_rule(
    rule: Callable[..., Result], problem: Problem, earlier: Mapping[str, Choice]
) -> Result:
    """Call a rule with the problem and the earlier fields that it reads."""
    return rule(problem, *(earlier[name] for name in fields_read_by_rule(rule)))
