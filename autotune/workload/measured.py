"""What transformers' own code for a block holds in memory, as a run on fake tensors showed it.

A run shows all but two things, which formulas add here: attention's kernel, which differs by
device, and PEFT's adapters, which differ by job.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from autotune.workload.blocks.block import Saved
from autotune.workload.shard import FP32_BYTES, Figure, Shard, larger, where


class ByMode(NamedTuple):
    """A figure for each way in which the Trainer runs a model."""

    fp32: float = 0
    bf16: float = 0
    autocast: float = 0
    """The weights are fp32, and matmuls run in 16 bits."""
    frozen_fp32: float = 0
    frozen_bf16: float = 0
    frozen_autocast: float = 0
    """The frozen weights are 16-bit, and the adapters fp32."""

    def of(self, shard: Shard) -> Figure:
        """Return the figure for each recipe's mode."""
        fp32, bf16, autocast = self[3:] if shard.frozen else self[:3]
        in_16_bits = where(shard.autocast, autocast, bf16)
        return where(shard.compute_bytes == FP32_BYTES, fp32, in_16_bits)


class TokenBytes(NamedTuple):
    """The bytes of one token, some of which may grow with the length of its sequence."""

    fixed: ByMode = ByMode()
    per_key: ByMode = ByMode()

    def of(self, shard: Shard) -> Figure:
        """Return the bytes that one rank holds for each of its tokens."""
        return (self.fixed.of(shard) + self.per_key.of(shard) * shard.seq_len) / shard.tp


class AttentionCall(NamedTuple):
    """A block's use of torch's `scaled_dot_product_attention`."""

    heads: int
    kv_heads: int
    qk_head_dim: int
    v_head_dim: int
    causal: bool = False
    masked: bool = False
    """It is always given a mask of truth values, which torch turns into one of numbers."""
    learned_bias: bool = False
    dropout: bool = False
    queries: float = 1
    """Its queries for each token of the stack."""
    keys: int | None = None
    """How many keys a query meets, if that is not the length of the sequence."""
    window: int | None = None

    def saved(self, shard: Shard) -> list[Saved]:
        """Return what it saves beyond the queries, keys, values and output of a fused kernel."""
        is_unfused = self._is_unfused(shard)
        keys, share = self.keys or shard.seq_len, self.queries / shard.tp
        # Transformers repeats the keys and values for every head whenever it passes a mask.
        has_window = self.window is not None and self.window <= shard.seq_len
        has_mask = self.masked or has_window or (shard.padded and self.keys is None)
        has_mask = has_mask & (shard.maskless_attention == 0)
        kv_width = self.qk_head_dim + self.v_head_dim
        repeats = (self.heads - self.kv_heads) * kv_width
        # Torch's own unfused kernel works on fp32 copies of its inputs.
        widening_bytes = where(shard.math_attention, 0, FP32_BYTES - shard.compute_bytes)
        inputs = self.heads * (self.qk_head_dim + kv_width)
        return [
            Saved("mask", self.queries * keys, when=where(is_unfused, False, has_mask)),
            Saved("repeated keys and values", share * repeats, when=is_unfused | has_mask),
            Saved("fp32 copies", share * inputs, widening_bytes, when=is_unfused),
            Saved("scores", self._scores(shard), self._score_bytes(shard), is_unfused, "scores"),
        ]

    def transient_bytes(self, shard: Shard) -> Figure:
        """Return what an unfused kernel's backward adds: the gradients around its softmax."""
        # Those of dropout take the place of what dropout saved.
        gradients = 1 if self.dropout else 2
        return where(self._is_unfused(shard), gradients * FP32_BYTES * self._scores(shard), 0)

    def _is_unfused(self, shard: Shard) -> Figure:
        beyond_a_cpu = self.dropout or self.learned_bias or self.qk_head_dim != self.v_head_dim
        return shard.math_attention | (shard.on_cpu and beyond_a_cpu)

    def _scores(self, shard: Shard) -> Figure:
        return self.queries * self.heads / shard.tp * (self.keys or shard.seq_len)

    def _score_bytes(self, shard: Shard) -> Figure:
        """Return the bytes of one score: its softmax in fp32, and what is made of that."""
        later_bytes = where(shard.math_attention, shard.compute_bytes, FP32_BYTES)
        if self.dropout:  # its mask, and their product
            return FP32_BYTES + 2 * later_bytes
        return FP32_BYTES + where(later_bytes < FP32_BYTES, later_bytes, 0)


class Adaptable(NamedTuple):
    """A linear layer that may carry an adapter."""

    paths: tuple[str, ...]
    """The paths of the block's matrices that it stands for. A fused one stands for several."""
    inputs: int
    outputs: int
    saves_new_input: bool
    """In fp32, nothing else saves its input: no frozen operator, and no earlier adapter."""


@dataclass(frozen=True, kw_only=True)
class Measured:
    """One block's memory in transformers' own eager code."""

    saved_bytes: TokenBytes = field(default_factory=TokenBytes)
    transient_bytes: TokenBytes = field(default_factory=TokenBytes)
    """The layer's peak while this block runs, less all that the layer saves. It may be negative."""
    attention: tuple[AttentionCall, ...] = ()
    linears: tuple[Adaptable, ...] = ()

    def saved(self, shard: Shard) -> list[Saved]:
        """Return the tensors that backward needs."""
        saved = [Saved("profiled tensors", self.saved_bytes.of(shard), 1)]
        for call in self.attention:
            saved += call.saved(shard)
        for linear in self._adapted(shard):
            has_own_input = shard.casts_inputs | linear.saves_new_input
            saved.append(Saved("input", linear.inputs, when=has_own_input))
            saved.append(Saved("adapter", shard.lora_rank + (linear.outputs if shard.dora else 0)))
        return saved

    def gradient_bytes(self, shard: Shard) -> Figure:
        """Return the most that the layer holds of a token in this block, beyond what it saves."""
        of_attention = sum(call.transient_bytes(shard) for call in self.attention)
        # An adapter's gradient of its input is widened to fp32, as its copy of that input is freed.
        widest_input = max((linear.inputs for linear in self._adapted(shard)), default=0)
        widening_bytes = where(shard.casts_inputs, FP32_BYTES - shard.compute_bytes, 0)
        of_adapters = widening_bytes * widest_input
        return larger(0, self.transient_bytes.of(shard) + of_attention + of_adapters)

    def _adapted(self, shard: Shard) -> list[Adaptable]:
        return [linear for linear in self.linears if shard.adapted_paths.intersection(linear.paths)]
