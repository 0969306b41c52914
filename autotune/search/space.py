"""Every legal recipe on the axes."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from autotune.frameworks.legality import default_value, fields_read, legal_values
from autotune.priors.columns import Recipes
from autotune.rules.recipes import Legal
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Axes, Choice, as_typed

MOST_RECIPES = 5_000_000


@dataclass(frozen=True)
class Space:
    recipes: Recipes
    notes: tuple[
        str, ...
    ]  # one for each field with a value that was asked for and is in no legal recipe


def legal_space(
    problem: Problem,
    axes: Axes,
    *,
    for_trials: bool = False,
    for_export: bool = True,
    own_command: bool = False,
) -> Space:
    """Return the recipes that can be exported or, if the axes leave none, those that the framework can run.

    Raises BadInput if there are none of those either. Without `for_export`, all that the framework's profile allows is
    legal. That is also the last resort for the built-in trainer, and for the user's `own_command`, which may run
    another release.
    """
    if for_trials:
        return _grown(problem, axes, for_trials=True, limited=True)
    built_in = problem.framework.built_in
    if for_export or built_in:
        with suppress(BadInput):
            return _grown(problem, axes, limited=True)
    unlimited = _grown(problem, axes, limited=False)
    if not for_export or built_in:
        return unlimited
    try:
        return _grown(problem, axes, limited=True, unexportable=True)
    except BadInput as error:
        if own_command:
            note = (
                f"{error} Your command may run another release, so this is kept, but has no export."
            )
            return Space(unlimited.recipes, (*unlimited.notes, note))
        hint = (
            "For another release of it, add framework.name=ours, which drops this release's limits."
        )
        raise BadInput(f"{error} {hint}") from error


def _grown(
    problem: Problem,
    axes: Axes,
    *,
    limited: bool,
    for_trials: bool = False,
    unexportable: bool = False,
) -> Space:
    """Field by field, so that an illegal recipe is never built."""
    ruling = partial(
        legal_values, problem, for_trials=for_trials, limited=limited, unexportable=unexportable
    )
    recipes, verdicts = Recipes(1, {}, {}), {}
    for field in RECIPE_FIELDS:
        # A rule is asked once for each mix of the fields that it reads.
        reads = fields_read(problem, field, limited=limited)
        rows, mixes = recipes.distinct(reads)
        rulings = [ruling(field, recipes.row(row, reads)) for row in rows]
        # The most lenient ruling is the one worth quoting.
        verdicts[field] = max(rulings, key=lambda legal: len(legal.values))
        options = [_chosen(problem, field, legal, axes[field]) for legal in rulings]
        if not any(options):
            raise BadInput(verdicts[field].refusal(field, *(axes[field] or ())))
        counts = np.array([len(values) for values in options])
        children = counts[mixes]
        if children.sum() > MOST_RECIPES:
            raise BadInput(
                f"The axes give over {MOST_RECIPES:,} recipes. Pin some fields, such as recipe.{field}."
            )
        parents = np.repeat(np.arange(len(recipes)), children)
        # A child's option is its mix's first, plus its place among its siblings.
        offsets = (np.cumsum(counts) - counts)[mixes] - (np.cumsum(children) - children)
        flat = [value for values in options for value in values]
        recipes = recipes.take(parents).with_field(
            field, flat, offsets[parents] + np.arange(len(parents))
        )
    notes = (
        _left_out(field, asked, recipes, verdicts[field]) for field, asked in axes.items() if asked
    )
    return Space(recipes, tuple(filter(None, notes)))


def _chosen(
    problem: Problem, field: str, legal: Legal, asked: tuple[Choice, ...] | None
) -> list[Choice]:
    if asked is None:
        asked = legal.searched or legal.values
    elif not asked:
        asked = (default_value(problem, field, legal),)
    chosen = [value for value in asked if legal.allows(value)]
    return chosen[:1] if legal.alike else chosen


def _left_out(field: str, asked: tuple[Choice, ...], recipes: Recipes, legal: Legal) -> str | None:
    reached = recipes.values_of(field)
    unreached = [value for value in asked if value not in reached]
    if illegal := [value for value in unreached if not legal.allows(value)]:
        return f"Left out: {legal.refusal(field, *illegal)}"
    if unreached and not legal.alike:
        return f"Left out: recipe.{field}={as_typed(*unreached)} is in no legal recipe with the other axes."
    return None
