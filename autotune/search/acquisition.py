"""The acquisition function is a trial's expected improvement, over its expected cost."""

from dataclasses import dataclass

import numpy as np

from autotune.priors.uncertainty import HOPELESS, LOGISTIC_SLOPE, chance_above_zero
from autotune.search.cost import TrialCost
from autotune.search.regression import Array
from autotune.search.surrogate import Forecast

# Breaks ties in a search for the least memory: of two equal peaks, the faster is better.
SPEED_WEIGHT_BESIDE_MEMORY = 0.01
# The area under a Pareto front is counted up to this factor beyond its slowest and largest points.
FRONT_REFERENCE_FACTOR = 2
# Keeps a logarithm finite.
TINY = 1e-300
# An OOM says nothing of speed, while a trial that fits helps to choose the next. So the chance of
# fitting counts to this power.
FIT_POWER = 2
# However long the job, a gain with less chance than this is too far out in the tail to trust.
LEAST_GAIN_PROBABILITY = 0.02


@dataclass(frozen=True, kw_only=True)
class Aim:
    """An aim says what a search looks for, and how much risk it takes."""

    speed: bool = True
    """Look for the highest speed."""
    memory: bool = False
    """Look for the lowest peak memory. Together with `speed`, look for a Pareto front."""
    tolerance: float = 0.02
    """A gain of this share or less does not matter."""
    headroom: float = 0.0
    """The share of the memory that an answer must leave free."""
    min_fit_probability: float = HOPELESS
    """A candidate with less chance of fitting is not eligible for a trial."""
    caution: float = 0.2
    """Until there is an answer, 1% of risk weighs as much as this many percent of the objective."""


@dataclass(frozen=True, kw_only=True)
class Outlook:
    """An outlook says what a trial may gain. Each array has one element for each candidate."""

    worth: Array
    """The logarithm of the expected gain for each second that the trial takes."""
    gain_probability: Array
    """The chance that the candidate fits, and gains more than the tolerance."""
    pays: Array
    """Whether such a gain is expected to save the job more time than the trial takes."""


def outlook(forecast: Forecast, answers: list[int], aim: Aim, cost: TrialCost) -> Outlook:
    """Return what each candidate may gain over the answers so far.

    `answers` are the rows that have finished with their headroom, or are expected to.
    """
    fit_chance = forecast.chance_of_headroom(aim.headroom)
    trial_s = cost.expected_s(forecast.hedged_speed, forecast.fit_probability) + TINY
    log_fit_chance, log_trial_s = np.log(fit_chance + TINY), np.log(trial_s)
    log_speed = np.log(forecast.hedged_speed)
    log_peak = np.log(forecast.peak_bytes)
    if aim.speed:
        merit = log_speed
        error = forecast.upside_error
    else:
        merit = SPEED_WEIGHT_BESIDE_MEMORY * log_speed - log_peak
        error = forecast.memory_error
    if not answers:
        return Outlook(
            worth=merit + aim.caution * (log_fit_chance - log_trial_s),
            gain_probability=fit_chance,
            pays=np.ones(len(merit), bool),
        )

    margin = np.log1p(aim.tolerance)
    if aim.speed and aim.memory:
        gain, to_beat = _gain_in_area(log_speed, error, log_peak, answers, margin)
    else:
        to_beat = merit[answers].max()
        gain = _expected_gain(merit - to_beat, error)
    lead = merit - to_beat - margin
    beats_if_it_fits = chance_above_zero(lead, error)
    gain_that_matters = _expected_gain(lead, error) + margin * beats_if_it_fits
    job_s = cost.job_s(forecast.speed[answers].max())
    saved_s = job_s * gain_that_matters * fit_chance**FIT_POWER
    gain_probability = fit_chance * beats_if_it_fits
    return Outlook(
        worth=np.log(gain + TINY) + FIT_POWER * log_fit_chance - log_trial_s,
        gain_probability=gain_probability,
        pays=(saved_s > trial_s) & (gain_probability >= LEAST_GAIN_PROBABILITY),
    )


def _expected_gain(lead: Array, error: Array) -> Array:
    """Return the mean of max(0, x), for a logistic x with this mean and standard deviation."""
    scale = error / LOGISTIC_SLOPE
    gain: Array = scale * np.logaddexp(0, lead / scale)
    return gain


def _gain_in_area(
    log_speed: Array, error: Array, log_peak: Array, answers: list[int], margin: float
) -> tuple[Array, Array]:
    """Return each row's expected addition to the Pareto front's area, and the speed to beat."""
    front: list[int] = []
    for row in sorted(answers, key=lambda row: log_peak[row]):
        if not front or log_speed[row] > log_speed[front[-1]]:
            front.append(row)
    # The front is a staircase: between two edges in memory, it reaches one speed.
    beyond = np.log(FRONT_REFERENCE_FACTOR)
    edges = np.array([-np.inf, *log_peak[front], log_peak[front[-1]] + beyond])
    speeds = np.array([log_speed[front[0]] - beyond, *log_speed[front]])
    gain = np.zeros(len(log_speed))
    for left, right, speed in zip(edges, edges[1:], speeds, strict=False):
        width = np.maximum(0, right - np.maximum(left, log_peak))
        gain += width * _expected_gain(log_speed - speed, error)
    return gain, speeds[np.searchsorted(edges[1:-1], log_peak + margin)]
