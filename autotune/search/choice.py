"""Which candidate to try next: the most expected improvement, times the chance of fitting."""

from dataclasses import dataclass

import numpy as np

from autotune.priors.uncertainty import LOGISTIC_SLOPE, chance_above_zero
from autotune.search.regression import Array
from autotune.search.surrogate import SAFE, Forecast

LIKELY = 0.1  # a gain with less chance than this is worth neither a trial nor a risk
CAUTION = (
    5  # until there is an answer, 1% of risk weighs as much as this many percent of the objective
)
SPEED_BESIDE_MEMORY = 0.01  # of two as lean, the faster is better
WORST_OF_FRONT = (
    2  # the front's area is counted up to this factor beyond its slowest and its fullest point
)
TINY = 1e-300


@dataclass(frozen=True, kw_only=True)
class Aim:
    speed: bool = True
    memory: bool = False  # with speed, a Pareto front
    tolerance: float = 0.02  # a gain of this share or less does not matter
    headroom: float = 0.0  # the share of memory that an answer leaves free
    min_fit_probability: float = LIKELY
    caution: float = CAUTION


@dataclass(frozen=True, kw_only=True)
class Outlook:
    """One element a candidate."""

    worth: Array  # the logarithm of what a trial of it is expected to gain
    gain_probability: Array  # that it fits, and gains more than the tolerance


def outlook(forecast: Forecast, answers: list[int], aim: Aim) -> Outlook:
    """`answers` are the rows that have finished with their headroom, or are expected to."""
    chance = forecast.chance_of_headroom(aim.headroom)
    log_chance, log_speed, log_peak = (
        np.log(chance + TINY),
        np.log(forecast.speed),
        np.log(forecast.peak_bytes),
    )
    merit, error = log_speed, forecast.speed_error
    if not aim.speed:
        merit, error = SPEED_BESIDE_MEMORY * log_speed - log_peak, forecast.memory_error
    if not answers:
        return Outlook(worth=merit + aim.caution * log_chance, gain_probability=chance)

    margin = np.log1p(aim.tolerance)
    if aim.speed and aim.memory:
        gain, to_beat = _gain_in_area(log_speed, error, log_peak, answers, margin)
    else:
        to_beat = merit[answers].max()
        gain = _expected_gain(merit - to_beat, error)
    return Outlook(
        worth=np.log(gain + TINY) + log_chance,
        gain_probability=chance * chance_above_zero(merit - to_beat - margin, error),
    )


def best_row(forecast: Forecast, view: Outlook, rows: Array) -> int:
    """A risk is taken only for a gain that is likely, or when no safe row is left."""
    sensible = rows[
        (forecast.fit_probability[rows] >= SAFE) | (view.gain_probability[rows] >= LIKELY)
    ]
    if len(sensible):
        return int(sensible[np.argmax(view.worth[sensible])])
    return int(
        rows[np.argmax(view.worth[rows] + CAUTION * np.log(forecast.fit_probability[rows] + TINY))]
    )


def _expected_gain(lead: Array, error: Array) -> Array:
    """The mean of max(0, x), for a logistic x."""
    scale = error / LOGISTIC_SLOPE
    gain: Array = scale * np.logaddexp(0, lead / scale)
    return gain


def _gain_in_area(
    log_speed: Array, error: Array, log_peak: Array, answers: list[int], margin: float
) -> tuple[Array, Array]:
    """The expected growth of the area under the Pareto front, and the speed that each row must beat to be on it."""
    front: list[int] = []
    for row in sorted(answers, key=lambda row: log_peak[row]):
        if not front or log_speed[row] > log_speed[front[-1]]:
            front.append(row)
    # The front is a staircase: between two edges in memory, it reaches one speed.
    beyond = np.log(WORST_OF_FRONT)
    edges = np.array([-np.inf, *log_peak[front], log_peak[front[-1]] + beyond])
    speeds = np.array([log_speed[front[0]] - beyond, *log_speed[front]])
    gain = np.zeros(len(log_speed))
    for left, right, speed in zip(edges, edges[1:], speeds, strict=False):
        gain += np.maximum(0, right - np.maximum(left, log_peak)) * _expected_gain(
            log_speed - speed, error
        )
    return gain, speeds[np.searchsorted(edges[1:-1], log_peak + margin)]
