"""The time of one layer's attention, fused or not."""

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.kernels import FLASH_BACKWARD_COST, alignment, flash_forward_s, gemm_s
from autotune.priors.layouts import Layouts
from autotune.priors.rates import Rates
from autotune.priors.time.costs import PassCosts
from autotune.workload.blocks.attention import window_block
from autotune.workload.kernels import DotProductAttention

# A kernel's rate inside a training step, as a share of its rate alone.
SHARE_IN_A_STEP = 0.9
# FlashAttention-1's rate, as a share of FlashAttention-2's. It is assumed.
FLASH1_SHARE = 0.5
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
    # FlashAttention-3 and -4 have no dropout. What does have it is assumed to be as slow as -2.
    has_best_kernel = layouts.problem.framework.vendor_attention and not kernel.dropout
    kernel_share = 1.0 if has_best_kernel else rates.cluster.flash2_share
    forward_s = flash_forward_s(
        rates,
        queries=layouts.tokens * kernel.heads,
        keys=_keys_per_query(layouts, kernel, window),
        span=np.minimum(window, kernel_len),
        qk_dim=kernel.padded_head_dim or kernel.qk_head_dim,
        v_dim=kernel.padded_head_dim or kernel.v_head_dim,
        flops_per_s=flops_per_s * SHARE_IN_A_STEP * kernel_share,
        element_bytes=layouts.compute_bytes,
    )
    is_flash1 = layouts.recipes.have("attention_kernel", "flash1")
    forward_s = forward_s / np.where(is_flash1, FLASH1_SHARE, 1)
    return PassCosts(Tally(attention=forward_s), Tally(attention=FLASH_BACKWARD_COST * forward_s))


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
