"""Noise is not a result: choose the finalists, say which to measure again, and judge them."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

from autotune.schema.gate import choice_of
from autotune.schema.outcome import Trial, current_trials
from autotune.schema.request import Request
from autotune.schema.result import Finalist, Repeat, Verdict, figures_of
from autotune.tuning.confirmation.repeat_rounds import RepeatRounds

REACH_IN_NOISES = 3  # how far a finalist's first run may trail the fastest, beyond the tolerance
LEAST_NOISE = 0.01  # that the reach allows for
LEAST_NOISE_ON_A_CPU = (
    0.1  # its cores and caches are shared, so runs drift though their steps are steady
)
CRASHES_TO_DROP = 2


class Confirmation:
    """A first heat, of the trials that look close, shows the noise. A second settles what that leaves open."""

    def __init__(
        self, request: Request, trials: Sequence[Trial], repeats: Sequence[Repeat]
    ) -> None:
        self._request, self._settings, self._repeats = request, request.search, repeats
        self._tolerance = math.log1p(request.search.tolerance)
        # A pruned one leads if the faster ones are out.
        measured = [trial for trial in current_trials(trials) if trial.outcome.figures]
        # A trial that was stored without a verdict is still bound by its choice's.
        rejected = {
            (trial.model, choice_of(trial.recipe))
            for trial in trials
            if trial.gate and trial.gate.faults
        }
        measured = [
            trial
            for trial in measured
            if not rejected or (trial.model, choice_of(trial.recipe)) not in rejected
        ]
        self._dropped = tuple(trial.number for trial in measured if self._is_unreliable(trial))
        reliable = [trial for trial in measured if trial.number not in self._dropped]
        self._measured = sorted(_of_the_best_evidence(reliable), key=_step_s)
        if any(figures_of(trial).time_evidence == "predicted" for trial in self._measured):
            self._settings = replace(request.search, repeats=0)  # they would give the same again
        self._baseline = self._find_baseline(reliable)
        self._contenders = self._find_contenders()
        self._heats: list[RepeatRounds] = []
        if self._contenders:
            self._heats.append(first := self._first_heat())
            if not first.rest_of_round() and (second := self._second_heat(first)):
                self._heats.append(second)
        self.finalists = self._heats[-1].trials if self._heats else []
        self.numbers = tuple(trial.number for trial in self.finalists)

    def rest_of_round(self) -> list[Trial]:
        """Empty when the finals are over."""
        return self._heats[-1].rest_of_round() if self._heats else []

    def verdict(self) -> Verdict | None:
        if not self._heats:
            return None
        heat = self._heats[-1] if self._heats[-1].whole_rounds else self._heats[0]
        standings = self._standings(heat)
        baseline = standings[self._baseline.number] if self._baseline else None
        fastest, tied = self._tied(heat)
        best = self._break_tie(
            [each for each in tied if each.trial.number in heat.standings], baseline
        )
        speedup_interval = None
        if baseline is not None and baseline != best and best.repeats:
            lead, margin = _lead(best, baseline), self._margin(heat, best, baseline)
            speedup_interval = math.exp(lead - margin), math.exp(lead + margin)
        seeks_both = self._settings.seeks_speed and self._settings.seeks_memory
        return Verdict(
            best=best,
            baseline=baseline,
            keep_yours=self._request.baseline is not None and best == baseline,
            finalists=tuple(_fastest_first(heat.standings.values())),
            fastest=fastest,
            tied=tuple(each.trial.number for each in tied if each != best and best in tied),
            speedup_interval=speedup_interval,
            front=_pareto_front([standings[trial.number].trial for trial in self._clear()])
            if seeks_both
            else (),
            dropped=self._dropped,
        )

    def _first_heat(self) -> RepeatRounds:
        contenders = list(self._contenders.values())
        least_noise = (
            LEAST_NOISE_ON_A_CPU if self._request.problem.cluster.platform == "cpu" else LEAST_NOISE
        )
        reach = (
            1
            + self._settings.tolerance
            + REACH_IN_NOISES * max(least_noise, self._noise_within_runs())
        )
        near = [trial for trial in contenders if _step_s(trial) <= reach * _step_s(contenders[0])]
        return self._heat(near[: self._settings.finalists], self._settings.repeats)

    def _second_heat(self, first: RepeatRounds) -> RepeatRounds | None:
        """With the trials that turn out to be within the noise; or with the same ones, if their tie may hide a gain."""
        if len(first.trials) * self._settings.repeats > self._settings.trials:
            return None  # the finals have already cost more than the search
        fastest, tied = self._tied(first)
        others = sorted(
            (each for each in tied if each != fastest), key=lambda each: not self._is_baseline(each)
        )
        chosen = [each.trial.number for each in [fastest, *others][: self._settings.finalists]]
        if not first.standings.keys() >= {*chosen}:
            return self._heat(
                [self._contenders[number] for number in chosen], self._settings.repeats
            )
        if any(
            _lead(fastest, each) > self._tolerance
            for each in tied
            if each.trial.number in first.standings
        ):
            return self._heat(first.trials, 2 * self._settings.repeats)
        return None

    def _heat(self, trials: Sequence[Trial], rounds: int) -> RepeatRounds:
        if self._request.baseline and self._baseline and self._baseline not in trials:
            trials = [*trials, self._baseline]
        return RepeatRounds(trials, self._repeats, rounds, self._noise_within_runs())

    def _standings(self, heat: RepeatRounds) -> dict[int, Finalist]:
        """Every trial's latest figures."""
        once = {trial.number: Finalist(trial=trial) for trial in self._measured}
        return once | self._heats[0].standings | heat.standings

    def _tied(self, heat: RepeatRounds) -> tuple[Finalist, list[Finalist]]:
        """The heat's fastest contender, and all that it does not lead by more than the noise, itself included."""
        contenders = _fastest_first(
            each for number, each in self._standings(heat).items() if number in self._contenders
        )
        fastest = next(each for each in contenders if each.trial.number in heat.standings)
        return fastest, [
            each for each in contenders if _lead(fastest, each) <= self._margin(heat, fastest, each)
        ]

    def _margin(self, heat: RepeatRounds, one: Finalist, other: Finalist) -> float:
        return heat.noise.of_lead(one, other, side_by_side=other.trial.number in heat.standings)

    def _break_tie(self, tied: list[Finalist], baseline: Finalist | None) -> Finalist:
        if baseline is not None and baseline.trial.number in self._contenders:
            as_fast = baseline in tied or _lead(tied[0], baseline) <= self._tolerance
            as_lean = math.log(_peak(baseline) / min(map(_peak, tied))) <= self._tolerance
            if (
                self._request.baseline is not None
                and as_fast
                and (as_lean or not self._settings.seeks_memory)
            ):
                return baseline
            tied = [each for each in tied if _lead(each, baseline) >= 0] or tied
        return min(tied, key=_peak)

    def _is_baseline(self, finalist: Finalist) -> bool:
        return self._baseline is not None and finalist.trial.number == self._baseline.number

    def _is_unreliable(self, trial: Trial) -> bool:
        statuses = [each.outcome.status for each in self._repeats if each.number == trial.number]
        return (
            bool({"oom", "rejected"} & {*statuses})
            or len(statuses) - statuses.count("ok") >= CRASHES_TO_DROP
        )

    def _peak_bytes(self, trial: Trial) -> int:
        again = (each.outcome.figures for each in self._repeats if each.number == trial.number)
        return max(figures.peak_bytes for figures in [figures_of(trial), *again] if figures)

    def _find_baseline(self, trials: Sequence[Trial]) -> Trial | None:
        """None, too, if its time does not compare with the winner's."""
        problem, users = self._request.problem, self._request.baseline
        whole = (trial for trial in sorted(trials, key=_step_s) if trial.outcome.status == "ok")
        alike = [
            trial
            for trial in whole
            if trial.model == problem.model and users in (None, trial.recipe)
        ]
        plainest = min(
            alike, key=lambda trial: self._request.complexity(trial.recipe), default=None
        )
        return plainest if plainest in self._measured else None

    def _clear(self) -> list[Trial]:
        """Those that leave the headroom, or else the one that comes nearest."""
        clear = [
            trial
            for trial in self._measured
            if self._peak_bytes(trial) <= self._request.most_peak_bytes
        ]
        return clear or sorted(self._measured, key=self._peak_bytes)[:1]

    def _find_contenders(self) -> dict[int, Trial]:
        """Those that may win, fastest first."""
        clear = self._clear()
        if clear and not self._settings.seeks_speed:
            most_bytes = (1 + self._settings.tolerance) * min(map(self._peak_bytes, clear))
            clear = [trial for trial in clear if self._peak_bytes(trial) <= most_bytes]
        return {trial.number: trial for trial in clear}

    def _noise_within_runs(self) -> float:
        return statistics.median(figures_of(trial).noise for trial in self._measured)


def _of_the_best_evidence(trials: Sequence[Trial]) -> list[Trial]:
    """Times compare only if they were obtained in the same way."""
    in_full = [each for each in trials if each.outcome.trainer == "full"]
    return (
        in_full
        or [each for each in trials if figures_of(each).time_evidence == "projected"]
        or list(trials)
    )


def _step_s(trial: Trial) -> float:
    return figures_of(trial).step_time_s


def _peak(finalist: Finalist) -> int:
    return figures_of(finalist.trial).peak_bytes


def _lead(one: Finalist, other: Finalist) -> float:
    return math.log(_step_s(other.trial) / _step_s(one.trial))


def _fastest_first(finalists: Iterable[Finalist]) -> list[Finalist]:
    return sorted(finalists, key=lambda each: _step_s(each.trial))


def _pareto_front(trials: Sequence[Trial]) -> tuple[Trial, ...]:
    """Fastest first: each is leaner than all before it."""
    front: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: (_step_s(trial), figures_of(trial).peak_bytes)):
        if not front or figures_of(trial).peak_bytes < figures_of(front[-1]).peak_bytes:
            front.append(trial)
    return tuple(front)
