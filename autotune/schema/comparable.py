"""This module says whose speeds compare. Every ranking of recipes or trials goes by it.

A plug-in's technique is set apart if it is only emulated, or if it needs far more steps. Its
recipes are then ranked with each other, and with no others.
"""

from collections.abc import Iterable, Sequence

from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice, Recipe, in_order
from autotune.schema.trial import Trial

NEEDS_MORE_STEPS = (
    "needs far more steps to learn as much, so its tokens/s, and the time and cost of a number of "
    "tokens, do not compare with other recipes'"
)
ONLY_EMULATED = "is emulated on this cluster, so it has its real numerics, and claims no speed"


def needs_more_steps(problem: Problem, technique: Choice) -> bool:
    """Return whether this value of `recipe.technique` learns far less from a token."""
    return technique is not None and problem.technique(str(technique)).needs_more_steps


def emulates_technique(problem: Problem, technique: Choice) -> bool:
    """Return whether the cluster has only the numerics of this value of `recipe.technique`."""
    return technique is not None and problem.technique(str(technique)).is_emulated


def is_emulated(problem: Problem, recipe: Recipe) -> bool:
    """Return whether the built-in trainer would emulate the recipe's format or its technique."""
    return problem.emulates(recipe) or emulates_technique(problem, recipe.technique)


def why_set_apart(problem: Problem, technique: Choice) -> str | None:
    """Return why the technique's speed compares with no other's, as a clause after its name."""
    if needs_more_steps(problem, technique):
        return NEEDS_MORE_STEPS
    return ONLY_EMULATED if emulates_technique(problem, technique) else None


def speed_remark(problem: Problem, technique: Choice) -> str:
    """Return the same in a few words, to follow a speed or a time. It is "" for most recipes."""
    if needs_more_steps(problem, technique):
        return " (needs far more steps)"
    return " (as emulated)" if emulates_technique(problem, technique) else ""


def speed_groups(problem: Problem, techniques: Iterable[Choice]) -> list[tuple[Choice, ...]]:
    """Return the techniques in groups whose speeds compare. Only the first group can win.

    It has all that are not set apart, if there are any. Each of the others is a group of its own.
    """
    ordered = in_order(set(techniques))
    apart = [technique for technique in ordered if why_set_apart(problem, technique)]
    apart.sort(key=lambda technique: needs_more_steps(problem, technique))
    equals = tuple(technique for technique in ordered if technique not in apart)
    groups: list[tuple[Choice, ...]] = [(technique,) for technique in apart]
    return [equals, *groups] if equals or not groups else groups


def rivals(problem: Problem, trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials with figures that are ranked with each other. The gate rejected none."""
    finished = [trial for trial in trials if trial.outcome.figures and not trial.is_rejected]
    ranked, *_ = speed_groups(problem, (trial.recipe.technique for trial in finished))
    return [trial for trial in finished if trial.recipe.technique in ranked]
