"""GaLore (Zhao et al., arXiv 2403.03507): AdamW on a gradient's projection, whose moments are a quarter the size."""

import torch
from torch import Tensor

from autotune.schema.job import Job
from autotune.schema.recipe import Recipe
from autotune.schema.strategies import GALORE_STEPS_PER_BASIS, galore_rank

from .adamw import WEIGHT_DECAY, AdamWOfOne


class GaLore:
    """For one parameter, which stacks so many matrices by rows.

    `phase` is from 0 to 1, and says when its basis is due. The parameters take turns, so that every step has its
    share of that cost, and a short trial times it too.
    """

    def __init__(self, job: Job, recipe: Recipe, stacked: int, phase: float = 0) -> None:
        self._rate, self._stacked, self._adamw = job.learning_rate, stacked, AdamWOfOne(job, recipe)
        self._steps = int(phase * GALORE_STEPS_PER_BASIS)
        self._basis_Emr: Tensor | None = None

    def __call__(self, weight: Tensor, grad: Tensor) -> None:
        weight_Emn, grad_Emn = (
            each.view(self._stacked, -1, weight.shape[1]) for each in (weight, grad)
        )
        if (
            weight_Emn.shape[1] >= weight_Emn.shape[2]
        ):  # the shorter side is the one that is projected
            weight_Emn, grad_Emn = weight_Emn.mT, grad_Emn.mT
        if self._basis_Emr is None or self._steps % GALORE_STEPS_PER_BASIS == 0:
            self._basis_Emr = _leading_directions(grad_Emn)
        self._steps += 1
        grad_Ern = self._basis_Emr.mT @ grad_Emn
        self._adamw(update_Ern := torch.zeros_like(grad_Ern), grad_Ern)
        torch.baddbmm(
            weight_Emn,
            self._basis_Emr,
            update_Ern,
            beta=1 - self._rate * WEIGHT_DECAY,
            out=weight_Emn,
        )


def _leading_directions(grad_Emn: Tensor) -> Tensor:
    """The first left singular vectors, from the small Gram matrix: an SVD takes several times as long."""
    wide_Emn = grad_Emn.float()
    gram_Emm = (wide_Emn @ wide_Emn.mT).nan_to_num_(
        0, 0, 0
    )  # a run that has diverged ends by its loss, not here
    del wide_Emn
    vectors_Emm: Tensor = torch.linalg.eigh(gram_Emm).eigenvectors
    return vectors_Emm[..., -galore_rank(*grad_Emn.shape[1:]) :].to(grad_Emn.dtype, copy=True)
