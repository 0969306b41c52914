"""List the numbers of devices that arithmetic leaves open to a job, before any is planned."""

import math
from collections import Counter

import numpy as np

from autotune.inputs.config.unsized import UnsizedRequest
from autotune.planning.duration import DAY_S
from autotune.priors.rates import achieved_rates
from autotune.rules.counts import divisors
from autotune.rules.fields.parallelism import LARGEST_SEARCHED_TP, SHORTEST_CP_SHARD
from autotune.schema.layer_pattern import ATTENTION
from autotune.schema.request import Request

MOST_DEVICES = 2**18
LEAST_BYTES_PER_WEIGHT = 2
LEAST_BYTES_PER_QUANTISED_WEIGHT = 0.5


def layouts_by_count(request: UnsizedRequest) -> dict[int, int]:
    """Return each count that may be legal and can hold the weights, with its number of layouts.

    A count is a part of one node, or whole nodes. It must be a data-parallel degree, which divides
    the batch, times the ranks of one replica of the model.
    """
    problem = request.problem
    node, experts = problem.cluster.devices_per_node, problem.model.experts
    layouts = np.zeros(MOST_DEVICES + 1, np.int64)
    for replica, ways in _ways_by_replica_size(request).items():
        if request.has_own_batch:
            counts = replica * np.array(divisors(problem.job.global_batch))
            layouts[counts[counts <= MOST_DEVICES]] += ways
        else:
            layouts[replica::replica] += ways
    least = _fewest_that_hold_the_weights(request)
    return {
        count: int(layouts[count]) * len(divisors(math.gcd(count, experts or 1)))
        for count in (*range(1, node), *range(node, MOST_DEVICES + 1, node))
        if count >= least and layouts[count]
    }


def fewest_at_peak_flops(request: Request) -> float:
    """Return the devices that would meet `job.days` at their peak FLOP/s, or 0 with no deadline."""
    problem = request.problem
    if not (problem.job.days and problem.job.tokens):
        return 0
    rates = achieved_rates(problem.cluster)
    searched = request.axes["precision"] or problem.cluster.formats
    formats = [name for name in problem.cluster.formats if name in searched]
    peak_flops_per_s = max(map(rates.peak_flops_per_s, formats or problem.cluster.formats))
    flops = problem.flops_per_token * problem.job.tokens
    return flops / peak_flops_per_s / (problem.job.days * DAY_S)


def _ways_by_replica_size(request: Request) -> Counter[int]:
    """Return in how many ways tp x cp x pp gives each size. The rules may refuse some of them."""
    problem = request.problem
    model = problem.model
    seq_len = problem.job.seq_len
    split_by_tp = model.heads if model.has(ATTENTION) else model.hidden
    possible = {
        "tp": [tp for tp in divisors(split_by_tp) if tp <= LARGEST_SEARCHED_TP],
        "cp": [cp for cp in divisors(seq_len) if cp == 1 or seq_len // cp >= SHORTEST_CP_SHARD],
        "pp": list(range(1, model.layers + 1)),
    }
    tps, cps, pps = (_degrees(request, field, values) for field, values in possible.items())
    return Counter(tp * cp * pp for tp in tps for cp in cps for pp in pps)


def _degrees(request: Request, field: str, possible: list[int]) -> list[int]:
    axis = request.axes[field]
    if axis is None:
        return possible
    return [value for value in axis if isinstance(value, int)] or [1]


def _fewest_that_hold_the_weights(request: Request) -> float:
    """Return a bound that no recipe beats: the weights alone, spread over all the memory."""
    if request.axes["offload"] not in ((), ("none",)):
        return 1  # The host may hold the weights.
    problem = request.problem
    is_quantised = problem.job.adapter == "qlora"
    weight_bytes = LEAST_BYTES_PER_QUANTISED_WEIGHT if is_quantised else LEAST_BYTES_PER_WEIGHT
    return problem.model.parameters * weight_bytes / problem.cluster.memory_bytes
