"""The time of a linear-time layer's scan, and of a sparse attention's indexer."""

from autotune.priors.columns import Column, Tally
from autotune.priors.layouts import Layouts
from autotune.priors.network import Group
from autotune.priors.rates import Rates
from autotune.priors.time.costs import BACKWARD_OPERATORS, PassCosts
from autotune.workload.kernels import IndexScores, Scan

# The share of the peak that a fused scan's small matmuls reach. It is assumed.
FUSED_MATMUL_SHARE = 0.25
# Backward does twice the work of forward. A fused kernel first rebuilds the chunks' states.
BACKWARD_COST = 2.0
FUSED_BACKWARD_COST = 2.7


def scan_cost(layouts: Layouts, rates: Rates, kernel: Scan, flops_per_s: Column) -> PassCosts:
    """Return the cost of a scan, at this peak rate of a fused kernel's matmuls."""
    rate = FUSED_MATMUL_SHARE * flops_per_s if kernel.fused else _torch_flops_per_s(rates)
    forward_s = kernel.flops / rate + kernel.moved_bytes / rates.memory_bytes_per_s
    backward_s = forward_s * (FUSED_BACKWARD_COST if kernel.fused else BACKWARD_COST)
    # A scan needs whole sequences, so cp trades tokens for heads before it, and back after it.
    exchange_s = 2 * Group(rates, layouts.cp, layouts.tp).all_to_all_s(kernel.exchanged_bytes / 2)
    backward_operators = BACKWARD_OPERATORS * kernel.operators
    return PassCosts(
        Tally(memory_bound=forward_s, cp=exchange_s, operators=kernel.operators),
        Tally(memory_bound=backward_s, cp=exchange_s, operators=backward_operators),
    )


def index_cost(rates: Rates, kernel: IndexScores, flops_per_s: Column) -> PassCosts:
    """Return the cost of scoring every key and picking the best, which has no backward pass."""
    rate = rates.attention_efficiency * flops_per_s if kernel.fused else _torch_flops_per_s(rates)
    traffic_s = kernel.moved_bytes / rates.memory_bytes_per_s
    return PassCosts(Tally(attention=kernel.flops / rate, memory_bound=traffic_s, operators=25))


def _torch_flops_per_s(rates: Rates) -> Column:
    """Return the rate of a fallback's matmuls, which are in fp32 whatever the precision."""
    return rates.gemm_efficiency * rates.fp32_flops_per_s
