"""List the variants of a few recipes along minor fields, which would multiply a whole space."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from autotune.frameworks.legality import fields_read, legal_values
from autotune.priors.columns import Indices, Recipes
from autotune.rules.legal import Legal
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Choice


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
    legal_values_of = partial(legal_values, problem, for_trials=for_trials, limited=True)
    variants = Variants(recipes, np.arange(len(recipes)), np.zeros(len(recipes), np.intp))
    varied: set[str] = set()
    # The rules of a field read only earlier ones, so one pass in their order checks every change.
    for field in RECIPE_FIELDS:
        reads = fields_read(problem, field, limited=True)
        if field not in fields and varied.isdisjoint(reads):
            continue
        grid = variants.recipes
        examples, group_of_row = grid.distinct([*reads, field])
        options_by_group = []
        for row in examples:
            known = grid.row(row, [*reads, field])
            own = known.pop(field)
            legal = legal_values_of(field, known)
            options_by_group.append(_options(own, legal, is_open=field in fields))
            if options_by_group[-1] != [own]:
                varied.add(field)
        if field in varied:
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
