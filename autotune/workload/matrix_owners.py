"""Deal whole matrices out to the ranks that step them.

The trainer and the prior both ask here, so they agree on what each rank owns.
"""

from collections.abc import Mapping
from typing import NamedTuple

NEWTON_SCHULZ_STEPS = 5


class MatrixShape(NamedTuple):
    """This is what one rank gets whole: a matrix, or a stack of equal ones."""

    shorter: int
    longer: int
    stacked: int = 1

    @classmethod
    def of(cls, rows: int, columns: int, stacked: int = 1) -> "MatrixShape":
        """Return the shape of matrices with these sides, in either order."""
        return cls(min(rows, columns), max(rows, columns), stacked)

    @property
    def elements(self) -> int:
        """Its size."""
        return self.stacked * self.shorter * self.longer

    @property
    def newton_schulz_flops(self) -> int:
        """What Muon spends to orthogonalise it."""
        # A step makes the Gram matrix, squares that, and multiplies the matrix by the result.
        one_step = 2 * self.shorter**2 * (2 * self.longer + self.shorter)
        return self.stacked * NEWTON_SCHULZ_STEPS * one_step


class Owners(NamedTuple):
    """Each of these consecutive ranks owns the same numbers of matrices."""

    load: int
    ranks: range
    counts: Mapping[MatrixShape, int]

    def given(self, shape: MatrixShape, count: int, cost: int) -> "Owners":
        """Return them with so many more matrices each."""
        counts = {**self.counts, shape: self.counts.get(shape, 0) + count}
        return Owners(self.load + count * cost, self.ranks, counts)


def deal(counts: Mapping[MatrixShape, int], ranks: int, *, balanced: bool) -> list[Owners]:
    """Give out the matrices, the costliest first and always to the least loaded rank.

    The cost is Newton-Schulz's FLOPs if `balanced`, and otherwise the size. The result is in the
    order of the ranks. Equal ranks are served together, so that thousands of experts are quick.
    """
    costs = {shape: shape.newton_schulz_flops if balanced else shape.elements for shape in counts}
    groups = [Owners(0, range(ranks), {})]
    for shape in sorted(counts, key=lambda shape: (-costs[shape], shape)):
        cost, left = costs[shape], counts[shape]
        while left:
            least, *others = groups = sorted(groups, key=lambda one: (one.load, one.ranks.start))
            if left >= ranks and groups[-1].load - least.load < cost:
                # No rank would get a second matrix before every other has had one.
                turns, left = divmod(left, ranks)
                groups = [group.given(shape, turns, cost) for group in groups]
                continue
            served, waiting = least.ranks[:left], least.ranks[left:]
            groups = [least._replace(ranks=served).given(shape, 1, cost), *others]
            if waiting:
                groups.append(least._replace(ranks=waiting))
            left -= len(served)
    return sorted(groups, key=lambda one: one.ranks.start)
