"""How a matrix gets into a narrow format: a scale for each block of it, and each value rounded to the format's grid."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

FP32_MANTISSA_BITS = 23
FP32_MANTISSA, FP32_EXPONENT = 0x007FFFFF, 0x7F800000  # masks
LEAST_AMAX = 1e-12  # so that a block of zeros has a scale; as in torchao
LEAST_POWER, MOST_POWER = 2.0**-126, 2.0**126
MOST_ROUNDED = 2.0**64  # far beyond every format, and far from overflow


class Element(NamedTuple):
    dtype: torch.dtype
    mantissa_bits: int
    least_normal: float
    largest: float


E4M3 = Element(torch.float8_e4m3fn, 3, 2**-6, 448)
E5M2 = Element(torch.float8_e5m2, 2, 2**-14, 57344)
E2M1 = Element(torch.float4_e2m1fn_x2, 1, 1, 6)

Rule = Literal["exact", "up", "floor", "two_level"]


@dataclass(frozen=True)
class Cast:
    element: Element
    block: tuple[
        int | None, int | None
    ]  # the rows and columns that share a scale; None is all of them
    rule: Rule = "exact"
    stochastic: bool = False


class Scaled(NamedTuple):
    """In fp32. The matrix is values x scales x tensor_scale, and R and C count the blocks."""

    values_RrCc: Tensor  # not yet rounded
    scales_R1C1: Tensor
    tensor_scale: Tensor | None = None


def scaled(x_MK: Tensor, cast: Cast) -> Scaled:
    (rows, columns), largest = cast.block, cast.element.largest
    rows, columns = rows or x_MK.shape[0], columns or x_MK.shape[1]
    x_RrCc = x_MK.view(x_MK.shape[0] // rows, rows, -1, columns).to(torch.float32, copy=True)
    amax_R1C1, tensor_scale = x_RrCc.abs().amax((1, 3), keepdim=True), None
    if cast.rule == "exact":  # the block's largest value becomes the format's
        multipliers = (largest / amax_R1C1.double().clamp(min=LEAST_AMAX)).float()
        scales = multipliers.reciprocal()
    elif (
        cast.rule == "two_level"
    ):  # NVFP4: the scales are E4M3 themselves, under one scale for the tensor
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


def _power_of_two_scales(amax: Tensor, largest: float, rule: Rule) -> Tensor:
    """Rounded up, nothing clips. OCP's rule compares the exponents alone, so in E4M3 it clips 448 to 512."""
    if rule == "up":
        ratio = (amax / largest).clamp(LEAST_POWER, MOST_POWER)
        powers = ((ratio.view(torch.int32) + FP32_MANTISSA) & FP32_EXPONENT).view(torch.float32)
    else:
        powers = (_leading_power(amax) / 2 ** math.floor(math.log2(largest))).clamp(
            LEAST_POWER, MOST_POWER
        )
    return powers.add(amax, alpha=0)  # an infinity or a NaN must outlive a format that has none


def _leading_power(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & FP32_EXPONENT).view(torch.float32)


def rounded(x: Tensor, element: Element, *, stochastic: bool = False) -> Tensor:
    """In place, in fp32. Ties go to even. A stochastic rounding picks either neighbour so that its mean is x."""
    power = _leading_power(x).clamp_(element.least_normal, MOST_ROUNDED)
    if stochastic:
        spacing = power.mul_(2.0**-element.mantissa_bits)
        x.div_(spacing).add_(torch.rand_like(x)).floor_().mul_(spacing)
    else:  # beside a number this large, fp32's own last bit is the format's, so the addition does the rounding
        large = 1.5 * 2.0 ** (FP32_MANTISSA_BITS - element.mantissa_bits)
        x.add_(power, alpha=large).sub_(power, alpha=large)
    return x.clamp_(-element.largest, element.largest)


def restored(x_MK: Tensor, cast: Cast) -> Tensor:
    """What the format keeps of a matrix, in fp32."""
    values, scales, tensor_scale = scaled(x_MK, cast)
    kept_RrCc = rounded(values, cast.element, stochastic=cast.stochastic)
    return kept_RrCc.mul_(scales if tensor_scale is None else scales * tensor_scale).reshape(
        x_MK.shape
    )


@dataclass
class ClipTally:
    values: int = 0
    clipped: int = 0

    def add(self, values: Tensor, largest: float) -> None:
        self.values += values.numel()
        self.clipped += int(
            (values.abs() > largest * (1 + 1e-6)).sum()
        )  # an exact scale may be one bit over


_tallies: list[ClipTally] = []


@contextmanager
def counting_clips() -> Iterator[ClipTally]:
    """Of all that is cast in here."""
    _tallies.append(tally := ClipTally())
    try:
        yield tally
    finally:
        _tallies.pop()
