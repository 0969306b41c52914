"""Some finalists, run again in interleaved rounds."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from autotune.schema.outcome import Figures, Trial
from autotune.schema.result import Finalist, Repeat, figures_of
from autotune.tuning.confirmation.noise import RunNoise


class RepeatRounds:
    def __init__(
        self, trials: Sequence[Trial], repeats: Sequence[Repeat], rounds: int, within_runs: float
    ) -> None:
        self.trials, self._rounds = sorted(trials, key=lambda trial: trial.number), rounds
        self.numbers = tuple(trial.number for trial in self.trials)
        # Runs compare only if they were interleaved, so other finalists mean new rounds.
        self._repeats = [repeat for repeat in repeats if repeat.finalists == self.numbers][
            : rounds * len(trials)
        ]
        self.whole_rounds = len(self._repeats) // len(trials)
        runs = ([figures_of(trial), *self._repeats_of(trial)] for trial in self.trials)
        self.noise = RunNoise(
            [[figures.step_time_s for figures in each] for each in runs], within_runs
        )
        self.standings = {trial.number: self._standing(trial) for trial in self.trials}

    def rest_of_round(self) -> list[Trial]:
        """Empty when the heat is over. Each round begins with another finalist."""
        if self.whole_rounds >= self._rounds:
            return []
        first = self.whole_rounds % len(self.trials)
        return [*self.trials[first:], *self.trials[:first]][len(self._repeats) % len(self.trials) :]

    def _repeats_of(self, trial: Trial) -> list[Figures]:
        whole = self._repeats[: self.whole_rounds * len(self.trials)]
        return [
            each.outcome.figures
            for each in whole
            if each.number == trial.number and each.outcome.figures
        ]

    def _standing(self, trial: Trial) -> Finalist:
        """The first run is left out of the figure: it made the trial a finalist, so it tends to be a lucky one."""
        if not (repeats := self._repeats_of(trial)):
            return Finalist(trial=trial)
        first = figures_of(trial)
        faster = statistics.geometric_mean(first.step_time_s / each.step_time_s for each in repeats)
        spreads_s = [
            each.step_time_spread_s for each in repeats if each.step_time_spread_s is not None
        ]
        figures = replace(
            first,
            step_time_s=first.step_time_s / faster,
            step_time_spread_s=statistics.mean(spreads_s) if spreads_s else None,
            tokens_per_s_per_device=first.tokens_per_s_per_device * faster,
            mfu=first.mfu * faster,
            peak_bytes=max(each.peak_bytes for each in [first, *repeats]),
        )
        finalist = Finalist(
            trial=replace(
                trial, outcome=replace(trial.outcome, status="ok", message="", figures=figures)
            ),
            repeats=tuple(each.tokens_per_s_per_device for each in repeats),
        )
        speed, factor = figures.tokens_per_s_per_device, math.exp(self.noise.of_figure(finalist))
        return replace(finalist, interval=(speed / factor, speed * factor))
