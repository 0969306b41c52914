"""A block's weight matrices. Parameters, LoRA targets, FP8 and tp all follow from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from autotune.workload.shard import Figure


@dataclass(frozen=True)
class Matrix:
    """The weight of a linear layer."""

    inputs: int
    outputs: int
    split: Literal["inputs", "outputs", "none"]
    """The side that tensor parallelism splits."""
    fused_as: str | None = None
    """Matrices with the same name here read one input, and run as one matmul."""
    copies: int = 1
    """How many of its size are stored together, as a layer's experts are."""

    @property
    def elements(self) -> int:
        """The size of one copy."""
        return self.inputs * self.outputs

    def sides(self, tp: Figure) -> tuple[Figure, Figure]:
        """Return the inputs and the outputs that one of `tp` ranks holds."""
        if self.split == "inputs":
            return self.inputs / tp, self.outputs
        if self.split == "outputs":
            return self.inputs, self.outputs / tp
        return self.inputs, self.outputs


def weights_of(matrices: Iterable[Matrix]) -> int:
    """Return the elements of all these matrices."""
    return sum(matrix.elements * matrix.copies for matrix in matrices)


def fused(matrices: Mapping[str, Matrix]) -> list[Matrix]:
    """Return the matrices as they are multiplied, with those that run as one joined."""
    joined: dict[str, Matrix] = {}
    for path, matrix in matrices.items():
        name = matrix.fused_as or path
        if name in joined:
            matrix = replace(matrix, outputs=joined[name].outputs + matrix.outputs)
        joined[name] = matrix
    return list(joined.values())
