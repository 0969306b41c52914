"""What a micro-batch leaves behind for backward, tensor by tensor."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import FP32_BYTES, Layouts
from autotune.priors.rates import overheads
from autotune.priors.stages import Stage

BYTES_PER_SCORE = (
    5  # unfused attention's softmax, dropout mask and result (Korthikanti et al., arXiv 2205.05198)
)


class LayerBytes(NamedTuple):
    kept: Column  # from forward to backward
    whole: Column  # all that backward needs
    put_off: Column = 0.0  # the gradients of the outputs of its matmuls and norms


class Activations:
    """Bytes of one micro-batch on one rank."""

    def __init__(self, layouts: Layouts) -> None:
        self._layouts, self._model = layouts, layouts.problem.model
        model, problem = self._model, layouts.problem
        self._tokens = layouts.tokens * overheads(problem).activation_factor
        self._residual = model.hidden / layouts.sequence_shards
        # A matmul's input is whole on every rank, unless the framework gathers it again in backward.
        self._input = model.hidden if problem.framework.keeps_gathered_inputs else self._residual
        # An unfused RMSNorm keeps its input in fp32, and its result.
        unfused_bytes = FP32_BYTES + layouts.compute_bytes
        self._norm_bytes = np.where(layouts.fused_norm, layouts.compute_bytes, unfused_bytes)

        self._dense = self._dense_layer()
        self._sparse = self._sparse_layer() if model.experts else self._dense
        kept, whole, _ = self._sparse
        # Backward rebuilds what one layer dropped, and has the gradients of its widest tensors in hand.
        gradient_bytes = layouts.compute_bytes * self._gradient_widths() + self._score_gradients()
        self.in_backward = whole - kept + self._tokens * gradient_bytes
        # The built-in trainer recomputes the first layers, so with a share it begins with one that needs no rebuilding.
        self.in_first_backward = self.in_backward - (whole - kept) * (
            layouts.built_in & (layouts.recompute_share < 1)
        )
        self.unpacked_bytes: Column = 0.0  # a 4-bit matrix, while it is in use
        self.between_stages = layouts.tokens * self._residual * layouts.compute_bytes
        self.of_final_norm = self._tokens * (
            self._residual * self._norm_bytes + self._input * layouts.compute_bytes
        )
        self.logits = self._tokens * layouts.vocab  # elements
        self.logit_gradient_bytes = (
            self.logits
            * layouts.compute_bytes
            / np.where(layouts.chunks_loss, layouts.loss_chunks, 1)
        )

    def kept_bytes(self, stage: Stage) -> Column:
        return stage.dense_layers * self._dense.kept + stage.expert_layers * self._sparse.kept

    def output_gradient_bytes(self, stage: Stage) -> Column:
        """What a backward for the inputs alone leaves for that of the weights."""
        return stage.dense_layers * self._dense.put_off + stage.expert_layers * self._sparse.put_off

    @cached_property
    def loss_bytes(self) -> Column:
        """The most that the loss holds at once."""
        layouts = self._layouts
        if layouts.problem.framework.in_place_loss:
            unfused = FP32_BYTES + layouts.compute_bytes
        else:  # the log-probabilities, their gradient and the logits' gradient. DTensor's parallel loss has a fourth.
            unfused = FP32_BYTES * (3 + layouts.casts * (layouts.tp > 1))
        # A fused loss writes the logits' gradient over them. The built-in trainer's has a chunk of them, widened too.
        chunked = (FP32_BYTES + layouts.compute_bytes % FP32_BYTES) / layouts.loss_chunks
        fused = np.where(layouts.chunks_loss, chunked, layouts.compute_bytes)
        return self.logits * np.where(layouts.fused_loss, fused, unfused)

    def _gradient_widths(self) -> Column:
        model = self._model
        return (
            2
            * max(model.ffn_hidden, model.experts_per_token * model.expert_ffn_hidden)
            / self._layouts.tp
        )

    def _dense_layer(self) -> LayerBytes:
        return self._layer(*self._mlp(self._model.ffn_hidden / self._layouts.tp))

    def _scores(self) -> Column:
        layouts = self._layouts
        return (
            layouts.math_attention * layouts.heads * (layouts.problem.job.seq_len * BYTES_PER_SCORE)
        )

    def _score_gradients(self) -> Column:
        return 0.8 * self._scores()

    def _mlp(self, width: Column) -> tuple[Column, Column]:
        """A token's elements: all that are saved, and those that per-operator recompute keeps."""
        gated = self._model.gated_mlp
        # Gate, up and their product, and the activation's output unless it is fused.
        saved = width * (np.where(self._layouts.fused, 3, 4) if gated else 2)
        return saved, width + self._residual * gated

    def _sparse_layer(self) -> LayerBytes:
        layouts, model = self._layouts, self._model
        copies = layouts.expert_tokens / layouts.tokens
        saved, selected = self._mlp(model.expert_ffn_hidden / layouts.expert_tp)
        shared, _ = self._mlp(model.shared_expert_ffn_hidden / layouts.tp)
        # Each copy of a token is kept as it arrives. Fused routing weighs it before the last matmul, not after.
        routed = model.hidden * np.where(layouts.fused, 1, 2)
        scores = 4 * model.experts / layouts.sequence_shards
        return self._layer(copies * (saved + routed) + shared + scores, copies * selected)

    def _layer(self, mlp: Column, selected_of_mlp: Column) -> LayerBytes:
        layouts, model = self._layouts, self._model
        latents = (model.q_lora_rank or 0) + (model.kv_lora_rank or 0)
        normed = model.layer_norms * self._residual + latents
        normed = normed + (model.qk_norm != "none") * (layouts.query_width + layouts.key_width)
        attention = (
            layouts.query_width + layouts.key_width + layouts.value_width + layouts.out_width
        )
        # Values are a view of one projection's output, which keeps the queries and keys from before RoPE alive too.
        one_projection = not (layouts.problem.framework.casts_weights or model.learned_positions)
        unrotated = one_projection * ~layouts.fused * (layouts.query_width + layouts.key_width)
        elements = 2 * self._input + latents + attention + unrotated + mlp
        without_scores = normed * self._norm_bytes + elements * layouts.compute_bytes
        # Per-operator recompute keeps attention's output and every other matmul's.
        selected = self._residual + attention - layouts.key_width + selected_of_mlp
        return self._by_recompute(without_scores, selected, mlp * layouts.compute_bytes)

    def _by_recompute(
        self, without_scores: Column, selected: Column, within_mlp: Column
    ) -> LayerBytes:
        """From a token's bytes, the elements of it that per-operator recompute keeps, and the bytes inside the MLP."""
        layouts, whole = self._layouts, without_scores + self._scores()
        kept = layouts.by_recompute(
            none=whole,
            attention=without_scores,
            mlp=whole - within_mlp,
            selective=selected * layouts.compute_bytes,
            full=self._residual * layouts.compute_bytes,
        )
        return LayerBytes(self._tokens * kept, self._tokens * whole)
