"""A block that has no formula. Its figures come from its own code, run on fake tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from autotune.workload.blocks.block import Block, Saved
from autotune.workload.kernels import DotProductAttention, Elementwise, Kernel, Matmuls
from autotune.workload.matrices import Matrix, weights_of
from autotune.workload.measured import AttentionCall, Measured
from autotune.workload.shard import Figure, Shard, larger

PROFILED_ELEMENT_BYTES = 2  # work is profiled in BF16
# Products of two activations are timed as matmuls of this size, which is that of a typical head.
MIXING_SIDE = 128


class Growth(NamedTuple):
    """A figure that may grow with the length of the sequence."""

    fixed: float = 0
    per_key: float = 0

    def at(self, seq_len: int) -> float:
        """Return the figure at this length."""
        return max(0, self.fixed + self.per_key * seq_len)


class Work(NamedTuple):
    """A forward pass, without its fused attention. All but `operators` are for one token."""

    weight_flops: Growth = Growth()
    mixing_flops: Growth = Growth()
    moved_bytes: Growth = Growth()
    operators: Growth = Growth()


@dataclass(frozen=True, kw_only=True)
class Profiled(Block):
    """Any module of a layer. Tensor parallelism is taken to split all of it evenly."""

    name: str
    """The name of its class."""
    parameter_count: int
    linears: tuple[tuple[str, Matrix], ...] = ()
    work: Work = field(default_factory=Work)
    measured: Measured = field(default_factory=Measured)

    @property
    def matrices(self) -> Mapping[str, Matrix]:
        return dict(self.linears)

    @property
    def other_parameters(self) -> int:
        return self.parameter_count - weights_of(self.matrices.values())

    @property
    def active_weights(self) -> int:
        return round(self.work.weight_flops.fixed / 2)

    def mixing_flops(self, seq_len: int) -> int:
        flops = self.work.mixing_flops.at(seq_len)
        for call in self.measured.attention:
            keys = min(call.keys or call.window or seq_len, call.keys or seq_len)
            flops += 2 * call.queries * keys * call.heads * (call.qk_head_dim + call.v_head_dim)
        return round(flops)

    def cached_elements(self, shard: Shard, tokens: int) -> Figure:
        # Unfused attention does two FLOPs with each cached element. A recurrence is taken to do
        # four with each element of its state: two to update it, and two to read it.
        flops = self.work.mixing_flops
        elements = tokens * flops.per_key / 2 + flops.fixed / 4
        for call in self.measured.attention:
            keys = call.keys or min(call.window or tokens, tokens)
            elements += keys * call.kv_heads * (call.qk_head_dim + call.v_head_dim)
        return max(0, elements) / shard.tp

    def saved(self, shard: Shard) -> list[Saved]:
        return self.measured.saved(shard)

    def gradient_bytes(self, shard: Shard) -> Figure:
        return self.measured.gradient_bytes(shard)

    def kernels(self, shard: Shard) -> list[Kernel]:
        work, seq_len = self.work, shard.seq_len
        elements = shard.tokens * work.moved_bytes.at(seq_len) / PROFILED_ELEMENT_BYTES / shard.tp
        kernels: list[Kernel] = [
            Elementwise(elements * shard.compute_bytes, work.operators.at(seq_len)),
            *(_attention_kernel(call, shard) for call in self.measured.attention),
        ]
        in_linears = min(self.active_weights, weights_of(self.matrices.values()))
        if in_linears:
            # A token may meet only some of the matrices, as it does among experts.
            tokens = shard.tokens * in_linears / weights_of(self.matrices.values())
            kernels.append(Matmuls(matrices=self.matrices, tokens=tokens, tp=shard.tp))
        other_flops = 2 * (self.active_weights - in_linears) + work.mixing_flops.at(seq_len)
        if other_flops:
            products = Matmuls(
                matrices={"products": Matrix(MIXING_SIDE, MIXING_SIDE, "none")},
                paths=(),
                tokens=shard.tokens * other_flops / (2 * MIXING_SIDE**2) / shard.tp,
                tp=1,
            )
            kernels.append(products)
        return kernels


def _attention_kernel(call: AttentionCall, shard: Shard) -> DotProductAttention:
    # A kernel's window is at most the sequence, so any keys beyond that count as more heads.
    windows = max(1, (call.keys or 0) / shard.seq_len)
    return DotProductAttention(
        heads=windows * call.queries * call.heads / shard.tp,
        kv_heads=larger(1, call.kv_heads / shard.tp),
        qk_head_dim=call.qk_head_dim,
        v_head_dim=call.v_head_dim,
        padded_head_dim=None,
        window=call.keys or call.window,
        masks_window=False,
        causal=call.causal,
    )
