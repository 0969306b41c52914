"""The kinds of work that a block can ask for. `priors/time/` gives each its time on a device."""

from collections.abc import Mapping
from dataclasses import dataclass

from autotune.workload.matrices import Matrix
from autotune.workload.shard import Figure


@dataclass(frozen=True, kw_only=True)
class Matmuls:
    """The forward and backward products of some matrices, with any casts and adapters."""

    matrices: Mapping[str, Matrix]
    tokens: Figure
    tp: Figure
    experts: Figure | None = None
    """If set, each product is grouped over so many experts, and each gets `tokens`."""
    paths: tuple[str, ...] | None = None
    """The names under which the matrices are quantised and adapted, if not their own."""


@dataclass(frozen=True)
class Elementwise:
    """Work that is bound by memory. The figures are those of the forward pass."""

    moved_bytes: Figure
    operators: Figure
    has_backward: bool = True


@dataclass(frozen=True, kw_only=True)
class DotProductAttention:
    """Attention over one rank's heads, with the traffic that context parallelism adds."""

    heads: Figure
    kv_heads: Figure
    qk_head_dim: int
    v_head_dim: int
    padded_head_dim: int | None
    """The size that the fused kernel's queries, keys and values are all padded to, if any."""
    window: int | None
    masks_window: Figure
    """The kernel has no window of its own, so it works through masked blocks of keys."""
    causal: bool = True
    """A query sees only the keys before it. Otherwise it sees its whole window."""


@dataclass(frozen=True, kw_only=True)
class Scan:
    """A linear-time layer's way along the sequence, in chunks. The figures are forward's."""

    flops: Figure
    moved_bytes: Figure
    operators: Figure
    exchanged_bytes: Figure
    """Its inputs and its result, which context parallelism sends between ranks."""
    fused: bool
    """It runs as its package's kernels, and not as torch's operators in fp32."""
    looped_bytes: Figure = 0
    """What backward alone moves, because a fallback loops over the chunks in Python."""


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """A causal depthwise convolution over a few tokens, with its activation function."""

    elements: Figure
    fused: bool
    """It runs as causal_conv1d's kernel, and not as torch's operators."""
    repeated: bool = False
    """Backward runs it again, since its result is not saved."""


@dataclass(frozen=True, kw_only=True)
class IndexScores:
    """A sparse attention's scoring of every key, and its choice of the best for each query."""

    flops: Figure
    moved_bytes: Figure
    fused: bool
    """It runs as one kernel, and not as torch's operators in fp32."""


@dataclass(frozen=True)
class ExpertExchange:
    """An all-to-all that takes tokens to their experts, and another that brings them back."""

    size_bytes: Figure


Kernel = (
    Matmuls | Elementwise | DotProductAttention | Scan | Convolution | IndexScores | ExpertExchange
)
