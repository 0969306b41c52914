"""A cast gives each block of a matrix a scale, and rounds each value to a narrow format's grid.

In the shape suffixes, R and C count the blocks down and across, and r and c are a block's sides.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

FP32_MANTISSA_BITS = 23
FP32_MANTISSA_MASK = 0x007FFFFF
FP32_EXPONENT_MASK = 0x7F800000
LEAST_AMAX = 1e-12  # so that a block of zeros has a scale; as in torchao
LEAST_POWER, MOST_POWER = 2.0**-126, 2.0**126
MOST_ROUNDED = 2.0**64  # far beyond every format, and far from overflow


class ElementType(NamedTuple):
    """An element type is the floating-point format of a single value."""

    dtype: torch.dtype
    mantissa_bits: int
    least_normal: float
    largest: float


E4M3 = ElementType(torch.float8_e4m3fn, 3, 2**-6, 448)
E5M2 = ElementType(torch.float8_e5m2, 2, 2**-14, 57344)
E2M1 = ElementType(torch.float4_e2m1fn_x2, 1, 1, 6)

ScaleRule = Literal["exact", "up", "floor", "two_level"]
"""It says how a block's scale follows from its largest magnitude, its amax.

`exact` maps the amax to the format's largest value. `up` and `floor` give powers of two. Under
`two_level`, which is NVFP4's, the scales are E4M3 themselves, under one scale for the tensor.
"""


@dataclass(frozen=True)
class Cast:
    """A cast says how one operand of a matmul is quantised."""

    element: ElementType
    block: tuple[int | None, int | None]
    """The rows and columns that share a scale. None means all of them."""
    rule: ScaleRule = "exact"
    stochastic: bool = False


class Scaled(NamedTuple):
    """This is a matrix in fp32, as the product of its values, their scales and a tensor scale."""

    values_RrCc: Tensor  # not yet rounded
    scales_R1C1: Tensor
    tensor_scale: Tensor | None = None


def scaled(x_MK: Tensor, cast: Cast) -> Scaled:
    """Return a copy of the matrix, with each block scaled into the format's range."""
    largest = cast.element.largest
    rows = cast.block[0] or x_MK.shape[0]
    columns = cast.block[1] or x_MK.shape[1]
    x_RrCc = x_MK.view(x_MK.shape[0] // rows, rows, -1, columns).to(torch.float32, copy=True)
    amax_R1C1 = x_RrCc.abs().amax((1, 3), keepdim=True)
    tensor_scale = None
    if cast.rule == "exact":
        multipliers = (largest / amax_R1C1.double().clamp(min=LEAST_AMAX)).float()
        scales = multipliers.reciprocal()
    elif cast.rule == "two_level":
        tensor_scale = amax_R1C1.amax().clamp(min=LEAST_AMAX) / (E4M3.largest * largest)
        scales = rounded((amax_R1C1 / largest / tensor_scale).clamp(min=E4M3.least_normal), E4M3)
        multipliers = tensor_scale.reciprocal() / scales
    else:
        scales = _power_of_two_scales(amax_R1C1, largest, cast.rule)
        multipliers = scales.reciprocal()
    values_RrCc = x_RrCc.mul_(multipliers)
    for tally in _tallies:
        tally.add(values_RrCc, largest)
    return Scaled(values_RrCc, scales, tensor_scale)


def _power_of_two_scales(amax: Tensor, largest: float, rule: ScaleRule) -> Tensor:
    """Return the blocks' scales under the `up` or the `floor` rule.

    Rounded up, nothing clips. OCP's floor rule compares the exponents alone, so in E4M3 it clips
    the values from 448 to 512.
    """
    if rule == "up":
        ratio = (amax / largest).clamp(LEAST_POWER, MOST_POWER)
        # Adding a full mantissa carries into the exponent, unless the ratio is a power of two.
        powers = (ratio.view(torch.int32) + FP32_MANTISSA_MASK) & FP32_EXPONENT_MASK
        powers = powers.view(torch.float32)
    else:
        largest_power = 2 ** math.floor(math.log2(largest))
        powers = (_leading_power(amax) / largest_power).clamp(LEAST_POWER, MOST_POWER)
    return powers.add(amax, alpha=0)  # an infinity or a NaN must outlive a format that has none


def _leading_power(x: Tensor) -> Tensor:
    """Return the largest power of two that is at most each value's magnitude."""
    return (x.view(torch.int32) & FP32_EXPONENT_MASK).view(torch.float32)


def rounded(x: Tensor, element: ElementType, *, stochastic: bool = False) -> Tensor:
    """Round fp32 values to the element's grid in place, and return them.

    Ties go to even. A stochastic rounding picks either neighbour so that its mean is x.
    """
    power = _leading_power(x).clamp_(element.least_normal, MOST_ROUNDED)
    if stochastic:
        spacing = power.mul_(2.0**-element.mantissa_bits)
        x.div_(spacing).add_(torch.rand_like(x)).floor_().mul_(spacing)
    else:
        # Beside a number this large, fp32's last bit is the format's, so the addition rounds.
        large = 1.5 * 2.0 ** (FP32_MANTISSA_BITS - element.mantissa_bits)
        x.add_(power, alpha=large).sub_(power, alpha=large)
    return x.clamp_(-element.largest, element.largest)


def restored(x_MK: Tensor, cast: Cast) -> Tensor:
    """Return what the format keeps of a matrix, in fp32."""
    values, scales, tensor_scale = scaled(x_MK, cast)
    kept_RrCc = rounded(values, cast.element, stochastic=cast.stochastic)
    kept_RrCc.mul_(scales if tensor_scale is None else scales * tensor_scale)
    return kept_RrCc.reshape(x_MK.shape)


@dataclass
class ClipTally:
    """A tally counts the values that were cast, and those beyond the format's largest."""

    values: int = 0
    clipped: int = 0

    def add(self, values: Tensor, largest: float) -> None:
        """Count scaled values that are about to be rounded."""
        self.values += values.numel()
        # An exact scale may leave a value one bit over.
        self.clipped += int((values.abs() > largest * (1 + 1e-6)).sum())


_tallies: list[ClipTally] = []


@contextmanager
def counting_clips() -> Iterator[ClipTally]:
    """Yield a tally of all the casts in the block."""
    tally = ClipTally()
    _tallies.append(tally)
    try:
        yield tally
    finally:
        _tallies.pop()
