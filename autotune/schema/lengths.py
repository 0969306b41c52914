"""How long a job's sequences are, where they differ."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from autotune.schema.errors import BadInput

STRATA = 64
ASSUMED_SPREAD = 0.8  # of log(length), where only a mean and a maximum are known
SAMPLED_SEQUENCES = 2**14


@dataclass(frozen=True, kw_only=True)
class Lengths:
    max: int
    strata: tuple[
        float, ...
    ]  # the sequences in equal parts, shortest first, and each part's mean length

    def __post_init__(self) -> None:
        if (
            not self.strata
            or list(self.strata) != sorted(self.strata)
            or not 1 <= self.mean <= self.max
        ):
            raise BadInput(
                f"job.lengths.strata must be lengths in rising order, from 1 to max={self.max}."
            )

    @classmethod
    def of_sample(cls, lengths: Sequence[int]) -> "Lengths":
        ordered, count = sorted(lengths), len(lengths)

        def mean_of(stratum: int) -> float:
            """In 1/STRATA of a sequence, so that one on a border counts partly for each side."""
            start, end = stratum * count, (stratum + 1) * count
            places = range(start // STRATA, -(-end // STRATA))
            return (
                sum(
                    ordered[at] * (min(end, (at + 1) * STRATA) - max(start, at * STRATA))
                    for at in places
                )
                / count
            )

        return cls(
            max=ordered[-1], strata=tuple(round(mean_of(stratum), 2) for stratum in range(STRATA))
        )

    @classmethod
    def assumed(cls, mean: float, most: int) -> "Lengths":
        """Log-normal, cut off at the maximum."""
        if not 1 <= mean <= most:
            raise BadInput(
                f"job.lengths has a mean of {mean:g}, which must be from 1 to its maximum of {most}."
            )
        normal = statistics.NormalDist(sigma=ASSUMED_SPREAD)
        shape = [math.exp(normal.inv_cdf((stratum + 0.5) / STRATA)) for stratum in range(STRATA)]
        low, high = 0.0, most / shape[0]
        for _ in range(50):
            strata = [min(most, max(1, (low + high) / 2 * each)) for each in shape]
            low, high = (
                ((low + high) / 2, high)
                if statistics.fmean(strata) < mean
                else (low, (low + high) / 2)
            )
        return cls(max=most, strata=tuple(round(float(each), 2) for each in strata))

    def cut_at(self, most: int) -> "Lengths":
        return Lengths(
            max=min(self.max, most), strata=tuple(min(each, float(most)) for each in self.strata)
        )

    @property
    def mean(self) -> float:
        return statistics.fmean(self.strata)

    @property
    def around_a_token(self) -> float:
        """The mean length of the sequence that a token is in. Attention's cost goes by it."""
        return statistics.fmean(self.strata, weights=self.strata)

    def longest_of(self, count: float) -> float:
        """Expected, of so many sequences: what a micro-batch is padded to."""
        parts = len(self.strata)
        return float(
            sum(
                each * (((at + 1) / parts) ** count - (at / parts) ** count)
                for at, each in enumerate(self.strata)
            )
        )


@lru_cache(maxsize=16)
def typical_batch(lengths: Lengths, count: int) -> tuple[int, ...]:
    """The expected shortest of so many sequences, the next shortest and so on.

    They have the mean length, and any random few of them need as much padding as real ones would.
    """
    batches, parts = max(1, SAMPLED_SEQUENCES // count), len(lengths.strata)
    pool = [lengths.strata[at * parts // (batches * count)] for at in range(batches * count)]
    random.Random(0).shuffle(pool)
    in_order = (sorted(pool[start::batches]) for start in range(batches))
    return tuple(max(1, round(statistics.fmean(alike))) for alike in zip(*in_order, strict=True))
