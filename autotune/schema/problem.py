"""A model, a job, a cluster and a framework: what a sweep or a plan solves."""

from dataclasses import dataclass, field, replace
from typing import Any, get_args

from autotune.schema.cluster import Cluster
from autotune.schema.framework import Framework
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.recipe import LAST_RESORTS_FIRST, Precision, Recipe, Recompute, Scaling


@dataclass(frozen=True, kw_only=True)
class Problem:
    model: Model
    job: Job
    cluster: Cluster
    framework: Framework = field(default_factory=Framework)
    emulate: bool = False  # formats that the device lacks are legal

    @property
    def flops_per_token(self) -> int:
        return self.model.flops_per_token(self.job.attended_len, frozen=self.job.adapter != "none")

    @property
    def flops_per_step(self) -> int:
        return self.flops_per_token * self.job.tokens_per_step

    @property
    def routing_json(self) -> dict[str, float | None]:
        return {"expert_imbalance": self.job.expert_imbalance} if self.model.experts else {}

    def dp(self, recipe: Recipe) -> int:
        return self.cluster.devices // (recipe.tp * recipe.cp * recipe.pp)

    def accumulation_steps(self, recipe: Recipe) -> int:
        return self.job.global_batch // (recipe.micro_batch * self.dp(recipe))

    def tokens_per_s_per_device(self, step_time_s: Any) -> Any:
        """Of a number or an array, as is the next."""
        return self.job.tokens_per_step / step_time_s / self.cluster.devices

    def step_time_s(self, tokens_per_s_per_device: Any) -> Any:
        return self.job.tokens_per_step / tokens_per_s_per_device / self.cluster.devices

    def emulates(self, recipe: Recipe) -> bool:
        return self.emulates_format(recipe.precision, recipe.scaling)

    def emulates_format(self, precision: Precision, scaling: Scaling | None = None) -> bool:
        """A GPU emulates nothing unasked. What it lacks is then refused in trials, and priced as if it were there."""
        return (self.emulate or self.cluster.platform == "cpu") and self.cluster.emulates(
            precision, scaling
        )

    def multiplies_in(self, recipe: Recipe) -> Precision:
        """In the built-in trainer. MFU is a share of this format's peak."""
        return "fp32" if self.emulates(recipe) else recipe.precision

    def label(self, recipe: Recipe) -> str:
        return recipe.label_beside(self.framework.default_recipe)

    def complexity(self, recipe: Recipe) -> tuple[int, ...]:
        """Sorts the plainest recipe first."""
        in_turn = (
            self.complexity_of(field, getattr(recipe, field)) for field in LAST_RESORTS_FIRST
        )
        return *in_turn, len(replace(recipe, extra=()).changes_from(self.framework.default_recipe))

    def complexity_of(self, field: str, value: Any) -> int:
        if field == "recompute":
            return get_args(Recompute).index(value)
        plain = {"precision": self.cluster.default_precision, "offload": "none"}
        return int(value != plain[field] if field in plain else value)
