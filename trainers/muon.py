"""Muon moves a matrix along its orthogonalised momentum. The coefficients are torch's."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from autotune.schema.job import Job
from autotune.workload.matrix_owners import NEWTON_SCHULZ_STEPS

from .adamw import WEIGHT_DECAY

MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# The update is scaled to AdamW's, so that one learning rate serves both (arXiv 2502.16982).
ADAMW_RMS = 0.2
EPS = 1e-7


class Muon:
    """This optimizer updates one parameter, which holds `stacked` matrices one below the other.

    If the parameter is sharded, so is the momentum, but every rank gathers the whole update and
    orthogonalises that.
    """

    def __init__(self, job: Job, parameter: Tensor, stacked: int) -> None:
        self._learning_rate = job.learning_rate
        self._parameter = parameter
        self._stacked = stacked
        self._momentum: Tensor | None = None

    def __call__(self, weight: Tensor, grad: Tensor) -> None:
        """Update `weight`, this rank's shard of the parameter, in place. `grad` is overwritten."""
        self.add_momentum(grad)
        update = grad.to(iteration_dtype(grad))

        parameter = self._parameter
        rows, columns = parameter.shape
        if isinstance(parameter, DTensor):
            layout = parameter.device_mesh, parameter.placements
            update = DTensor.from_local(update, *layout, shape=parameter.shape, stride=(columns, 1))
            update = update.full_tensor()
        update = orthogonalised(update.view(self._stacked, -1, columns)).reshape(rows, columns)
        if isinstance(parameter, DTensor):
            update = distribute_tensor(update, *layout, src_data_rank=None).to_local()
        self.move(weight, update)

    def add_momentum(self, grad: Tensor) -> None:
        """Advance the momentum, and overwrite the gradient with Nesterov's update."""
        if self._momentum is None:
            self._momentum = torch.zeros_like(grad)
        self._momentum.lerp_(grad, 1 - MOMENTUM)
        grad.lerp_(self._momentum, MOMENTUM)

    def move(self, weight: Tensor, update: Tensor) -> None:
        """Decay some rows of the parameter, and move them along their orthogonalised update."""
        rows, columns = self._parameter.shape
        rate = self._learning_rate
        scale = ADAMW_RMS * math.sqrt(max(rows // self._stacked, columns))
        weight.mul_(1 - rate * WEIGHT_DECAY).add_(update, alpha=-rate * scale)


def iteration_dtype(grad: Tensor) -> torch.dtype:
    """Return the format that Newton-Schulz runs in on this gradient's device."""
    has_bf16 = grad.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def orthogonalised(x_Emn: Tensor) -> Tensor:
    """Return E matrices with their singular values brought near 1, by Newton-Schulz.

    The input is overwritten.
    """
    if x_Emn.shape[1] > x_Emn.shape[2]:
        return orthogonalised(x_Emn.mT).mT
    x_Emn = x_Emn.div_(torch.linalg.matrix_norm(x_Emn, keepdim=True).clamp(min=EPS))
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram_Emm = x_Emn @ x_Emn.mT
        gram_Emm = torch.baddbmm(gram_Emm, gram_Emm, gram_Emm, beta=b, alpha=c)
        x_Emn = torch.baddbmm(x_Emn, gram_Emm, x_Emn, beta=a)
    return x_Emn
