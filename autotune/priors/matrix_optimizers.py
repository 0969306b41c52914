"""The matrices that GaLore and Muon step, as both the memory and the time model see them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from autotune.workload.stack import Stack


class MeanMatrix(NamedTuple):
    """Means over the elements of a stack's matrices."""

    shorter_side: float
    aspect: float
    """The shorter side over the longer."""


@lru_cache(maxsize=256)
def mean_matrix(stack: Stack) -> MeanMatrix:
    """Return the shape of the matrix that an average weight lies in."""
    matrices = stack.matrices.values()
    shorter, longer = np.sort([(matrix.inputs, matrix.outputs) for matrix in matrices]).T
    elements = [float(matrix.elements * matrix.copies) for matrix in matrices]
    return MeanMatrix(
        shorter_side=float(np.average(shorter, weights=elements)),
        aspect=float(np.average(shorter / longer, weights=elements)),
    )
