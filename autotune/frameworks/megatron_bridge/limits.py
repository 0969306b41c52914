"""These are the recipes that Megatron runs, but that Bridge cannot be told to."""

from autotune.frameworks.limits import Limit
from autotune.frameworks.megatron.limits import LIMITS as MEGATRON_LIMITS

LIMITS = (
    *MEGATRON_LIMITS,
    Limit(
        "DeepEP does not run on an NVLink rack, where HybridEP does",
        lambda problem, moe_dispatcher: (
            moe_dispatcher != "deepep" or not problem.cluster.link_domain
        ),
    ),
    Limit(
        "torch's FSDP2 always reshards, so it needs zero=3",
        lambda _, sharding_backend, zero: not sharding_backend or zero == 3,
    ),
    Limit(
        "no override names the dtype in which Transformer Engine keeps FP8 moments",
        lambda _, optimizer_state_dtype: optimizer_state_dtype != "fp8",
        export_only=True,
    ),
)
