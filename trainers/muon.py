"""Muon, with torch's coefficients: a matrix moves along its momentum, made orthogonal."""

import math

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from autotune.schema.job import Job

from .adamw import WEIGHT_DECAY

MOMENTUM = 0.95
NEWTON_SCHULZ = 5 * [(3.4445, -4.7750, 2.0315)]
ADAMW_RMS = (
    0.2  # the update is scaled to AdamW's, so that one learning rate serves both (arXiv 2502.16982)
)
EPS = 1e-7


class Muon:
    """For one parameter, which stacks so many matrices by rows.

    If it is sharded, so is the momentum, but every rank gathers the whole and orthogonalises that.
    """

    def __init__(self, job: Job, parameter: nn.Parameter, stacked: int) -> None:
        self._rate, self._parameter, self._stacked = job.learning_rate, parameter, stacked
        self._momentum: Tensor | None = None

    def __call__(self, weight: Tensor, grad: Tensor) -> None:
        if self._momentum is None:
            self._momentum = torch.zeros_like(weight)
        has_bf16 = weight.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        self._momentum.lerp_(grad, 1 - MOMENTUM)
        update = grad.lerp_(self._momentum, MOMENTUM).to(
            torch.bfloat16 if has_bf16 else torch.float32
        )
        rows, columns = self._parameter.shape
        if isinstance(parameter := self._parameter, DTensor):
            layout = parameter.device_mesh, parameter.placements
            update = DTensor.from_local(
                update, *layout, shape=parameter.shape, stride=(columns, 1)
            ).full_tensor()
        update = orthogonalised(update.view(self._stacked, -1, columns)).reshape(rows, columns)
        if isinstance(parameter, DTensor):
            update = distribute_tensor(update, *layout, src_data_rank=None).to_local()
        scale = ADAMW_RMS * math.sqrt(max(rows // self._stacked, columns))
        weight.mul_(1 - self._rate * WEIGHT_DECAY).add_(update, alpha=-self._rate * scale)


def orthogonalised(x_Emn: Tensor) -> Tensor:
    """It uses up its input."""
    if x_Emn.shape[1] > x_Emn.shape[2]:
        return orthogonalised(x_Emn.mT).mT
    x_Emn = x_Emn.div_(torch.linalg.matrix_norm(x_Emn, keepdim=True).clamp(min=EPS))
    for a, b, c in NEWTON_SCHULZ:
        gram_Emm = x_Emn @ x_Emn.mT
        gram_Emm = torch.baddbmm(gram_Emm, gram_Emm, gram_Emm, beta=b, alpha=c)
        x_Emn = torch.baddbmm(x_Emn, gram_Emm, x_Emn, beta=a)
    return x_Emn
