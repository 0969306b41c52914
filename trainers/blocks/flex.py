"""FlexAttention is compiled to one kernel, which skips the blocks of keys that no query sees.

Causal attention, sliding windows and packed documents are all one mask here: each query sees the
keys from some first one up to itself.
"""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

BLOCK = 128  # the queries, and the keys, that the kernel takes at a time


def flex(
    q_BSHK: Tensor,
    k_BSHK: Tensor,
    v_BSHK: Tensor,
    sinks_H: Tensor | None,
    window: int | None,
    documents: list[int] | None,
) -> Tensor:
    """Return causal attention within the window, and within documents that lie end to end."""
    batch, length = q_BSHK.shape[:2]
    if documents is not None:
        q_BSHK, k_BSHK, v_BSHK = (x.flatten(0, 1)[None] for x in (q_BSHK, k_BSHK, v_BSHK))
    mask = block_mask(first_keys(q_BSHK.shape[1], window, documents, q_BSHK.device))
    # Uncompiled, FlexAttention would hold every score.
    attend = attend_with_mask if torch.compiler.is_compiling() else _compiled()
    mixed_BSHK = attend(q_BSHK, k_BSHK, v_BSHK, sinks_H, mask)
    return mixed_BSHK.reshape(batch, length, *mixed_BSHK.shape[2:])


@cache
def _compiled() -> Callable[..., Tensor]:
    # With this option the kernel is one operator, whose output selective recompute can keep.
    options: dict[str, Any] = {"wrap_inductor_compiled_regions": True}
    return torch.compile(attend_with_mask, fullgraph=True, dynamic=False, options=options)


def attend_with_mask(
    q_BSHK: Tensor, k_BSHK: Tensor, v_BSHK: Tensor, sinks_H: Tensor | None, mask: BlockMask
) -> Tensor:
    """Return each query's weighted sum of the values that the mask shows it."""
    mixed_BHSK, figures = flex_attention(
        q_BSHK.transpose(1, 2),
        k_BSHK.transpose(1, 2),
        v_BSHK.transpose(1, 2),
        block_mask=mask,
        enable_gqa=q_BSHK.shape[2] != k_BSHK.shape[2],
        return_aux=AuxRequest(lse=sinks_H is not None),
    )
    if sinks_H is not None:
        assert figures.lse is not None
        # A sink adds exp(sink) to the softmax's denominator, which was exp(lse).
        kept_BHS = torch.sigmoid(figures.lse - sinks_H[:, None])
        mixed_BHSK = mixed_BHSK * kept_BHS[..., None].to(mixed_BHSK.dtype)
    return mixed_BHSK.transpose(1, 2)


def first_keys(
    length: int, window: int | None, documents: list[int] | None, device: torch.device
) -> Tensor:
    """Return the position of the first key that each query sees. It never decreases."""
    first_S = (torch.arange(length, device=device) - (window or length) + 1).clamp(min=0)
    if documents is None:
        return first_S
    starts = torch.tensor([0, *accumulate(documents)]).to(device, non_blocking=True)
    start_S = starts[:-1].repeat_interleave(starts.diff(), output_size=length)
    return torch.maximum(first_S, start_S)


def block_mask(first_S: Tensor) -> BlockMask:
    """Return the mask in which each query sees the keys from its first one up to itself.

    Torch's `create_block_mask` would test every pair of tokens. This tests every pair of blocks.
    """
    length = len(first_S)
    starts = torch.arange(0, length, BLOCK, device=first_S.device)
    ends = (starts + BLOCK).clamp(max=length)
    # A row is a block of queries, and a column is a block of keys.
    is_seen = (starts <= starts[:, None]) & (ends > first_S[starts, None])
    is_full = (starts < starts[:, None]) & (starts >= first_S[ends - 1, None])
    # The last block may reach beyond the sequence, and only a partial block checks for that.
    is_full = is_full & (ends - starts == BLOCK)[:, None]

    def is_visible(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first_S[query])

    return BlockMask.from_kv_blocks(
        *_listed(is_seen & ~is_full),
        *_listed(is_full),
        BLOCK_SIZE=BLOCK,
        mask_mod=is_visible,
        seq_lengths=(length, length),
    )


def _listed(is_chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many blocks each row has chosen, and the columns with the chosen ones first."""
    chosen = is_chosen[None, None].int()  # it is the same for every sequence and head
    return chosen.sum(-1).int(), chosen.argsort(dim=-1, descending=True, stable=True).int()
