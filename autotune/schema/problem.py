"""A model, a job, a cluster and a framework: what a sweep or a plan solves."""

from dataclasses import dataclass, field, replace
from typing import Any, get_args

from autotune.schema.cluster import Cluster
from autotune.schema.framework import Framework
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.placement import Placement, placement_of
from autotune.schema.plugin import Description, Plugin
from autotune.schema.recipe import LAST_RESORTS_FIRST, Precision, Recipe, Recompute, Scaling
from autotune.schema.stages import stage_counts
from autotune.schema.strategies import recomputed_layers
from autotune.schema.technique_cost import Cost
from autotune.schema.workloads import workload_of
from autotune.workload.partition import StageSplit, chunks_of_sizes, partition
from autotune.workload.passes import Workload


@dataclass(frozen=True, kw_only=True)
class Problem:
    """All that stays the same from one recipe to the next."""

    model: Model
    job: Job
    cluster: Cluster
    framework: Framework = field(default_factory=Framework)
    emulate: bool = False
    """Formats that the device lacks are legal, and their numerics are worked out in fp32."""
    trials_in_transformers: bool = False
    """Trials train transformers' own model, and so keep to other limits than the built-in ones."""
    plugins: tuple[Plugin, ...] = ()
    """The plug-ins that the user has named in `recipe.technique`."""

    def plugin(self, name: str) -> Plugin:
        """Return the plug-in of this name."""
        return {plugin.name: plugin for plugin in self.plugins}[name]

    def technique(self, name: str) -> Description:
        """Return what the plug-in of this name says of the problem."""
        return self.plugin(name).describe(self)

    def technique_cost(self, name: str | None) -> Cost:
        """Return the cost of this value of `recipe.technique`. That of null changes nothing."""
        return Cost() if name is None else self.technique(name).cost

    @property
    def workload(self) -> Workload:
        """The model's blocks, and the passes that the job makes over them."""
        return workload_of(self.model, self.job, self.framework.model_code)

    @property
    def flops_per_token(self) -> int:
        """The model FLOPs of one token, as MFU counts them."""
        return self.workload.flops_per_token(self.job.attended_len)

    @property
    def flops_per_step(self) -> int:
        """The model FLOPs of one optimizer step, over all devices."""
        return self.flops_per_token * self.job.tokens_per_step

    @property
    def kbit_upcast(self) -> bool:
        """Whether a quantised model's other weights are cast to fp32, by the job or by habit."""
        stated = self.job.kbit_upcast
        is_on = self.framework.kbit_upcast if stated is None else stated
        return (is_on or self.job.fp32_frozen_weights) and self.job.adapter == "qlora"

    @property
    def fp32_frozen_weights(self) -> bool:
        """Whether the job has frozen weights that are not quantised, and loads them in fp32."""
        return self.job.fp32_frozen_weights and self.job.adapter in ("lora", "dora")

    @property
    def tf32(self) -> bool:
        """Whether fp32 matmuls may run in TF32, by the job or by the framework's habit."""
        return self.framework.tf32 if self.job.tf32 is None else self.job.tf32

    @property
    def routing_json(self) -> dict[str, float | None]:
        """The keys that a JSON result has only for a model with experts."""
        return {"expert_imbalance": self.job.expert_imbalance} if self.model.experts else {}

    def dp(self, recipe: Recipe) -> int:
        """Return the degree of data parallelism that the recipe's other degrees leave."""
        return self.cluster.devices // (recipe.tp * recipe.cp * recipe.pp)

    def accumulation_steps(self, recipe: Recipe) -> int:
        """Return how many micro-batches a rank runs in one step."""
        return self.job.global_batch // (recipe.micro_batch * self.dp(recipe))

    @property
    def stage_split(self) -> StageSplit:
        """How layers are dealt out to stages where a recipe does not say."""
        return "flops" if self.framework.model_code == "native" else self.framework.stage_split

    def chunks(self, recipe: Recipe, split: StageSplit | None = None) -> tuple[range, ...]:
        """Return the numbers of the layers in each chunk. Chunk i lies on stage i mod pp.

        `recipe.stage_layers` decides, or else `split`, or else the framework.
        """
        return self.split_layers(recipe.pp * recipe.vpp, recipe.stage_layers, split)

    def split_layers(
        self, chunks: int, stage_layers: str | None, split: StageSplit | None = None
    ) -> tuple[range, ...]:
        """Return what `chunks` does, for a rule that has only these fields of a recipe."""
        if stage_layers is not None:
            return chunks_of_sizes(stage_counts(stage_layers))
        return partition(self.workload.stack, chunks, split or self.stage_split, self.job.seq_len)

    def recomputed(self, recipe: Recipe, split: StageSplit | None = None) -> tuple[range, ...]:
        """Return the numbers of the recomputed layers in each chunk, which are its first ones."""
        chunks = self.chunks(recipe, split)
        if recipe.recompute == "none":
            return tuple(chunk[:0] for chunk in chunks)
        counts = tuple(recomputed_layers(recipe.recompute_share, len(chunk)) for chunk in chunks)
        if recipe.stage_recompute is not None:
            counts = stage_counts(recipe.stage_recompute)
        return tuple(chunk[:count] for chunk, count in zip(chunks, counts, strict=True))

    def stage_pools(self, recipe: Recipe) -> Placement:
        """Return the name of each replica's pool, for each stage. A cluster of one kind has none.

        Ranks are numbered by stage first, and then by replica.
        """
        dp = self.dp(recipe)
        return tuple(
            tuple(name for name in names for _ in range(dp // len(names)))
            for names in placement_of(self.cluster, recipe.pp, recipe.stage_devices)
        )

    def tokens_per_s_per_device(self, step_time_s: Any) -> Any:
        """Return the speed at this step time, which may be a number or an array."""
        return self.job.tokens_per_step / step_time_s / self.cluster.devices

    def step_time_s(self, tokens_per_s_per_device: Any) -> Any:
        """Return the step time at this speed, which may be a number or an array."""
        return self.job.tokens_per_step / tokens_per_s_per_device / self.cluster.devices

    def emulates(self, recipe: Recipe) -> bool:
        """Return whether the built-in trainer would emulate the recipe's format."""
        return self.emulates_format(recipe.precision, recipe.scaling)

    def emulates_format(self, precision: Precision, scaling: Scaling | None = None) -> bool:
        """Return whether the built-in trainer would emulate this format.

        A GPU emulates nothing unasked. Trials then refuse a format that it lacks, and the prior
        estimates that format as if the GPU had it.
        """
        may_emulate = self.emulate or self.cluster.platform == "cpu"
        return may_emulate and self.cluster.emulates(precision, scaling)

    def multiplies_in(self, recipe: Recipe) -> Precision:
        """Return the format of the built-in trainer's matmuls. MFU is a share of its peak."""
        return "fp32" if self.emulates(recipe) else recipe.precision

    def at_length(self, seq_len: int) -> "Problem":
        """Return the problem with rows of up to this length, or raise BadInput."""
        lengths = self.job.lengths.cut_at(seq_len) if self.job.lengths else None
        return replace(self, job=replace(self.job, seq_len=seq_len, lengths=lengths))

    def label(self, recipe: Recipe) -> str:
        """Return the recipe's short name, beside the framework's default recipe."""
        default = self.framework.default_recipe
        if not self.model.experts:
            default = replace(default, expert_kernel=recipe.expert_kernel)
        return recipe.label_beside(default)

    def complexity(self, recipe: Recipe) -> tuple[int, ...]:
        """Return a key that sorts the simplest recipe first."""
        ranks = (self.complexity_of(name, getattr(recipe, name)) for name in LAST_RESORTS_FIRST)
        changes = replace(recipe, extra=()).changes_from(self.framework.default_recipe)
        return *ranks, len(changes)

    def complexity_of(self, field: str, value: Any) -> int:
        """Return a number that sorts the simplest value of a recipe field first."""
        if field == "recompute":
            return get_args(Recompute).index(value)
        if field == "precision":
            return int(value != self.cluster.default_precision)
        if field == "offload":
            return int(value != "none")
        return int(value)
