"""`fused_loss` runs the head and the loss on chunks of tokens, so the full logits never exist.

Backward computes each chunk's logits again. That costs a matmul. But unlike gradients that are
taken during forward, it holds nothing of the head's size meanwhile, and has fp16's loss scale in
it.

In the shape suffixes, C counts the tokens of a chunk.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate

from autotune.schema.recipe import Recipe
from autotune.schema.strategies import FEWEST_LOSS_CHUNKS, MOST_TOKENS_OF_A_LOSS_CHUNK

from .data import PADDING
from .internals.collectives import all_gather_single
from .model import Decoder


def apply_fused_loss(decoder: Decoder, recipe: Recipe) -> None:
    """Make the head take the targets and return the mean loss, if the recipe asks."""
    if recipe.fused_loss and decoder.head is not None:
        decoder.head_gives_loss = True
        decoder.head.forward = partial(_mean_loss, decoder.head)  # type: ignore[method-assign]


def _mean_loss(head: nn.Linear, x_BSD: Tensor, *, targets_BS: Tensor) -> Tensor:
    weight = head.weight
    targets_T = targets_BS.flatten()
    is_counted_T = targets_T != PADDING
    shares_T = is_counted_T / is_counted_T.sum()
    if not isinstance(weight, DTensor):
        loss: Tensor = _ChunkedLoss.apply(x_BSD.flatten(0, 1), weight, targets_T, shares_T, None)  # type: ignore[no-untyped-call]
        return loss
    # Under tp a rank has some rows of the head, and so one term of the input's gradient.
    assert isinstance(x_BSD, DTensor)
    mesh = weight.device_mesh
    x_TD = x_BSD.to_local(grad_placements=[Partial()]).flatten(0, 1)
    rows_per_rank = -(-len(weight) // mesh.size())
    rows_T = targets_T - mesh.get_local_rank() * rows_per_rank
    loss = _ChunkedLoss.apply(x_TD, weight.to_local(), rows_T, shares_T, mesh.get_group())  # type: ignore[no-untyped-call]
    return DTensor.from_local(loss, mesh, [Replicate()])


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split each tensor by tokens, and yield the matching chunks together."""
    size = min(MOST_TOKENS_OF_A_LOSS_CHUNK, -(-len(tensors[0]) // FEWEST_LOSS_CHUNKS))
    return zip(*(tensor.split(size) for tensor in tensors), strict=True)


def _forward_chunk(x_CD: Tensor, rows_C1: Tensor, head_VD: Tensor) -> Tensor:
    """Return two columns: each token's log-sum-exp of the logits, and its target's logit."""
    logits_CV = (x_CD @ head_VD.T).float()
    picked_C1 = logits_CV.gather(1, rows_C1)
    max_C1 = logits_CV.amax(1, keepdim=True)
    log_sums_C1 = max_C1 + logits_CV.sub_(max_C1).exp_().sum(1, keepdim=True).log()
    return torch.cat([log_sums_C1, picked_C1], 1)


class _ChunkedLoss(torch.autograd.Function):
    """This is the cross-entropy of `x_TD @ head_VD.T`, with each token weighted by its share.

    `rows_T` are the targets' rows in this rank's part of the head. A row that lies outside it
    belongs to another rank of `group`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x_TD: Tensor,
        head_VD: Tensor,
        rows_T: Tensor,
        shares_T: Tensor,
        group: dist.ProcessGroup | None,
    ) -> Tensor:
        rows_T1 = rows_T.clamp(0, len(head_VD) - 1)[:, None]
        is_local_T1 = (rows_T1 == rows_T[:, None]).float()
        chunks = _chunks(x_TD, rows_T1)
        log_sums_T1, picked_T1 = torch.cat(
            [_forward_chunk(x_CD, rows_C1, head_VD) for x_CD, rows_C1 in chunks]
        ).split(1, 1)
        picked_T1 = picked_T1 * is_local_T1
        if group is not None:
            all_log_sums = picked_T1.new_empty(group.size() * len(x_TD), 1)
            all_gather_single(all_log_sums, log_sums_T1.contiguous(), group)
            log_sums_T1 = all_log_sums.view(group.size(), -1, 1).logsumexp(0)
            dist.all_reduce(picked_T1, group=group)
        ctx.save_for_backward(x_TD, head_VD, rows_T1, is_local_T1, log_sums_T1, shares_T[:, None])
        return torch.sum((log_sums_T1 - picked_T1)[:, 0] * shares_T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        x_TD, head_VD, *by_token = ctx.saved_tensors
        grad_TD = torch.empty_like(x_TD, memory_format=torch.contiguous_format)
        grad_VD = torch.zeros_like(head_VD) if ctx.needs_input_grad[1] else None
        chunks = _chunks(x_TD, grad_TD, *by_token)
        for x_CD, grad_CD, rows_C1, is_local_C1, log_sums_C1, shares_C1 in chunks:
            # The logits' gradient is their softmax, less 1 at the target.
            grad_CV = (x_CD @ head_VD.T).float().sub_(log_sums_C1).exp_()
            grad_CV.scatter_add_(1, rows_C1, -is_local_C1)
            grad_CV = grad_CV.mul_(grad * shares_C1).to(x_TD.dtype)
            torch.mm(grad_CV, head_VD, out=grad_CD)
            if grad_VD is not None:
                torch.addmm(grad_VD, grad_CV.T, x_CD, out=grad_VD)
            del grad_CV  # or two chunks would be alive at once
        return grad_TD, grad_VD, None, None, None
