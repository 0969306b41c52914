"""The time of a linear-time layer's scan and convolution, and of a sparse attention's indexer."""

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.layouts import Layouts
from autotune.priors.network import Group
from autotune.priors.rates import Rates
from autotune.priors.time.costs import BACKWARD_OPERATORS, PassCosts
from autotune.workload.kernels import Convolution, IndexScores, Scan

# A fused scan's matmuls are too small to gain from faster tensor cores, so its rate follows the
# fp32 peak. It and the convolution's are from the forward times that NVIDIA's aiconfigurator-core
# 0.12.0 has of DeltaNet's Triton kernels and of causal_conv1d, on seven GPUs from L40S to GB300.
# It has none of Mamba-2's scan, whose Triton kernels are assumed to be alike.
SCAN_RATE_OVER_FP32_PEAK = 1.4
CONVOLUTION_FLOPS_PER_ELEMENT = 85
# Backward does twice the work of forward. A fused scan first rebuilds the chunks' states.
BACKWARD_COST = 2.0
FUSED_BACKWARD_COST = 2.7


def scan_cost(layouts: Layouts, rates: Rates, kernel: Scan) -> PassCosts:
    """Return the cost of a scan, with the traffic that context parallelism adds."""
    traffic_s = kernel.moved_bytes / rates.memory_bytes_per_s
    if kernel.fused:
        compute_s = kernel.flops / (SCAN_RATE_OVER_FP32_PEAK * rates.fp32_flops_per_s)
        forward_s = np.maximum(compute_s, traffic_s)
        backward_s = FUSED_BACKWARD_COST * forward_s
    else:
        forward_s = kernel.flops / _torch_flops_per_s(rates) + traffic_s
        backward_s = BACKWARD_COST * forward_s + kernel.looped_bytes / rates.memory_bytes_per_s
    # A scan needs whole sequences, so cp trades tokens for heads before it, and back after it.
    exchange_s = 2 * Group(rates, layouts.cp, layouts.tp).all_to_all_s(kernel.exchanged_bytes / 2)
    backward_operators = BACKWARD_OPERATORS * kernel.operators
    return PassCosts(
        Tally(scan=forward_s, cp=exchange_s, operators=kernel.operators),
        Tally(scan=backward_s, cp=exchange_s, operators=backward_operators),
    )


def convolution_cost(layouts: Layouts, rates: Rates, kernel: Convolution) -> PassCosts:
    """Return the cost of a short convolution."""
    # The fused kernel reads and writes once. Torch also transposes, and activates apart.
    tensors, operators = (2, 3) if kernel.fused else (6, 6)
    traffic_s = tensors * layouts.compute_bytes / rates.memory_bytes_per_s
    compute_s = CONVOLUTION_FLOPS_PER_ELEMENT / rates.fp32_flops_per_s
    forward = Tally(scan=kernel.elements * np.maximum(traffic_s, compute_s), operators=operators)
    return PassCosts(forward, forward * (BACKWARD_COST + 1 if kernel.repeated else BACKWARD_COST))


def index_cost(rates: Rates, kernel: IndexScores, flops_per_s: Column) -> PassCosts:
    """Return the cost of scoring every key and picking the best, which has no backward pass."""
    rate = rates.attention_efficiency * flops_per_s if kernel.fused else _torch_flops_per_s(rates)
    traffic_s = kernel.moved_bytes / rates.memory_bytes_per_s
    return PassCosts(Tally(attention=kernel.flops / rate, memory_bound=traffic_s, operators=25))


def _torch_flops_per_s(rates: Rates) -> Column:
    """Return the rate of a fallback's matmuls, which are in fp32 whatever the precision."""
    return rates.gemm_efficiency * rates.fp32_flops_per_s
