"""The general rules are narrowed here to what a framework has, and to what trials can run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.frameworks.limits import FieldLimit
from autotune.frameworks.native.limits import TRAINER_LIMITS, TRAINER_RUNS, check_trainable
from autotune.frameworks.targets import target_of
from autotune.frameworks.transformers.trials import TRIAL_LIMITS, check_trainable_in_transformers
from autotune.rules.fields.plugins import is_narrowed, within_technique
from autotune.rules.jobs import check_job
from autotune.rules.legal import Legal, apply_rule, fields_read_by_rule
from autotune.rules.recipes import RULES
from autotune.schema.errors import BadInput
from autotune.schema.framework import Framework
from autotune.schema.problem import Problem
from autotune.schema.recipe import (
    IMPLIED_FIELDS,
    RECIPE_FIELDS,
    SIMPLEST,
    Axes,
    Choice,
    Recipe,
    as_typed,
)
from autotune.schema.request import Request

# The built-in trainer keeps to this one's rules, whichever framework it stands in for.
TEXTBOOK = Framework()


def fields_read(problem: Problem, field: str, *, limited: bool = False) -> tuple[str, ...]:
    """Return the earlier fields that decide what is legal for this one."""
    names = list(fields_read_by_rule(RULES[field]))
    names += [switch for switch, needs in problem.framework.needs.items() if field in needs]
    if is_narrowed(problem, field):
        names.append("technique")
    if limited:
        if field in TRAINER_LIMITS:
            names += TRAINER_LIMITS[field].reads
        for limit in (*_target_limits(problem, field), *_transformers_limits(problem, field)):
            names += limit.reads
    return tuple(dict.fromkeys(names))


def legal_values(
    problem: Problem,
    field: str,
    earlier: Mapping[str, Choice],
    *,
    for_trials: bool = False,
    limited: bool = False,
    unexportable: bool = False,
) -> Legal:
    """Return what the general rule and the framework's profile allow, given the earlier fields.

    Args:
        for_trials: Also leave out what the problem's trials cannot run.
        limited: Also keep to the limits of the framework's target.
        unexportable: Of those limits, skip the ones that only the export has.
    """
    legal = within_technique(apply_rule(RULES[field], problem, earlier), problem, field, earlier)
    if legal.values == (getattr(SIMPLEST, field),) and not legal.broken_rule:
        return legal  # the technique does not apply, so there is nothing to narrow
    legal = _within_profile(legal, problem.framework, field, earlier)
    if limited:
        for limit in _target_limits(problem, field):
            if not (unexportable and limit.export_only):
                legal = limit.narrow(legal, problem, earlier)
    if for_trials:
        legal = _within_trials(legal, problem, field, earlier)
    return legal


def _target_limits(problem: Problem, field: str) -> Sequence[FieldLimit]:
    target = target_of(problem.framework)
    return target.limits_by_field[field] if target else ()


def _transformers_limits(problem: Problem, field: str) -> Sequence[FieldLimit]:
    if not problem.trials_in_transformers:
        return ()
    return [limit for limit in TRIAL_LIMITS if limit.field == field]


def _within_profile(
    legal: Legal, framework: Framework, field: str, earlier: Mapping[str, Choice]
) -> Legal:
    if field in framework.choices and not legal.implied:
        # Null is no technique, so a profile that lists fp8's scalings need not list it for MX.
        choices = (None, *framework.choices[field])
        legal = legal.narrowed(choices, f"{framework.name} does not have it")
    for switch, needs in framework.needs.items():
        if field in needs and earlier[switch] != getattr(SIMPLEST, switch):
            rule = (
                f"in {framework.name}, {switch}={as_typed(earlier[switch])} "
                f"needs {field}={as_typed(*needs[field])}"
            )
            legal = legal.narrowed(needs[field], rule)
    return legal


def _within_trials(
    legal: Legal, problem: Problem, field: str, earlier: Mapping[str, Choice]
) -> Legal:
    if problem.trials_in_transformers:  # they run what the export writes
        for limit in (*_target_limits(problem, field), *_transformers_limits(problem, field)):
            legal = limit.narrow(legal, problem, earlier)
        return legal
    if not problem.framework.built_in:
        textbook = apply_rule(RULES[field], replace(problem, framework=TEXTBOOK), earlier)
        if not (textbook.allows_any or textbook.broken_rule):
            legal = legal.narrowed(textbook.values, f"in trials, {textbook.rule}")
    if field in TRAINER_LIMITS:
        legal = TRAINER_LIMITS[field].narrow(legal, problem, earlier)
    implemented = TRAINER_RUNS[field]
    if implemented is None:
        return legal
    return legal.narrowed(
        implemented, "trials cannot run it, though `autotune plan` can estimate it"
    )


def default_value(problem: Problem, field: str, legal: Legal) -> Choice:
    """Return the framework's default for the field if that is legal, or else the simplest value."""
    default = legal.default or problem.framework.usual.get(field, getattr(SIMPLEST, field))
    if legal.allows(default) or not legal.values:
        return default
    return legal.values[0]


def _runnable_default(problem: Problem, field: str, earlier: Mapping[str, Choice]) -> Choice:
    """Return the field's default, but never a usual value that the framework's release refuses."""
    legal = legal_values(problem, field, earlier)
    if field in problem.framework.usual:
        limited = legal_values(problem, field, earlier, limited=True, unexportable=True)
        if limited.values:
            legal = limited
    return default_value(problem, field, legal)


