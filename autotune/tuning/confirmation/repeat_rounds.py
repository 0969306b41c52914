"""Finalists run again in interleaved rounds, so that drift falls on all of them alike."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from autotune.schema.outcome import Figures
from autotune.schema.result import Finalist, Repeat, figures_of
from autotune.schema.trial import Trial
from autotune.tuning.confirmation.noise import RunNoise


class RepeatRounds:
    """This is a series of rounds of repeats. In a round, each of the same finalists runs once."""

    def __init__(
        self, trials: Sequence[Trial], repeats: Sequence[Repeat], rounds: int, within_runs: float
    ) -> None:
        """`repeats` are all those of the sweep, and `within_runs` is as in `RunNoise`."""
        self.trials = sorted(trials, key=lambda trial: trial.number)
        self.numbers = tuple(trial.number for trial in self.trials)
        self._rounds = rounds
        # Runs compare only if they were interleaved, so other finalists mean new rounds.
        own_repeats = [repeat for repeat in repeats if repeat.finalists == self.numbers]
        self._repeats = own_repeats[: rounds * len(trials)]
        self.whole_rounds = len(self._repeats) // len(trials)
        self.noise = RunNoise([self._step_times_s(trial) for trial in self.trials], within_runs)
        self.standings = {trial.number: self._standing(trial) for trial in self.trials}

    def rest_of_round(self) -> list[Trial]:
        """Return the finalists that have yet to run in this round, or none after the last round."""
        if self.whole_rounds >= self._rounds:
            return []
        first = self.whole_rounds % len(self.trials)  # each round begins with another finalist
        order = [*self.trials[first:], *self.trials[:first]]
        done = len(self._repeats) % len(self.trials)
        return order[done:]

    def _repeats_of(self, trial: Trial) -> list[Figures]:
        """Return the figures of the trial's repeats in the rounds that are whole."""
        whole = self._repeats[: self.whole_rounds * len(self.trials)]
        return [
            repeat.outcome.figures
            for repeat in whole
            if repeat.number == trial.number and repeat.outcome.figures
        ]

    def _step_times_s(self, trial: Trial) -> list[float]:
        return [run.step_time_s for run in [figures_of(trial), *self._repeats_of(trial)]]

    def _standing(self, trial: Trial) -> Finalist:
        """Return the trial as a finalist, with the figures of its repeats and their interval."""
        repeats = self._repeats_of(trial)
        if not repeats:
            return Finalist(trial=trial)
        figures = _mean_figures(figures_of(trial), repeats)
        outcome = replace(trial.outcome, status="ok", message="", figures=figures)
        finalist = Finalist(
            trial=replace(trial, outcome=outcome),
            repeats=tuple(run.tokens_per_s_per_device for run in repeats),
        )
        speed = figures.tokens_per_s_per_device
        factor = math.exp(self.noise.margin_of_figure(finalist))
        return replace(finalist, interval=(speed / factor, speed * factor))


def _mean_figures(first: Figures, repeats: Sequence[Figures]) -> Figures:
    """Return the repeats' mean speed, and the highest peak of any run.

    The first run's speed is left out. It made the trial a finalist, so it tends to be a lucky one.
    """
    speedup = statistics.geometric_mean(first.step_time_s / run.step_time_s for run in repeats)
    spreads_s = [run.step_time_spread_s for run in repeats if run.step_time_spread_s is not None]
    return replace(
        first,
        step_time_s=first.step_time_s / speedup,
        step_time_spread_s=statistics.mean(spreads_s) if spreads_s else None,
        tokens_per_s_per_device=first.tokens_per_s_per_device * speedup,
        mfu=first.mfu * speedup,
        peak_bytes=max(run.peak_bytes for run in [first, *repeats]),
    )
