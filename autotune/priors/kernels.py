"""The time of one matmul or one attention call, from its shape."""

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.rates import Rates

TILE = 128
# The libraries switch tiles to fill a nearly empty last wave, so only this much of it is lost.
WAVE_LOSS = 0.25
# Starting and storing a tile costs as much as this much more reduction.
PROLOGUE_ELEMENTS = 96
# The share of the aligned rate, by the largest power of two that divides a width
# (Anthony et al., arXiv 2401.14489).
NVIDIA_ALIGNMENT = {1: 0.28, 2: 0.62, 4: 0.62, 8: 0.94, 16: 0.98, 32: 0.98, 64: 1.0}
AMD_ALIGNMENT = dict.fromkeys(NVIDIA_ALIGNMENT, 0.92) | {64: 1.0}
ALIGNMENT = {
    platform: np.array([shares.get(power, 1.0) for power in range(65)])
    for platform, shares in {"cuda": NVIDIA_ALIGNMENT, "rocm": AMD_ALIGNMENT}.items()
}
# Fused attention over so few keys runs at half its best rate.
HALF_RATE_SPAN = 900
# It has a kernel for each of these head sizes, and runs any other in the next larger one.
FLASH_HEAD_SIZES = (32, 64, 96, 128, 192, 256)
# A head that is not a multiple of 8 is first copied into a padded one. With this share, a head of
# 132 runs at 219 TFLOP/s where one of 128 has 370 (Dao-AILab/flash-attention#1141).
COPIED_HEAD_SHARE = 0.86
# Its backward pass does 2.5 times the FLOPs of forward, at 0.83 of the rate.
FLASH_BACKWARD_COST = 3.0

# Torch's CPU kernel skips masked keys only in blocks of so many.
CPU_KEY_BLOCK = 512
# In 16 bits, a block has two matmuls. Each was measured at 0.6 of the latency of one from Python.
CPU_CALLS_PER_BLOCK = 1.2
# A score's softmax was measured to take as long as this many more dimensions of its matmuls.
CPU_SOFTMAX_DIMS = 36


def gemm_s(
    rates: Rates,
    m: Column,
    n: Column,
    k: Column,
    *,
    flops_per_s: Column,
    element_bytes: Column,
    batch: Column = 1,
) -> Column:
    """Return the time of `batch` products C[m,n] = A[m,k] B[k,n].

    `flops_per_s` is the format's peak, less any loss to alignment.
    """
    traffic_s = batch * element_bytes * (m * k + k * n + m * n) / rates.memory_bytes_per_s
    achieved_flops_per_s = flops_per_s * rates.gemm_efficiency
    outputs = batch * m * n
    if not rates.asynchronous:
        return rates.gemm_latency_s + traffic_s + 2 * outputs * k / achieved_flops_per_s
    compute_units = rates.cluster.compute_units
    if compute_units:
        waves = np.ceil(batch * np.ceil(m / TILE) * np.ceil(n / TILE) / compute_units)
        idle_outputs = waves * (compute_units * TILE**2) - outputs
        outputs = outputs + WAVE_LOSS * idle_outputs
    compute_s = 2 * outputs * (k + PROLOGUE_ELEMENTS) / achieved_flops_per_s
    return rates.gemm_latency_s + np.maximum(compute_s, traffic_s)


def power_of_two_in(*sizes: Column) -> Column:
    """Return the largest power of two that divides all these sizes."""
    bits: Column = 0
    for size in sizes:
        bits = bits | np.ceil(size).astype(np.int64)
    return bits & -bits


def alignment(rates: Rates, *widths: Column) -> Column:
    """Return the share of its rate that a matmul keeps with rows of these lengths."""
    shares = ALIGNMENT.get(rates.cluster.platform)
    return 1.0 if shares is None else shares.take(np.minimum(64, power_of_two_in(*widths)))


def flash_forward_s(
    rates: Rates,
    *,
    queries: Column,
    keys: Column,
    span: Column,
    qk_dim: int,
    v_dim: int,
    flops_per_s: Column,
    element_bytes: Column = 2,
) -> Column:
    """Return the time of fused attention's forward pass.

    `queries` counts tokens times heads. Each meets `keys` keys on average, in calls of the kernel
    that reach over at most `span`.
    """
    if not rates.asynchronous:
        return _cpu_flash_forward_s(rates, queries, keys, span, qk_dim + v_dim, element_bytes)
    flops = 2 * queries * keys * (qk_dim + v_dim)
    # Too few blocks of queries leave some of the device idle.
    occupancy = queries / (queries + TILE * (rates.cluster.compute_units or 0) / 2)
    span_share = span / (span + HALF_RATE_SPAN)
    rate = flops_per_s * rates.attention_efficiency * _head_share(qk_dim) * occupancy * span_share
    return rates.gemm_latency_s + flops / rate


def _head_share(head_dim: int) -> float:
    """Return the share of its best rate that fused attention keeps with heads of this size."""
    padded_dim = min((size for size in FLASH_HEAD_SIZES if size >= head_dim), default=head_dim)
    # A small head spends more of its time in the softmax.
    share: float = head_dim / padded_dim * min(1.0, padded_dim / 128) ** 0.4
    return share if head_dim % 8 == 0 else share * COPIED_HEAD_SHARE


def _cpu_flash_forward_s(
    rates: Rates, queries: Column, keys: Column, span: Column, dims: int, element_bytes: Column
) -> Column:
    keys = np.minimum(keys + CPU_KEY_BLOCK / 2, np.maximum(keys, span))
    query_block = np.select([span >= 768, span >= 192], [256, 64], 32)
    blocks = queries / query_block * np.maximum(1, keys / CPU_KEY_BLOCK)
    calls = when(element_bytes < 4, CPU_CALLS_PER_BLOCK * blocks)
    flops = 2 * queries * keys * (dims + CPU_SOFTMAX_DIMS)
    # Its blocks are too small to gain much from 16 bits, so its efficiency is against fp32's peak.
    flops_per_s = rates.attention_efficiency * rates.fp32_flops_per_s
    return calls * rates.gemm_latency_s + flops / flops_per_s
