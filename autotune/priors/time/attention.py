"""The time of one layer's attention, fused or not."""

from functools import partial

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.kernels import FLASH_BACKWARD_COST, alignment, flash_forward_s, gemm_s
from autotune.priors.layouts import Layouts
from autotune.priors.rates import Rates
from autotune.priors.time.costs import PassCosts
from autotune.rules.fields.attention import has_dropout
from autotune.schema.attention_kernels import default_varies
from autotune.schema.attention_rates import kernel_rate
from autotune.workload.blocks.attention import window_block
from autotune.workload.kernels import DotProductAttention

# A kernel's rate inside a training step, as a share of its rate alone.
SHARE_IN_A_STEP = 0.9
# What unfused attention's mask, softmax and dropout read and write for each score, in elements.
SOFTMAX_ELEMENTS_PER_SCORE = 6.5


def attention_cost(
    layouts: Layouts, rates: Rates, kernel: DotProductAttention, flops_per_s: Column
) -> PassCosts:
    """Return the cost of the kernel that each recipe chooses, at this peak rate of its matmuls."""
    flash = _flash_cost(layouts, rates, kernel, flops_per_s)
    is_math = layouts.shard.math_attention
    if not np.any(is_math):
        return flash
    return flash.when(~is_math) + _math_cost(layouts, rates, kernel, flops_per_s).when(is_math)


def _flash_cost(
    layouts: Layouts, rates: Rates, kernel: DotProductAttention, flops_per_s: Column
) -> PassCosts:
    seq_len = layouts.problem.job.seq_len
    window = min(kernel.window or seq_len, seq_len)
    kernel_len = layouts.context_parallel.kernel_len(layouts.cp, layouts.attended_len)
    rate_of = partial(
        kernel_rate,
        framework=layouts.problem.framework,
        cluster=rates.cluster,
        dropout=has_dropout(layouts.problem),
    )
    # The default's rate goes into the formula, and each kernel is set against that.
    default = rate_of("flash")

    def default_s(qk_dim: int, v_dim: int) -> Column:
        return flash_forward_s(
            rates,
            queries=layouts.tokens * kernel.heads,
            keys=_keys_per_query(layouts, kernel, window),
            span=np.minimum(window, kernel_len),
            qk_dim=qk_dim,
            v_dim=v_dim,
            flops_per_s=flops_per_s * SHARE_IN_A_STEP * default.forward,
            element_bytes=layouts.compute_bytes,
        )

    recipes, padded_dim = layouts.recipes, kernel.padded_head_dim
    base_s = default_s(padded_dim or kernel.qk_head_dim, padded_dim or kernel.v_head_dim)
    is_cudnn, is_flex = (recipes.have("attention_kernel", name) for name in ("cudnn", "flex"))
    if np.any(is_cudnn):
        base_s = np.where(is_cudnn, default_s(kernel.qk_head_dim, kernel.v_head_dim), base_s)
    # Triton rounds each side of a head up to a power of two. torchtitan's `flex` is its `flash`.
    if np.any(is_flex) and not default_varies(layouts.problem.framework):
        dims = (1 << (dim - 1).bit_length() for dim in (kernel.qk_head_dim, kernel.v_head_dim))
        base_s = np.where(is_flex, default_s(*dims), base_s)
    forward = recipes.map("attention_kernel", lambda name: rate_of(name).forward / default.forward)
    backward = recipes.map(
        "attention_kernel", lambda name: rate_of(name).backward / default.backward
    )
    return PassCosts(
        Tally(attention=base_s / forward), Tally(attention=FLASH_BACKWARD_COST * base_s / backward)
    )


def _keys_per_query(layouts: Layouts, kernel: DotProductAttention, window: int) -> Column:
    """Return how many keys the kernel works through for an average query."""
    length = layouts.attended_len
    reach = np.minimum(window, length)
    if not kernel.causal:
        return reach
    # The first queries of a sequence have fewer keys before them.
    causal_keys = reach - reach**2 / (2 * length)
    masked_keys = window + window_block(window, layouts.problem.job.seq_len)
    return np.where(kernel.masks_window & (window < length), masked_keys, causal_keys)


def _math_cost(
    layouts: Layouts, rates: Rates, kernel: DotProductAttention, flops_per_s: Column
) -> PassCosts:
    """Return the cost of two batched matmuls over the whole square of scores, and its softmax."""
    keys = layouts.attended_len
    queries = keys / layouts.cp
    batch = layouts.micro_batch * kernel.heads * layouts.seq_len / keys

    def product_s(outputs: Column, inputs: Column) -> Column:
        return gemm_s(
            rates,
            queries,
            outputs,
            inputs,
            flops_per_s=flops_per_s * alignment(rates, kernel.v_head_dim),
            element_bytes=layouts.compute_bytes,
            batch=batch,
        )

    scores_s = product_s(keys, kernel.qk_head_dim)
    values_s = product_s(kernel.v_head_dim, keys)
    score_bytes = SOFTMAX_ELEMENTS_PER_SCORE * layouts.compute_bytes
    softmax_s = batch * queries * keys * score_bytes / rates.memory_bytes_per_s
    return PassCosts(
        Tally(attention=scores_s + values_s + softmax_s, operators=6),
        Tally(attention=scores_s + 3 * values_s + 1.2 * softmax_s, operators=9),
    )
