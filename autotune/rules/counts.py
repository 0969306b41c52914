"""The whole numbers that rules and limits are stated in."""

import math
from functools import cache

from autotune.schema.problem import Problem


@cache
def divisors(number: int) -> tuple[int, ...]:
    """Return the number's divisors, in ascending order."""
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return tuple(sorted({*small, *(number // divisor for divisor in small)}))


def micro_batches_of(problem: Problem, tp: int, cp: int, pp: int, micro_batch: int) -> int:
    """Return the micro-batches that a data-parallel rank runs in one step."""
    return problem.job.global_batch * tp * cp * pp // (problem.cluster.devices * micro_batch)
