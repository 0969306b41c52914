"""These are the recipes that Megatron warns of, whatever other flags it is given."""

from autotune.frameworks.cautions import Caution, WayOut
from autotune.frameworks.megatron.layout import uses_fsdp
from autotune.frameworks.megatron.limits import selective_modules
from autotune.schema.cluster import Cluster
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

NO_TP_OR_CP: WayOut = {"tp": (1,), "cp": (1,)}


def is_before_blackwell(cluster: Cluster) -> bool:
    """Return whether some device predates Blackwell, which was the first with MX formats."""
    return "mxfp8" not in cluster.formats


def _needs_one_connection(problem: Problem, recipe: Recipe) -> bool:
    return recipe.tp * recipe.cp > 1 and is_before_blackwell(problem.cluster)


def _recomputes_attention(problem: Problem, recipe: Recipe) -> bool:
    modules = selective_modules(problem.model, recipe.recompute, recipe.recompute_modules)
    return "core_attn" in modules


FSDP_WITH_TP = Caution(
    "Before Blackwell, Megatron warns that FSDP and tp or cp want different values of "
    "CUDA_DEVICE_MAX_CONNECTIONS.",
    lambda problem, recipe: uses_fsdp(recipe) and _needs_one_connection(problem, recipe),
    ways_out=({"zero": (0, 1)}, NO_TP_OR_CP),
)
OVERLAP_WITH_TP = Caution(
    "Before Blackwell, Megatron warns that moe_overlap and tp or cp want different values of "
    "CUDA_DEVICE_MAX_CONNECTIONS.",
    lambda problem, recipe: (
        recipe.moe_overlap and not uses_fsdp(recipe) and _needs_one_connection(problem, recipe)
    ),
    ways_out=({"moe_overlap": (False,)}, NO_TP_OR_CP),
)
MXFP8_WITH_BF16_WEIGHTS = Caution(
    "Megatron warns that MXFP8 takes much more memory unless it gathers FP8 weights into the "
    "gradients' buffer, which needs zero=1 and fp8_param_gather=true.",
    lambda _, recipe: (
        recipe.precision == "mxfp8" and (uses_fsdp(recipe) or not recipe.fp8_param_gather)
    ),
    ways_out=({"zero": (1,), "fp8_param_gather": (True,)},),
)
RECOMPUTED_ATTENTION = Caution(
    "Megatron warns that a fused attention kernel gains nothing from recomputing core_attn.",
    _recomputes_attention,
    ways_out=({"recompute": ("none", "full")},),
)
PARTIAL_RECOMPUTE_WITH_MTP = Caution(
    "Megatron warns that it does not recompute MTP layers when it recomputes only some layers.",
    lambda problem, recipe: (
        problem.model.mtp_layers and (recipe.recompute_share < 1 or recipe.stage_recompute)
    ),
    ways_out=({"recompute_share": (1.0,), "stage_recompute": (None,)},),
)
CORE_CAUTIONS = (MXFP8_WITH_BF16_WEIGHTS, RECOMPUTED_ATTENTION, PARTIAL_RECOMPUTE_WITH_MTP)
"""These come from Megatron Core. The others come from Megatron-LM's checks of its flags."""
CAUTIONS = (FSDP_WITH_TP, OVERLAP_WITH_TP, *CORE_CAUTIONS)
