"""Make the times of steps compare, though their batches differ in length."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from autotune.schema.reports import StepReport

MIN_BATCHES_TO_FIT = 5  # with fewer, one slow step is in half of all the pairs


class _Batch(NamedTuple):
    padded_tokens: float
    time_s: float


def times_at_mean_batch_s(timed: Sequence[StepReport], steps_per_cycle: int) -> list[float]:
    """Return what a step of each whole cycle would have taken on a batch of the mean length.

    The median of these resists a slow step without favouring the short batches.
    """
    batches = _means_of_cycles(timed, steps_per_cycle)
    if not all(batch.padded_tokens for batch in batches):
        return [batch.time_s for batch in batches]
    fixed_s, token_s = _fit_costs(batches)
    mean_s = fixed_s + token_s * statistics.fmean(step.padded for step in timed)
    return [batch.time_s * mean_s / (fixed_s + token_s * batch.padded_tokens) for batch in batches]


def _means_of_cycles(timed: Sequence[StepReport], steps_per_cycle: int) -> list[_Batch]:
    """Return each whole cycle's mean step. A median would leave out the few steps that generate."""
    ends = range(steps_per_cycle, len(timed) + 1, steps_per_cycle)
    cycles = [timed[end - steps_per_cycle : end] for end in ends]
    return [
        _Batch(
            padded_tokens=statistics.fmean(step.padded for step in cycle),
            time_s=statistics.fmean(step.time_s for step in cycle),
        )
        for cycle in cycles
    ]


def _fit_costs(batches: Sequence[_Batch]) -> tuple[float, float]:
    """Return the seconds that every step takes, and those that each padded token adds.

    A step that waits on kernel launches or on the optimizer is hardly slower on a longer batch.
    This is the Theil-Sen line, which resists a slow step, with neither cost below zero. Too few
    batches for that are taken to have no fixed cost.
    """
    proportional_slope = statistics.median(batch.time_s / batch.padded_tokens for batch in batches)
    if len(batches) < MIN_BATCHES_TO_FIT:
        return 0, proportional_slope
    slopes = [
        (one.time_s - other.time_s) / (one.padded_tokens - other.padded_tokens)
        for one, other in itertools.combinations(batches, 2)
        if one.padded_tokens != other.padded_tokens
    ]
    slope = statistics.median(slopes) if slopes else 0
    token_s = min(max(0, slope), proportional_slope)
    fixed_s = statistics.median(batch.time_s - token_s * batch.padded_tokens for batch in batches)
    return max(0, fixed_s), token_s
