"""The built-in trainer's activations, whose every tensor is known. Widths are elements of one token on one rank."""

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import FP32_BYTES, Layouts
from autotune.priors.memory.activations import Activations, LayerBytes
from autotune.schema.adapters import adapted
from autotune.schema.model import window_block
from autotune.schema.quantised import matrices

INDEX_BYTES = (
    48  # for each routed copy of a token: where it came from, where it goes, and its weight
)


class TrainerActivations(Activations):
    def __init__(self, layouts: Layouts) -> None:
        model, job = layouts.problem.model, layouts.problem.job
        self._frozen, self._adapted = job.adapter != "none", adapted(model, job)
        super().__init__(layouts)
        self.of_final_norm = (
            self.of_final_norm - self._frozen * self._tokens * model.hidden * layouts.compute_bytes
        )
        if job.adapter == "qlora":  # with an index of four bytes for every two values
            largest = max(each.inputs * each.outputs for each in matrices(model).values())
            self.unpacked_bytes = largest * (layouts.compute_bytes + 2)

    def _keeps_input_of(self, *paths: str) -> bool:
        """A frozen matrix has no use for it, but an adapter has."""
        return not self._frozen or any(path in self._adapted for path in paths)

    def _of_adapters(self, part: str) -> float:
        """Each keeps what lies between its two matrices, and DoRA the output that it scales."""
        job = self._layouts.problem.job
        linears = [each for path, each in self._adapted.items() if path.startswith(part)]
        return sum(job.lora_rank + (job.adapter == "dora") * each.outputs for each in linears)

    def _dense_layer(self) -> LayerBytes:
        saved, outputs = self._plain_mlp(self._model.ffn_hidden)
        return self._with_mlp(
            (saved + self._of_adapters("mlp")) * self._layouts.compute_bytes, outputs
        )

    def _scores(self) -> Column:
        """Torch's unfused attention works in fp32, on copies that have keys and values for every head."""
        layouts, model = self._layouts, self._model
        copies = 3 * layouts.heads * model.padded_head_dim * FP32_BYTES
        fused = (
            (layouts.heads + 2 * layouts.kv_heads) * model.padded_head_dim * layouts.compute_bytes
        )
        repeated = np.where(layouts.recipes.have("recompute", "attention"), 0, fused)
        return layouts.math_attention * (self._softmax_bytes() + copies - repeated)

    def _softmax_bytes(self) -> Column:
        model, seq_len = self._model, self._layouts.problem.job.seq_len
        spans = model.attention_spans(seq_len).items()
        keys = sum(
            layers * (span + (span < seq_len) * window_block(span, seq_len))
            for span, layers in spans
        )
        return self._layouts.heads * (FP32_BYTES * keys / model.layers)

    def _score_gradients(self) -> Column:
        return 2 * self._layouts.math_attention * self._softmax_bytes()

    def _sparse_layer(self) -> LayerBytes:
        layouts, model = self._layouts, self._model
        seen, sent, served = (
            count / layouts.tokens
            for count in (layouts.routing_tokens, layouts.routed_tokens, layouts.expert_tokens)
        )
        width = model.expert_ffn_hidden / layouts.expert_tp
        shared, shared_outputs = self._plain_mlp(model.shared_expert_ffn_hidden)
        # The router's input is the shared expert's too, unless sequence parallelism gathers each its own.
        router_input = seen * model.hidden * ((layouts.sequence_shards > 1) | (not shared_outputs))
        # A copy is kept as it reaches its expert, and again as it comes back to be weighed.
        trains = not self._frozen
        routed = (
            served * (trains * model.hidden + (self._wide_tensors() - self._frozen) * width)
            + sent * model.hidden
        )
        saved = trains * router_input + routed + shared
        saved_bytes = (
            saved * layouts.compute_bytes + seen * model.experts * FP32_BYTES + sent * INDEX_BYTES
        )
        outputs = [
            seen * model.experts,
            *[served * width] * model.mlp_inputs,
            served * model.hidden,
            *shared_outputs,
        ]
        return self._with_mlp(saved_bytes, outputs)

    def _gradient_widths(self) -> Column:
        layouts, model = self._layouts, self._model
        served = layouts.expert_tokens / layouts.tokens
        routed = served * (
            model.hidden + np.maximum(model.hidden, model.expert_ffn_hidden / layouts.expert_tp)
        )
        return np.maximum(2 * model.ffn_hidden / layouts.tp, routed)

    def _wide_tensors(self) -> Column:
        """Between an MLP's matmuls. The compiler keeps only what they give and take."""
        model = self._model
        eager = 7 if model.activation == "clamped_swiglu" else 2 * model.mlp_inputs
        return np.where(self._layouts.compiled, model.mlp_inputs + 1, eager)

    def _plain_mlp(self, width: int) -> tuple[Column, list[Column]]:
        """What it saves, and its matmuls' outputs."""
        if not width:
            return 0.0, []
        wide, model = width / self._layouts.tp, self._model
        tensors = self._wide_tensors() - (not self._keeps_input_of("mlp.down"))
        return model.hidden * self._keeps_input_of("mlp.gate", "mlp.up") + tensors * wide, [
            *[wide] * model.mlp_inputs,
            model.hidden,
        ]

    def _attention_outputs(self) -> list[Column]:
        layouts, model = self._layouts, self._model
        if not model.kv_lora_rank:
            return [layouts.query_width, layouts.key_width, layouts.value_width, model.hidden]
        in_turn = [
            model.q_lora_rank,
            layouts.query_width,
            model.kv_lora_rank,
            2 * layouts.out_width,
        ]
        return [
            width
            for width in (*in_turn, model.rope_head_dim or None, model.hidden)
            if width is not None
        ]

    def _core(self) -> tuple[Column, Column]:
        """All that the fused kernel and the projection after it save, and the kernel's output alone."""
        layouts, model, seq_len = self._layouts, self._model, self._layouts.problem.job.seq_len
        output = layouts.heads * model.padded_head_dim
        keys_and_values = 2 * layouts.kv_heads * layouts.kv_copies * model.padded_head_dim
        saved = 2 * output + keys_and_values
        # Packed sequences that go through the kernel one by one are joined again afterwards.
        joined = layouts.problem.job.packing & layouts.masks_windows
        saved = saved + layouts.out_width * (
            (layouts.cp > 1) | joined | (model.padded_head_dim > model.head_dim)
        )
        # Under a mask each block has its own copy of the window before it. A GPU's kernel also repeats the keys.
        in_kernel = keys_and_values if layouts.problem.cluster.platform == "cpu" else 2 * output
        for span, layers in model.attention_spans(seq_len).items():
            block = window_block(span, seq_len)
            more = in_kernel * (1 + span / block) - keys_and_values + (span + block) * layouts.cp
            saved = (
                saved + (layouts.masks_windows & (span < seq_len)) * layers / model.layers * more
            )
        return saved, output

    def _with_mlp(self, mlp_bytes: Column, mlp_outputs: list[Column]) -> LayerBytes:
        layouts, model = self._layouts, self._model
        latents = (model.q_lora_rank or 0) + (model.kv_lora_rank or 0)
        # A norm of the full width gathers every rank's heads.
        normed_heads = {"none": 0, "per_head": 1, "full_width": layouts.tp}[model.qk_norm]
        normed = (
            model.layer_norms * self._residual
            + latents
            + normed_heads * (layouts.query_width + layouts.key_width)
        )
        core, core_output = self._core()
        projections = (
            path
            for path in self._adapted
            if path.startswith("attention") and path != "attention.out"
        )
        attention = (
            (model.hidden + latents) * self._keeps_input_of(*projections)
            + core
            + self._of_adapters("attention")
        )
        without_scores = normed * self._norm_bytes + attention * layouts.compute_bytes + mlp_bytes
        matmuls = [*self._attention_outputs(), *mlp_outputs]
        selected = self._residual + core_output + sum(matmuls[::2])
        layer = self._by_recompute(
            without_scores, selected, mlp_bytes - model.hidden * layouts.compute_bytes
        )
        return layer._replace(
            put_off=self._tokens * layouts.compute_bytes * (sum(matmuls) + normed)
        )


def activations_of(layouts: Layouts) -> Activations:
    return (TrainerActivations if layouts.built_in else Activations)(layouts)