def yielding_defaults(problem: Problem, axes: Axes) -> dict[str, tuple[Choice, ...]]:
    """Return what to try for each unstated field whose usual value rules out what is asked.

    Null comes first. For example, a usual `loss_kernel=chunked` yields to `fused_loss=false`, and
    is tried beside null for `fused_loss=auto`.
    """
    yielding: dict[str, tuple[Choice, ...]] = {}
    for field, implied in IMPLIED_FIELDS.items():
        usual, asked = problem.framework.usual.get(field), axes.get(implied, ())
        if usual is None or axes.get(field, ()) != ():
            continue
        left = _implied_values(problem, field, usual)
        if asked is None:
            asked = _implied_values(problem, field, None).values
        if not all(map(left.allows, asked)):
            yielding[field] = (None, usual)
    return yielding


def _implied_values(problem: Problem, field: str, value: Choice) -> Legal:
    """Return what this value leaves legal for the field that it implies."""
    return legal_values(problem, IMPLIED_FIELDS[field], SIMPLEST.values | {field: value})


def completed(problem: Problem, stated: Mapping[str, Choice], *, checked: bool = False) -> Recipe:
    """Return the recipe that has its default in every field that is not stated.

    If it is to be `checked`, raise BadInput at the first value that is illegal.
    """
    values: dict[str, Any] = dict(stated)
    asked: Axes = {field: (value,) for field, value in stated.items()}
    values |= dict.fromkeys(yielding_defaults(problem, asked))
    for field in RECIPE_FIELDS:
        if field not in values:
            values[field] = _runnable_default(problem, field, values)
        if checked:
            legal_values(problem, field, values).check(field, values[field])
    return Recipe(**values)


def adjusted(problem: Problem, recipe: Recipe, changes: Mapping[str, Choice]) -> Recipe:
    """Return the recipe with these changes, and the default in any field that they make illegal.

    Raise BadInput if a change is itself illegal, leaves some field without a legal value, or breaks
    a limit where the recipe broke none.
    """
    values: dict[str, Any] = replace(recipe, extra=()).values | dict(changes)
    for field, implied in IMPLIED_FIELDS.items():
        if implied in changes and field not in changes:
            is_kept = _implied_values(problem, field, values[field]).allows(changes[implied])
            values[field] = values[field] if is_kept else None
    for field, value in values.items():
        legal = legal_values(problem, field, values)
        if legal.allows(value):
            continue
        if field in changes or not legal.values:
            raise BadInput(legal.refusal(field, value))
        values[field] = _runnable_default(problem, field, values)
    changed = Recipe(**values, extra=recipe.extra)
    refusal = unlaunchable(problem, changed)
    if refusal and not unlaunchable(problem, recipe):
        raise BadInput(refusal)
    return changed


def check_trials_can_run(problem: Problem) -> None:
    """Raise BadInput if the problem's trials cannot run it, whatever the recipe."""
    if problem.trials_in_transformers:
        check_trainable_in_transformers(problem)
    else:
        check_trainable(problem)


def check_recipe(problem: Problem, recipe: Recipe, *, for_trials: bool = False) -> None:
    """Raise BadInput with the first rule that the job or the recipe breaks."""
    check_job(problem)
    if for_trials:
        check_trials_can_run(problem)
    values = recipe.values
    for field in RECIPE_FIELDS:
        legal_values(problem, field, values, for_trials=for_trials).check(field, values[field])


def check_exportable(problem: Problem, recipe: Recipe, stated: Sequence[str] = ()) -> None:
    """Raise BadInput unless the framework can be told to run exactly this recipe.

    A field that the user has `stated` is blamed before one that a plan chose.
    """
    check_recipe(problem, recipe, for_trials=problem.framework.built_in)
    if refusal := unlaunchable(problem, recipe, stated) or unlaunchable(problem, recipe):
        raise BadInput(refusal)


def why_not_exported(request: Request, recipe: Recipe) -> str | None:
    """Return why the export would refuse the recipe, or None if it would not.

    It is also None for the built-in trainer, and for a framework that has no export at all.
    """
    framework = request.problem.framework
    target = target_of(framework)
    if target is None or framework.built_in:
        return None
    try:
        check_exportable(request.problem, recipe)
        target.export(request.run_to_export(recipe))
    except BadInput as error:
        return str(error)
    return None


def unlaunchable(
    problem: Problem, recipe: Recipe, fields: Sequence[str] = RECIPE_FIELDS
) -> str | None:
    """Return the first limit of the framework's target that a legal recipe breaks, if any."""
    values = recipe.values
    for field in fields:
        if not _target_limits(problem, field):
            continue
        legal = legal_values(problem, field, values, limited=True)
        if not legal.allows(values[field]):
            return legal.refusal(field, values[field])
    return None


def broken_limit(problem: Problem, recipe: Recipe) -> str | None:
    """Return the first limit that the recipe breaks, if its framework is the built-in trainer."""
    return unlaunchable(problem, recipe) if problem.framework.built_in else None


def may_be_advised(problem: Problem, recipe: Recipe, instead_of: tuple[Problem, Recipe]) -> bool:
    """Return whether a changed problem or recipe is legal, and as exportable as the original."""
    try:
        check_recipe(problem, recipe)
    except BadInput:
        return False
    original_problem, original_recipe = instead_of
    if unlaunchable(problem, recipe) and not unlaunchable(original_problem, original_recipe):
        return False
    return stays_expressible(problem, original_problem)


def stays_expressible(problem: Problem, original: Problem) -> bool:
    """Return whether a changed model or job gives the export no new reason to refuse it."""
    target = target_of(problem.framework)
    if target is None:
        return True
    return set(target.inexpressible(problem)) <= set(target.inexpressible(original))
