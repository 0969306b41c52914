"""The rule of `recipe.technique`, and what a technique leaves legal for the later fields."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, get_args

from autotune.rules.fields.table import RuleTable
from autotune.rules.legal import Legal
from autotune.schema.plugin import Description
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, Choice, Precision, as_typed
from autotune.workload.blocks.experts import EXPERTS_PATH

WIDE_PRECISIONS = tuple(name for name in get_args(Precision) if name not in LOW_PRECISIONS)

RULES = RuleTable()


class Need(NamedTuple):
    """These are the values that a technique allows for one field, and why."""

    field: str
    values: tuple[Choice, ...]
    reason: str = ""


OF_CHANGED_MATRICES = (
    Need("tp", (1,), "it changes whole matrices, and tp splits them"),
    Need("precision", WIDE_PRECISIONS, "a precision under 16 bits replaces the same layers"),
)


@RULES.add
def _technique(problem: Problem) -> Legal:
    names = [plugin.name for plugin in problem.plugins]
    legal = Legal((None, *names), "no plug-in of that name is loaded", searched=(None,))
    for name in names:
        refusal = _refusal(problem, problem.technique(name))
        if refusal:
            legal = legal.without(name, refusal.rstrip("."))
    return legal


def _refusal(problem: Problem, technique: Description) -> str | None:
    """Return why the technique cannot run the problem in any recipe, or None if it can."""
    if technique.refusal or not technique.matrices:
        return technique.refusal
    model, patterns = problem.model, ", ".join(technique.matrices)
    paths = model.stack.matrices
    if not any(map(technique.changes, paths)):
        return f"its matrices ({patterns}) match none of {model.name}'s: {', '.join(paths)}"
    if EXPERTS_PATH in paths and technique.changes(EXPERTS_PATH):
        return (
            f"its matrices ({patterns}) include {model.name}'s routed experts, "
            "whose grouped matmul a plug-in cannot change"
        )
    if problem.job.adapter != "none":
        return f"it changes linear layers that job.adapter={problem.job.adapter} would freeze"
    return None


def _needs(technique: Description, field: str) -> list[Need]:
    """Return what the technique needs of the field, with what follows from its matrices."""
    needs = [Need(name, values) for name, values in technique.needs if name == field]
    if technique.matrices:
        needs += [need for need in OF_CHANGED_MATRICES if need.field == field]
    return needs


def is_narrowed(problem: Problem, field: str) -> bool:
    """Return whether any of the problem's techniques limits the field."""
    return any(_needs(problem.technique(plugin.name), field) for plugin in problem.plugins)


def precision_for(problem: Problem, technique: Choice, default: Choice) -> Choice:
    """Return the default precision, or if the technique rules that out, the first that it needs."""
    if technique is None:
        return default
    needed = dict(problem.technique(str(technique)).needs).get("precision", (default,))
    return default if default in needed else needed[0]


def within_technique(
    legal: Legal, problem: Problem, field: str, earlier: Mapping[str, Choice]
) -> Legal:
    """Return the part of what is legal that the recipe's technique allows."""
    name = earlier.get("technique")
    if name is None or field == "technique":
        return legal
    for need in _needs(problem.technique(str(name)), field):
        legal = _within(legal, need, str(name))
    return legal


def _within(legal: Legal, need: Need, name: str) -> Legal:
    rule = f"technique={name} needs {need.field}={as_typed(*need.values)}"
    if need.reason:
        rule += f", since {need.reason}"
    # Some fields allow more than they list, such as any share of the layers.
    allowed = dict.fromkeys((*legal.values, *filter(legal.allows, need.values)))
    values = tuple(value for value in allowed if value in need.values)
    searched = tuple(value for value in legal.searched or () if value in values)
    if values == legal.values and not (legal.allows_any or legal.broken_rule):
        return legal
    return replace(
        legal,
        values=values,
        rule=rule,
        searched=searched or None,
        allows_any=False,
        broken_rule=None,
        is_long=False,
        wider=legal,
    )
