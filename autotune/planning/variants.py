"""List the variants of a few recipes along minor fields, which would multiply a whole space."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from autotune.frameworks.legality import fields_read, legal_values
from autotune.priors.columns import Indices, Recipes
from autotune.rules.legal import Legal
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Choice

Options = Callable[[str, Choice, Mapping[str, Choice]], list[Choice]]
"""A function from a field, its value and the earlier fields' to the values that it is to take."""


class Variants(NamedTuple):
    """Some recipes and their variants, row for row."""

    recipes: Recipes
    origin: Indices
    """The row of the recipe that each one varies."""
    changes: Indices
    """The number of minor fields in which it differs from that recipe, which itself has 0."""


def variants_of(
    problem: Problem, recipes: Recipes, fields: Collection[str], *, for_trials: bool
) -> Variants:
    """Return the recipes, and every legal and exportable mix of these fields' values in them."""

    def options(field: str, own: Choice, earlier: Mapping[str, Choice]) -> list[Choice]:
        legal = legal_values(problem, field, earlier, for_trials=for_trials, limited=True)
        return _options(own, legal, is_open=field in fields)

    return varied(recipes, fields, partial(fields_read, problem, limited=True), options)


def varied(
    recipes: Recipes,
    fields: Collection[str],
    reads: Callable[[str], Sequence[str]],
    options: Options,
) -> Variants:
    """Return the recipes with each of their options for these fields.

    Any later field that `reads` a changed one takes its options too.
    """
    variants = Variants(recipes, np.arange(len(recipes)), np.zeros(len(recipes), np.intp))
    changed: set[str] = set()
    # The rules of a field read only earlier ones, so one pass in their order checks every change.
    for field in RECIPE_FIELDS:
        if field not in fields and changed.isdisjoint(reads(field)):
            continue
        grid, known_fields = variants.recipes, [*reads(field), field]
        examples, group_of_row = grid.distinct(known_fields)
        options_by_group = []
        for row in examples:
            earlier = grid.row(row, known_fields)
            own = earlier.pop(field)
            options_by_group.append(options(field, own, earlier))
            if options_by_group[-1] != [own]:
                changed.add(field)
        if field in changed:
            variants = _with_options(variants, field, options_by_group, group_of_row)
    return variants


def _options(own: Choice, legal: Legal, *, is_open: bool) -> list[Choice]:
    """Return the values that a recipe's field takes. The one that is no change comes first."""
    if not legal.allows(own):
        return list(legal.values) if legal.implied else []
    if not is_open or legal.alike or legal.has_no_effect:
        return [own]
    same = {own}
    if legal.null_means and own in (None, legal.null_means):
        same = {None, legal.null_means}
    searched = [value for value in legal.searched or legal.values if legal.allows(value)]
    return [own, *(value for value in searched if value not in same)]


def _with_options(
    variants: Variants, field: str, options_by_group: list[list[Choice]], group_of_row: Indices
) -> Variants:
    """Return a copy of each row for each of its group's options."""
    recipes, parents, places = variants.recipes.branched(field, options_by_group, group_of_row)
    return Variants(recipes, variants.origin[parents], variants.changes[parents] + (places > 0))
