"""The feed-forward block, gated as in SwiGLU or not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from autotune.workload.blocks.block import Block, RecomputeModule, Saved
from autotune.workload.blocks.norms import residual_norm
from autotune.workload.kernels import Elementwise, Kernel, Matmuls
from autotune.workload.matrices import Matrix
from autotune.workload.shard import FP32_BYTES, Figure, Shard, where

ActivationName = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_swiglu"]

# Its clamps and its sigmoid save three more wide tensors than SwiGLU does.
SAVED_BY_CLAMPED_SWIGLU = 7


@dataclass(frozen=True, kw_only=True)
class Mlp(Block):
    """One or two matrices that widen a token, an activation function, and one that narrows it."""

    is_mlp: ClassVar[bool] = True

    hidden: int
    width: int
    gated: bool = True
    activation: ActivationName = "silu"
    bias: bool = False
    path: str = "mlp"

    @property
    def widening_paths(self) -> list[str]:
        """The paths of the matrices that read its input."""
        names = ("gate", "up") if self.gated else ("up",)
        return [f"{self.path}.{name}" for name in names]

    @property
    def matrices(self) -> Mapping[str, Matrix]:
        widening = Matrix(self.hidden, self.width, "outputs", fused_as="up")
        narrowing = Matrix(self.width, self.hidden, "inputs")
        return dict.fromkeys(self.widening_paths, widening) | {f"{self.path}.down": narrowing}

    @property
    def other_parameters(self) -> int:
        return sum(matrix.outputs for matrix in self.matrices.values()) if self.bias else 0

    def wide_tensors(self, shard: Shard) -> Figure:
        """Return how many tensors of its width are saved between its matmuls."""
        # The widening matmuls' results, and the input of the last matmul.
        fewest = len(self.widening_paths) + 1
        if not shard.native_code:
            # An unfused gate also saves its activation function's result.
            return where(shard.fused_elementwise, fewest, fewest + 1) if self.gated else fewest
        # Eager code saves the input and the result of the activation function, and of the product.
        eager = 2 * len(self.widening_paths)
        if self.activation == "clamped_swiglu":
            eager = SAVED_BY_CLAMPED_SWIGLU
        count = where(shard.compiled, fewest, eager)
        return count if shard.saves_input_of(f"{self.path}.down") else count - 1

    def saved(self, shard: Shard) -> list[Saved]:
        inputs = shard.input_copies(*self.widening_paths) * shard.input_width(self.hidden)
        module: RecomputeModule = "mlp" if shard.norm_in_matmul else "layernorm"
        inside = self.saved_between_matmuls(shard, self.width / shard.tp)
        saved = [
            Saved("input", inputs, role="matmul_input", dropped_by=(module,)),
            *(tensor._replace(dropped_by=("mlp",)) for tensor in inside),
        ]
        if shard.native_code or shard.transformers_code:
            saved.append(self.saved_by_adapters(shard))
        return saved

    def saved_between_matmuls(self, shard: Shard, width: Figure) -> tuple[Saved, Saved]:
        """Return what the activation function saves, and its result, at this width on a rank."""
        # The built-in trainer's count has left out an input that is not saved.
        saves_input = shard.native_code or shard.saves_input_of(f"{self.path}.down")
        return (
            Saved("wide tensors", (self.wide_tensors(shard) - 1) * width, shard.result_bytes),
            Saved("the last matmul's input", width, when=saves_input, role="matmul_input"),
        )

    def matmul_outputs(self, shard: Shard) -> list[Figure]:
        widened = [self.width / shard.tp for _ in self.widening_paths]
        return [*widened, shard.output_width(self.hidden)]

    def gradient_bytes(self, shard: Shard) -> Figure:
        width = self.width / shard.tp
        if not shard.transformers_code:
            return 2 * width * shard.compute_bytes
        # Under adapters, a frozen matrix's wide result lies beside the one that is added to it.
        wide_bytes = (3 if shard.frozen else 2) * shard.result_bytes
        if shard.frozen and shard.saves_input_of(f"{self.path}.down"):
            # An fp32 adapter's gradient of its input is widened.
            wide_bytes += where(shard.casts_inputs, FP32_BYTES - shard.result_bytes, 0)
        return width * wide_bytes + shard.residual_width(self.hidden) * shard.stream_bytes

    def kernels(self, shard: Shard) -> list[Kernel]:
        return [
            Matmuls(matrices=self.matrices, tokens=shard.tokens, tp=shard.tp),
            self.activation_function(shard, shard.tokens * self.width / shard.tp),
        ]

    def repeated_kernels(self, shard: Shard) -> dict[RecomputeModule, list[Kernel]]:
        norm = residual_norm(shard, self.hidden)
        if shard.norm_in_matmul:
            return {"mlp": [norm, *self.kernels(shard)]}
        return {"mlp": self.kernels(shard), "layernorm": [norm]}

    def activation_function(self, shard: Shard, elements: Figure) -> Elementwise:
        """Return the activation function's work. Its count of operators includes the matmuls."""
        tensors, operators = 2, 3  # it reads one wide tensor, and writes one
        if self.gated:
            # A fused gate reads two and writes one. Unfused, the activated one is written and read.
            tensors = where(shard.fused_elementwise, 3, 5)
            operators = where(shard.fused_elementwise, 4, 7)
        return Elementwise(elements * tensors * shard.compute_bytes, operators)
