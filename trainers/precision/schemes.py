"""A scheme gives a format's casts in each of a linear layer's three matmuls."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .casts import E2M1, E4M3, E5M2, Cast

Product = Literal["output", "input_gradient", "weight_gradient"]

HADAMARD_SIZE = 16
HADAMARD_SIGNS = 0b1001_0111_1100_0101  # drawn once; NVIDIA found no gain in drawing them anew
ODD_PARITIES = 0x6996  # bit n is set if n has an odd number of ones


@dataclass(frozen=True)
class Scheme:
    """A scheme says how activations, weights and gradients are cast in one format."""

    activation: Cast
    weight: Cast
    gradient: Cast
    multiple: int
    """Every side of a matrix must be a multiple of this. Tokens are padded to it with zeros."""
    hadamard: bool = False
    """Whether the operands of the weight's gradient get a random Hadamard transform."""

    def casts(self, product: Product) -> tuple[Cast, Cast]:
        """Return the casts of a product's two operands."""
        if product == "output":
            return self.activation, self.weight
        if product == "input_gradient":
            return self.gradient, self.weight
        return self.gradient, self.activation

    def operands(
        self, a_MK: Tensor, b_NK: Tensor, product: Product, *, whole_rows: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Return the operands ready to be cast, with the same product but for padding.

        Only a real kernel needs `whole_rows`, which pads the rows to the multiple and not just to
        the cast's block.
        """
        rows_a = rows_b = self.multiple
        if not whole_rows:
            rows_a, rows_b = (cast.block[0] or 1 for cast in self.casts(product))
        a_MK, b_NK = _padded(a_MK, rows_a, self.multiple), _padded(b_NK, rows_b, self.multiple)
        if not self.hadamard or product != "weight_gradient":
            return a_MK, b_NK
        mixing = hadamard(a_MK.device)
        return _mixed(a_MK, mixing), _mixed(b_NK, mixing)


def _padded(x_MK: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    rows, columns = -x_MK.shape[0] % row_multiple, -x_MK.shape[1] % column_multiple
    return F.pad(x_MK, (0, columns, 0, rows)) if rows or columns else x_MK


def hadamard(device: torch.device) -> Tensor:
    """Return a Hadamard matrix with random signs.

    It is orthogonal, so it cancels in the product. It spreads an outlier over its block, whose
    scale then suits all the values.
    """
    index = torch.arange(HADAMARD_SIZE, device=device)
    is_negative = ((ODD_PARITIES >> (index[:, None] & index)) ^ (HADAMARD_SIGNS >> index)) & 1
    mixing: Tensor = (1 - 2 * is_negative.float()) * HADAMARD_SIZE**-0.5
    return mixing


def _mixed(x_MK: Tensor, mixing: Tensor) -> Tensor:
    """Return the operand with each group of tokens transformed.

    K counts the tokens here, and is the outer dimension in memory.
    """
    mixed: Tensor = mixing @ x_MK.T.float().unflatten(0, (-1, HADAMARD_SIZE))
    return mixed.flatten(0, 1).T


def _eight_bit(
    cast: Cast, multiple: int, *, weight: Cast | None = None, gradient: Cast | None = None
) -> Scheme:
    return Scheme(cast, weight or cast, gradient or cast, multiple)


def _four_bit(cast: Cast, weight: Cast | None = None) -> Scheme:
    """Return NVIDIA's scheme (arXiv 2509.25149), after Tseng et al. (arXiv 2502.20586)."""
    return Scheme(cast, weight or cast, replace(cast, stochastic=True), 32, hadamard=True)


# The keys are `Recipe.format_name`. Square blocks give a weight the same values in forward and in
# backward.
SCHEMES = {
    "fp8-tensorwise": _eight_bit(Cast(E4M3, (None, None)), 16, gradient=Cast(E5M2, (None, None))),
    "fp8-rowwise": _eight_bit(Cast(E4M3, (1, None), "up"), 16),
    "fp8-blockwise": _eight_bit(Cast(E4M3, (1, 128)), 128, weight=Cast(E4M3, (128, 128))),
    "mxfp8": _eight_bit(Cast(E4M3, (1, 32), "up"), 32),
    "mxfp8-floor": _eight_bit(Cast(E4M3, (1, 32), "floor"), 32),
    "mxfp4": _four_bit(Cast(E2M1, (1, 32), "up")),
    "mxfp4-floor": _four_bit(Cast(E2M1, (1, 32), "floor")),
    "nvfp4": _four_bit(Cast(E2M1, (1, 16), "two_level"), weight=Cast(E2M1, (16, 16), "two_level")),
}
