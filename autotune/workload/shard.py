"""One rank's share of a micro-batch: all that a block needs to know of a recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

Figure: TypeAlias = Any
"""A number or a truth value, or a NumPy array of them with one element for each recipe."""

FP32_BYTES = 4
MASK_BYTES = 1


def where(condition: Figure, if_true: Figure, if_false: Figure) -> Figure:
    """Return one of two numbers for each recipe, as `numpy.where` does."""
    # Arithmetic works on scalars and on arrays alike, and this package must not import NumPy.
    return condition * if_true + (1 - condition) * if_false


def larger(one: Figure, other: Figure) -> Figure:
    """Return the larger of two numbers for each recipe."""
    return where(one > other, one, other)


@dataclass(frozen=True, kw_only=True)
class Shard:
    """One rank's share of a micro-batch. The defaults describe eager BF16 code on one GPU."""

    tokens: Figure
    """The rank's tokens, padding included."""
    seq_len: int
    """The length of the longest sequence."""

    tp: Figure = 1
    cp: Figure = 1
    ep: Figure = 1
    expert_tp: Figure = 1
    """The ranks that split each expert."""
    sequence_shards: Figure = 1
    """The ranks that split the residual stream: tp under sequence parallelism, and otherwise 1."""
    expert_load: Figure = 1
    """The tokens that the busiest rank's experts get, over the mean of all ranks."""
    kv_copies: Callable[[Figure], Figure] = lambda kv_heads: 1
    """How many times context parallelism repeats a rank's keys and values."""

    compute_bytes: Figure = 2
    """The size of one activation."""
    compiled: Figure = False
    fused_elementwise: Figure = False
    """RoPE and the activation function are one kernel each."""
    fused_norm: Figure = True
    math_attention: Figure = False
    """Attention is unfused, and keeps its scores."""
    flex_attention: Figure = False
    cudnn_attention: Figure = False
    maskless_attention: Figure = False
    """The kernel is told of windows and lengths, and is not handed a mask of every score."""
    recomputes_attention: Figure = False
    gathers_tokens: Figure = False
    """Every rank of an expert group gets every token, as with Megatron's allgather dispatcher."""
    fused_dispatch: Figure = False
    """One kernel sends tokens to their experts, and another sums their results, as in DeepEP."""
    rounds_tokens: Figure = False
    """Each expert gets whole tiles of tokens."""

    native_code: bool = False
    """The layers are the built-in trainer's, whose every saved tensor is known."""
    transformers_code: bool = False
    """The layers are those of transformers, which a profile describes."""
    autocast: Figure = True
    """In 16 bits, trained weights are fp32 as their operators see them. FSDP casts them before."""
    norm_in_matmul: bool = False
    """As in Transformer Engine, the norm before a dense projection is a part of that module."""
    one_qkv_projection: bool = False
    keeps_gathered_inputs: bool = False
    """Under sequence parallelism a matmul saves its whole input, and not this rank's shard."""
    has_flash_window: Figure = True
    """The device has FlashAttention's sliding window in this precision."""
    on_cpu: bool = False
    packed: bool = False
    """Several sequences share a row."""
    padded: bool = False
    """Rows end in padding, which attention must mask."""

    frozen: bool = False
    """Only adapters are trained."""
    adapted_paths: frozenset[str] = frozenset()
    lora_rank: int = 0
    dora: bool = False
    upcast: bool = False
    """The weights that QLoRA does not quantise are fp32, and so is what the matrices return."""
    autocasts_frozen: Figure = False
    """The frozen weights are fp32, and autocast makes a 16-bit copy of each matrix."""

    @property
    def torch_fallback(self) -> bool:
        """Whether transformers runs torch's operators in place of a block's GPU kernel."""
        return self.transformers_code and self.on_cpu

    @property
    def casts_inputs(self) -> Figure:
        """Whether each trained matrix or adapter saves a 16-bit cast of its input for itself."""
        if not self.transformers_code:
            return False
        return self.autocast & (self.compute_bytes < FP32_BYTES)

    @property
    def result_bytes(self) -> Figure:
        """The size of one element of a matrix's result. Bitsandbytes returns its input's dtype."""
        return FP32_BYTES if self.upcast else self.compute_bytes

    @property
    def stream_bytes(self) -> Figure:
        """The size of one element of the residual stream, which has the embedding's dtype."""
        if self.frozen:
            return where(self.autocasts_frozen, FP32_BYTES, self.result_bytes)
        return where(self.casts_inputs, FP32_BYTES, self.compute_bytes)

    @property
    def norm_bytes(self) -> Figure:
        """What a norm saves of one element. An unfused RMSNorm keeps its input in fp32."""
        # It also keeps what it multiplies by its weight, if that is trained.
        for_the_weight = 0 if self.frozen and self.transformers_code else self.stream_bytes
        return where(self.fused_norm, self.stream_bytes, FP32_BYTES + for_the_weight)

    def residual_width(self, hidden: int) -> Figure:
        """Return the elements of the residual stream that this rank holds of a token."""
        return hidden / self.sequence_shards

    def input_width(self, hidden: int) -> Figure:
        """Return the elements of a token that a matmul saves of the residual stream."""
        return hidden if self.keeps_gathered_inputs else self.residual_width(hidden)

    def output_width(self, hidden: int) -> Figure:
        """Return the elements of a token that selective recompute keeps of a block's result."""
        return hidden if self.native_code else self.residual_width(hidden)

    def saves_input_of(self, *paths: str) -> bool:
        """Return whether these matrices save their input. Frozen ones do only for an adapter."""
        if not (self.frozen and (self.native_code or self.transformers_code)):
            return True
        return not self.adapted_paths.isdisjoint(paths)

    def input_copies(self, *paths: str) -> Figure:
        """Return how many copies these matrices save of the input that they share."""
        savers = sum(self.saves_input_of(path) for path in paths)
        return where(self.casts_inputs, savers, min(1, savers))
