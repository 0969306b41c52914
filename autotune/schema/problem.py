"""A model, a job and a cluster: what a sweep solves."""

from dataclasses import dataclass
from typing import get_args

from autotune.schema.cluster import Cluster
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.recipe import Recipe, Recompute


@dataclass(frozen=True, kw_only=True)
class Problem:
    model: Model
    job: Job
    cluster: Cluster

    def dp(self, recipe: Recipe) -> int:
        return self.cluster.devices // recipe.tp

    def accumulation_steps(self, recipe: Recipe) -> int:
        return self.job.global_batch // (recipe.micro_batch * self.dp(recipe))

    def tokens_per_s_per_device(self, step_time_s: float) -> float:
        return self.job.tokens_per_step / step_time_s / self.cluster.devices

    def intricacy(self, recipe: Recipe) -> tuple[int, ...]:
        """Sorts the plainest recipe first, in the order in which an engineer reaches for each technique."""
        return (
            recipe.precision != self.cluster.ordinary_precision,
            recipe.tp,
            recipe.sequence_parallel,
            get_args(Recompute).index(recipe.recompute),
            recipe.zero,
            recipe.micro_batch,
        )
