"""Backward matmuls in 4 and 8 bits, after a Hadamard rotation that spreads out their outliers.

This is HOT (Kim et al., arXiv 2503.21261). The forward pass is exact. The input's gradient is
multiplied in 4 bits. The weight's is multiplied in 8 bits, and from only the slower half of the
Hadamard waves along the tokens, so a saved input takes half a byte a value. Unlike the paper, it
changes only the MLP, and always has one scale for a whole tensor.

The saved inputs really are that small. The matmuls' numerics are only emulated: the rounded values
are multiplied as floats.
"""

from autotune.schema.technique import Cost, Technique

BLOCK = 16
KEPT_WAVES = 8
NOISE_LEVELS = 2**11


def walsh_waves(count, device):
    """Return the first rows of an orthonormal Hadamard matrix. Row k changes sign k times."""
    import torch

    wave = torch.arange(count, device=device)[:, None]
    place = torch.arange(BLOCK, device=device)
    # A wave is the product of the square waves that the bits of its Gray code pick.
    gray = wave ^ (wave >> 1)
    bits = BLOCK.bit_length() - 1
    flips = sum((gray >> bit) & (place >> (bits - 1 - bit)) & 1 for bit in range(bits))
    return (1 - 2 * (flips % 2)) / BLOCK**0.5


def rotated(matrix, waves):
    """Return each block of rows as the amplitudes of so many waves. A short block is padded."""
    import torch.nn.functional as F

    padded = F.pad(matrix.float(), (0, 0, 0, -len(matrix) % BLOCK))
    return (walsh_waves(waves, matrix.device) @ padded.unflatten(0, (-1, BLOCK))).flatten(0, 1)


def quantised(matrix, bits):
    """Return an fp32 matrix as whole numbers of so many bits, and their scale.

    Rounding is pseudo-stochastic: a value's own last bits stand in for a random number.
    """
    import torch

    largest = 2 ** (bits - 1) - 1
    scale = (matrix.abs().max() / largest).clamp(min=torch.finfo(torch.float32).tiny)
    scaled = matrix / scale
    noise = scaled.view(torch.int32) % NOISE_LEVELS / NOISE_LEVELS
    return (scaled + noise).floor().clamp(-largest, largest).to(torch.int8), scale


def product(left, right, dtype):
    """Return left.T @ right in this dtype, for two quantised matrices."""
    import torch

    (left_codes, left_scale), (right_codes, right_scale) = left, right
    wide = torch.float32 if dtype == torch.float16 else dtype  # the sums would overflow fp16
    return (left_codes.to(wide).T @ right_codes.to(wide) * (left_scale * right_scale)).to(dtype)


class Hadamard(Technique):
    """The MLP's gradients come from rotated and rounded operands."""

    name = "hadamard"
    lossy = True
    matrices = ("mlp.*",)

    def is_emulated(self, problem):
        return True

    def cost(self, problem):
        # Rotating and rounding read and write an fp32 copy about thirteen times.
        return Cost(
            weight_gradient_share=KEPT_WAVES / BLOCK,
            moved_bytes_per_weight=100,
            moved_bytes_per_activation=105,
            saved_bytes_per_input=KEPT_WAVES / BLOCK - 2,
        )

    def saved_for_backward(self, inputs, weight):
        return *quantised(rotated(inputs, KEPT_WAVES), bits=8), weight

    def gradients(self, output_gradient, input_codes, input_scale, weight):
        # Both operands are rotated along the side that is summed over, so the rotations cancel.
        input_gradient = product(
            quantised(rotated(output_gradient.T, BLOCK), bits=4),
            quantised(rotated(weight, BLOCK), bits=4),
            weight.dtype,
        )
        weight_gradient = product(
            quantised(rotated(output_gradient, KEPT_WAVES), bits=8),
            (input_codes, input_scale),
            weight.dtype,
        )
        return input_gradient, weight_gradient
