"""Multi-head and grouped-query attention (GQA), with or without a sliding window."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from autotune.workload.blocks.block import Block, RecomputeModule, Saved, saved_by_norm
from autotune.workload.blocks.norms import Norm, norm_parameters, norm_traffic_bytes, residual_norm
from autotune.workload.kernels import DotProductAttention, Elementwise, Kernel, Matmuls
from autotune.workload.matrices import Matrix
from autotune.workload.shard import FP32_BYTES, MASK_BYTES, Figure, Shard, larger, where

QkNorm = Literal["none", "per_head", "full_width"]

# The built-in trainer adds these to a head to carry its sink. Fused kernels take multiples of 8.
SINK_CHANNELS = 8


def window_block(window: int, seq_len: int) -> int:
    """Return how many queries the built-in trainer masks at a time. It is at least a window."""
    return -(-seq_len // max(1, seq_len // window))


def _bytes_per_score(shard: Shard, dropout: bool) -> Figure:
    """Return what unfused attention saves of a score (Korthikanti et al., arXiv 2205.05198)."""
    # Transformers takes the softmax in fp32, and then casts it.
    softmax_bytes = FP32_BYTES if shard.transformers_code else shard.compute_bytes
    if dropout:
        return softmax_bytes + MASK_BYTES + shard.compute_bytes
    return softmax_bytes + where(softmax_bytes > shard.compute_bytes, shard.compute_bytes, 0)


class Widths(NamedTuple):
    """The elements that one rank has of each token."""

    query: Figure
    key: Figure
    value: Figure
    output: Figure


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    """Causal attention with its projections."""

    modules_that_drop_qkv: ClassVar[tuple[RecomputeModule, ...]] = ()

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int | None = None
    """The size of a value's head, if it is not `head_dim`."""
    gated: bool = False
    """The queries' projection also makes a sigmoid gate on the output."""
    window: int | None = None
    rotary: bool = True
    sinks: bool = False
    qk_norm: QkNorm = "none"
    norm: Norm = "rmsnorm"
    qkv_bias: bool = False
    out_bias: bool = False
    dropout: bool = False
    """Its scores go through dropout."""

    @property
    def qk_head_dim(self) -> int:
        """The size of a query's or a key's head."""
        return self.head_dim

    @property
    def value_dim(self) -> int:
        """The size of a value's head, and of the output's."""
        return self.v_head_dim or self.head_dim

    @property
    def latent_width(self) -> int:
        """The elements of a token's low-rank latents, which only latent attention has."""
        return 0

    @property
    def padded_head_dim(self) -> int:
        """The size of queries, keys and values alike in the built-in trainer's kernel."""
        return max(self.qk_head_dim, self.value_dim) + (SINK_CHANNELS if self.sinks else 0)

    @property
    def suits_flash_window(self) -> bool:
        """Whether FlashAttention's own window takes these heads. It has no place for a sink."""
        return not self.sinks and self.qk_head_dim % 8 == 0 and self.qk_head_dim <= 256

    @property
    def matrices(self) -> Mapping[str, Matrix]:
        out_width = self.heads * self.value_dim
        query_width = self.heads * self.head_dim + (out_width if self.gated else 0)
        key_width, value_width = self.kv_heads * self.head_dim, self.kv_heads * self.value_dim
        return {
            "attention.query": Matrix(self.hidden, query_width, "outputs", fused_as="qkv"),
            "attention.key": Matrix(self.hidden, key_width, "outputs", fused_as="qkv"),
            "attention.value": Matrix(self.hidden, value_width, "outputs", fused_as="qkv"),
            "attention.out": Matrix(out_width, self.hidden, "inputs"),
        }

    @property
    def other_parameters(self) -> int:
        query_width, kv_width = self.heads * self.qk_head_dim, self.kv_heads * self.head_dim
        qk_normed = {"none": 0, "per_head": 2 * self.head_dim, "full_width": query_width + kv_width}
        count = norm_parameters(self.norm, qk_normed[self.qk_norm] + self.latent_width)
        if self.qkv_bias:
            count += query_width + kv_width + self.kv_heads * self.value_dim
        if self.qkv_bias and self.gated:
            count += self.heads * self.value_dim
        if self.out_bias:
            count += self.hidden
        if self.sinks:
            count += self.heads
        return count

    def span(self, seq_len: int) -> int:
        """Return how many tokens a query looks back at most."""
        return min(self.window or seq_len, seq_len)

    def mixing_flops(self, seq_len: int) -> int:
        return 2 * self.span(seq_len) * self.heads * (self.qk_head_dim + self.value_dim)

    def local_kv_heads(self, shard: Shard) -> Figure:
        """Return a rank's key heads. Above `kv_heads`, tp repeats them."""
        return larger(1, self.kv_heads / shard.tp)

    def widths(self, shard: Shard) -> Widths:
        """Return a rank's share of the queries, keys, values and output."""
        heads, kv_heads = self.heads / shard.tp, self.local_kv_heads(shard)
        return Widths(
            query=heads * self.qk_head_dim,
            key=kv_heads * self.qk_head_dim,
            value=kv_heads * self.value_dim,
            output=heads * self.value_dim,
        )

    def cached_elements(self, shard: Shard, tokens: int) -> Figure:
        widths = self.widths(shard)
        return min(self.window or tokens, tokens) * (widths.key + widths.value)

    def matmul_outputs(self, shard: Shard) -> list[Figure]:
        widths = self.widths(shard)
        queries = widths.query + widths.output if self.gated else widths.query
        return [queries, widths.key, widths.value, shard.output_width(self.hidden)]

    def dot_product(self, shard: Shard) -> DotProductAttention:
        """Return the work between its projections."""
        return DotProductAttention(
            heads=self.heads / shard.tp,
            kv_heads=self.local_kv_heads(shard),
            qk_head_dim=self.qk_head_dim,
            v_head_dim=self.value_dim,
            padded_head_dim=self.padded_head_dim if shard.native_code else None,
            window=self.window,
            masks_window=self._masks_window(shard),
        )

    def kernels(self, shard: Shard) -> list[Kernel]:
        widths = self.widths(shard)
        kernels: list[Kernel] = [
            Matmuls(matrices=self.matrices, tokens=shard.tokens, tp=shard.tp),
            self.dot_product(shard),
        ]
        # Eager code copies every head into the kernel's layout and out again.
        copied_bytes = 2 * shard.tokens * sum(widths) * shard.compute_bytes
        kernels.append(Elementwise(where(shard.fused_elementwise, 0, copied_bytes), operators=0))
        queries_and_keys = shard.tokens * (widths.query + widths.key)
        if self.qk_norm != "none":
            kernels.append(Elementwise(queries_and_keys * norm_traffic_bytes(shard), operators=0))
        if self.rotary:
            kernels.append(self.rotation(shard))
        if self.gated:
            gated_bytes = shard.tokens * widths.output * shard.compute_bytes
            tensors = where(shard.fused_elementwise, 3, 5)
            kernels.append(Elementwise(tensors * gated_bytes, operators=3))
        return kernels

    def rotation(self, shard: Shard) -> Elementwise:
        """Return the work of RoPE."""
        widths = self.widths(shard)
        element_bytes = where(shard.fused_elementwise, 2, 8) * shard.compute_bytes
        operators = where(shard.fused_elementwise, 4, 14)
        return Elementwise(shard.tokens * (widths.query + widths.key) * element_bytes, operators)

    def repeated_kernels(self, shard: Shard) -> dict[RecomputeModule, list[Kernel]]:
        norms: list[Kernel] = (
            [residual_norm(shard, self.hidden)] if self.has_norm_apart(shard) else []
        )
        return {"core_attn": [self.dot_product(shard)], "layernorm": norms}

    def has_norm_apart(self, shard: Shard) -> bool:
        """Return whether the norm before it is a module of its own, as it always is in MLA."""
        return bool(self.latent_width) or not shard.norm_in_matmul

    def saved(self, shard: Shard) -> list[Saved]:
        saves_inputs = shard.saves_input_of(*self.matrices.keys() - {"attention.out"})
        inputs = Saved("input", shard.input_width(self.hidden), None, saves_inputs, "matmul_input")
        scores = Saved("scores", self._score_bytes(shard), 1, shard.math_attention, "scores")
        saved = [
            inputs._replace(dropped_by=("layernorm",) if self.has_norm_apart(shard) else ()),
            inputs._replace(name="latents", elements=self.latent_width),
            saved_by_norm("norms", self.latent_width + self._qk_normed(shard), shard),
            scores._replace(dropped_by=("core_attn",)),
        ]
        widths = self.widths(shard)
        if self.gated:
            saved.append(Saved("the gate, and the gated output", 2 * widths.output))
        if shard.native_code:
            return saved + self._saved_by_native_code(shard)
        heads = widths.query + widths.key + widths.value
        saved.append(
            Saved("queries, keys and values", heads, dropped_by=self.modules_that_drop_qkv)
        )
        saved.append(Saved("output", widths.output, role="attention_output"))
        if shard.transformers_code:
            saved += [self._saved_casts(shard), self.saved_by_adapters(shard)]
        if self.rotary and shard.one_qkv_projection:
            # The values are a view of the projection's result, which keeps all of it alive.
            unrotated = where(shard.fused_elementwise, 0, widths.query + widths.key)
            saved.append(Saved("queries and keys before RoPE", unrotated))
        return saved

    def _saved_casts(self, shard: Shard) -> Saved:
        """Return the inputs that autocast makes a matrix save for itself, and not share."""
        readers = [
            path
            for path, matrix in self.matrices.items()
            if path != "attention.out" and matrix.inputs == self.hidden
        ]
        elements = larger(0, shard.input_copies(*readers) - 1) * shard.input_width(self.hidden)
        if "attention.out" in shard.adapted_paths:
            elements += where(shard.casts_inputs, self.widths(shard).output, 0)
        return Saved("casts of inputs", elements)

    def gradient_bytes(self, shard: Shard) -> Figure:
        # The softmax's backward reads one gradient of the scores, and writes another.
        if shard.native_code:
            return where(shard.math_attention, 2 * self._score_bytes(shard), 0)
        scores = self.heads / shard.tp * shard.seq_len
        tensors = where(shard.fused_elementwise, 1, 2)  # Megatron's fused one works in place
        return where(shard.math_attention, tensors * scores * shard.compute_bytes, 0)

    def _qk_normed(self, shard: Shard) -> Figure:
        """Return the elements of a token's queries and keys that go through a norm."""
        if self.qk_norm == "none":
            return 0
        widths = self.widths(shard)
        gathers_heads = shard.native_code and self.qk_norm == "full_width"
        return (widths.query + widths.key) * (shard.tp if gathers_heads else 1)

    def _score_bytes(self, shard: Shard) -> Figure:
        """Return what unfused attention keeps of one token's scores."""
        heads = self.heads / shard.tp
        if not shard.native_code:
            return heads * shard.seq_len * _bytes_per_score(shard, self.dropout)
        keys = self.span(shard.seq_len)
        if keys < shard.seq_len:
            keys += window_block(keys, shard.seq_len)
        return heads * (keys * FP32_BYTES)

    def _masks_window(self, shard: Shard) -> Figure:
        """Return whether the built-in trainer masks blocks of keys, for want of a window kernel."""
        if not shard.native_code:
            return False
        lacks_kernel = shard.has_flash_window == 0 if self.suits_flash_window else True
        return (lacks_kernel | shard.cudnn_attention) & (shard.flex_attention == 0)

    def _saved_by_native_code(self, shard: Shard) -> list[Saved]:
        """Return what the built-in trainer's kernel and the projection after it save."""
        takes_any_heads = shard.flex_attention | shard.cudnn_attention
        qk_dim = where(takes_any_heads, self.qk_head_dim, self.padded_head_dim)
        v_dim = where(takes_any_heads, self.value_dim, self.padded_head_dim)
        queries, outputs = self.heads / shard.tp * qk_dim, self.heads / shard.tp * v_dim
        kv_heads = self.local_kv_heads(shard)
        keys_and_values = kv_heads * (qk_dim + v_dim)
        kv_copies = shard.kv_copies(kv_heads)
        masks_window = self._masks_window(shard)
        # Unless it is recomputed, torch's unfused attention saves fp32 copies of its inputs only.
        saves_inputs = where(shard.math_attention, shard.recomputes_attention, True)
        # The output is copied when cp trades it back, padding is cut off, a sink rescales it, or
        # packed sequences that went through the kernel one by one are joined.
        is_padded = (v_dim > self.value_dim) | self.sinks
        copies_output = (shard.cp > 1) | is_padded | (shard.packed & masks_window)
        saved = [
            Saved("queries, keys and values", queries + keys_and_values, when=saves_inputs),
            Saved("their fp32 copies", 3 * queries, FP32_BYTES, shard.math_attention, "scores"),
            Saved("keys and values that cp repeats", (kv_copies - 1) * keys_and_values),
            Saved("output", outputs, role="attention_output"),
            Saved("the output's copy", self.widths(shard).output, when=copies_output),
            self.saved_by_adapters(shard),
        ]
        window = self.span(shard.seq_len)
        if window < shard.seq_len:
            # Each block of queries has its own copy of the window before it.
            # A GPU's kernel also repeats the keys and values for every head.
            block = window_block(window, shard.seq_len)
            stored = kv_copies * keys_and_values
            in_kernel = (stored if shard.on_cpu else queries + outputs) * (1 + window / block)
            saved.append(Saved("copies of the window", in_kernel - stored, when=masks_window))
            saved.append(Saved("mask", (window + block) * shard.cp, when=masks_window))
        return saved
