"""QLoRA stores frozen weights as 4-bit NormalFloat with 8-bit scales (arXiv 2305.14314).

A packed matrix is one flat tensor of bytes, which FSDP can shard and offload can stream whatever
the matrix's shape. The values equal torchao's, whose own tensor class takes only multiples of
16,384 elements and unpacks through 64-bit indices.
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
BLOCK = 64  # values that share a scale
# A scale is stored as a whole number of steps from the mean scale. This many share a step size.
GROUP = 256
TINY = 1e-30  # the smallest scale or step, so that a block of zeros can be divided


def _section_bytes(elements: int) -> list[int]:
    """Return the sizes of a packed matrix's header, its 8-bit scales and its 4-bit values.

    The header has the mean scale and each group's step size, in fp32.
    """
    blocks = -(-elements // BLOCK)
    groups = -(-blocks // GROUP)
    return [4 * (1 + groups), blocks, blocks * BLOCK // 2]


def packed_bytes(elements: int) -> int:
    """Return the packed size of a matrix with this many elements."""
    return sum(_section_bytes(elements))


def _in_rows(values: Tensor, width: int) -> Tensor:
    """Return the values in rows of this width, with the last one padded by zeros."""
    padding = -values.numel() % width
    if padding:
        values = F.pad(values.flatten(), (0, padding))
    return values.view(-1, width)


def pack(matrix: Tensor) -> Tensor:
    """Return the matrix as NF4 bytes. The matrix may be overwritten."""
    blocks = _in_rows(matrix, BLOCK)
    scales = torch.linalg.vector_norm(blocks, torch.inf, 1).clamp(min=TINY)
    levels = matrix.new_tensor(LEVELS)
    blocks.div_(scales[:, None])
    codes = torch.bucketize(blocks, (levels[1:] + levels[:-1]) / 2, out_int32=True).byte()

    groups = _in_rows(scales - scales.mean(), GROUP)
    steps = groups.abs().amax(1).clamp(min=TINY) / 128
    scale_codes = (groups / steps[:, None]).round().clamp(-128, 127).flatten()[: len(scales)].char()

    pairs = codes[:, ::2] << 4 | codes[:, 1::2]
    header = torch.cat([scales.mean()[None], steps])
    sections = (header, scale_codes, pairs)
    return torch.cat([section.flatten().view(torch.uint8) for section in sections])


@cache
def pair_table(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the two values that each of the 256 bytes stands for."""
    levels = torch.tensor(LEVELS, device=device, dtype=dtype)
    return torch.cartesian_prod(levels, levels)


def unpack(packed: Tensor, shape: tuple[int, int], table: Tensor) -> Tensor:
    """Return the matrix that `pack` stored, in the dtype of `table`, which is a `pair_table`."""
    elements = shape[0] * shape[1]
    # Before torch 2.13, FSDP casts the bytes to the compute dtype, which holds each exactly.
    header, scale_codes, pairs = packed.byte().split(_section_bytes(elements))
    mean, steps = header.view(torch.float32).tensor_split([1])
    scales = _in_rows(scale_codes.view(torch.int8), GROUP) * steps[:, None]
    scales = scales.flatten()[: len(scale_codes)] + mean
    blocks = table.index_select(0, pairs.int()).view(-1, BLOCK)
    return blocks.mul_(scales[:, None].to(table.dtype)).flatten()[:elements].view(shape)


class NF4Linear(torch.autograd.Function):
    """This linear function saves only the packed weight, and unpacks it again in backward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, packed: Tensor, shape: tuple[int, int], table: Tensor
    ) -> Tensor:
        """Return `x` times the transposed, unpacked weight."""
        ctx.save_for_backward(packed, table)
        ctx.shape = shape
        return F.linear(x, unpack(packed, shape, table))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        """Return the input's gradient. The frozen weight has none."""
        packed, table = ctx.saved_tensors
        return grad @ unpack(packed, ctx.shape, table), None, None, None
