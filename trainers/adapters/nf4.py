"""QLoRA's frozen weights (Dettmers et al., arXiv 2305.14314): 4-bit NormalFloat, with 8-bit scales.

A matrix is one plain row of bytes, which FSDP can shard and offload can stream whatever its sides. The values are
torchao's, whose own tensor takes only multiples of 16,384 and unpacks through 64-bit indices.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = (
    *(-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0),
    *(0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0),
)
BLOCK = 64  # values to a scale
GROUP = 256  # scales to a step, in which they are counted from their mean
TINY = 1e-30


def _sections(count: int) -> list[int]:
    """In bytes: the mean scale and the steps in fp32, the scales, and the values."""
    blocks = -(-count // BLOCK)
    return [4 * (1 + -(-blocks // GROUP)), blocks, blocks * BLOCK // 2]


def packed_bytes(count: int) -> int:
    return sum(_sections(count))


def _in_rows(values: Tensor, width: int) -> Tensor:
    spare = -values.numel() % width
    return (F.pad(values.flatten(), (0, spare)) if spare else values).view(-1, width)


def pack(matrix: Tensor) -> Tensor:
    """It uses up the matrix."""
    blocks = _in_rows(matrix, BLOCK)
    scales = torch.linalg.vector_norm(blocks, torch.inf, 1).clamp(min=TINY)
    levels = matrix.new_tensor(LEVELS)
    codes = torch.bucketize(
        blocks.div_(scales[:, None]), (levels[1:] + levels[:-1]) / 2, out_int32=True
    ).byte()
    groups = _in_rows(scales - scales.mean(), GROUP)
    steps = groups.abs().amax(1).clamp(min=TINY) / 128
    counts = (groups / steps[:, None]).round().clamp(-128, 127).flatten()[: len(scales)].char()
    pairs = codes[:, ::2] << 4 | codes[:, 1::2]
    return torch.cat(
        [
            each.flatten().view(torch.uint8)
            for each in (torch.cat([scales.mean()[None], steps]), counts, pairs)
        ]
    )


@cache
def pair_table(device: torch.device, dtype: torch.dtype) -> Tensor:
    """For each byte, its two values."""
    levels = torch.tensor(LEVELS, device=device, dtype=dtype)
    return torch.cartesian_prod(levels, levels)


def unpack(packed: Tensor, shape: tuple[int, int], table: Tensor) -> Tensor:
    count = shape[0] * shape[1]
    # Before torch 2.13, FSDP casts bytes to the dtype that computes, which holds each exactly.
    floats, counts, pairs = packed.byte().split(_sections(count))
    mean, steps = floats.view(torch.float32).tensor_split([1])
    scales = (_in_rows(counts.view(torch.int8), GROUP) * steps[:, None]).flatten()[
        : len(counts)
    ] + mean
    blocks = table.index_select(0, pairs.int()).view(-1, BLOCK)
    return blocks.mul_(scales[:, None].to(table.dtype)).flatten()[:count].view(shape)


class NF4Linear(torch.autograd.Function):
    """Backward unpacks the weight again, so only its bytes are kept."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, packed: Tensor, shape: tuple[int, int], table: Tensor
    ) -> Tensor:
        ctx.save_for_backward(packed, table)
        ctx.shape = shape
        return F.linear(x, unpack(packed, shape, table))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        packed, table = ctx.saved_tensors
        return grad @ unpack(packed, ctx.shape, table), None, None, None
