"""What the prior says of one recipe, on the page of a sweep or of a plan."""

from collections.abc import Mapping, Sequence

from autotune.display.report import charts
from autotune.display.report.page import Block, Chart, Lines
from autotune.display.text.reasons import TIME_NAMES
from autotune.priors.account import account_of
from autotune.priors.findings import Finding, findings_of
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe, as_typed
from autotune.schema.trial import Trial
from autotune.schema.units import format_bytes, format_seconds


def breakdown(recipes: Mapping[str, tuple[Problem, Recipe]]) -> list[Block]:
    """Of each kind of recipe, such as the winner and the baseline."""
    accounts = {kind: account_of(*each) for kind, each in recipes.items()}
    times_s = {
        kind: {TIME_NAMES.get(name, name): time_s for name, time_s in account.time_s.items()}
        for kind, account in accounts.items()
    }
    sizes_bytes = {kind: account.fullest.memory_bytes for kind, account in accounts.items()}
    steps = " against ".join(format_seconds(sum(each.values())) for each in times_s.values())
    peaks = " against ".join(format_bytes(sum(each.values())) for each in sizes_bytes.values())
    return [
        Chart(
            "A step's time",
            f"Predicted by the prior alone: {steps}. Communication counts only where compute does not hide it.",
            charts.parts(times_s, format_seconds),
        ),
        Chart(
            "Memory at the peak",
            f"Predicted by the prior alone, on the rank that uses most: {peaks}.",
            charts.parts(sizes_bytes, format_bytes),
        ),
    ]


def findings(problem: Problem, recipe: Recipe, trials: Sequence[Trial] = ()) -> list[Block]:
    alike = [trial for trial in trials if trial.model == problem.model]
    found = (
        each
        for each in findings_of(problem, recipe)
        if not any(_overrules(one, each, recipe) for one in alike)
    )
    lines = [(finding.rule, finding.message) for finding in found]
    if not lines:
        return [
            Lines(
                [("None", "no sizing rule has an untried fix that is predicted to gain and to fit")]
            )
        ]
    return [
        Lines(
            [*lines, ("", "Each gain is predicted, and for that fix alone. A trial overrules it.")]
        )
    ]


def _overrules(trial: Trial, finding: Finding, recipe: Recipe) -> bool:
    """It ran that fix, or ran out of memory with other values of the same fields."""
    changes = {
        f"recipe.{field}": as_typed(value)
        for field, value in trial.recipe.changes_from(recipe).items()
    }
    fix = dict(each.split("=", 1) for each in finding.fix)
    return changes == fix or (trial.outcome.status == "oom" and changes.keys() == fix.keys())
