"""torchtitan has two attention back ends: FlexAttention, and FlashAttention on packed documents."""

from autotune.frameworks.limits import Limit
from autotune.rules.legal import Legal
from autotune.schema.attention_kernels import BLACKWELL, HOPPER, generation_of
from autotune.schema.cluster import Cluster
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

FLEX, VARLEN = "flex", "varlen"
BACKEND_BY_KERNEL = {"flex": FLEX, "flash2": VARLEN, "flash3": VARLEN, "flash4": VARLEN}
"""The `attn_backend` of each kernel. `flash` has the release's own."""


def backend_in_0_3(recipe: Recipe) -> str:
    """Return the recipe's `attn_backend` in release 0.3."""
    return BACKEND_BY_KERNEL.get(recipe.attention_kernel, FLEX)


def backend_in_0_4(recipe: Recipe) -> str:
    """Return the recipe's `attn_backend` in release 0.4."""
    own = FLEX if needs_flex(recipe.cp, recipe.cuda_graphs) else VARLEN
    return BACKEND_BY_KERNEL.get(recipe.attention_kernel, own)


def needs_flex(cp: int, cuda_graphs: bool) -> bool:
    """Return whether varlen is ruled out: it has no balanced cp, and graphs need fixed shapes."""
    return cp > 1 or cuda_graphs


def _is_varlen(kernel: str) -> bool:
    return BACKEND_BY_KERNEL.get(kernel) == VARLEN


def _varlen_kernel(cluster: Cluster) -> str:
    """Return the version that torchtitan's `get_cuda_flash_attention_impl` turns on."""
    generation = generation_of(cluster)
    if generation >= BLACKWELL:
        return "flash4"
    return "flash3" if generation == HOPPER else "flash2"


def _is_the_devices_version(problem: Problem, attention_kernel: str) -> bool:
    clusters = problem.cluster.kinds
    is_picked = all(_varlen_kernel(cluster) == attention_kernel for cluster in clusters)
    return is_picked or not _is_varlen(attention_kernel)


KERNEL_LIMITS = (
    Limit(
        "the device decides FlashAttention's version: 4 on Blackwell, 3 on Hopper, and else 2",
        _is_the_devices_version,
    ),
    Limit(
        "torch's FlashAttention-2 needs keys and values of one size, unlike latent attention's",
        lambda problem, attention_kernel: (
            not (attention_kernel == "flash2" and problem.model.kv_lora_rank)
        ),
    ),
    Limit(
        "only FlexAttention has cp with balanced loads",
        lambda _, cp, attention_kernel: cp == 1 or not _is_varlen(attention_kernel),
    ),
)
LIMITS = (
    *KERNEL_LIMITS,
    Limit(
        "CUDA graphs need fixed shapes, which FlashAttention on packed documents lacks",
        lambda _, attention_kernel, cuda_graphs: not (cuda_graphs and _is_varlen(attention_kernel)),
        export_only=True,
    ),
)


def check_kernel(problem: Problem, recipe: Recipe) -> None:
    """Raise BadInput if the recipe's back end would run another kernel, or none."""
    legal = Legal(("flash", *BACKEND_BY_KERNEL))
    for limit in KERNEL_LIMITS:
        legal = limit.narrow(legal, problem, recipe.values)
    legal.check("attention_kernel", recipe.attention_kernel)
