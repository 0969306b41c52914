"""What every block declares. The prior estimates a block from these declarations alone."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal, NamedTuple

from autotune.workload.kernels import Kernel
from autotune.workload.matrices import Matrix, weights_of
from autotune.workload.shard import Figure, Shard

RecomputeModule = Literal[
    "core_attn", "mla_up_proj", "moe_act", "layernorm", "mlp", "moe", "shared_experts"
]
"""Megatron's names for the parts of a layer that it can recompute one by one."""


class Saved(NamedTuple):
    """A tensor that the forward pass keeps for backward."""

    name: str
    elements: Figure
    """The elements that one rank holds for each of its tokens."""
    element_bytes: Figure | None = None
    """The size of one element. None means the size of an activation."""
    when: Figure = True
    """Whether a recipe saves it at all."""
    role: Literal["norm", "scores", "attention_output", "matmul_input"] | None = None
    """`recompute=attention` drops the scores, and `selective` keeps attention's output. A matmul
    may save its input in its own low precision."""
    dropped_by: tuple[RecomputeModule, ...] = ()
    """The modules whose recompute does without it."""


def saved_by_norm(name: str, elements: Figure, shard: Shard) -> Saved:
    """Return what a norm over so many elements of a token saves."""
    return Saved(name, elements, shard.norm_bytes, role="norm")


class Block(ABC):
    """A part of a layer. Subclasses are frozen dataclasses, so equal blocks are estimated once."""

    is_mlp: ClassVar[bool] = False
    """Whether `recompute=mlp` recomputes it."""
    sums_over_tp: ClassVar[bool] = True
    """Whether the tp ranks add up their results at its end."""
    kernel_package: ClassVar[str | None] = None
    """The Python package of its fused GPU kernel, if torch does not have that kernel."""

    @property
    @abstractmethod
    def matrices(self) -> Mapping[str, Matrix]:
        """The weights that can be quantised or adapted, by their path in a layer."""

    @abstractmethod
    def saved(self, shard: Shard) -> list[Saved]:
        """Return the tensors that backward needs, if nothing is recomputed."""

    @abstractmethod
    def kernels(self, shard: Shard) -> list[Kernel]:
        """Return the work of one micro-batch."""

    def repeated_kernels(self, shard: Shard) -> dict[RecomputeModule, list[Kernel]]:
        """Return the forward work that backward repeats, for each module that is recomputed."""
        return {}

    @property
    def other_parameters(self) -> int:
        """The parameters outside `matrices`, such as biases and the weights of norms."""
        return 0

    @property
    def parameters(self) -> int:
        """All of its parameters."""
        return weights_of(self.matrices.values()) + self.other_parameters

    @property
    def tensors(self) -> int:
        """How many tensors its weights are stored in, biases aside."""
        return len(self.matrices)

    @property
    def expert_parameters(self) -> int:
        """Those of its parameters that expert parallelism spreads."""
        return 0

    @property
    def active_weights(self) -> int:
        """The weights that one token is multiplied by."""
        return weights_of(self.matrices.values())

    def mixing_flops(self, seq_len: int) -> int:
        """Return a token's forward FLOPs that involve no weight, such as attention's."""
        return 0

    def cached_elements(self, shard: Shard, tokens: int) -> Figure:
        """Return what a rank keeps of a sequence of so many tokens, in order to generate more."""
        return 0

    def matmul_outputs(self, shard: Shard) -> list[Figure]:
        """Return the width of each matmul's result, in the order in which they run."""
        return [matrix.sides(shard.tp)[1] for matrix in self.matrices.values()]

    def selectable_outputs(self, shard: Shard) -> list[Figure]:
        """Return those of `matmul_outputs` of which selective recompute keeps every other one."""
        return self.matmul_outputs(shard)

    def exchanged_width(self, shard: Shard) -> Figure:
        """Return the elements of a token that selective recompute keeps to spare an all-to-all."""
        return 0

    def gradient_bytes(self, shard: Shard) -> Figure:
        """Return the most that backward holds of a token's activation gradients in this block."""
        return 0

    def saved_by_adapters(self, shard: Shard) -> Saved:
        """Return what lies between each adapter's two matrices, and the output that DoRA scales."""
        adapted = [matrix for path, matrix in self.matrices.items() if path in shard.adapted_paths]
        elements = shard.lora_rank * len(adapted)
        if shard.dora:
            elements += sum(matrix.outputs for matrix in adapted)
        return Saved("adapters", elements)
