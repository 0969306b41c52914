"""`job.lengths` is the distribution of the sequences' lengths, for a job in which they differ."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from autotune.schema.errors import BadInput

STRATA = 64
ASSUMED_SIGMA = 0.8
"""The standard deviation of log(length), where only a mean and a maximum are known."""
BISECTION_STEPS = 50
SAMPLED_SEQUENCES = 2**14


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """The lengths are sorted and cut into equal groups, or strata, whose means are kept."""

    max: int
    """The length of the longest sequence, in tokens."""
    strata: tuple[float, ...]
    """The mean length in tokens of each equal group of the sequences, the shortest first."""

    def __post_init__(self) -> None:
        is_rising = list(self.strata) == sorted(self.strata)
        if not (self.strata and is_rising and 1 <= self.mean <= self.max):
            raise BadInput(
                f"job.lengths.strata must be lengths in rising order, from 1 to max={self.max}."
            )

    @classmethod
    def of_sample(cls, lengths: Sequence[int]) -> "Lengths":
        """Return the distribution of a sample of real lengths."""
        ordered = sorted(lengths)
        strata = tuple(round(_stratum_mean(ordered, stratum), 2) for stratum in range(STRATA))
        return cls(max=ordered[-1], strata=strata)

    @classmethod
    def assumed(cls, mean: float, longest: int) -> "Lengths":
        """Return a log-normal distribution that is cut off at `longest` and has this mean."""
        if not 1 <= mean <= longest:
            raise BadInput(
                f"job.lengths has a mean of {mean:g}, "
                f"which must be from 1 to its maximum of {longest}."
            )
        normal = statistics.NormalDist(sigma=ASSUMED_SIGMA)
        unscaled = [math.exp(normal.inv_cdf((stratum + 0.5) / STRATA)) for stratum in range(STRATA)]
        # The cut moves the mean, so the scale is found by bisection.
        low, high = 0.0, longest / unscaled[0]
        for _ in range(BISECTION_STEPS):
            scale = (low + high) / 2
            strata = [min(longest, max(1, scale * length)) for length in unscaled]
            if statistics.fmean(strata) < mean:
                low = scale
            else:
                high = scale
        return cls(max=longest, strata=tuple(round(float(length), 2) for length in strata))

    def cut_at(self, longest: int) -> "Lengths":
        """Return the distribution after every sequence is truncated to `longest` tokens."""
        strata = tuple(min(length, float(longest)) for length in self.strata)
        return Lengths(max=min(self.max, longest), strata=strata)

    @property
    def mean(self) -> float:
        """Return the mean length of a sequence."""
        return statistics.fmean(self.strata)

    @property
    def token_weighted_mean(self) -> float:
        """Return the mean length of the sequence that a token is in."""
        return statistics.fmean(self.strata, weights=self.strata)

    def longest_of(self, count: float) -> float:
        """Return the expected longest of `count` sequences, to which a micro-batch is padded."""
        strata = len(self.strata)

        def chance_of_longest(stratum: int) -> float:
            return float(((stratum + 1) / strata) ** count - (stratum / strata) ** count)

        return sum(length * chance_of_longest(index) for index, length in enumerate(self.strata))


def _stratum_mean(ordered: Sequence[int], stratum: int) -> float:
    """Return the mean length in one stratum. A sequence on a border counts partly for each side."""
    # Positions are counted in 1/STRATA of a sequence, so that every border is a whole number.
    start, end = stratum * len(ordered), (stratum + 1) * len(ordered)
    total = 0
    for index in range(start // STRATA, math.ceil(end / STRATA)):
        overlap = min(end, (index + 1) * STRATA) - max(start, index * STRATA)
        total += ordered[index] * overlap
    return total / len(ordered)


@lru_cache(maxsize=16)
def typical_batch(lengths: Lengths, count: int) -> tuple[int, ...]:
    """Return the expected length of the shortest of `count` sequences, of the next, and so on.

    They have the mean length, and any random few of them need as much padding as real ones would.
    """
    batches = max(1, SAMPLED_SEQUENCES // count)
    sample_size = batches * count
    strata = lengths.strata
    sample = [strata[index * len(strata) // sample_size] for index in range(sample_size)]
    random.Random(0).shuffle(sample)
    sorted_batches = [sorted(sample[start::batches]) for start in range(batches)]
    lengths_by_position = zip(*sorted_batches, strict=True)
    return tuple(max(1, round(statistics.fmean(column))) for column in lengths_by_position)
