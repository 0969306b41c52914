"""This module chooses the finalists, says which to measure again, and gives the verdict."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from autotune.schema.outcome import Outcome
from autotune.schema.request import Request
from autotune.schema.result import Repeat, Standing, Verdict, figures_of
from autotune.schema.trial import Trial
from autotune.tuning.confirmation.contenders import Contenders, step_s
from autotune.tuning.confirmation.noise import widened_for_luck
from autotune.tuning.confirmation.pool import Pool, lead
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
        # An earlier release's sweep keeps the verdict that its files give, until it runs again.
        self._pools_all_rounds = any(repeat.pools_all_rounds for repeat in repeats)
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

    def repeat_of(self, trial: Trial, outcome: Outcome) -> Repeat:
        """Return the record of a finalist's run in the current round."""
        return Repeat(
            number=trial.number, finalists=self.numbers, outcome=outcome, pools_all_rounds=True
        )

    def verdict(self) -> Verdict | None:
        """Return the verdict of the runs so far, or None if no trial has finished."""
        if not self._series:
            return None
        series = self._series[-1] if self._series[-1].whole_rounds else self._series[0]
        pool = self._pool_of(self._repeats if self._pools_all_rounds else series.repeats)
        baseline_trial = self._contenders.baseline
        baseline = pool.standings[baseline_trial.number] if baseline_trial else None
        fastest, close = self._fastest_and_close(pool, series)
        best = self._break_tie(_taking_part(close, series), baseline)
        rivals = [other for other in close if other != best] if best in close else []
        keep_yours = self._request.baseline is not None and best == baseline
        chosen_among = 1 + len(rivals) if self._pools_all_rounds and not keep_yours else 1
        standings = _compared_with(best, pool, chosen_among)
        if chosen_among > 1:  # its luck widens the intervals, which may then hold more rivals
            rivals = self._rivals_by_interval(rivals, standings)
        # Only repeats show a tie. A single run says no more than that there may be one.
        tied = [other for other in rivals if other.repeats and best.repeats]

        speedup_interval = None
        if baseline is not None and baseline != best and best.repeats:
            speedup_interval = widened_for_luck(pool.ratio_interval(best, baseline), chosen_among)
        front: tuple[Trial, ...] = ()
        if self._settings.seeks_speed and self._settings.seeks_memory:
            fitting = self._contenders.fitting
            front = _pareto_front([pool.standings[trial.number].trial for trial in fitting])
        finalists = _taking_part(standings.values(), series)
        return Verdict(
            best=standings[best.trial.number],
            baseline=standings[baseline.trial.number] if baseline else None,
            keep_yours=keep_yours,
            finalists=tuple(_fastest_first(finalists)),
            fastest=standings[fastest.trial.number],
            standings=standings,
            tied=tuple(other.trial.number for other in tied),
            unconfirmed=tuple(other.trial.number for other in rivals if other not in tied),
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
        # This goes by the first series alone, so that the second's runs cannot change its members.
        fastest, close = self._fastest_and_close(self._pool_of(first.repeats), first)
        others = [standing for standing in close if standing != fastest]
        others.sort(key=lambda standing: not self._is_baseline(standing))
        chosen = [fastest, *others][: self._settings.finalists]
        if _taking_part(chosen, first) != chosen:
            trials = [self._contenders.by_number[standing.trial.number] for standing in chosen]
            return self._series_of(trials, self._rounds)
        if any(lead(fastest, other) > self._log_tolerance for other in _taking_part(close, first)):
            return self._series_of(first.trials, 2 * self._rounds)
        return None

    def _series_of(self, trials: Sequence[Trial], rounds: int) -> RepeatRounds:
        """Return so many rounds of these trials. The user's own recipe always takes part."""
        baseline = self._contenders.baseline
        if self._request.baseline and baseline and baseline not in trials:
            trials = [*trials, baseline]
        return RepeatRounds(trials, self._repeats, rounds)

    def _pool_of(self, repeats: Sequence[Repeat]) -> Pool:
        return Pool(
            self._contenders.comparable,
            repeats,
            self._noise_within_runs(),
            assumes_drift=not self._pools_all_rounds,
        )

    def _fastest_and_close(
        self, pool: Pool, series: RepeatRounds
    ) -> tuple[Standing, list[Standing]]:
        """Return the fastest finalist, and all that it does not clearly lead, with it."""
        contenders = _fastest_first(pool.standings[number] for number in self._contenders.by_number)
        fastest = _taking_part(contenders, series)[0]
        close = [
            other for other in contenders if lead(fastest, other) <= pool.margin(fastest, other)
        ]
        return fastest, close

    def _rivals_by_interval(
        self, rivals: Sequence[Standing], standings: Mapping[int, Standing]
    ) -> list[Standing]:
        """Return the rivals, and any other contender whose interval reaches the winner's speed."""
        numbers = {rival.trial.number for rival in rivals}
        for number in self._contenders.by_number:
            interval = standings[number].ratio_interval
            if interval and interval[1] >= 1:
                numbers.add(number)
        return _fastest_first(standings[number] for number in sorted(numbers))

    def _break_tie(self, tied: list[Standing], baseline: Standing | None) -> Standing:
        """Return the user's recipe if it is as good, or else the lowest peak of the fastest few.

        Noise may hide a real loss, so the winner's figure must also be within the tolerance.
        """
        near = tied
        if self._pools_all_rounds:
            near = [finalist for finalist in tied if lead(tied[0], finalist) <= self._log_tolerance]
        if baseline is None or baseline.trial.number not in self._contenders.by_number:
            return min(near, key=_peak_bytes)
        if self._request.baseline is not None and self._is_as_good(baseline, tied):
            return baseline
        not_slower = [finalist for finalist in near if lead(finalist, baseline) >= 0]
        return min(not_slower or near, key=_peak_bytes)

    def _is_as_good(self, baseline: Standing, tied: list[Standing]) -> bool:
        """Return whether changing from the baseline would gain nothing that matters."""
        if baseline not in tied and lead(tied[0], baseline) > self._log_tolerance:
            return False
        if not self._settings.seeks_memory:
            return True
        peak_ratio = _peak_bytes(baseline) / min(map(_peak_bytes, tied))
        return math.log(peak_ratio) <= self._log_tolerance

    def _is_baseline(self, finalist: Standing) -> bool:
        baseline = self._contenders.baseline
        return baseline is not None and finalist.trial.number == baseline.number

    def _noise_within_runs(self) -> float:
        return statistics.median(figures_of(trial).noise for trial in self._contenders.comparable)


def _taking_part(finalists: Iterable[Standing], series: RepeatRounds) -> list[Standing]:
    """Return those that run in this series, or whose repeats in an earlier one were pooled."""
    return [
        finalist
        for finalist in finalists
        if finalist.repeats or finalist.trial.number in series.numbers
    ]


def _compared_with(best: Standing, pool: Pool, chosen_among: int) -> dict[int, Standing]:
    """Return the pool's standings. If the winner ran again, the others get their ratio to it.

    Every interval that involves the winner allows for its luck.
    """
    if best.interval is None:
        return pool.standings
    standings = {}
    for number, standing in pool.standings.items():
        if standing == best:
            interval = widened_for_luck(best.interval, chosen_among)
            standings[number] = replace(best, interval=interval)
        else:
            low, high = widened_for_luck(pool.ratio_interval(best, standing), chosen_among)
            standings[number] = replace(standing, ratio_interval=(1 / high, 1 / low))
    return standings


def _peak_bytes(finalist: Standing) -> int:
    return figures_of(finalist.trial).peak_bytes


def _fastest_first(finalists: Iterable[Standing]) -> list[Standing]:
    return sorted(finalists, key=lambda finalist: step_s(finalist.trial))


def _pareto_front(trials: Sequence[Trial]) -> tuple[Trial, ...]:
    """Return, fastest first, the trials that need less memory than all that are faster."""
    front: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: (step_s(trial), figures_of(trial).peak_bytes)):
        if not front or figures_of(trial).peak_bytes < figures_of(front[-1]).peak_bytes:
            front.append(trial)
    return tuple(front)
