"""This module calls the GPU kernels for attention and scaled matmuls that have no public API."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._higher_order_ops import flex_attention
from torch._higher_order_ops.wrap import inductor_compiled_code

# FlexAttention is the first inside a compiled layer, and the second when it is compiled alone.
FLEX_ATTENTION = (flex_attention, inductor_compiled_code)


def flash_with_window(
    q_BSHK: Tensor, k_BSHK: Tensor, v_BSHK: Tensor, scale: float, window: int
) -> Tensor:
    """Return causal FlashAttention within a sliding window.

    This is the CUDA kernel under scaled_dot_product_attention, whose public form takes no window.
    """
    length = q_BSHK.shape[1]
    outputs: list[Tensor] = torch.ops.aten._flash_attention_forward(
        *(q_BSHK, k_BSHK, v_BSHK, None, None, length, length),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1,
        window_size_right=0,
    )
    return outputs[0]


def flash_by_document(
    q_THK: Tensor, k_THK: Tensor, v_THK: Tensor, starts: Tensor, longest: int, window: int | None
) -> Tensor:
    """Return causal FlashAttention over sequences that lie end to end.

    `starts` holds their int32 offsets, followed by the end of the last.
    """
    outputs: list[Tensor] = torch.ops.aten._flash_attention_forward(
        *(q_THK, k_THK, v_THK, starts, starts, longest, longest),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        window_size_left=window - 1 if window else -1,
        window_size_right=0,
    )
    return outputs[0]


def _typed(codes: Tensor) -> Tensor:
    """Return packed 4-bit values under their real dtype, and other codes as they are.

    The compiler cannot write code for packed 4-bit values or for MX scales, so they come as plain
    bytes.
    """
    return codes.view(torch.float4_e2m1fn_x2) if codes.dtype == torch.uint8 else codes


def _mx(a_MK: Tensor, b_NK: Tensor, scales_a: Tensor, scales_b: Tensor) -> Tensor:
    """Return a_MK @ b_NK.T for MX operands, through the calls that torchao makes.

    Only CUDA's MXFP4 needs the newer call, which sizes ROCm's scales wrongly.
    """
    a_MK, b_NK = _typed(a_MK), _typed(b_NK)
    scales_a, scales_b = scales_a.view(torch.float8_e8m0fnu), scales_b.view(torch.float8_e8m0fnu)
    if torch.version.hip or a_MK.dtype != torch.float4_e2m1fn_x2:
        return torch._scaled_mm(a_MK, b_NK.T, scales_a, scales_b, out_dtype=torch.bfloat16)
    kind, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    return F.scaled_mm(
        a_MK, b_NK.T, scales_a, kind, scales_b, kind, swizzle, swizzle, output_dtype=torch.bfloat16
    )


# This is an operator of our own, because the compiler's check of torch's counts two packed 4-bit
# values as one, and refuses.
mx_matmul = torch.library.custom_op("autotune::mx_matmul", _mx, mutates_args=())
MX_MATMUL = torch.ops.autotune.mx_matmul.default


@mx_matmul.register_fake
def _(a_MK: Tensor, b_NK: Tensor, scales_a: Tensor, scales_b: Tensor) -> Tensor:
    # CUDA's MXFP4 is the one call that torch checks wrongly.
    if a_MK.dtype == torch.uint8 and not torch.version.hip:
        return a_MK.new_empty(a_MK.shape[0], b_NK.shape[0], dtype=torch.bfloat16)
    return _mx(a_MK, b_NK, scales_a, scales_b)


def _block_scaled(
    a_MK: Tensor, b_NK: Tensor, scales: list[Tensor], kinds: list[int], swizzles: list[int]
) -> Tensor:
    """Return a_MK @ b_NK.T for operands with blockwise scales.

    The first half of each list is for `a_MK`, and the second for `b_NK`.
    """

    def halves(values: list[Any]) -> tuple[list[Any], list[Any]]:
        return values[: len(values) // 2], values[len(values) // 2 :]

    scales_a, scales_b = halves(scales)
    kinds_a, kinds_b = halves([F.ScalingType(kind) for kind in kinds])
    swizzles_a, swizzles_b = halves([F.SwizzleType(swizzle) for swizzle in swizzles])
    return F.scaled_mm(
        _typed(a_MK), _typed(b_NK).T, scales_a, kinds_a, scales_b, kinds_b, swizzles_a, swizzles_b
    )


# This one is our own too: the compiler refuses swizzled scales, and hands blockwise ones to the
# older call in the wrong shape.
block_scaled_matmul = torch.library.custom_op(
    "autotune::block_scaled_matmul", _block_scaled, mutates_args=()
)
block_scaled_matmul.register_fake(_block_scaled)
BLOCK_SCALED_MATMUL = torch.ops.autotune.block_scaled_matmul.default
