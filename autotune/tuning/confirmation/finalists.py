"""This module chooses the finalists, says which to measure again, and gives the verdict."""

import math
import statistics
from collections.abc import Iterable, Sequence

from autotune.schema.request import Request
from autotune.schema.result import Finalist, Repeat, Verdict, figures_of
from autotune.schema.trial import Trial
from autotune.tuning.confirmation.contenders import Contenders, step_s
from autotune.tuning.confirmation.repeat_rounds import RepeatRounds

# A finalist's first run may trail the fastest by the tolerance, and by so many times the noise.
MAX_SHORTFALL_IN_NOISES = 3
MIN_NOISE = 0.01
MIN_NOISE_ON_A_CPU = 0.1  # its cores and caches are shared, so runs drift though steps are steady


class Confirmation:
    """This is the state of a sweep's confirmation runs, worked out from its trials and repeats.

    A first series of rounds, of the trials that look close, shows the noise. A second series
    settles what that leaves open.
    """

    finalists: list[Trial]
    """The trials of the latest series."""
    numbers: tuple[int, ...]
    """Their numbers, which a repeat is stored with."""

    def __init__(
        self, request: Request, trials: Sequence[Trial], repeats: Sequence[Repeat]
    ) -> None:
        self._request = request
        self._settings = request.search
        self._repeats = repeats
        self._log_tolerance = math.log1p(request.search.tolerance)
        self._contenders = Contenders(request, trials, repeats)
        evidence = {figures_of(trial).time_evidence for trial in self._contenders.comparable}
        # A time that is only predicted would come out the same again.
        self._rounds = 0 if "predicted" in evidence else request.search.repeats

        self._series: list[RepeatRounds] = []
        if self._contenders.by_number:
            first = self._first_series()
            self._series.append(first)
            second = None if first.rest_of_round() else self._second_series(first)
            if second:
                self._series.append(second)
        self.finalists = self._series[-1].trials if self._series else []
        self.numbers = tuple(trial.number for trial in self.finalists)

    def rest_of_round(self) -> list[Trial]:
        """Return the finalists that have yet to run in this round, or none if all is settled."""
        return self._series[-1].rest_of_round() if self._series else []

    def verdict(self) -> Verdict | None:
        """Return the verdict of the runs so far, or None if no trial has finished."""
        if not self._series:
            return None
        series = self._series[-1] if self._series[-1].whole_rounds else self._series[0]
        standings = self._standings(series)
        baseline_trial = self._contenders.baseline
        baseline = standings[baseline_trial.number] if baseline_trial else None
        fastest, tied = self._fastest_and_tied(series)
        best = self._break_tie(_taking_part(tied, series), baseline)
        tied_with_best = tied if best in tied else []

        speedup_interval = None
        if baseline is not None and baseline != best and best.repeats:
            lead = _lead(best, baseline)
            margin = _margin(series, best, baseline)
            speedup_interval = math.exp(lead - margin), math.exp(lead + margin)
        front: tuple[Trial, ...] = ()
        if self._settings.seeks_speed and self._settings.seeks_memory:
            fitting = self._contenders.fitting
            front = _pareto_front([standings[trial.number].trial for trial in fitting])
        return Verdict(
            best=best,
            baseline=baseline,
            keep_yours=self._request.baseline is not None and best == baseline,
            finalists=tuple(_fastest_first(series.standings.values())),
            fastest=fastest,
            tied=tuple(other.trial.number for other in tied_with_best if other != best),
            speedup_interval=speedup_interval,
            front=front,
            dropped=self._contenders.dropped,
        )

    def _first_series(self) -> RepeatRounds:
        """Return the rounds of the contenders whose first run came near the fastest."""
        contenders = list(self._contenders.by_number.values())
        on_a_cpu = self._request.problem.cluster.platform == "cpu"
        noise = max(MIN_NOISE_ON_A_CPU if on_a_cpu else MIN_NOISE, self._noise_within_runs())
        max_ratio = 1 + self._settings.tolerance + MAX_SHORTFALL_IN_NOISES * noise
        near = [trial for trial in contenders if step_s(trial) <= max_ratio * step_s(contenders[0])]
        return self._series_of(near[: self._settings.finalists], self._rounds)

    def _second_series(self, first: RepeatRounds) -> RepeatRounds | None:
        """Return further rounds, if the first series leaves something open.

        They are of the trials that turn out to be within the noise, if some of those were left out.
        Otherwise they are of the same finalists, if their tie may hide a gain.
        """
        if len(first.trials) * self._rounds > self._settings.trials:
            return None  # confirmation has already cost more than the search
        fastest, tied = self._fastest_and_tied(first)
        others = [finalist for finalist in tied if finalist != fastest]
        others.sort(key=lambda finalist: not self._is_baseline(finalist))
        chosen = [fastest, *others][: self._settings.finalists]
        if _taking_part(chosen, first) != chosen:
            trials = [self._contenders.by_number[finalist.trial.number] for finalist in chosen]
            return self._series_of(trials, self._rounds)
        if any(_lead(fastest, other) > self._log_tolerance for other in _taking_part(tied, first)):
            return self._series_of(first.trials, 2 * self._rounds)
        return None

    def _series_of(self, trials: Sequence[Trial], rounds: int) -> RepeatRounds:
        """Return so many rounds of these trials. The user's own recipe always takes part."""
        baseline = self._contenders.baseline
        if self._request.baseline and baseline and baseline not in trials:
            trials = [*trials, baseline]
        return RepeatRounds(trials, self._repeats, rounds, self._noise_within_runs())

    def _standings(self, series: RepeatRounds) -> dict[int, Finalist]:
        """Return every comparable trial, by its number, with its latest figures."""
        first_runs = {trial.number: Finalist(trial=trial) for trial in self._contenders.comparable}
        return first_runs | self._series[0].standings | series.standings

    def _fastest_and_tied(self, series: RepeatRounds) -> tuple[Finalist, list[Finalist]]:
        """Return the series' fastest contender, and all within the noise of it, itself included."""
        contenders = _fastest_first(
            finalist
            for number, finalist in self._standings(series).items()
            if number in self._contenders.by_number
        )
        fastest = _taking_part(contenders, series)[0]
        tied = [
            other
            for other in contenders
            if _lead(fastest, other) <= _margin(series, fastest, other)
        ]
        return fastest, tied

    def _break_tie(self, tied: list[Finalist], baseline: Finalist | None) -> Finalist:
        """Return the user's recipe if it is as good, or else the tied one with the lowest peak."""
        if baseline is None or baseline.trial.number not in self._contenders.by_number:
            return min(tied, key=_peak_bytes)
        if self._request.baseline is not None and self._is_as_good(baseline, tied):
            return baseline
        not_slower = [finalist for finalist in tied if _lead(finalist, baseline) >= 0]
        return min(not_slower or tied, key=_peak_bytes)

    def _is_as_good(self, baseline: Finalist, tied: list[Finalist]) -> bool:
        """Return whether changing from the baseline would gain nothing that matters."""
        if baseline not in tied and _lead(tied[0], baseline) > self._log_tolerance:
            return False
        if not self._settings.seeks_memory:
            return True
        peak_ratio = _peak_bytes(baseline) / min(map(_peak_bytes, tied))
        return math.log(peak_ratio) <= self._log_tolerance

    def _is_baseline(self, finalist: Finalist) -> bool:
        baseline = self._contenders.baseline
        return baseline is not None and finalist.trial.number == baseline.number

    def _noise_within_runs(self) -> float:
        return statistics.median(figures_of(trial).noise for trial in self._contenders.comparable)


