"""These are the recipes that DeepSpeed cannot be told to run."""

from autotune.frameworks.deepspeed.quantisation import QUANTISATION_LIMITS
from autotune.frameworks.limits import NO_FLASH_1, STREAMING_NEEDS_ZERO_3, Limit

LIMITS = (
    Limit(
        "DeepSpeed does the sharding",
        lambda _, sharding_backend: sharding_backend in (None, "deepspeed"),
    ),
    Limit(
        "cp deals out the heads, and does not go with tp",
        lambda problem, tp, cp: cp == 1 or (tp == 1 and problem.model.kv_heads % cp == 0),
    ),
    Limit("ZeRO-3 takes no experts", lambda problem, zero: zero < 3 or not problem.model.experts),
    STREAMING_NEEDS_ZERO_3,
    NO_FLASH_1,
    Limit(
        "only the activations that recompute=full keeps can be offloaded",
        lambda _, offload, recompute: recompute == "full" or "activations" not in offload,
    ),
    Limit(
        "Muon scales its steps otherwise, and needs another learning rate",
        lambda _, optimizer: optimizer != "muon",
        export_only=True,
    ),
    Limit(
        "Muon deals out its matrices by their order or their shards, and never by their cost",
        lambda _, balanced_muon: not balanced_muon,
    ),
    Limit(
        "under zero=0, gradients have the dtype that computes",
        lambda _, zero, precision, grad_dtype: zero or grad_dtype == precision,
    ),
    *QUANTISATION_LIMITS,
)
