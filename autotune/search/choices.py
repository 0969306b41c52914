"""The values that a search tries for each recipe field, given those of the earlier fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from autotune.frameworks.legality import (
    default_value,
    fields_read,
    legal_values,
    yielding_defaults,
)
from autotune.rules.fields.plugins import is_narrowed
from autotune.rules.legal import Legal
from autotune.schema.problem import Problem
from autotune.schema.recipe import DECLARATIONS, SIMPLEST, Axes, Choice


@dataclass(frozen=True, kw_only=True)
class Choices:
    """A request's axes, under one set of rules. `legal_values` describes the three switches."""

    problem: Problem
    axes: Axes
    limited: bool
    for_trials: bool = False
    unexportable: bool = False

    @cached_property
    def _asked(self) -> Axes:
        return self.axes | yielding_defaults(self.problem, self.axes)

    def is_open(self, field: str) -> bool:
        """Return whether the axes ask for several values of the field."""
        asked = self._asked[field]
        return asked is None or len(asked) > 1

    def is_always_off(self, field: str) -> bool:
        """Return whether the field keeps its simplest value, whatever the earlier fields are."""
        if self._asked[field] != () or not DECLARATIONS[field].may_always_be_off:
            return False
        if is_narrowed(self.problem, field):  # A plug-in's technique may need it on.
            return False
        framework, off = self.problem.framework, getattr(SIMPLEST, field)
        demands = [framework.choices, *framework.needs.values()]
        is_allowed = all(off in choices.get(field, (off,)) for choices in demands)
        return is_allowed and field not in framework.usual

    def reads(self, field: str) -> tuple[str, ...]:
        """Return the earlier fields that decide what is legal for this one."""
        return fields_read(self.problem, field, limited=self.limited)

    def legal(self, field: str, earlier: Mapping[str, Choice]) -> Legal:
        """Return what is legal for the field, asked for or not."""
        return legal_values(
            self.problem,
            field,
            earlier,
            for_trials=self.for_trials,
            limited=self.limited,
            unexportable=self.unexportable,
        )

    def tried(self, field: str, legal: Legal) -> list[Choice]:
        """Return the legal ones of the values asked for, without those that run the same."""
        asked = self._asked[field]
        if asked is None:
            asked = legal.searched or legal.values
        elif not asked:
            asked = (default_value(self.problem, field, legal),)
        allowed = [value for value in asked if legal.allows(value)]
        if len(allowed) < 2:
            return allowed
        default = default_value(self.problem, field, legal)
        if legal.has_no_effect and default in allowed:
            return [default]
        if legal.alike or legal.has_no_effect:
            return allowed[:1]
        if legal.null_means and {None, legal.null_means} <= set(allowed):
            allowed.remove(None if default == legal.null_means else legal.null_means)
        return allowed
