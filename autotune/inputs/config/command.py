"""Limit a sweep of `trainer=command` to the fields that reach the user's script.

A trial that varied any other field would be labelled with a setting that it did not run.
"""

import re
from collections.abc import Collection, Iterator

from autotune.frameworks import TARGET_NAMES
from autotune.frameworks.targets import target_of
from autotune.schema.errors import BadInput, suggest
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, RECIPE_FIELDS, SIMPLEST, Axes, Recipe, as_typed
from autotune.schema.template import OF_THE_EXPORT, OF_THE_JOB, OF_THE_TRIAL, OFF, Template

# With one of these, the script can keep its global batch when the micro-batch changes.
GLOBAL_BATCH_FIELDS = ("accumulation_steps", "global_batch", "recipe", *OF_THE_EXPORT)
# This matches $DATA, $DATA/text and --data=$DATA.
SHELL_VARIABLE = re.compile(r"(?:[\w.+-]+=)?(?P<name>\$[A-Za-z_]\w*)(?:/\S*)?")


def fields_passed_on(template: Template, problem: Problem, switches: Collection[str]) -> set[str]:
    """Return the recipe's fields and switches whose values the command gives to the script."""
    recipe_fields = [*RECIPE_FIELDS, *(EXTRA_PREFIX + name for name in switches)]
    _check_fields_exist(template, [*recipe_fields, *OF_THE_JOB, *OF_THE_TRIAL, *OF_THE_EXPORT])
    passed = set(recipe_fields)
    if "recipe" not in template.fields:
        passed &= template.fields
    if template.uses_the_export:
        passed |= _exported_fields(template, problem)
    return passed


def _check_fields_exist(template: Template, known: list[str]) -> None:
    unknown = template.fields.difference(known)
    if not unknown:
        return
    name = min(unknown)
    if name.startswith(EXTRA_PREFIX):
        raise BadInput(
            f"trainer.command has {{{name}}}, which has no values. Add some, as recipe.{name}=a,b."
        )
    raise BadInput(f"trainer.command has {{{name}}}, which is not a field. {suggest(name, known)}")


def _exported_fields(template: Template, problem: Problem) -> set[str]:
    """Return the recipe fields that the framework's export sets. Raise BadInput if it has none."""
    target = target_of(problem.framework)
    if target is None:
        field = min(template.fields.intersection(OF_THE_EXPORT))
        raise BadInput(
            f"{{{field}}} in trainer.command is a part of an export, "
            f"and framework={problem.framework.name} has none. "
            f"Add framework= with one of {', '.join(TARGET_NAMES)}, or use {{recipe}}."
        )
    return set(RECIPE_FIELDS).difference(target.left_to_the_script)


def narrow_axes(
    axes: Axes,
    passed: Collection[str],
    problem: Problem,
    baseline: Recipe | None,
    typed_keys: Collection[str],
) -> tuple[Axes, list[str]]:
    """Return the axes with only the `passed` fields searched, and notes for the user.

    The script is assumed to run any other field at its pinned value, or else the baseline's, or
    else the default. `axes` holds the switches too. `typed_keys` were on the command line.
    """
    kept = dict(axes)
    left_out = []
    for field, values in axes.items():
        if field in passed:
            continue
        is_searched = values is None or len(values) > 1
        if field.startswith(EXTRA_PREFIX) or (is_searched and f"recipe.{field}" in typed_keys):
            raise BadInput(
                f"recipe.{field} does not reach the script. "
                f"Put {{{field}}} or {{recipe}} in trainer.command."
            )
        if is_searched:
            left_out.append(field)
        if baseline:
            baseline_value = baseline.values[field]
            if values and not is_searched and values != (baseline_value,):
                raise BadInput(
                    f"recipe.{field}={as_typed(*values)} and "
                    f"baseline.{field}={as_typed(baseline_value)} would run the same command. "
                    f"Put {{{field}}} in trainer.command, or make them the same."
                )
            # A balancing that is the framework's default yields to another optimizer or ZeRO stage.
            yields = field == "balanced_muon" and problem.framework.usual.get(field)
            kept[field] = () if yields and baseline_value and not values else (baseline_value,)
        elif is_searched:
            kept[field] = (problem.cluster.default_precision,) if field == "precision" else ()
    if not left_out:
        return kept, []
    note = f"Not searched, since trainer.command does not pass them on: {', '.join(left_out)}."
    return kept, [note]


def check_on_off_fields(template: Template, axes: Axes, baseline: Recipe | None) -> None:
    """Raise BadInput if a field that the command only turns on or off has several values for on.

    For example, {zero:--fsdp} gives the same word for stages 1, 2 and 3.
    """
    if "recipe" in template.fields:
        return
    for field in sorted(template.on_or_off & axes.keys()):
        values = set(axes[field] or ())
        if baseline:
            values.add(baseline.values[field])
        has_many_values = axes[field] is None and not isinstance(SIMPLEST.values[field], bool)
        if has_many_values or len(values.difference(OFF)) > 1:
            raise BadInput(
                f"In trainer.command, {{{field}:...}} is only on or off, so several values of "
                f"recipe.{field} would run the same command. List the value for off and the one "
                "that it stands for, as in recipe.zero=0,3."
            )


def command_warnings(template: Template, switches: Axes) -> Iterator[str]:
    """Yield a note on each part of the command that may not do what the user expects."""
    if "micro_batch" in template.fields and template.fields.isdisjoint(GLOBAL_BATCH_FIELDS):
        yield (
            "trainer.command has {micro_batch} without {accumulation_steps} or {global_batch}. "
            "Unless the script itself accumulates to job.global_batch, its steps differ in size "
            "and every speed will be wrong."
        )
    for word in template.words:
        if variable := SHELL_VARIABLE.fullmatch(word):
            yield (
                "trainer.command runs without a shell, "
                f"so the script gets {variable['name']} unexpanded."
            )
    if switches:
        listed = " ".join(f"{name}={as_typed(*values or ())}" for name, values in switches.items())
        yield f"No prediction includes your switches: {listed}."
