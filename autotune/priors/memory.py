"""Peak memory of the native trainer: the fullest of a few moments in a step."""

import math
from statistics import NormalDist

import numpy as np

from autotune.priors.layouts import FP32_BYTES, Column, Layouts
from autotune.schema.cluster import Cluster
from autotune.schema.problem import Problem
from autotune.schema.units import GIB

ADAM_BYTES = 8  # two fp32 moments

# Standard deviations of log(measured / predicted). The GPU figures are assumed: they have not been measured.
CPU_LOG_ERROR = 0.04
GPU_LOG_ERROR = 0.10
GPU_RESERVED_PER_LIVE_BYTE = 1.08
GPU_CONTEXT_BYTES = 2 * GIB  # CUDA and NCCL, outside torch's allocator


def peak_bytes(problem: Problem, layouts: Layouts) -> Column:
    last, before_last = (Held(problem, layouts, last=last).at_most() for last in (True, False))
    live: Column = np.maximum(last, before_last * (layouts.micro_batches > 1))
    return live if problem.cluster.platform == "cpu" else live * GPU_RESERVED_PER_LIVE_BYTE


class Held:
    """The bytes that a rank holds in a step's last micro-batch, or in the one before.

    Activations fill it as backward begins, and gradients as backward ends.
    """

    def __init__(self, problem: Problem, layouts: Layouts, *, last: bool) -> None:
        self._problem, self._layouts = problem, layouts
        model, compute_bytes = problem.model, layouts.compute_bytes
        layer, table = layouts.layer_parameters, layouts.table_parameters
        sharded, resharded = layouts.zero >= 2, layouts.zero == 3
        accumulates = layouts.micro_batches > (1 if last else 2)  # onto an earlier micro-batch's gradients
        shards = np.where(sharded, layouts.dp, 1)

        self.grads = FP32_BYTES * layouts.parameters / shards
        self.earlier_grads = self.grads * accumulates
        self.state = self.grads + ADAM_BYTES * _optimized_parameters(layouts)  # weights are as large as gradients

        # The compute copy: all of it, or with ZeRO-3 the head's table and a window of layers.
        copy_bytes = compute_bytes * layouts.copies_weights
        self.table_copy = copy_bytes * table
        self.copy = np.where(resharded, self.table_copy, copy_bytes * layouts.parameters)
        self.window = copy_bytes * resharded * layer
        self.keeps_copy = ~resharded & (not last)  # for the next micro-batch

        # Reducing a unit takes an fp32 copy of its gradients, and a buffer for this rank's share of the sum.
        # A reduce-scatter also holds on to the gradient itself, and gloo's makes one more copy.
        reduce_bytes = FP32_BYTES * layouts.copies_weights
        scatter_bytes = sharded * (compute_bytes + FP32_BYTES * (problem.cluster.platform == "cpu"))
        self.table_grad = compute_bytes * table
        # Replicas put that off until the last micro-batch, and only widen each gradient to add it up.
        self.table_reduce = table * np.where(
            sharded | last, reduce_bytes * (1 + 1 / shards) + scatter_bytes, compute_bytes + reduce_bytes * ~accumulates
        )
        self.layer_reduce = reduce_bytes * layer * (sharded | last)  # it lasts until the next unit's begins
        self.new_table_grad = FP32_BYTES * table / shards * ~accumulates
        # A tied table's gradient waits for the embedding's. A head of its own is reduced at once.
        self.head_grad = self.table_grad if model.tied_embeddings else self.new_table_grad

        self.kept_layer = layouts.tokens * _kept_activation_bytes(problem, layouts)
        recomputed = layouts.tokens * _layer_activation_bytes(problem, layouts) - self.kept_layer
        wide_grads = 2 * compute_bytes * layouts.tokens * model.ffn_hidden / layouts.tp
        self.layer_backward = recomputed + wide_grads + 2 * self.window + compute_bytes * layer + self.layer_reduce

    def at_most(self) -> Column:
        fullest: Column = np.max([*self._as_backward_begins(), *self._as_backward_ends()], axis=0)
        return fullest

    def _as_backward_begins(self) -> list[Column]:
        model, layouts = self._problem.model, self._layouts
        below_head = self.state + self.earlier_grads + self.copy + model.layers * self.kept_layer
        final_norm_bytes = _norm_bytes(self._problem, layouts) / layouts.sequence_shards + layouts.compute_bytes
        whole = below_head + self.window + layouts.tokens * model.hidden * final_norm_bytes
        logits = layouts.tokens * model.vocab / layouts.tp
        # The log-probabilities, their gradient and the logits' gradient, in fp32. The parallel loss has a fourth.
        in_loss = whole + logits * FP32_BYTES * (3 + (layouts.tp > 1))
        in_head = whole + logits * layouts.compute_bytes + self.table_grad
        in_last_layer = below_head + self.head_grad + self.layer_backward
        if model.tied_embeddings:
            return [in_loss, in_head, in_last_layer]
        return [in_loss, in_head, in_last_layer, whole - self.table_copy * ~self.keeps_copy + self.table_reduce]

    def _as_backward_ends(self) -> list[Column]:
        tied, tp = self._problem.model.tied_embeddings, self._layouts.tp
        above_embedding = self.state + self.grads - self.new_table_grad + self.copy * self.keeps_copy
        table_copy = self.table_copy * ~self.keeps_copy
        in_first_layer = above_embedding + table_copy + self.table_grad * tied + self.kept_layer + self.layer_backward
        # Under tensor parallelism the embedding's gradient is built for the whole vocabulary, then cut.
        in_embedding = above_embedding + table_copy + self.layer_reduce + self.table_grad * (tp + (tp > 1) + 2 * tied)
        return [in_first_layer, in_embedding, above_embedding + self.table_reduce]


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
