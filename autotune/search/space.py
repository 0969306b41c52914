"""This module lists every legal recipe on a request's axes, or a sample if they are too many."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from autotune.priors.columns import Indices, Recipes
from autotune.rules.legal import Legal
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, SIMPLEST, Axes, Choice, as_typed, in_order
from autotune.search.choices import Choices

MAX_RECIPES = 5_000_000
MAX_LAYOUTS = 200_000
SAMPLED_RECIPES = 20_000
# These say how the work is divided among the ranks. A sample is taken only among the later fields.
LAYOUT_FIELDS = RECIPE_FIELDS[: RECIPE_FIELDS.index("ep") + 1]


@dataclass(frozen=True)
class Unlisted:
    """This describes a space that has too many recipes to list."""

    count: float
    """About how many it has."""
    layouts: Recipes
    """Every legal mix of LAYOUT_FIELDS, with no other field."""
    choices: Choices


@dataclass(frozen=True)
class Space:
    """A space holds the legal recipes of one problem."""

    recipes: Recipes
    notes: tuple[str, ...]
    """There is a note for each field with a value that was asked for and is in no legal recipe."""
    unlisted: Unlisted | None = None
    """If it is set, `recipes` is only a random sample."""


def legal_space(
    problem: Problem,
    axes: Axes,
    *,
    for_trials: bool = False,
    for_export: bool = True,
    own_command: bool = False,
    most_listed: int = MAX_RECIPES,
) -> Space:
    """Return the recipes that can be exported, or else those that the framework can run.

    Raise BadInput if the axes leave none of either. With `for_trials`, only what the trials'
    trainer runs is legal. Without `for_export`, all that the framework's profile allows is legal.
    That is also the last resort for the built-in trainer, and for the user's `own_command`, which
    may run another release. Of more than `most_listed` recipes, only a sample is returned.
    """

    def built(**rules: bool) -> Space:
        return _build_space(Choices(problem=problem, axes=axes, **rules), most_listed)

    if for_trials:
        return built(for_trials=True, limited=True)
    built_in = problem.framework.built_in
    if for_export or built_in:
        with suppress(BadInput):
            return built(limited=True)
    unlimited = built(limited=False)
    if not for_export or built_in:
        return unlimited
    try:
        return built(limited=True, unexportable=True)
    except BadInput as error:
        if not own_command:
            raise BadInput(
                f"{error} For another release of it, add framework.target=null, "
                "which drops this release's limits."
            ) from error
        note = f"{error} Your command may run another release, so this is kept, but has no export."
        return replace(unlimited, notes=(*unlimited.notes, note))


def _build_space(choices: Choices, most_listed: int) -> Space:
    """Build the recipes one field at a time, so that an illegal recipe is never built."""
    recipes = layouts = Recipes(1, {}, {})
    each_stands_for = 1.0  # the recipes of the whole space, for each one that is listed
    most_lenient: dict[str, Legal] = {}  # of each field's rules, the one that is worth quoting
    for field in RECIPE_FIELDS:
        if choices.is_always_off(field):
            recipes = recipes.with_values({field: getattr(SIMPLEST, field)})
            continue
        most_lenient[field], values_by_group, group_of_row = _values_for(recipes, field, choices)
        children = np.array([len(values) for values in values_by_group])[group_of_row]
        if field in LAYOUT_FIELDS:
            _check_size(field, children.sum(), MAX_RECIPES)
        elif children.sum() > (most_listed if each_stands_for == 1 else SAMPLED_RECIPES):
            _check_size(field, len(layouts), MAX_LAYOUTS)
            rows = _sampled_rows(children, min(most_listed, SAMPLED_RECIPES))
            each_stands_for *= children.sum() / children[rows].sum()
            recipes, group_of_row = recipes.take(rows), group_of_row[rows]
        recipes, _, _ = recipes.branched(field, values_by_group, group_of_row)
        if field in LAYOUT_FIELDS:
            layouts = recipes
        if field == "zero":
            recipes = _with_one_unsharded(choices.problem, recipes)

    notes = [
        _note_left_out(field, asked, layouts if field in LAYOUT_FIELDS else recipes, legal)
        for field, legal in most_lenient.items()
        if (asked := choices.axes[field])
    ]
    space = Space(recipes, tuple(filter(None, notes)))
    if each_stands_for == 1:
        return space
    return replace(space, unlisted=Unlisted(each_stands_for * len(recipes), layouts, choices))


def _values_for(
    recipes: Recipes, field: str, choices: Choices
) -> tuple[Legal, list[list[Choice]], Indices]:
    """Return the field's most lenient rule, its values in each group, and each recipe's group.

    The rules are asked once for each group of recipes that agree in the fields that they read.
    """
    reads = choices.reads(field)
    examples, group_of_row = recipes.distinct(reads)
    legal_by_group = [choices.legal(field, recipes.row(row, reads)) for row in examples]
    most_lenient = max(legal_by_group, key=lambda legal: len(legal.values))
    values_by_group = [choices.tried(field, legal) for legal in legal_by_group]
    if not any(values_by_group):
        raise BadInput(most_lenient.refusal(field, *(choices.axes[field] or ())))
    return most_lenient, values_by_group, group_of_row


def _check_size(field: str, layouts: int, most: int) -> None:
    if layouts > most:
        raise BadInput(
            f"The axes give over {most:,} layouts, which is too many to search along "
            f"recipe.{field}. Pin some fields, such as recipe.micro_batch or recipe.vpp."
        )


def _sampled_rows(children: Indices, count: int) -> Indices:
    """Return random rows that have about so many children together. They are always the same."""
    parents = np.flatnonzero(children)
    size = max(1, round(count / children[parents].mean()))
    return np.random.default_rng(0).choice(parents, min(size, len(parents)), replace=False)


def _with_one_unsharded(problem: Problem, recipes: Recipes) -> Recipes:
    """Return the recipes with zero=0 under only one version of FSDP, which then does not run."""
    backends = in_order(recipes.values_of("sharding_backend") - {"deepspeed"})
    if len(backends) < 2:
        return recipes
    usual = problem.framework.usual.get("sharding_backend")
    kept = usual if usual in backends else backends[0]
    is_needed = ~recipes.have("zero", 0) | recipes.have("sharding_backend", kept, "deepspeed")
    return recipes.take(np.flatnonzero(is_needed))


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
