"""Ternary linear layers: every weight is -1, 0 or +1, and every activation has 8 bits.

This is BitNet b1.58 (Ma et al., arXiv 2402.17764), whose layers are also the dense layers of
MatMul-free models (Zhu et al., arXiv 2406.02528). Those papers add a norm before each matrix, which
this leaves out. The optimizer still steps full weights, so training needs no less memory.

Only the numerics are emulated: the rounded values are multiplied as floats.
"""

from autotune.schema.technique import Cost, Technique

INT8_MAX = 127
SMALLEST_SCALE = 1e-5


def ternary(weight):
    """Return the weight rounded to -1, 0 or +1 times its mean magnitude."""
    scale = weight.abs().mean().clamp(min=SMALLEST_SCALE)
    return (weight / scale).round().clamp(-1, 1) * scale


def in_8_bits(inputs):
    """Return the inputs rounded to 8 bits, with one scale for each token."""
    scale = inputs.abs().amax(-1, keepdim=True).float().clamp(min=SMALLEST_SCALE) / INT8_MAX
    return ((inputs / scale).round() * scale).to(inputs.dtype)


class Ternary(Technique):
    """Every matrix of a layer is rounded in forward, and its full weight gets the gradient."""

    name = "ternary"
    lossy = True
    matrices = ("*",)

    def is_emulated(self, problem):
        return True

    def cost(self, problem):
        # Each pass reads and writes a weight about six times. Only inputs are rounded, in fp32.
        return Cost(moved_bytes_per_weight=44, moved_bytes_per_activation=32)

    def matmul(self, inputs, weight):
        return in_8_bits(inputs) @ ternary(weight).T

    def gradients(self, output_gradient, inputs, weight):
        # The straight-through estimator takes rounding to have a slope of 1.
        return output_gradient @ ternary(weight), output_gradient.T @ in_8_bits(inputs)
