"""`trainer=command`: only what reaches the user's script is searched, or a trial would bear a false label."""

import re
from collections.abc import Collection, Iterator

from autotune.frameworks.limits import LEFT_TO_THE_SCRIPT
from autotune.schema.errors import BadInput, suggest
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, RECIPE_FIELDS, SIMPLEST, Axes, Recipe, as_typed
from autotune.schema.template import OF_THE_EXPORT, OF_THE_JOB, OF_THE_TRIAL, OFF, Template


def passed_on(template: Template, problem: Problem, switches: Collection[str]) -> set[str]:
    """The recipe's fields and switches that the script is told."""
    of_the_recipe = [*RECIPE_FIELDS, *(EXTRA_PREFIX + name for name in switches)]
    known = [*of_the_recipe, *OF_THE_JOB, *OF_THE_TRIAL, *OF_THE_EXPORT]
    for name in sorted(template.fields - {*known}):
        if name.startswith(EXTRA_PREFIX):
            raise BadInput(
                f"trainer.command has {{{name}}}, which has no values. Add some, as recipe.{name}=a,b."
            )
        raise BadInput(
            f"trainer.command has {{{name}}}, which is not a field. {suggest(name, known)}"
        )
    passed = {
        name for name in of_the_recipe if name in template.fields or "recipe" in template.fields
    }
    if not template.uses_the_export:
        return passed
    if (framework := problem.framework.name) not in LEFT_TO_THE_SCRIPT:
        field = min(template.fields & {*OF_THE_EXPORT})
        raise BadInput(
            f"{{{field}}} in trainer.command is a part of an export, and framework={framework} has none. "
            f"Add framework= with one of {', '.join(LEFT_TO_THE_SCRIPT)}, or use {{recipe}}."
        )
    return passed | {*RECIPE_FIELDS} - {*LEFT_TO_THE_SCRIPT[framework]}


def narrowed(
    axes: Axes,
    passed: Collection[str],
    problem: Problem,
    baseline: Recipe | None,
    typed: Collection[str],
) -> tuple[Axes, list[str]]:
    """The script is taken to run any other field as it is pinned, as the baseline has it, or as is usual.

    `axes` holds the switches too, and `typed` the keys of the command line. Returns notes for the user too.
    """
    kept, left_out = dict(axes), []
    for field, values in axes.items():
        if field in passed:
            continue
        is_searched = values is None or len(values) > 1
        if field.startswith(EXTRA_PREFIX) or (is_searched and f"recipe.{field}" in typed):
            raise BadInput(
                f"recipe.{field} does not reach the script. Put {{{field}}} or {{recipe}} in trainer.command."
            )
        if baseline:
            kept[field] = own = (baseline.values[field],)
            if values and not is_searched and values != own:
                raise BadInput(
                    f"recipe.{field}={as_typed(*values)} and baseline.{field}={as_typed(*own)} would run alike. "
                    f"Put {{{field}}} in trainer.command, or make them the same."
                )
        elif is_searched:
            kept[field] = (problem.cluster.default_precision,) if field == "precision" else ()
        left_out += [field] * is_searched
    return kept, [
        f"Not searched, since trainer.command does not pass them on: {', '.join(left_out)}."
    ] * bool(left_out)


def check_told_apart(template: Template, axes: Axes, baseline: Recipe | None) -> None:
    """{zero:--fsdp} is the same word for stages 1, 2 and 3."""
    if "recipe" in template.fields:
        return
    for field in sorted(template.on_or_off & axes.keys()):
        values = {*(axes[field] or ()), *([baseline.values[field]] if baseline else [])}
        is_open = axes[field] is None and not isinstance(SIMPLEST.values[field], bool)
        if is_open or len(values - {*OFF}) > 1:
            raise BadInput(
                f"In trainer.command, {{{field}:...}} is only on or off, so several values of recipe.{field} would run "
                "alike. List the value for off and the one that it stands for, as in recipe.zero=0,3."
            )


def cautions(template: Template, switches: Axes) -> Iterator[str]:
    keeps_the_batch = template.fields & {
        "accumulation_steps",
        "global_batch",
        "recipe",
        *OF_THE_EXPORT,
    }
    if "micro_batch" in template.fields and not keeps_the_batch:
        yield (
            "trainer.command has {micro_batch} without {accumulation_steps} or {global_batch}. Unless the script "
            "itself accumulates to job.global_batch, its steps differ in size and every speed will be wrong."
        )
    for word in template.words:
        if variable := re.fullmatch(r"(?:[\w.+-]+=)?(\$[A-Za-z_]\w*)(?:/\S*)?", word):
            yield f"trainer.command runs without a shell, so the script gets {variable[1]} as those very letters."
    if switches:
        listed = " ".join(f"{name}={as_typed(*values or ())}" for name, values in switches.items())
        yield f"No prediction includes your switches: {listed}."
