"""The time of one matmul or one attention call, from its shape."""

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.rates import Rates

TILE = 128
# The libraries switch tiles to fill a nearly empty last wave, so only this much of it is lost.
WAVE_LOSS = 0.25
PROLOGUE_ELEMENTS = 96  # starting and storing a tile costs as much as this much more reduction

# The share of the aligned rate, by the largest power of two in a width (Anthony et al., arXiv 2401.14489).
NVIDIA_ALIGNMENT = {1: 0.28, 2: 0.62, 4: 0.62, 8: 0.94, 16: 0.98, 32: 0.98, 64: 1.0}
AMD_ALIGNMENT = dict.fromkeys(NVIDIA_ALIGNMENT, 0.92) | {64: 1.0}
ALIGNMENT = {
    platform: np.array([shares.get(power, 1.0) for power in range(65)])
    for platform, shares in {"cuda": NVIDIA_ALIGNMENT, "rocm": AMD_ALIGNMENT}.items()
}

HALF_RATE_SPAN = 900  # fused attention over so few keys runs at half its best rate
FLASH_BACKWARD_COST = 3.0  # in forwards: 2.5 times the FLOPs, at 0.83 of the rate
CPU_KEY_BLOCK = 512  # torch's CPU kernel skips masked keys only in blocks of so many
CPU_CALLS_PER_BLOCK = (
    1.2  # its two matmuls in 16 bits, each with 0.6 of the latency of one from Python; measured
)
CPU_SOFTMAX_DIMS = (
    36  # a score's softmax takes as long as this much more of its two matmuls; measured
)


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
    """`batch` products C[m,n] = A[m,k] B[k,n]. `flops_per_s` is the format's peak, times any loss to alignment."""
    traffic_s = batch * element_bytes * (m * k + k * n + m * n) / rates.memory_bytes_per_s
    if not rates.asynchronous:
        return (
            rates.gemm_latency_s
            + traffic_s
            + 2 * batch * m * n * k / (flops_per_s * rates.gemm_efficiency)
        )
    outputs = batch * m * n
    if units := rates.cluster.compute_units:
        waves = np.ceil(batch * np.ceil(m / TILE) * np.ceil(n / TILE) / units)
        outputs = outputs + WAVE_LOSS * (waves * (units * TILE**2) - outputs)
    compute_s = outputs * (k + PROLOGUE_ELEMENTS) * (2 / rates.gemm_efficiency) / flops_per_s
    return rates.gemm_latency_s + np.maximum(compute_s, traffic_s)


def power_of_two_in(*sizes: Column) -> Column:
    """The largest that divides them all."""
    bits: Column = 0
    for size in sizes:
        bits = bits | np.ceil(size).astype(np.int64)
    return bits & -bits


def alignment(rates: Rates, *widths: Column) -> Column:
    """The share of the rate that a matmul with these row lengths keeps."""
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
    """`queries` counts tokens times heads. Each meets `keys` on average, in kernel calls over at most `span`."""
    if not rates.asynchronous:
        return _cpu_flash_forward_s(rates, queries, keys, span, qk_dim + v_dim, element_bytes)
    flops = 2 * queries * keys * (qk_dim + v_dim)
    # Kernels pad a head to a multiple of 32, and a small head spends more of its time in the softmax.
    padded = -(-qk_dim // 32) * 32
    head_share = qk_dim / padded * min(1.0, padded / 128) ** 0.4
    # Too few blocks of queries leave some of the device idle.
    occupancy = queries / (queries + TILE * (rates.cluster.compute_units or 0) / 2)
    rate = (
        flops_per_s
        * rates.attention_efficiency
        * head_share
        * occupancy
        * span
        / (span + HALF_RATE_SPAN)
    )
    return rates.gemm_latency_s + flops / rate


def _cpu_flash_forward_s(
    rates: Rates, queries: Column, keys: Column, span: Column, dims: int, element_bytes: Column
) -> Column:
    """Its blocks are too small to gain much from 16 bits, so its efficiency is against the fp32 peak."""
    keys = np.minimum(keys + CPU_KEY_BLOCK / 2, np.maximum(keys, span))
    query_block = np.select([span >= 768, span >= 192], [256, 64], 32)
    calls = (
        CPU_CALLS_PER_BLOCK
        * queries
        / query_block
        * np.maximum(1, keys / CPU_KEY_BLOCK)
        * (element_bytes < 4)
    )
    flops = 2 * queries * keys * (dims + CPU_SOFTMAX_DIMS)
    return calls * rates.gemm_latency_s + flops / (
        rates.attention_efficiency * rates.fp32_flops_per_s
    )
