"""A native matmul runs a narrow format on the device's own kernels.

It has the casts that emulation has, packed as torchao packs them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType
from torchao.float8.config import e4m3_dtype
from torchao.float8.float8_ops import addmm_float8_unwrapped
from torchao.prototype.mx_formats.kernels import f32_to_f4_unpacked, pack_uint4
from torchao.prototype.mx_formats.utils import to_blocked

from ..internals.kernels import block_scaled_matmul, mx_matmul
from .casts import E2M1, E4M3, E5M2, FP32_MANTISSA_BITS, Cast, ElementType, rounded, scaled
from .schemes import SCHEMES, Product

# An MI300 has FP8 types of its own, with one more negative exponent.
FNUZ = {
    E4M3: ElementType(torch.float8_e4m3fnuz, 3, 2**-7, 240),
    E5M2: ElementType(torch.float8_e5m2fnuz, 2, 2**-15, 57344),
}
ON_THIS_DEVICE = FNUZ if e4m3_dtype == torch.float8_e4m3fnuz else {}
BLOCK_SCALES_MULTIPLE = 4  # cuBLAS wants each row of a square block's scales to start on 16 bytes
# Torch wants MX scales in whole tiles of 128 rows by 4 blocks. On CUDA the swizzle pads them. ROCm
# reads them as plain rows, where padding would shift them, so there the operands are padded.
ROCM_MX_MULTIPLE = 128


class Packed(NamedTuple):
    """This is an operand as a kernel takes it: narrow codes and their scales."""

    codes_MK: Tensor  # in 4 bits, two to a byte
    scales_RC: Tensor  # in fp32
    tensor_scale: Tensor | None


class Scales(NamedTuple):
    """These are one operand's arguments to `scaled_mm`."""

    tensors: list[Tensor]
    kinds: list[int]
    swizzles: list[int]


def native_matmul(format_name: str, a_MK: Tensor, b_NK: Tensor, product: Product) -> Tensor:
    """Return a_MK @ b_NK.T with the format's casts for this one of a layer's products."""
    padded_MN = cast_for_matmul(format_name, a_MK, b_NK, product)()
    return padded_MN[: a_MK.shape[0], : b_NK.shape[0]].contiguous()


def cast_for_matmul(
    format_name: str, a_MK: Tensor, b_NK: Tensor, product: Product
) -> Callable[[], Tensor]:
    """Pad and cast the operands, and return a function that runs the kernel on them."""
    scheme = SCHEMES[format_name]
    if torch.version.hip and format_name.startswith("mx"):
        scheme = replace(scheme, multiple=ROCM_MX_MULTIPLE)
    a_padded, b_padded = scheme.operands(a_MK, b_NK, product)
    cast_a, cast_b = scheme.casts(product)
    a, b = packed(a_padded, cast_a), packed(b_padded, cast_b)
    if cast_a.block[1] is None:  # tensorwise or rowwise FP8
        # Torchao picks between cuBLAS and CUTLASS, and sums coarsely in forward alone. It takes the
        # scales' inverses.
        return partial(
            addmm_float8_unwrapped,
            a.codes_MK,
            a.scales_RC.reciprocal(),
            b.codes_MK.T,
            b.scales_RC.reciprocal().view(1, -1),
            output_dtype=a_MK.dtype,
            use_fast_accum=product == "output",
        )
    if cast_a.rule in ("up", "floor"):
        return partial(mx_matmul, a.codes_MK, b.codes_MK, mx_scales(a), mx_scales(b))
    scales_a, scales_b = block_scales(a, cast_a), block_scales(b, cast_b)
    return partial(
        block_scaled_matmul,
        a.codes_MK,
        b.codes_MK,
        scales_a.tensors + scales_b.tensors,
        scales_a.kinds + scales_b.kinds,
        scales_a.swizzles + scales_b.swizzles,
    )


def packed(x_MK: Tensor, cast: Cast) -> Packed:
    """Return the matrix scaled and converted to this device's type for the cast's element."""
    element = ON_THIS_DEVICE.get(cast.element, cast.element)
    values, scales, tensor_scale = scaled(x_MK, replace(cast, element=element))
    values_MK = values.reshape(x_MK.shape)
    if element == E2M1:
        if cast.stochastic:
            values_MK = rounded(values_MK, element, stochastic=True)
        # Torchao's conversion rounds to the nearest, and saturates.
        codes_MK = pack_uint4(f32_to_f4_unpacked(values_MK.contiguous()))
    else:
        codes_MK = values_MK.clamp(-element.largest, element.largest).to(element.dtype).contiguous()
    return Packed(codes_MK, scales[:, 0, :, 0].contiguous(), tensor_scale)


def mx_scales(operand: Packed) -> Tensor:
    """Return an MX operand's scales as bytes of exponents, in this platform's layout."""
    exponents = (operand.scales_RC.view(torch.int32) >> FP32_MANTISSA_BITS).to(torch.uint8)
    laid_out: Tensor = exponents if torch.version.hip else to_blocked(exponents)
    return laid_out


def block_scales(operand: Packed, cast: Cast) -> Scales:
    """Return the scales of an NVFP4 or blockwise FP8 operand, as its kernel reads them."""
    scales_RC = operand.scales_RC
    rows = cast.block[0] or 1
    if operand.tensor_scale is not None:
        scales_MC = scales_RC.repeat_interleave(rows, 0).to(E4M3.dtype)
        return Scales(
            [to_blocked(scales_MC), operand.tensor_scale],
            [ScalingType.BlockWise1x16.value, ScalingType.TensorWise.value],
            [SwizzleType.SWIZZLE_32_4_4.value, SwizzleType.NO_SWIZZLE.value],
        )
    # Both kinds of blockwise scales are column-major.
    if rows == 1:
        return Scales([scales_RC.T.contiguous().T], [ScalingType.BlockWise1x128.value], [])
    padded_RC = F.pad(scales_RC, (0, -scales_RC.shape[1] % BLOCK_SCALES_MULTIPLE), value=1)
    return Scales([padded_RC.T], [ScalingType.BlockWise128x128.value], [])
