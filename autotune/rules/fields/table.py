"""A table holds the rules of one file. The functions below it serve several files."""

from collections.abc import Callable

from autotune.rules.legal import Legal
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS

Rule = Callable[..., Legal]


class RuleTable(dict[str, Rule]):
    """Rules by the name of their recipe field."""

    def add(self, function: Rule) -> Rule:
        """Register the function `_FIELD` as the rule of that recipe field."""
        field = function.__name__.removeprefix("_")
        assert field in RECIPE_FIELDS, f"{field} is not a recipe field"
        self[field] = function
        return function


def switch(can_be_on: bool, rule: str) -> Legal:
    """Return the values of a field that may always be off."""
    return Legal((False, True) if can_be_on else (False,), rule)


def is_gpu(problem: Problem) -> bool:
    """Return whether the cluster's devices are NVIDIA's or AMD's GPUs."""
    return problem.cluster.platform in ("cuda", "rocm")
