"""A model, a job, a cluster and a framework: what a sweep or a plan solves."""

from dataclasses import dataclass, field
from typing import Any, get_args

from autotune.schema.cluster import Cluster
from autotune.schema.framework import Framework
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.recipe import Recipe, Recompute


@dataclass(frozen=True, kw_only=True)
class Problem:
    model: Model
    job: Job
    cluster: Cluster
    framework: Framework = field(default_factory=Framework)

    @property
    def flops_per_token(self) -> int:
        return self.model.flops_per_token(self.job.seq_len, frozen=self.job.adapter != "none")

    def dp(self, recipe: Recipe) -> int:
        return self.cluster.devices // (recipe.tp * recipe.cp * recipe.pp)

    def accumulation_steps(self, recipe: Recipe) -> int:
        return self.job.global_batch // (recipe.micro_batch * self.dp(recipe))

    def tokens_per_s_per_device(self, step_time_s: Any) -> Any:
        """Of a number or an array, as is the next."""
        return self.job.tokens_per_step / step_time_s / self.cluster.devices

    def step_time_s(self, tokens_per_s_per_device: Any) -> Any:
        return self.job.tokens_per_step / tokens_per_s_per_device / self.cluster.devices

    def label(self, recipe: Recipe) -> str:
        return recipe.label_beside(self.framework.usual_recipe)

    def intricacy(self, recipe: Recipe) -> tuple[int, ...]:
        """Sorts the plainest recipe first, in the order in which an engineer reaches for each technique."""
        return (
            recipe.precision != self.cluster.ordinary_precision,
            recipe.offload != "none",
            recipe.cp,
            recipe.pp,
            recipe.tp,
            recipe.sequence_parallel,
            get_args(Recompute).index(recipe.recompute),
            recipe.zero,
            recipe.micro_batch,
            len(recipe.changes_from(self.framework.usual_recipe)),
        )
