"""Where the optimizer keeps its state, and how much Transformer Engine's AdamW does without."""

from autotune.priors.columns import Column, when
from autotune.priors.layouts import Layouts
from autotune.schema.recipe import FP8_PRECISIONS
from autotune.workload.shard import FP32_BYTES

MOMENT_BYTES = {"fp32": FP32_BYTES, "bf16": 2, "fp16": 2, "fp8": 1}
# A BF16 weight is the upper half of its master weight, so only the lower half needs storing.
REMAINDER_BYTES = 2


def host_share(layouts: Layouts) -> Column:
    """Return the share of a rank's optimizer that the host keeps and steps."""
    return when(layouts.offloads("optimizer"), layouts.recipes.number("offload_share"))


def moment_bytes(layouts: Layouts) -> Column:
    """Return the size of one of AdamW's moments, beside master weights."""
    return layouts.recipes.map("optimizer_state_dtype", MOMENT_BYTES.get)


def steps_16_bit_tensors(layouts: Layouts) -> Column:
    """Return whether the optimizer's kernel reads the model's own weights and gradients.

    Megatron keeps fp32 copies of both under FP8, since it has to quantise the new weights itself.
    """
    recipes = layouts.recipes
    is_precision_aware = recipes.have("precision_aware_optimizer", True)
    return is_precision_aware & ~recipes.have("precision", "fp32", *FP8_PRECISIONS)


def saved_master_bytes(layouts: Layouts) -> Column:
    """Return what storing only its remainder saves of a master weight. fp16 has no such half."""
    has_remainder = steps_16_bit_tensors(layouts) & ~layouts.recipes.have("precision", "fp16")
    return when(has_remainder, FP32_BYTES - REMAINDER_BYTES)
