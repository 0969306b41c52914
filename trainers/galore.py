"""GaLore runs AdamW on a low-rank projection of a gradient (Zhao et al., arXiv 2403.03507).

The moments are so a quarter of the size. In the shape suffixes, E counts the stacked matrices, m is
their shorter side, n their longer side and r the rank.
"""

import torch
from torch import Tensor

from autotune.schema.job import Job
from autotune.schema.recipe import Recipe
from autotune.schema.strategies import GALORE_STEPS_PER_BASIS, galore_rank

from .adamw import WEIGHT_DECAY, SingleTensorAdamW


class GaLore:
    """This optimizer updates one parameter, which holds `stacked` matrices one below the other.

    `phase` is from 0 to 1, and says when the projection's basis is next renewed. The parameters
    take turns, so that every step has its share of that cost, and a short trial times it too.
    """

    def __init__(self, job: Job, recipe: Recipe, stacked: int, phase: float = 0) -> None:
        self._learning_rate = job.learning_rate
        self._stacked = stacked
        self._adamw = SingleTensorAdamW(job, recipe)
        self._steps = int(phase * GALORE_STEPS_PER_BASIS)
        self._basis_Emr: Tensor | None = None

    def __call__(self, weight: Tensor, grad: Tensor) -> None:
        """Update `weight` in place."""
        shape = (self._stacked, -1, weight.shape[1])
        weight_Emn, grad_Emn = weight.view(shape), grad.view(shape)
        # The shorter side is the one that is projected.
        if weight_Emn.shape[1] >= weight_Emn.shape[2]:
            weight_Emn, grad_Emn = weight_Emn.mT, grad_Emn.mT
        if self._basis_Emr is None or self._steps % GALORE_STEPS_PER_BASIS == 0:
            self._basis_Emr = _leading_directions(grad_Emn)
        self._steps += 1

        grad_Ern = self._basis_Emr.mT @ grad_Emn
        update_Ern = torch.zeros_like(grad_Ern)
        self._adamw(update_Ern, grad_Ern)
        decay = 1 - self._learning_rate * WEIGHT_DECAY
        torch.baddbmm(weight_Emn, self._basis_Emr, update_Ern, beta=decay, out=weight_Emn)


def _leading_directions(grad_Emn: Tensor) -> Tensor:
    """Return the first left singular vectors.

    They come from the small Gram matrix, because an SVD takes several times as long.
    """
    fp32_Emn = grad_Emn.float()
    # A run that has diverged should end by its loss, and not by an error from `eigh`.
    gram_Emm = (fp32_Emn @ fp32_Emn.mT).nan_to_num_(0, 0, 0)
    del fp32_Emn
    vectors_Emm: Tensor = torch.linalg.eigh(gram_Emm).eigenvectors
    rank = galore_rank(*grad_Emn.shape[1:])
    return vectors_Emm[..., -rank:].to(grad_Emn.dtype, copy=True)
