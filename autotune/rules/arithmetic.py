"""A recorded run must satisfy this much to be estimated. It did run, so no other rule applies."""

from autotune.rules.hybrids import sizes_split_by_tp
from autotune.rules.legal import apply_rule
from autotune.rules.recipes import RULES
from autotune.schema.errors import BadInput
from autotune.schema.layer_pattern import ATTENTION
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.stages import STAGE_FIELDS


def check_arithmetic(problem: Problem, recipe: Recipe, stated_dp: float | None = None) -> None:
    """Raise BadInput unless the recipe divides up the model, the batch and the cluster."""
    model, cluster, batch = problem.model, problem.cluster, problem.job.global_batch
    dp, replica_ranks = problem.dp(recipe), recipe.tp * recipe.cp * recipe.pp
    if (stated_dp or dp) * replica_ranks != cluster.devices:
        raise BadInput(
            f"dp x tp x cp x pp must be devices={cluster.devices}, "
            f"and tp x cp x pp is {replica_ranks}."
        )
    if batch % (recipe.micro_batch * dp):
        raise BadInput(
            f"micro_batch x dp = {recipe.micro_batch} x {dp} must divide global_batch={batch}."
        )
    heads = {"heads": model.heads} if model.has(ATTENTION) else {}
    for name, size in (heads | sizes_split_by_tp(model)).items():
        if size % recipe.tp:
            raise BadInput(f"tp={recipe.tp} must divide {name}={size}.")
    if recipe.pp * recipe.vpp > model.layers + 2:
        raise BadInput(
            f"pp x vpp = {recipe.pp} x {recipe.vpp} is more than {model.layers} layers can fill."
        )
    if max(1, model.experts) % recipe.ep or cluster.devices // recipe.pp % recipe.ep:
        raise BadInput(f"ep={recipe.ep} must divide experts={model.experts} and devices / pp.")
    for group in (recipe.shard_group, recipe.secondary_shard_group):
        if group and dp * recipe.cp % group:
            raise BadInput(f"A shard group of {group} must divide dp x cp = {dp * recipe.cp}.")
    for field in STAGE_FIELDS:
        value = getattr(recipe, field)
        if value is not None or cluster.pools:
            apply_rule(RULES[field], problem, recipe.values).check(field, value)
    if recipe.zero not in range(4):
        raise BadInput(f"zero={recipe.zero} must be from 0 to 3.")
    if recipe.precision not in ("fp32", *cluster.formats) and cluster.platform != "cpu":
        device = cluster.lacking(recipe.precision)
        raise BadInput(f"{device} does not run precision={recipe.precision} natively.")
