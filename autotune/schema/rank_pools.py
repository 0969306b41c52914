"""Say which pool of a mixed cluster each rank of a run lies on."""

from autotune.schema.cluster import Cluster
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe


def rank_pools(problem: Problem, recipe: Recipe) -> list[str]:
    """Return the name of each rank's pool. On a cluster of one kind, the list is empty."""
    ranks_in_a_replica = recipe.tp * recipe.cp
    return [
        name
        for replicas in problem.stage_pools(recipe)
        for name in replicas
        for _ in range(ranks_in_a_replica)
    ]


def cluster_of_rank(problem: Problem, recipe: Recipe, rank: int) -> Cluster:
    """Return the cluster that describes a rank's own device and host: its pool, if it has one."""
    cluster = problem.cluster
    return cluster.pool(rank_pools(problem, recipe)[rank]) if cluster.pools else cluster
