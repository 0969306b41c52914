"""These are torchtitan's keys for recipe fields. Exports write them, and commands have them."""

from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

KEYS = {
    "tp": "parallelism.tensor_parallel_degree",
    "sequence_parallel": "parallelism.enable_sequence_parallel",
    "cp": "parallelism.context_parallel_degree",
    "ep": "parallelism.expert_parallel_degree",
    "pp": "parallelism.pipeline_parallel_degree",
    "compile": "compile.enable",
    "tp_overlap": "compile.enable_async_tensor_parallel",
}
"""The key of each field whose value torchtitan 0.3 takes as it is."""

REPLICAS = "parallelism.data_parallel_replicate_degree"
SHARDS = "parallelism.data_parallel_shard_degree"
RESHARD = "parallelism.fsdp_reshard_after_forward"
SCHEDULE = "parallelism.pipeline_parallel_schedule"
PIPELINE_MICRO_BATCH = "parallelism.pipeline_parallel_microbatch_size"
LAYERS_PER_CHUNK = "parallelism.pipeline_parallel_layers_per_stage"
LAYERS_AT_THE_ENDS = (
    "parallelism.pipeline_parallel_first_stage_less_layers",
    "parallelism.pipeline_parallel_last_stage_less_layers",
)
MODULES_BY_CHUNK = "parallelism.module_fqns_per_model_part"
LOCAL_BATCH = "training.local_batch_size"
GLOBAL_BATCH = "training.global_batch_size"
OFFLOAD = "training.enable_cpu_offload"
NO_CUDA_GRAPHS = "training.disable_cuda_graphs"
RECOMPUTE_MODE = "activation_checkpoint.mode"
SELECTIVE_OPTION = "activation_checkpoint.selective_ac_option"

SCHEDULES = {
    "1f1b": "1F1B",
    "gpipe": "GPipe",
    "interleaved": "Interleaved1F1B",
    "zero_bubble": "InterleavedZeroBubble",
}
RECOMPUTE_CLASSES = {"selective": "SelectiveAC", "full": "FullAC"}
DISPATCHER_BACKENDS = {"alltoall": "standard", "deepep": "deepep", "hybridep": "hybridep"}


def local_batch_size(problem: Problem, recipe: Recipe) -> int:
    """Return the sequences that a rank loads at once. A pipeline takes all those of a step."""
    return problem.job.global_batch // problem.dp(recipe) if recipe.pp > 1 else recipe.micro_batch


def recipe_keys(problem: Problem, recipe: Recipe) -> dict[str, object]:
    """Return the value of each key that the recipe decides, but for the layers of each stage."""
    dp = problem.dp(recipe)
    if not recipe.zero:
        shards = 1
    elif recipe.shard_group:
        shards = recipe.shard_group // recipe.cp
    else:
        shards = dp
    values: dict[str, object] = {
        REPLICAS: dp // shards,
        SHARDS: shards,
        RESHARD: "default" if recipe.zero == 3 else "never",
        **{key: getattr(recipe, field) for field, key in KEYS.items()},
        LOCAL_BATCH: local_batch_size(problem, recipe),
        OFFLOAD: recipe.steps_on_host,
    }
    if recipe.pp > 1:
        values[SCHEDULE] = SCHEDULES[recipe.pp_schedule]
        values[PIPELINE_MICRO_BATCH] = recipe.micro_batch
    return values
