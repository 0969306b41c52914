"""What one micro-batch costs a rank in the mean layer, and in the head."""

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.kernels import FLASH_BACKWARD_COST, TILE, alignment, flash_forward_s, gemm_s
from autotune.priors.layouts import Layouts
from autotune.priors.network import Group
from autotune.priors.rates import achieved_rates
from autotune.priors.time.linear import NOTHING, Linears, Part, Passes
from autotune.schema.model import Linear, window_block

# The recipe fields that this module reads. It runs once for each mix of them.
LAYER_FIELDS = (
    *(
        "tp",
        "cp",
        "ep",
        "micro_batch",
        "sequence_parallel",
        "tp_overlap",
        "compile",
        "precision",
        "scaling",
    ),
    *(
        "attention_kernel",
        "recompute",
        "recompute_share",
        "fused_norm",
        "fused_loss",
        "token_rounding",
    ),
    "bf16_last_layers",
)

ON_THE_DEVICE = ("matmul", "attention", "memory_bound", "quantisation")
ATTENTION_IN_A_STEP = 0.9  # of the same kernel's rate alone
FLASH1_SHARE = 0.5  # of FlashAttention-2's rate; assumed
SOFTMAX_BYTES_PER_SCORE = 13  # unfused attention's mask, softmax and dropout, read and written
SORT_BYTES = (
    100  # of traffic for each element: a radix sort makes four passes over a key and its index
)
BACKWARD_TRAFFIC = 1.7  # of memory-bound work, in forwards
BACKWARD_OPERATORS = 1.5
OPERATORS_PER_TP_RANK = 0.5
OPERATORS_PER_RING_STEP = 12
DTENSOR_SLOWDOWN = 3  # of issuing operators under torch's tensor parallelism
OVERLAP_HIDES = 0.75  # of tp's or cp's traffic, where there is as much compute beside it


