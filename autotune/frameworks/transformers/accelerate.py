"""Write Accelerate's config file, which chooses among DDP, FSDP1 and FSDP2."""

from typing import Any

from autotune.frameworks.transformers.libraries import library_of, uses_fsdp
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

# FSDP1's names for each ZeRO stage: over all ranks, and within each node.
FSDP1_STRATEGIES = {2: "SHARD_GRAD_OP", 3: "FULL_SHARD"}
FSDP1_HYBRID_STRATEGIES = {2: "HYBRID_SHARD_ZERO2", 3: "HYBRID_SHARD"}


def mixed_precision(recipe: Recipe) -> str:
    """Return the format that Accelerate computes in on fp32 weights.

    Without master weights the model is loaded in 16 bits, and nothing is mixed.
    """
    return recipe.precision if recipe.master_weights and recipe.precision != "fp32" else "no"


def accelerate_config(problem: Problem, recipe: Recipe) -> dict[str, Any]:
    """Return Accelerate's config file."""
    cluster = problem.cluster
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": _distributed_type(problem, recipe),
        "num_machines": cluster.nodes,
        "num_processes": cluster.devices,
        "same_network": True,
        "mixed_precision": mixed_precision(recipe),
    }
    if recipe.precision == "fp8":
        config["fp8_config"] = {"backend": "AO"}
    if not uses_fsdp(problem, recipe):
        return config

    config["fsdp_config"] = _fsdp_config(problem, recipe)
    shards = recipe.shard_group or cluster.devices
    if library_of(problem, recipe.sharding_backend) == "fsdp1":
        strategies = FSDP1_HYBRID_STRATEGIES if shards < cluster.devices else FSDP1_STRATEGIES
        config["fsdp_config"] |= {
            "fsdp_version": 1,
            "fsdp_reshard_after_forward": strategies[recipe.zero],
            "fsdp_sharding_strategy": strategies[recipe.zero],  # Its default would outrank that.
            "fsdp_use_orig_params": True,
            "fsdp_sync_module_states": True,  # Only rank 0 may have loaded the weights.
        }
    elif shards < cluster.devices:
        config["parallelism_config"] = {
            "parallelism_config_dp_replicate_size": cluster.devices // shards,
            "parallelism_config_dp_shard_size": shards,
        }
    return config


def _distributed_type(problem: Problem, recipe: Recipe) -> str:
    if uses_fsdp(problem, recipe):
        return "FSDP"
    return "MULTI_GPU" if problem.cluster.devices > 1 else "NO"


def _fsdp_config(problem: Problem, recipe: Recipe) -> dict[str, Any]:
    is_quantised = problem.job.adapter == "qlora" or recipe.precision == "fp8"
    config = {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_reshard_after_forward": recipe.zero == 3,
        "fsdp_offload_params": recipe.steps_on_host,
        "fsdp_activation_checkpointing": recipe.recompute == "full",
        "fsdp_cpu_ram_efficient_loading": not is_quantised,
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    }
    if layers := _layers_to_wrap(problem.model):
        config["fsdp_transformer_layer_cls_to_wrap"] = ",".join(layers)
    return config


def _layers_to_wrap(model: Model) -> list[str]:
    """Return the classes of the layers, where Accelerate must not choose what FSDP wraps.

    An encoder also lists its embeddings as a unit, and Accelerate would shard their matrix twice.
    """
    if model.profiled is None or model.kind not in ("encoder", "vision"):
        return []
    return sorted({block["name"] for block in model.profiled.blocks if not block["path"]})
