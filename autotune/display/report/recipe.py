"""Show what the prior says of one recipe, on the page of a sweep or of a plan."""

from collections.abc import Mapping, Sequence

from autotune.display.report import charts
from autotune.display.report.page import Chart, Content, Lines
from autotune.display.text.reasons import TIME_NAMES
from autotune.priors.account import account_of
from autotune.priors.findings import Finding, findings_of
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe, as_typed
from autotune.schema.trial import Trial
from autotune.schema.units import format_bytes, format_seconds


def breakdown_section(recipes: Mapping[str, tuple[Problem, Recipe]]) -> list[Content]:
    """Return charts of where time and memory go. The keys are roles, such as "winner"."""
    times_s = {}
    sizes_bytes = {}
    for role, (problem, recipe) in recipes.items():
        account = account_of(problem, recipe)
        times_s[role] = {TIME_NAMES.get(name, name): part for name, part in account.time_s.items()}
        sizes_bytes[role] = account.fullest.memory_bytes
    steps = " against ".join(format_seconds(sum(parts.values())) for parts in times_s.values())
    peaks = " against ".join(format_bytes(sum(parts.values())) for parts in sizes_bytes.values())
    return [
        Chart(
            "A step's time",
            f"Predicted by the prior alone: {steps}. "
            "Communication counts only where compute does not hide it.",
            charts.breakdown_bars(times_s, format_seconds),
        ),
        Chart(
            "Memory at the peak",
            f"Predicted by the prior alone, on the rank that uses most: {peaks}.",
            charts.breakdown_bars(sizes_bytes, format_bytes),
        ),
    ]


def findings_section(
    problem: Problem, recipe: Recipe, trials: Sequence[Trial] = ()
) -> list[Content]:
    """Return the recipe's sizing findings, without those that one of the trials overrules."""
    same_model = [trial for trial in trials if trial.model == problem.model]
    lines = [
        (finding.rule, finding.message)
        for finding in findings_of(problem, recipe)
        if not any(_overrules(trial, finding, recipe) for trial in same_model)
    ]
    if lines:
        lines.append(("", "Each gain is predicted, and for that fix alone. A trial overrules it."))
    else:
        lines = [("None", "no sizing rule has an untried fix that is predicted to gain and to fit")]
    return [Lines(lines)]


def _overrules(trial: Trial, finding: Finding, recipe: Recipe) -> bool:
    """Return whether the trial ran the fix, or ran out of memory with other values of its keys."""
    changes = {
        f"recipe.{field}": as_typed(value)
        for field, value in trial.recipe.changes_from(recipe).items()
    }
    fix = dict(override.split("=", 1) for override in finding.fix)
    return changes == fix or (trial.outcome.status == "oom" and changes.keys() == fix.keys())
