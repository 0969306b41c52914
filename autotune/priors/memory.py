"""Peak memory of the native trainer: the fullest of a few moments in a step."""

import math
from statistics import NormalDist

import numpy as np

from autotune.priors.layouts import FP32_BYTES, Column, Layouts
from autotune.schema.cluster import Cluster
from autotune.schema.problem import Problem
from autotune.schema.units import GIB

ADAM_BYTES = 8  # two fp32 moments
# The loss's backward holds the log-probabilities, their gradient and the logits' gradient, all in fp32.
LOSS_BYTES_PER_LOGIT = 3 * FP32_BYTES

# Standard deviations of log(measured / predicted). The GPU figures are assumed: they have not been measured.
CPU_LOG_ERROR = 0.04
GPU_LOG_ERROR = 0.10
GPU_RESERVED_PER_LIVE_BYTE = 1.08
GPU_CONTEXT_BYTES = 2 * GIB  # CUDA and NCCL, outside torch's allocator


def peak_bytes(problem: Problem, layouts: Layouts) -> Column:
    model, tokens, compute_bytes = problem.model, layouts.tokens, layouts.compute_bytes
    layer, table = layouts.layer_parameters, layouts.table_parameters
    accumulates, sharded, resharded = layouts.micro_batches > 1, layouts.zero >= 2, layouts.zero == 3
    shards = np.where(sharded, layouts.dp, 1)

    state = FP32_BYTES * layouts.parameters / shards + ADAM_BYTES * _optimized_parameters(layouts)
    grads = FP32_BYTES * layouts.parameters / shards
    earlier_grads = grads * accumulates
    # The compute copy: all of it, or with ZeRO-3 the table that the head uses and a window of layers.
    copy_bytes = compute_bytes * layouts.copies_weights
    copy = copy_bytes * np.where(resharded, table, layouts.parameters)
    window = copy_bytes * resharded * layer

    whole_layer = tokens * _layer_activation_bytes(problem, layouts)
    kept_layer = tokens * _kept_activation_bytes(problem, layouts)
    kept = model.layers * kept_layer
    final_norm = tokens * model.hidden * (_norm_bytes(problem, layouts) / layouts.sequence_shards + compute_bytes)
    logits = tokens * model.vocab / layouts.tp
    wide_grads = 2 * compute_bytes * tokens * model.ffn_hidden / layouts.tp
    table_grad = compute_bytes * table
    # Reducing a unit's gradients takes an fp32 copy of them all, and a buffer for this rank's share of the sum.
    reduce_bytes = FP32_BYTES * layouts.copies_weights
    table_reduce = reduce_bytes * table * (1 + 1 / shards)

    after_forward = state + earlier_grads + copy + kept
    in_loss = after_forward + final_norm + window + LOSS_BYTES_PER_LOGIT * logits
    in_head = after_forward + final_norm + window + compute_bytes * logits + table_grad
    # A tied table's gradient waits for the embedding's; a head of its own is reduced, and its copy freed, at once.
    waiting = table_grad if model.tied_embeddings else FP32_BYTES * table / shards * ~accumulates
    in_layer = whole_layer - kept_layer + wide_grads + 2 * window + (compute_bytes + reduce_bytes) * layer
    in_last_layer = after_forward + waiting + in_layer

    # Before the last micro-batch, ZeRO 0 to 2 hold on to the whole copy.
    held_copy = np.where(accumulates & ~resharded, copy, copy_bytes * table)
    before_embedding = state + grads - FP32_BYTES * table / shards * ~accumulates + held_copy
    in_first_layer = before_embedding + kept_layer + in_layer + (table_grad if model.tied_embeddings else waiting)
    # Under tensor parallelism the embedding's gradient is built for the whole vocabulary, then cut.
    embedding_grads = table_grad * (layouts.tp + (layouts.tp > 1) + 2 * model.tied_embeddings)
    in_embedding = before_embedding + np.maximum(embedding_grads, table_reduce)

    live: Column = np.max([in_loss, in_head, in_last_layer, in_first_layer, in_embedding], axis=0)
    return live if problem.cluster.platform == "cpu" else live * GPU_RESERVED_PER_LIVE_BYTE


def _optimized_parameters(layouts: Layouts) -> Column:
    """ZeRO-1 deals out whole tensors, so the rank with the embedding may have more than its share."""
    share = layouts.parameters / layouts.dp
    return np.select(
        [layouts.zero == 0, layouts.zero == 1], [layouts.parameters, np.maximum(share, layouts.table_parameters)], share
    )


def _norm_bytes(problem: Problem, layouts: Layouts) -> Column | float:
    """What a norm keeps of each element. A CPU's RMSNorm is not fused, and keeps two fp32 tensors."""
    unfused = problem.cluster.platform == "cpu" and problem.model.norm == "rmsnorm"
    return 2.0 * FP32_BYTES if unfused else layouts.compute_bytes


def _layer_activation_bytes(problem: Problem, layouts: Layouts) -> Column:
    """What one token leaves in one layer for backward. Fused attention keeps no scores."""
    model, norm_bytes = problem.model, _norm_bytes(problem, layouts)
    norms = 2 * model.hidden * norm_bytes / layouts.sequence_shards
    block_inputs = 2 * model.hidden  # whole on every rank: sequence parallelism keeps the gathered tensor
    attention = 2 * model.query_width + 2 * model.kv_width  # queries, keys, values and the output
    mlp = 2 * model.mlp_inputs * model.ffn_hidden
    qk_norms = (model.query_width + model.kv_width) * norm_bytes * (model.qk_norm != "none") / layouts.tp
    return norms + qk_norms + layouts.compute_bytes * (block_inputs + (attention + mlp) / layouts.tp)


def _kept_activation_bytes(problem: Problem, layouts: Layouts) -> Column:
    """The part of that which lasts from forward to backward."""
    model = problem.model
    layer_input = model.hidden / layouts.sequence_shards
    # Attention's output, and every other matmul's: queries, values, the MLP's first and, if gated, its last.
    selected = (2 * model.query_width + model.kv_width + model.ffn_hidden) / layouts.tp + model.hidden * model.gated_mlp
    return layouts.by_recompute(
        none=_layer_activation_bytes(problem, layouts),
        selective=layouts.compute_bytes * (layer_input + selected),
        full=layouts.compute_bytes * layer_input,
    )


def _log_error(cluster: Cluster) -> float:
    return CPU_LOG_ERROR if cluster.platform == "cpu" else GPU_LOG_ERROR


def _context_bytes(cluster: Cluster, memory_bytes: float) -> float:
    # A limit of a few GiB is a cap on a larger card, whose context lies outside it.
    return 0 if cluster.platform == "cpu" else min(GPU_CONTEXT_BYTES, 0.1 * memory_bytes)


def fit_probability(cluster: Cluster, peak: Column) -> Column:
    usable_bytes = cluster.memory_bytes - _context_bytes(cluster, cluster.memory_bytes)
    deviations = np.log(usable_bytes / peak) / _log_error(cluster)
    return np.array([0.5 * math.erfc(-deviation / math.sqrt(2)) for deviation in deviations])


def memory_to_fit_bytes(cluster: Cluster, peak_bytes: float, probability: float) -> float:
    """The `cluster.memory` at which a predicted peak fits with at least this probability."""
    usable_bytes = peak_bytes * math.exp(NormalDist().inv_cdf(probability) * _log_error(cluster))
    return usable_bytes + _context_bytes(cluster, usable_bytes / 0.9)