def _taking_part(finalists: Sequence[Finalist], series: RepeatRounds) -> list[Finalist]:
    """Return those of the finalists that run in this series."""
    return [finalist for finalist in finalists if finalist.trial.number in series.standings]


def _lead(one: Finalist, other: Finalist) -> float:
    """Return the logarithm of how many times faster one is than the other."""
    return math.log(step_s(other.trial) / step_s(one.trial))


def _margin(series: RepeatRounds, one: Finalist, other: Finalist) -> float:
    """Return the lead over the other that noise alone could give to one of the series."""
    interleaved = other.trial.number in series.standings
    return series.noise.margin_of_lead(one, other, interleaved=interleaved)


def _peak_bytes(finalist: Finalist) -> int:
    return figures_of(finalist.trial).peak_bytes


def _fastest_first(finalists: Iterable[Finalist]) -> list[Finalist]:
    return sorted(finalists, key=lambda finalist: step_s(finalist.trial))


def _pareto_front(trials: Sequence[Trial]) -> tuple[Trial, ...]:
    """Return, fastest first, the trials that need less memory than all that are faster."""
    front: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: (step_s(trial), figures_of(trial).peak_bytes)):
        if not front or figures_of(trial).peak_bytes < figures_of(front[-1]).peak_bytes:
            front.append(trial)
    return tuple(front)
