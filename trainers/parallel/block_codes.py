"""ZeRO++ rounds blocks of values to integers with one scale each, and packs them into bytes.

With a `dtype` of fp16, the arithmetic is that of DeepSpeed's kernels, which know no other. In the
shapes, R counts rows (one for each rank), N values, K blocks, L the values of a block and B bytes.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autotune.schema.zeropp import SCALE_BYTES

SMALLEST_SCALED = 1e-36  # the gain of a smaller block would overflow fp32


def quantise(values_RN: Tensor, block: int, bits: int) -> tuple[Tensor, Tensor]:
    """Return each block's integers and its scale. A row's last block is padded with zeros.

    A block with an infinity or a NaN gets such a scale, so an overflow still shows at the far end.
    """
    if padding := -values_RN.shape[1] % block:
        values_RN = F.pad(values_RN, (0, padding))
    values_RKL = values_RN.unflatten(1, (-1, block))
    largest_RK1 = torch.linalg.vector_norm(values_RKL, math.inf, dim=2, keepdim=True).float()
    limit = 2 ** (bits - 1)
    gain_RK1 = torch.where(largest_RK1 < SMALLEST_SCALED, 1.0, limit / largest_RK1)
    scaled_RKL = values_RKL * gain_RK1
    del values_RN, values_RKL
    # The largest magnitude maps to `limit`, which only a negative integer can hold.
    return scaled_RKL.round_().clamp_(-limit, limit - 1).to(torch.int8), 1 / gain_RK1


def dequantise(codes_RKL: Tensor, scales_RK1: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Return the first `size` values of each row."""
    values_RKL = torch.empty_like(codes_RKL, dtype=dtype)
    torch.mul(codes_RKL, scales_RK1, out=values_RKL)
    return values_RKL.flatten(1)[:, :size]


def rounded(values_RN: Tensor, block: int, bits: int, dtype: torch.dtype = torch.half) -> Tensor:
    """Return the values as they would arrive."""
    return dequantise(*quantise(values_RN.to(dtype), block, bits), values_RN.shape[1], dtype)


class Shard(NamedTuple):
    """This is one rank's part of one parameter, or of its gradient."""

    size: int
    block: int | None
    """The size of its blocks, or None if it is sent as it is."""


def pack(
    shards: Sequence[Shard], values: Iterable[Tensor], bits: int, dtype: torch.dtype = torch.half
) -> Tensor:
    """Return a row of bytes for each row of the shards' values."""
    pieces = []
    for shard, values_RN in zip(shards, values, strict=True):
        if shard.block is None:
            pieces.append(values_RN)
            continue
        codes_RKL, scales_RK1 = quantise(values_RN.to(dtype), shard.block, bits)
        codes_RB = codes_RKL.flatten(1)
        if bits == 4:
            codes_RB = (codes_RB[:, 0::2] << 4) | (codes_RB[:, 1::2] & 15)
        pieces += [scales_RK1.flatten(1), codes_RB]
    return torch.cat([piece.view(torch.uint8) for piece in pieces], dim=1)


def unpack(
    shards: Sequence[Shard],
    message_RB: Tensor,
    bits: int,
    plain_dtype: torch.dtype,
    dtype: torch.dtype = torch.half,
) -> Iterator[Tensor]:
    """Yield each shard's values from a message. Those without blocks are in `plain_dtype`."""
    for shard in shards:
        if shard.block is None:
            values_RN, message_RB = _read(
                message_RB, shard.size * plain_dtype.itemsize, plain_dtype
            )
            yield values_RN
            continue
        blocks = math.ceil(shard.size / shard.block)
        scales_RK, message_RB = _read(message_RB, blocks * SCALE_BYTES, torch.float32)
        codes_RB, message_RB = _read(message_RB, blocks * shard.block * bits // 8, torch.int8)
        if bits == 4:  # a shift to the right restores the sign
            codes_RB = torch.stack([codes_RB >> 4, (codes_RB << 4) >> 4], dim=2).flatten(1)
        yield dequantise(
            codes_RB.unflatten(1, (blocks, -1)), scales_RK[..., None], shard.size, dtype
        )


def _read(message_RB: Tensor, size_bytes: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the first bytes of each row as this type, and the rest of the message."""
    piece_RB = message_RB[:, :size_bytes]
    if dtype.itemsize > 1:  # a wider type must be aligned
        piece_RB = piece_RB.clone(memory_format=torch.contiguous_format)
    return piece_RB.view(dtype), message_RB[:, size_bytes:]
