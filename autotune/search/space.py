"""This module lists every legal recipe on a request's axes."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from autotune.frameworks.legality import (
    default_value,
    fields_read,
    legal_values,
    yielding_defaults,
)
from autotune.priors.columns import Indices, Recipes
from autotune.rules.legal import Legal
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import (
    DECLARATIONS,
    RECIPE_FIELDS,
    SIMPLEST,
    Axes,
    Choice,
    as_typed,
    in_order,
)

MAX_RECIPES = 5_000_000


@dataclass(frozen=True)
class Space:
    """A space holds the legal recipes of one problem."""

    recipes: Recipes
    notes: tuple[str, ...]
    """There is a note for each field with a value that was asked for and is in no legal recipe."""


def legal_space(
    problem: Problem,
    axes: Axes,
    *,
    for_trials: bool = False,
    for_export: bool = True,
    own_command: bool = False,
) -> Space:
    """Return the recipes that can be exported, or else those that the framework can run.

    Raise BadInput if the axes leave none of either. With `for_trials`, only what the trials'
    trainer runs is legal. Without `for_export`, all that the framework's profile allows is legal.
    That is also the last resort for the built-in trainer, and for the user's `own_command`, which
    may run another release.
    """
    if for_trials:
        return _build_space(problem, axes, for_trials=True, limited=True)
    built_in = problem.framework.built_in
    if for_export or built_in:
        with suppress(BadInput):
            return _build_space(problem, axes, limited=True)
    unlimited = _build_space(problem, axes, limited=False)
    if not for_export or built_in:
        return unlimited
    try:
        return _build_space(problem, axes, limited=True, unexportable=True)
    except BadInput as error:
        if not own_command:
            raise BadInput(
                f"{error} For another release of it, add framework.target=null, "
                "which drops this release's limits."
            ) from error
        note = f"{error} Your command may run another release, so this is kept, but has no export."
        return Space(unlimited.recipes, (*unlimited.notes, note))


def _build_space(
    problem: Problem,
    axes: Axes,
    *,
    limited: bool,
    for_trials: bool = False,
    unexportable: bool = False,
) -> Space:
    """Build the recipes one field at a time, so that an illegal recipe is never built."""
    legal_values_of = partial(
        legal_values, problem, for_trials=for_trials, limited=limited, unexportable=unexportable
    )
    tried = axes | yielding_defaults(problem, axes)
    recipes = Recipes(1, {}, {})
    most_lenient: dict[str, Legal] = {}  # of each field's rules, the one that is worth quoting
    for field in RECIPE_FIELDS:
        if tried[field] == () and _is_off_by_default(problem, field):
            first_value = np.zeros(len(recipes), np.intp)
            recipes = recipes.with_field(field, [getattr(SIMPLEST, field)], first_value)
            continue
        # The rules are asked once for each group of recipes that agree in the fields they read.
        reads = fields_read(problem, field, limited=limited)
        examples, group_of_row = recipes.distinct(reads)
        legal_by_group = [legal_values_of(field, recipes.row(row, reads)) for row in examples]
        most_lenient[field] = max(legal_by_group, key=lambda legal: len(legal.values))
        values_by_group = [
            _values_to_try(problem, field, legal, tried[field]) for legal in legal_by_group
        ]
        if not any(values_by_group):
            raise BadInput(most_lenient[field].refusal(field, *(axes[field] or ())))
        recipes = _branch(recipes, field, values_by_group, group_of_row)
        if field == "zero":
            recipes = _with_one_unsharded(problem, recipes)

    notes = [
        _note_left_out(field, asked, recipes, most_lenient[field])
        for field, asked in axes.items()
        if asked
    ]
    return Space(recipes, tuple(filter(None, notes)))


def _is_off_by_default(problem: Problem, field: str) -> bool:
    """Return whether the field's default is its simplest value, whatever the earlier fields are."""
    framework, off = problem.framework, getattr(SIMPLEST, field)
    demands = [framework.choices, *framework.needs.values()]
    is_allowed = all(off in choices.get(field, (off,)) for choices in demands)
    return DECLARATIONS[field].may_always_be_off and is_allowed and field not in framework.usual


def _values_to_try(
    problem: Problem, field: str, legal: Legal, asked: tuple[Choice, ...] | None
) -> list[Choice]:
    """Return the legal ones of the values asked for. None asks for `auto`, and () the default."""
    if asked is None:
        asked = legal.searched or legal.values
    elif not asked:
        asked = (default_value(problem, field, legal),)
    allowed = [value for value in asked if legal.allows(value)]
    if len(allowed) < 2:
        return allowed
    default = default_value(problem, field, legal)
    if legal.has_no_effect and default in allowed:
        return [default]
    if legal.alike or legal.has_no_effect:
        return allowed[:1]
    if legal.null_means and {None, legal.null_means} <= set(allowed):
        allowed.remove(None if default == legal.null_means else legal.null_means)
    return allowed


def _with_one_unsharded(problem: Problem, recipes: Recipes) -> Recipes:
    """Return the recipes with zero=0 under only one version of FSDP, which then does not run."""
    backends = in_order(recipes.values_of("sharding_backend") - {"deepspeed"})
    if len(backends) < 2:
        return recipes
    usual = problem.framework.usual.get("sharding_backend")
    kept = usual if usual in backends else backends[0]
    is_needed = ~recipes.have("zero", 0) | recipes.have("sharding_backend", kept, "deepspeed")
    return recipes.take(np.flatnonzero(is_needed))


def _branch(
    recipes: Recipes, field: str, values_by_group: list[list[Choice]], group_of_row: Indices
) -> Recipes:
    """Return a child of each recipe for each value that its group has for the new field."""
    counts = np.array([len(values) for values in values_by_group])
    if counts[group_of_row].sum() > MAX_RECIPES:
        raise BadInput(
            f"The axes give over {MAX_RECIPES:,} recipes. Pin some fields, such as recipe.{field}."
        )
    children, _, _ = recipes.branched(field, values_by_group, group_of_row)
    return children


def _note_left_out(
    field: str, asked: tuple[Choice, ...], recipes: Recipes, legal: Legal
) -> str | None:
    """Return a note on the values that were asked for and are in no recipe, if there are any."""
    reached = recipes.values_of(field)
    unreached = [value for value in asked if value not in reached]
    illegal = [value for value in unreached if not legal.allows(value)]
    if illegal:
        return f"Left out: {legal.refusal(field, *illegal)}"
    if legal.null_means:
        unreached = [value for value in unreached if value not in (None, legal.null_means)]
    if unreached and not (legal.alike or legal.has_no_effect):
        return (
            f"Left out: recipe.{field}={as_typed(*unreached)} is in no legal recipe "
            "with the other axes."
        )
    return None
