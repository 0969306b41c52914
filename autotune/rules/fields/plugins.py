"""The rule of `recipe.technique`, whose values are the plug-ins that the user has named."""

from collections.abc import Mapping

from autotune.rules.fields.table import RuleTable
from autotune.rules.legal import Legal
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice, as_typed

RULES = RuleTable()


@RULES.add
def _technique(problem: Problem) -> Legal:
    names = [plugin.name for plugin in problem.plugins]
    legal = Legal((None, *names), "no plug-in of that name is loaded", searched=(None,))
    for name in names:
        refusal = problem.technique(name).refusal
        if refusal:
            legal = legal.narrowed([value for value in legal.values if value != name], refusal)
    return legal


def within_technique(
    legal: Legal, problem: Problem, field: str, earlier: Mapping[str, Choice]
) -> Legal:
    """Return the part of what is legal that the recipe's technique allows."""
    name = earlier.get("technique")
    if name is None or field == "technique":
        return legal
    allowed = dict(problem.technique(str(name)).needs).get(field)
    if allowed is None:
        return legal
    return legal.narrowed(allowed, f"technique={name} needs {field}={as_typed(*allowed)}")
