"""The pool turns each recipe's runs into one figure with its interval. All output shows that one.

The speed is the geometric mean of the recipe's repeats. If it missed some rounds, that is corrected
by how the machine drifted in those. Its first run counts towards the noise and the peak, but not
the speed: it made the trial a finalist, so it tends to be a lucky one, and was not interleaved.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from autotune.schema.outcome import Figures
from autotune.schema.result import Repeat, Standing
from autotune.schema.trial import Trial, figures_of
from autotune.tuning.confirmation.contenders import step_s
from autotune.tuning.confirmation.noise import RunNoise
from autotune.tuning.confirmation.repeat_rounds import whole_rounds

FIRST_RUNS = 0  # for the noise, the trials' own runs count as a round before the others
WEIGHT_DECIMALS = 9  # so that rounding errors do not pass for drift


class _Run(NamedTuple):
    number: int
    round_number: int
    figures: Figures


class Pool:
    """This holds the pooled figures of trials whose times compare, and the noise between runs."""

    standings: dict[int, Standing]
    """Each trial's standing, by its number."""

    def __init__(
        self,
        trials: Sequence[Trial],
        repeats: Sequence[Repeat],
        within_runs: float,
        *,
        assumes_drift: bool,
    ) -> None:
        """Pool the whole rounds among the repeats. The other arguments are as in `RunNoise`."""
        numbers = {trial.number for trial in trials}
        self._runs = [
            _Run(repeat.number, round_number, repeat.outcome.figures)
            for round_number, round_ in enumerate(whole_rounds(repeats), start=FIRST_RUNS + 1)
            for repeat in round_
            if repeat.number in numbers and repeat.outcome.figures
        ]
        in_order = sorted(trials, key=lambda trial: trial.number)
        self._noise = RunNoise(
            [self._step_times_s(trial) for trial in in_order],
            within_runs,
            assumes_drift=assumes_drift,
        )
        rounds = [run.round_number for run in self._runs]
        self._same_round = np.equal.outer(rounds, rounds)
        self._weights = self._fit_weights()
        self.standings = {trial.number: self._standing(trial) for trial in trials}

    def margin(self, one: Standing, other: Standing) -> float:
        """Return the `lead` that noise alone could give either of the two."""
        weights = np.zeros(len(self._runs))
        single_runs = 0
        for sign, standing in ((1, one), (-1, other)):
            if standing.repeats:
                weights += sign * self._weights[standing.trial.number]
            else:
                single_runs += 1
        return math.hypot(
            self._margin_of_sum(weights), math.sqrt(single_runs) * self._noise.margin_alone
        )

    def ratio_interval(self, one: Standing, other: Standing) -> tuple[float, float]:
        """Return the confidence interval of one's speed over the other's."""
        middle, margin = lead(one, other), self.margin(one, other)
        return math.exp(middle - margin), math.exp(middle + margin)

    def _step_times_s(self, trial: Trial) -> dict[int, float]:
        """Return the step time of each of the trial's runs, by its round."""
        times_s = {FIRST_RUNS: figures_of(trial).step_time_s}
        for run in self._runs:
            if run.number == trial.number:
                times_s[run.round_number] = run.figures.step_time_s
        return times_s

    def _plain_weights(self, number: int) -> np.ndarray:
        """Return the weight of every repeat in the plain mean of one trial's."""
        is_own = [run.number == number for run in self._runs]
        return np.where(is_own, 1 / sum(is_own), 0)

    def _fit_weights(self) -> dict[int, np.ndarray]:
        """Return the weight of every repeat in each repeated trial's log(step time).

        This is generalised least squares, with a random effect for each round. A trial that ran in
        every round gets the plain mean of its own repeats.
        """
        numbers = sorted({run.number for run in self._runs})
        if not numbers:
            return {}
        design = np.equal.outer([run.number for run in self._runs], numbers).astype(float)
        covariance = np.eye(len(self._runs)) + self._noise.drift_ratio * self._same_round
        weighted = np.linalg.solve(covariance, design).T
        fitted = np.linalg.solve(weighted @ design, weighted)
        weights = {}
        for number, row in zip(numbers, fitted, strict=True):
            plain = self._plain_weights(number)
            weights[number] = plain + np.round(row - plain, WEIGHT_DECIMALS)
        return weights

    def _margin_of_sum(self, weights: np.ndarray) -> float:
        """Return the margin of a weighted sum of the repeats. Drift may cancel within a round."""
        with_drift = max(0, weights @ self._same_round @ weights)
        without_drift = max(0, weights @ weights - with_drift)
        noise = self._noise
        return math.sqrt(
            with_drift * noise.margin_alone**2 + without_drift * noise.margin_interleaved**2
        )

    def _standing(self, trial: Trial) -> Standing:
        repeats = [run.figures for run in self._runs if run.number == trial.number]
        if not repeats:
            return Standing(trial=trial, first_run=trial.outcome)
        weights = self._weights[trial.number]
        log_times = np.log([run.figures.step_time_s for run in self._runs])
        drift_factor = math.exp((self._plain_weights(trial.number) - weights) @ log_times)
        figures = _pooled_figures(figures_of(trial), repeats, drift_factor)
        outcome = replace(trial.outcome, status="ok", message="", figures=figures)
        speed = figures.tokens_per_s_per_device
        factor = math.exp(self._margin_of_sum(weights))
        return Standing(
            trial=replace(trial, outcome=outcome),
            first_run=trial.outcome,
            repeats=tuple(run.tokens_per_s_per_device for run in repeats),
            interval=(speed / factor, speed * factor),
        )


def lead(one: Standing, other: Standing) -> float:
    """Return the logarithm of how many times faster one is than the other."""
    return math.log(step_s(other.trial) / step_s(one.trial))


def _pooled_figures(first: Figures, repeats: Sequence[Figures], drift_factor: float) -> Figures:
    """Return the repeats' mean speed times `drift_factor`, and the highest peak of any run."""
    speedup = statistics.geometric_mean(first.step_time_s / run.step_time_s for run in repeats)
    speedup *= drift_factor
    spreads_s = [run.step_time_spread_s for run in repeats if run.step_time_spread_s is not None]
    return replace(
        first,
        step_time_s=first.step_time_s / speedup,
        step_time_spread_s=statistics.mean(spreads_s) if spreads_s else None,
        tokens_per_s_per_device=first.tokens_per_s_per_device * speedup,
        mfu=first.mfu * speedup,
        peak_bytes=max(run.peak_bytes for run in [first, *repeats]),
    )
