"""A plug-in's technique may change the passes of a step, and with them the FLOPs of MFU."""

from dataclasses import replace

from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.technique_cost import Cost
from autotune.workload.passes import FORWARD, Pass, Workload


def changed_passes(workload: Workload, cost: Cost) -> tuple[Pass, ...]:
    """Return the passes that each micro-batch makes under a technique of this cost."""
    passes = workload.passes
    if not cost.has_backward:
        passes = tuple(FORWARD if one_pass.has_backward else one_pass for one_pass in passes)
    return passes + (FORWARD,) * (cost.forward_passes - 1)


def model_flops_per_token(problem: Problem, recipe: Recipe) -> int:
    """Return a token's FLOPs in the recipe's passes. Every matrix counts as a plain one."""
    if recipe.technique is None:
        return problem.flops_per_token
    passes = changed_passes(problem.workload, problem.technique(recipe.technique).cost)
    return replace(problem.workload, passes=passes).flops_per_token(problem.job.attended_len)
