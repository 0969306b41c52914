"""The general rules, narrowed to what a framework has and, for trials, to what the built-in trainer runs."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.frameworks.expressible import inexpressible
from autotune.frameworks.limits import limits_of
from autotune.frameworks.native.limits import TRAINER_LIMITS, TRAINER_RUNS, check_trainable
from autotune.rules.jobs import check_job
from autotune.rules.recipes import RULES, Legal
from autotune.schema.errors import BadInput
from autotune.schema.framework import Framework
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST, Choice, Recipe, as_typed

TEXTBOOK = (
    Framework()
)  # whose rules the built-in trainer keeps to, whichever framework it stands in for
RULE_READS = {field: tuple(inspect.signature(rule).parameters)[1:] for field, rule in RULES.items()}
LIMIT_READS = {
    field: tuple(inspect.signature(limit).parameters)[1:] for field, limit in TRAINER_LIMITS.items()
}


def fields_read(problem: Problem, field: str, *, limited: bool = False) -> tuple[str, ...]:
    """The earlier fields that decide what is legal for this one."""
    switches = (switch for switch, needs in problem.framework.needs.items() if field in needs)
    of_target = (name for limit in limits_of(problem.framework.name, field) for name in limit.reads)
    limiting = (*LIMIT_READS.get(field, ()), *of_target) if limited else ()
    return tuple(dict.fromkeys((*RULE_READS[field], *switches, *limiting)))


def legal_values(
    problem: Problem,
    field: str,
    earlier: Mapping[str, Choice],
    *,
    for_trials: bool = False,
    limited: bool = False,
    unexportable: bool = False,
) -> Legal:
    """`limited` adds the rules of the trainer or the export, and `for_trials` leaves out what the trainer lacks.

    `unexportable` lets through what the framework can run and only our export cannot write.
    """
    framework = problem.framework
    legal = RULES[field](problem, *(earlier[name] for name in RULE_READS[field]))
    if legal.values == (getattr(SIMPLEST, field),):
        return legal  # the technique does not apply, so nobody has a say
    if field in framework.choices:
        # Null is no technique, so a profile that lists fp8's scalings need not list it for the MX formats.
        legal = _narrowed(
            legal, (None, *framework.choices[field]), f"{framework.name} does not have it"
        )
    for switch, needs in framework.needs.items():
        if field in needs and earlier[switch] != getattr(SIMPLEST, switch):
            reason = f"in {framework.name}, {switch}={as_typed(earlier[switch])} needs {field}={as_typed(*needs[field])}"
            legal = _narrowed(legal, needs[field], reason)
    for of_target in limits_of(framework.name, field) if limited else ():
        if of_target.export_only and unexportable:
            continue
        allowed = tuple(
            value for value in legal.values if of_target.allows(problem, earlier, value)
        )
        legal = _narrowed(legal, allowed, f"in {framework.name}, {of_target.rule}")
    if for_trials and not framework.built_in:
        textbook = RULES[field](
            replace(problem, framework=TEXTBOOK), *(earlier[name] for name in RULE_READS[field])
        )
        if not textbook.or_any:
            legal = _narrowed(legal, textbook.values, f"in trials, {textbook.rule}")
    if (for_trials or (limited and framework.built_in)) and field in TRAINER_LIMITS:
        limit = TRAINER_LIMITS[field](problem, *(earlier[name] for name in LIMIT_READS[field]))
        for each in (limit.narrows, limit) if limit else ():
            legal = _narrowed(legal, each.values, each.rule) if each else legal
    if for_trials and (runs := TRAINER_RUNS[field]) is not None:
        legal = _narrowed(legal, runs, "trials cannot run it, though `autotune plan` can price it")
    return legal


def _narrowed(legal: Legal, allowed: tuple[Choice, ...], reason: str) -> Legal:
    values = tuple(value for value in legal.values if value in allowed)
    if values == legal.values:
        return legal
    return replace(legal, values=values, or_any=False, rule=reason, narrows=legal)


def default_value(problem: Problem, field: str, legal: Legal) -> Choice:
    """What a field is where nothing is said: the framework's default if that is legal, and else the plainest."""
    default = problem.framework.usual.get(field, getattr(SIMPLEST, field))
    return default if legal.allows(default) or not legal.values else legal.values[0]


def completed(problem: Problem, stated: Mapping[str, Choice], *, checked: bool = False) -> Recipe:
    """A recipe with its usual value in every field that is not stated."""
    values: dict[str, Any] = dict(stated)
    for field in RULES:
        if field not in values:
            values[field] = default_value(problem, field, legal_values(problem, field, values))
        if checked and not (legal := legal_values(problem, field, values)).allows(values[field]):
            raise BadInput(legal.refusal(field, values[field]))
    return Recipe(**values)


def check_recipe(problem: Problem, recipe: Recipe, *, for_trials: bool = False) -> None:
    """Raise BadInput with the first rule that the job or the recipe breaks."""
    check_job(problem)
    if for_trials:
        check_trainable(problem)
    values = recipe.values
    for field in RULES:
        legal = legal_values(problem, field, values, for_trials=for_trials)
        if not legal.allows(values[field]):
            raise BadInput(legal.refusal(field, values[field]))


def check_exportable(problem: Problem, recipe: Recipe) -> None:
    """Raise BadInput unless the framework can be told to run just this."""
    check_recipe(problem, recipe, for_trials=problem.framework.built_in)
    if refusal := unlaunchable(problem, recipe):
        raise BadInput(refusal)


def unlaunchable(problem: Problem, recipe: Recipe) -> str | None:
    """The first rule of the trainer's or of the export's that a legal recipe breaks."""
    values, framework = recipe.values, problem.framework
    of_target = (field for field in RULES if limits_of(framework.name, field))
    for field in TRAINER_LIMITS if framework.built_in else of_target:
        if not (legal := legal_values(problem, field, values, limited=True)).allows(values[field]):
            return legal.refusal(field, values[field])
    return None


def broken_limit(problem: Problem, recipe: Recipe) -> str | None:
    """The same, if the trainer is who would run it."""
    return unlaunchable(problem, recipe) if problem.framework.built_in else None


def may_be_advised(problem: Problem, recipe: Recipe, instead_of: tuple[Problem, Recipe]) -> bool:
    """Return whether a changed problem or recipe is legal, and can be exported if the one that it replaces can."""
    try:
        check_recipe(problem, recipe)
    except BadInput:
        return False
    if unlaunchable(problem, recipe) and not unlaunchable(*instead_of):
        return False
    return stays_expressible(problem, instead_of[0])


def stays_expressible(problem: Problem, original: Problem) -> bool:
    """Return whether a changed model or job gives the export no new reason to refuse it."""
    target = problem.framework.name
    return set(inexpressible(problem, target)) <= set(inexpressible(original, target))


def adjusted(problem: Problem, recipe: Recipe, changes: Mapping[str, Choice]) -> Recipe:
    """The recipe with these changes, and the usual value in any later field that they make illegal.

    Raises BadInput if a change is itself illegal, or leaves some field without a legal value.
    """
    values: dict[str, Any] = replace(recipe, extra=()).values | dict(changes)
    for field, value in values.items():
        legal = legal_values(problem, field, values)
        if not legal.allows(value):
            if field in changes or not legal.values:
                raise BadInput(legal.refusal(field, value))
            values[field] = default_value(problem, field, legal)
    changed = Recipe(**values, extra=recipe.extra)
    if (refusal := unlaunchable(problem, changed)) and not unlaunchable(problem, recipe):
        raise BadInput(refusal)
    return changed
