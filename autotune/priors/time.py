"""Step time of the native trainer: arithmetic, memory traffic, the host's overhead and collectives."""

import numpy as np

from autotune.priors.layouts import FP32_BYTES, Column, Layouts
from autotune.priors.rates import Rates, achieved_rates
from autotune.schema.problem import Problem

OPERATORS_PER_LAYER = 40  # in forward
DTENSOR_SLOWDOWN = 3  # of issuing them under tensor parallelism
OPTIMIZER_BYTES_PER_PARAMETER = 40  # the norm, the clip and AdamW, read and written


def step_time_s(problem: Problem, layouts: Layouts) -> Column:
    rates = achieved_rates(problem.cluster)
    device_s = layouts.micro_batches * (
        _arithmetic_s(problem, layouts, rates) + _activation_traffic_s(problem, layouts, rates)
    )
    device_s += _weight_traffic_s(layouts, rates)
    host_s = layouts.micro_batches * _host_s(problem, layouts, rates)
    dp_s = _dp_collectives_s(problem, layouts, rates)
    tp_s = layouts.micro_batches * _tp_collectives_s(problem, layouts, rates)
    if not rates.asynchronous:
        return device_s + host_s + dp_s + tp_s
    # Data-parallel traffic hides behind the micro-batches that it runs beside; the next layer waits for tp's.
    busy_s = np.maximum(device_s + tp_s, host_s)
    hidden_s = np.minimum(0.8 * dp_s, busy_s / np.where(layouts.zero >= 2, 1, 1.5 * layouts.micro_batches))
    total_s: Column = busy_s + dp_s - hidden_s
    return total_s


def _passes(layouts: Layouts, *, selective_repeats: float) -> Column:
    """A layer's work in units of its forward: backward costs two, and recompute repeats some of forward."""
    return 3 + layouts.by_recompute(none=0, selective=selective_repeats, full=1)


def _arithmetic_s(problem: Problem, layouts: Layouts, rates: Rates) -> Column:
    model, tokens = problem.model, layouts.tokens
    full_rate = np.where(layouts.bf16, rates.bf16_flops_per_s, rates.fp32_flops_per_s)
    layer_matmuls = model.layers * model.layer_matmul_parameters * _passes(layouts, selective_repeats=0.4)
    matmul_flops = 2 * (tokens + rates.half_rate_tokens) * (layer_matmuls + 3 * model.embedding_parameters)
    # Two matmuls over the causal half of the scores. Backward rebuilds the scores, which costs half a pass more.
    attention_passes = _passes(layouts, selective_repeats=0) + 0.5
    attention_flops = 2 * tokens * problem.job.seq_len * model.query_width * model.layers * attention_passes
    # A CPU's attention kernel gains nothing from BF16.
    attention_rate = rates.attention_share * (full_rate if rates.asynchronous else rates.fp32_flops_per_s)
    seconds: Column = (matmul_flops / full_rate + attention_flops / attention_rate) / layouts.tp
    return seconds


def _activation_traffic_s(problem: Problem, layouts: Layouts, rates: Rates) -> Column:
    model = problem.model
    # Elements that forward reads and writes: norms and residuals, then RoPE and the MLP's activation.
    residual = 20 * model.hidden / layouts.sequence_shards
    split = (7 * (model.query_width + model.kv_width) + 2.5 * model.mlp_inputs * model.ffn_hidden) / layouts.tp
    layers = model.layers * layouts.compute_bytes * (residual + split) * _passes(layouts, selective_repeats=1)
    loss = 10 * FP32_BYTES * model.vocab / layouts.tp
    return layouts.tokens * (layers + loss) / rates.memory_bytes_per_s


def _weight_traffic_s(layouts: Layouts, rates: Rates) -> Column:
    gathers, reductions = _gathers_and_reductions(layouts)
    casts = layouts.copies_weights * gathers * (FP32_BYTES + 3 * layouts.compute_bytes)
    gradients = layouts.micro_batches * 3 * FP32_BYTES + layouts.copies_weights * reductions * 4 * FP32_BYTES
    optimizer = OPTIMIZER_BYTES_PER_PARAMETER / np.where(layouts.zero >= 1, layouts.dp, 1)
    seconds: Column = layouts.parameters * (casts + gradients + optimizer) / rates.memory_bytes_per_s
    return seconds


def _host_s(problem: Problem, layouts: Layouts, rates: Rates) -> Column:
    # Selective recompute asks a Python policy about every operator, in forward and again in backward.
    operators = problem.model.layers * OPERATORS_PER_LAYER * _passes(layouts, selective_repeats=4)
    return operators * np.where(layouts.tp > 1, DTENSOR_SLOWDOWN, 1) * rates.operator_s


def _gathers_and_reductions(layouts: Layouts) -> tuple[Column, Column]:
    """How often in a step the compute copy is built, and the gradients are reduced."""
    return np.where(layouts.zero == 3, 2 * layouts.micro_batches, 1), np.where(
        layouts.zero >= 2, layouts.micro_batches, 1
    )


def _ring_s(
    size_bytes: Column, ranks: Column, bytes_per_s: Column | float, calls: Column | int, rates: Rates
) -> Column:
    """An all-gather or a reduce-scatter passes each shard round the ring once; an all-reduce is one of each."""
    return np.where(ranks > 1, (ranks - 1) / ranks * size_bytes / bytes_per_s + calls * rates.collective_s, 0)


def _dp_collectives_s(problem: Problem, layouts: Layouts, rates: Rates) -> Column:
    bytes_per_s: Column | float = rates.link_bytes_per_s
    if problem.cluster.nodes > 1:  # a node's NICs are shared by its tp data-parallel groups
        bytes_per_s = np.minimum(bytes_per_s, rates.network_bytes_per_s / layouts.tp)
    units = problem.model.layers + 2
    fp32_ring_s = _ring_s(FP32_BYTES * layouts.parameters, layouts.dp, bytes_per_s, units, rates)
    gather_s = _ring_s(layouts.compute_bytes * layouts.parameters, layouts.dp, bytes_per_s, units, rates)
    gathers, reductions = _gathers_and_reductions(layouts)
    # Gloo has no reduce-scatter of its own, and all-reduces instead.
    reduce_scatter_s = fp32_ring_s * (2 if problem.cluster.platform == "cpu" else 1)
    replicated_s = (2 + (layouts.zero == 1)) * fp32_ring_s  # ZeRO-1 also sends round the updated weights
    return np.where(layouts.zero >= 2, gathers * gather_s + reductions * reduce_scatter_s, replicated_s)


def _tp_collectives_s(problem: Problem, layouts: Layouts, rates: Rates) -> Column:
    model = problem.model
    # Two all-reduces a layer in forward, two in backward, and one each for the embedding and the head.
    all_reduces = model.layers * (4 + layouts.by_recompute(none=0, selective=1, full=1)) + 2
    size_bytes = layouts.tokens * model.hidden * layouts.compute_bytes
    return 2 * all_reduces * _ring_s(size_bytes, layouts.tp, rates.link_bytes_per_s, 1, rates)