class Layer:
    def __init__(self, layouts: Layouts) -> None:
        self._layouts, self._model = layouts, layouts.problem.model
        self._rates, self._linears = achieved_rates(layouts.problem.cluster), Linears(layouts)
        self._tp = Group(self._rates, layouts.tp)

    def cost(self) -> Tally:
        layouts, model = self._layouts, self._model
        sparse_share = model.expert_layers / model.layers
        attention = self._attention()
        passes = self._linears.passes(model.attention_linears, layouts.tokens, layouts.tp)
        passes = passes.plus(attention).plus(self._norms()).plus(self._rope())
        mlp = NOTHING.plus(self._mlp(model.ffn_hidden), 1 - sparse_share)
        if sparse_share:
            mlp = mlp.plus(self._experts(), sparse_share)
        passes = passes.plus(mlp)
        passes = passes.plus(self._tp_collectives(passes))
        passes = passes.plus(self._cp_exchanges() if layouts.built_in else self._cp_ring(attention))
        cost = (
            passes.forward
            + passes.backward
            + self._recomputed(passes.forward, attention.forward, mlp.forward)
        )
        through_dtensor = (
            layouts.problem.framework.casts_weights & (layouts.tp > 1) & ~layouts.compiled
        )
        return Tally(
            cost, operators=cost["operators"] * np.where(through_dtensor, DTENSOR_SLOWDOWN, 1)
        )

    def head_cost(self) -> Tally:
        """With the loss, and the embedding's collective."""
        layouts, passes = self._layouts, self._linears.head_passes()
        unfused_bytes = (
            32 if layouts.problem.framework.in_place_loss else 44
        )  # casts, softmax and their gradients
        logit_bytes = np.where(layouts.fused_loss & ~layouts.chunks_loss, 12, unfused_bytes)
        loss = Tally(
            memory_bound=layouts.tokens
            * layouts.vocab
            * logit_bytes
            / self._rates.memory_bytes_per_s,
            tp=2 * self._tp.all_reduce_s(self._activation_bytes()),
            operators=60.0,
        )
        cost = passes.forward + passes.backward + loss
        if not np.any(layouts.chunks_loss):
            return cost
        # Backward works out the logits again. Each chunk reads the table three times, and adds to its gradient.
        table_bytes = layouts.vocab * self._model.hidden * layouts.compute_bytes
        again = Tally(
            recompute=passes.forward["matmul"],
            memory_bound=2 * layouts.loss_chunks * table_bytes / self._rates.memory_bytes_per_s,
            operators=20 * layouts.loss_chunks,
        )
        return Tally(cost + again * layouts.chunks_loss)

    def _activation_bytes(self) -> Column:
        return self._layouts.tokens * self._model.hidden * self._layouts.compute_bytes

    def _elementwise(self, moved_bytes: Column, operators: Column) -> Passes:
        """From what forward reads and writes, and issues."""
        seconds = moved_bytes / self._rates.memory_bytes_per_s
        return Passes(
            Tally(memory_bound=seconds, operators=operators),
            Tally(
                memory_bound=BACKWARD_TRAFFIC * seconds, operators=BACKWARD_OPERATORS * operators
            ),
        )

    def _norms(self) -> Passes:
        """With the residual sums, and the operators that split and join the heads."""
        layouts, model = self._layouts, self._model
        # Unfused, an RMSNorm casts to fp32 and makes four passes.
        norm_bytes = np.where(
            layouts.fused_norm, 2 * layouts.compute_bytes, 44 - 4 * layouts.compute_bytes
        )
        residual_bytes = model.hidden * (model.layer_norms * norm_bytes + 6 * layouts.compute_bytes)
        normed = (model.qk_norm != "none") * (layouts.query_width + layouts.key_width)
        # Eager code copies every head into attention's layout and out again.
        copied = ~layouts.fused * (
            layouts.query_width + layouts.key_width + layouts.value_width + layouts.out_width
        )
        token_bytes = (
            residual_bytes / layouts.sequence_shards
            + normed * norm_bytes
            + 2 * copied * layouts.compute_bytes
        )
        operators = np.where(layouts.compiled, 8, 14 + 12 * ~layouts.fused_norm)
        return self._elementwise(layouts.tokens * token_bytes, operators)

    def _rope(self) -> Passes:
        if self._model.learned_positions:
            return NOTHING
        layouts = self._layouts
        rotated_bytes = (
            layouts.tokens * (layouts.query_width + layouts.key_width) * layouts.compute_bytes
        )
        return self._elementwise(
            np.where(layouts.fused, 2, 8) * rotated_bytes, np.where(layouts.fused, 4, 14)
        )

    def _activation_function(self, elements: Column) -> Passes:
        layouts = self._layouts
        # The operators include the two matmuls.
        gated = np.where(layouts.fused, 3, 5), np.where(layouts.fused, 4, 7)
        moved, operators = gated if self._model.gated_mlp else (2, 3)
        return self._elementwise(elements * moved * layouts.compute_bytes, operators)

    def _mlp(self, width: int, part: Part = "mlp") -> Passes:
        if not width:
            return NOTHING
        layouts, linears = self._layouts, self._model.mlp_linears(width)
        matmuls = self._linears.passes(
            linears, layouts.tokens, layouts.tp, adapted=not self._model.experts, part=part
        )
        return matmuls.plus(self._activation_function(layouts.tokens * width / layouts.tp))

    def _experts(self) -> Passes:
        """On the busiest rank, which all wait for. Unless they are rounded, an expert's tokens waste half a tile."""
        layouts, model = self._layouts, self._model
        here, routed = model.experts / layouts.ep, layouts.expert_tokens
        linears = model.mlp_linears(model.expert_ffn_hidden)
        rounds = layouts.recipes.have("token_rounding", True)
        padded = routed / here + TILE / 2 * (self._rates.asynchronous & ~rounds)
        passes = self._linears.passes(
            linears, padded, layouts.expert_tp, experts=here, adapted=False, part="experts"
        )
        passes = passes.plus(
            self._activation_function(routed * model.expert_ffn_hidden / layouts.expert_tp)
        )
        router = Linear(model.hidden, model.experts, "none")
        seen = layouts.tokens / layouts.sequence_shards
        passes = passes.plus(self._linears.passes([router], seen, 1, adapted=False, part="router"))
        # Tokens are sorted by destination, and again by expert on arrival; and both are undone on the way back.
        routed_bytes = routed * model.hidden * layouts.compute_bytes
        passes = passes.plus(self._elementwise(np.where(layouts.ep > 1, 8, 4) * routed_bytes, 50))
        if np.any(rounds):  # it sorts every expert's scores
            sorting = Tally(
                memory_bound=layouts.routing_tokens * model.experts * SORT_BYTES, operators=20
            )
            sorting["memory_bound"] /= self._rates.memory_bytes_per_s
            passes = passes.plus(Passes(sorting, Tally()), rounds)
        exchange = Tally(
            ep=2 * Group(self._rates, layouts.ep, layouts.expert_tp).all_to_all_s(routed_bytes)
        )
        return passes.plus(Passes(exchange, exchange)).plus(
            self._mlp(model.shared_expert_ffn_hidden, "mlp.shared")
        )

    def _attention(self) -> Passes:
        layouts, model, seq_len = self._layouts, self._model, self._layouts.problem.job.seq_len
        length = layouts.attended_len  # less than seq_len, where sequences differ
        portable = (
            1.0
            if layouts.problem.framework.vendor_attention
            else layouts.problem.cluster.flash2_share
        )
        qk_dim, v_dim = model.qk_head_dim, model.head_dim
        if layouts.built_in:  # it pads values to the keys' size
            qk_dim = v_dim = model.padded_head_dim
        flash_s = sum(
            flash_forward_s(
                self._rates,
                queries=layouts.tokens * layouts.heads,
                keys=np.where(
                    layouts.masks_windows & (span < length),
                    span + window_block(span, seq_len),
                    np.minimum(span, length) - np.minimum(span, length) ** 2 / (2 * length),
                ),
                span=np.minimum(span, length if layouts.built_in else length / layouts.cp),
                qk_dim=qk_dim,
                v_dim=v_dim,
                flops_per_s=self._linears.wide_flops_per_s * ATTENTION_IN_A_STEP * portable,
                element_bytes=layouts.compute_bytes,
            )
            * (layers / model.layers)
            for span, layers in model.attention_spans(seq_len).items()
        ) / np.where(layouts.recipes.have("attention_kernel", "flash1"), FLASH1_SHARE, 1)
        flash = Passes(Tally(attention=flash_s), Tally(attention=FLASH_BACKWARD_COST * flash_s))
        if not np.any(layouts.math_attention):
            return flash
        return NOTHING.plus(flash, ~layouts.math_attention).plus(
            self._math_attention(), layouts.math_attention
        )

    def _math_attention(self) -> Passes:
        """Two batched matmuls over the whole square of scores, which all go through memory."""
        layouts, model, rates = self._layouts, self._model, self._rates
        keys = layouts.attended_len
        queries, batch = (
            keys / layouts.cp,
            layouts.micro_batch * layouts.heads * layouts.seq_len / keys,
        )
        flops_per_s = self._linears.wide_flops_per_s * alignment(rates, model.head_dim)
        scores_s, values_s = (
            gemm_s(
                rates,
                queries,
                n,
                k,
                flops_per_s=flops_per_s,
                element_bytes=layouts.compute_bytes,
                batch=batch,
            )
            for n, k in ((keys, model.qk_head_dim), (model.head_dim, keys))
        )
        softmax_s = batch * queries * keys * SOFTMAX_BYTES_PER_SCORE / rates.memory_bytes_per_s
        return Passes(
            Tally(attention=scores_s + values_s + softmax_s, operators=6),
            Tally(attention=scores_s + 3 * values_s + 1.2 * softmax_s, operators=9),
        )

    def _tp_collectives(self, compute: Passes) -> Passes:
        """Each pass sums two activations over the group: by all-reduce, or by reduce-scatter and all-gather."""
        layouts, size_bytes = self._layouts, self._activation_bytes()
        split = layouts.sequence_shards > 1
        seconds = 2 * np.where(
            split, 2 * self._tp.ring_s(size_bytes), self._tp.all_reduce_s(size_bytes)
        )
        overlapped = layouts.recipes.have("tp_overlap", True)
        # A collective waits for the slowest of the ranks' hosts, which share a node's cores.
        operators = (
            OPERATORS_PER_TP_RANK * np.minimum(layouts.tp, 8) * (layouts.tp > 1) * (1 + split)
        )
        return Passes(
            *(
                Tally(tp=self._exposed_s(seconds, overlapped * one["matmul"]), operators=operators)
                for one in compute
            )
        )

    def _cp_ring(self, attention: Passes) -> Passes:
        """Keys and values go round the ring beside attention. Backward sends their gradients too."""
        layouts = self._layouts
        size_bytes = (
            layouts.tokens
            * layouts.cp
            * (layouts.key_width + layouts.value_width)
            * layouts.compute_bytes
        )
        seconds = Group(self._rates, layouts.cp, layouts.tp).ring_s(size_bytes)
        operators = OPERATORS_PER_RING_STEP * (layouts.cp - 1)
        return Passes(
            Tally(cp=self._exposed_s(seconds, attention.forward["attention"]), operators=operators),
            Tally(
                cp=self._exposed_s(2 * seconds, attention.backward["attention"]),
                operators=operators,
            ),
        )

    def _cp_exchanges(self) -> Passes:
        """The built-in trainer trades stretches of the sequence for heads and back, with nothing running beside it."""
        layouts = self._layouts
        group, element_bytes = (
            Group(self._rates, layouts.cp, layouts.tp),
            layouts.tokens * layouts.compute_bytes,
        )
        keys, values = (
            layouts.kv_copies * layouts.key_width,
            layouts.kv_copies * layouts.value_width,
        )
        sizes = [
            element_bytes * width
            for width in (layouts.query_width, keys, values, layouts.out_width)
        ]
        exchanges = Tally(cp=sum(map(group.all_to_all_s, sizes)))
        return Passes(exchanges, exchanges).plus(
            self._elementwise(3 * sum(sizes), 24), layouts.cp > 1
        )

    def _exposed_s(self, traffic_s: Column, beside_s: Column) -> Column:
        return traffic_s - OVERLAP_HIDES * self._rates.asynchronous * np.minimum(
            traffic_s, beside_s
        )

    def _recomputed(self, forward: Tally, attention: Tally, mlp: Tally) -> Tally:
        layouts = self._layouts
        repeats = {
            # Per-operator recompute keeps attention, every other matmul and the reduce-scatters.
            "recompute": layouts.by_recompute(
                none=0.0,
                attention=attention["attention"],
                selective=0.4 * forward["matmul"]
                + forward["memory_bound"]
                + forward.get("quantisation", 0),
                mlp=sum(mlp.get(name, 0) for name in ON_THE_DEVICE),
                full=sum(forward.get(name, 0) for name in ON_THE_DEVICE),
            ),
            # It also asks a Python policy about every operator, in forward and again in backward.
            "operators": forward["operators"]
            * layouts.by_recompute(
                none=0, attention=0.3, mlp=0.4, selective=np.where(layouts.compiled, 1, 4), full=1
            ),
            "tp": forward["tp"] * layouts.by_recompute(none=0, attention=0, selective=0.5, full=1),
        }
        in_full = layouts.by_recompute(
            none=0, attention=0, selective=float(layouts.built_in), full=1
        )
        again = {
            "cp": in_full,
            "ep": in_full + layouts.by_recompute(none=0, attention=0, selective=0, mlp=1, full=0),
        }
        return Tally(
            repeats,
            **{name: forward[name] * times for name, times in again.items() if name in forward},
        )
