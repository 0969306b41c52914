"""These flags say how Megatron runs the experts. An export writes them, and a baseline has them."""

import math
from typing import Any

from autotune.frameworks.megatron.keys import EXPERT_TP, FLAGS, Arguments, Flags
from autotune.schema.cluster import Cluster
from autotune.schema.recipe import Recipe, expert_tp_size

DISPATCHER, FLEX_BACKEND = "moe-token-dispatcher-type", "moe-flex-dispatcher-backend"
GROUPED, NOT_GROUPED = "moe-grouped-gemm", "no-moe-grouped-gemm"
OVERLAP = "overlap-moe-expert-parallel-comm"
FLEX_BACKENDS = ("deepep", "hybridep")


def expert_flags(recipe: Recipe) -> Flags:
    """Return the flags of a recipe for a model with experts."""
    has_backend = recipe.moe_dispatcher in FLEX_BACKENDS
    return {
        FLAGS["ep"]: recipe.ep,
        EXPERT_TP: expert_tp_size(recipe.tp, recipe.ep, recipe.expert_tp),
        DISPATCHER: "flex" if has_backend else recipe.moe_dispatcher,
        FLEX_BACKEND: recipe.moe_dispatcher if has_backend else None,
        GROUPED: recipe.expert_kernel == "grouped",
        NOT_GROUPED: recipe.expert_kernel == "loop",
        OVERLAP: recipe.moe_overlap,
    }


def routing_flags(cluster: Cluster, recipe: Recipe) -> Flags:
    """Return what an export adds for any model with experts. An edited command keeps its own.

    Megatron warns of a 16-bit router with 32 experts or more, and with any flex dispatcher.
    """
    values: Flags = {"moe-router-dtype": "fp32", "moe-permute-fusion": True}
    if recipe.moe_dispatcher == "flex":  # DeepEP does not use NVLink between nodes.
        values[FLEX_BACKEND] = "hybridep" if cluster.link_domain else "deepep"
    return values


def dispatcher_environment(cluster: Cluster, recipe: Recipe, values: Flags) -> dict[str, str]:
    """Return the variables that tell HybridEP which ranks share NVLink, as in NVIDIA's recipes."""
    if values.get(FLEX_BACKEND) != "hybridep":
        return {}
    dispatching_ranks = recipe.ep * expert_tp_size(recipe.tp, recipe.ep, recipe.expert_tp)
    linked_ranks = math.gcd(dispatching_ranks, cluster.linked_devices)
    return {
        "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": str(linked_ranks),
        "NVLINK_DOMAIN_SIZE": str(cluster.link_domain or cluster.devices_per_node),
        "USE_MNNVL": "1" if cluster.link_domain else "0",
    }


def expert_fields(arguments: Arguments) -> dict[str, Any]:
    """Return the recipe fields that the arguments stand for, or none for a dense model."""
    if not arguments.get("num_experts"):
        return {}
    size = arguments.get("expert_tensor_parallel_size")
    tp, ep = arguments["tensor_model_parallel_size"], arguments.get("expert_model_parallel_size", 1)
    return {
        "expert_tp": None if size == expert_tp_size(tp, ep, None) else size,
        "expert_kernel": "grouped" if arguments.get("moe_grouped_gemm", True) else "loop",
        "moe_dispatcher": dispatcher_of(arguments),
        "moe_overlap": bool(arguments.get("overlap_moe_expert_parallel_comm")),
    }


def dispatcher_of(arguments: Arguments) -> str:
    """Return the `moe_dispatcher` that is most like the arguments'."""
    kind = arguments.get("moe_token_dispatcher_type")
    if kind != "flex":
        return "allgather" if kind == "allgather" else "alltoall"
    backend = str(arguments.get("moe_flex_dispatcher_backend"))
    if arguments.get("moe_enable_deepep") or backend.startswith("deepep"):
        return "deepep"
    return "hybridep" if backend == "hybridep" else "flex"
