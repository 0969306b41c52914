"""Noise is not a result: choose the finalists, say which to measure again, and judge them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from autotune.schema.outcome import Figures, Trial
from autotune.schema.request import Request
from autotune.schema.result import Finalist, Repeat, Verdict, figures_of
from autotune.search.noise import RunNoise

REACH_IN_NOISES = 3  # how far a finalist's first run may trail the fastest, beyond the tolerance
LEAST_NOISE = 0.01  # that the reach allows for
SAME_PEAK = 1.01
CRASHES_TO_DROP = 2


class Finals:
    def __init__(self, request: Request, trials: Sequence[Trial], repeats: Sequence[Repeat]) -> None:
        self._request, self._settings, self._all_repeats = request, request.search, repeats
        finished = [trial for trial in trials if trial.outcome.status == "ok"]
        self._dropped = tuple(trial.number for trial in finished if self._is_unreliable(trial))
        self._finished = sorted((trial for trial in finished if trial.number not in self._dropped), key=_step_s)
        self._baseline = self._find_baseline()
        self._contenders = self._find_contenders()
        self.finalists = self._find_finalists()
        self.numbers = tuple(trial.number for trial in self.finalists)
        # Runs compare only if they were interleaved, so other finalists mean new rounds.
        self._repeats = [repeat for repeat in repeats if repeat.finalists == self.numbers]

    def rest_of_round(self) -> list[Trial]:
        """Empty when the finals are over. Each round begins with another finalist."""
        if not self.finalists:
            return []
        rounds, done = divmod(len(self._repeats), len(self.finalists))
        first = rounds % len(self.finalists)
        return [*self.finalists[first:], *self.finalists[:first]][done:] if rounds < self._settings.repeats else []

    def verdict(self) -> Verdict | None:
        if not self.finalists:
            return None
        noise = self._noise()
        finalists = sorted((self._standing(trial, noise) for trial in self.finalists), key=lambda f: _step_s(f.trial))
        by_number = {each.trial.number: each for each in finalists}
        baseline = by_number.get(self._baseline.number, Finalist(trial=self._baseline)) if self._baseline else None

        fastest, *others = (each for each in finalists if each.trial.number in self._contenders)
        tied = [fastest, *(each for each in others if _lead(fastest, each) <= noise.of_lead(fastest, each))]
        best = self._break_tie(tied, baseline)
        speedup_interval = None
        if baseline is not None and baseline is not best and best.repeats:
            lead, margin = _lead(best, baseline), noise.of_lead(best, baseline)
            speedup_interval = math.exp(lead - margin), math.exp(lead + margin)
        standings = [by_number[trial.number].trial if trial.number in by_number else trial for trial in self._clear()]
        return Verdict(
            best=best,
            baseline=baseline,
            keep_yours=self._request.baseline is not None and best is baseline,
            finalists=tuple(finalists),
            tied=tuple(each.trial.number for each in tied if each is not best),
            speedup_interval=speedup_interval,
            front=_pareto_front(standings) if len(self._settings.objective) > 1 else (),
            dropped=self._dropped,
        )

    def _break_tie(self, tied: list[Finalist], baseline: Finalist | None) -> Finalist:
        if baseline is not None and baseline.trial.number in self._contenders:
            small_gain = _lead(tied[0], baseline) <= math.log1p(self._settings.tolerance)
            if self._request.baseline is not None and (baseline in tied or small_gain):
                return baseline
            tied = [each for each in tied if _lead(each, baseline) >= 0] or tied
        return min(tied, key=lambda each: figures_of(each.trial).peak_bytes)

    def _is_unreliable(self, trial: Trial) -> bool:
        statuses = [each.outcome.status for each in self._all_repeats if each.number == trial.number]
        return bool({"oom", "rejected"} & {*statuses}) or len(statuses) - statuses.count("ok") >= CRASHES_TO_DROP

    def _peak_bytes(self, trial: Trial) -> int:
        again = (each.outcome.figures for each in self._all_repeats if each.number == trial.number)
        return max(figures.peak_bytes for figures in [figures_of(trial), *again] if figures)

    def _find_baseline(self) -> Trial | None:
        problem, users = self._request.problem, self._request.baseline
        alike = [trial for trial in self._finished if trial.model == problem.model and users in (None, trial.recipe)]
        return min(alike, key=lambda trial: problem.intricacy(trial.recipe), default=None)

    def _clear(self) -> list[Trial]:
        """Those that leave the headroom, or else the one that comes nearest."""
        clear = [trial for trial in self._finished if self._peak_bytes(trial) <= self._request.most_peak_bytes]
        return clear or sorted(self._finished, key=self._peak_bytes)[:1]

    def _find_contenders(self) -> dict[int, Trial]:
        """Those that may win, fastest first."""
        clear = self._clear()
        if clear and not self._settings.seeks_speed:
            least_bytes = min(map(self._peak_bytes, clear))
            clear = [trial for trial in clear if self._peak_bytes(trial) <= SAME_PEAK * least_bytes]
        return {trial.number: trial for trial in clear}

    def _find_finalists(self) -> list[Trial]:
        contenders = list(self._contenders.values())
        if not contenders:
            return []
        reach = 1 + self._settings.tolerance + REACH_IN_NOISES * max(LEAST_NOISE, self._noise_within_runs())
        near = [trial for trial in contenders if _step_s(trial) <= reach * _step_s(contenders[0])]
        chosen = near[: self._settings.finalists]
        if self._request.baseline and self._baseline and self._baseline not in chosen:
            chosen.append(self._baseline)
        return sorted(chosen, key=lambda trial: trial.number)

    def _repeats_of(self, trial: Trial) -> list[Figures]:
        """From whole rounds only."""
        whole = self._repeats[: len(self._repeats) - len(self._repeats) % len(self.finalists)]
        return [each.outcome.figures for each in whole if each.number == trial.number and each.outcome.figures]

    def _noise_within_runs(self) -> float:
        return statistics.median(figures_of(trial).noise for trial in self._finished)

    def _noise(self) -> RunNoise:
        runs = ([figures_of(trial), *self._repeats_of(trial)] for trial in self.finalists)
        return RunNoise([[figures.step_time_s for figures in each] for each in runs], self._noise_within_runs())

    def _standing(self, trial: Trial, noise: RunNoise) -> Finalist:
        """The first run is left out of the figure: it made the trial a finalist, so it tends to be a lucky one."""
        if not (repeats := self._repeats_of(trial)):
            return Finalist(trial=trial)
        first = figures_of(trial)
        faster = statistics.geometric_mean(first.step_time_s / each.step_time_s for each in repeats)
        spreads_s = [each.step_time_spread_s for each in repeats if each.step_time_spread_s is not None]
        figures = replace(
            first,
            step_time_s=first.step_time_s / faster,
            step_time_spread_s=statistics.mean(spreads_s) if spreads_s else None,
            tokens_per_s_per_device=first.tokens_per_s_per_device * faster,
            mfu=first.mfu * faster,
            peak_bytes=self._peak_bytes(trial),
        )
        finalist = Finalist(
            trial=replace(trial, outcome=replace(trial.outcome, figures=figures)),
            repeats=tuple(each.tokens_per_s_per_device for each in repeats),
        )
        speed, factor = figures.tokens_per_s_per_device, math.exp(noise.of_figure(finalist))
        return replace(finalist, interval=(speed / factor, speed * factor))


def _step_s(trial: Trial) -> float:
    return figures_of(trial).step_time_s


def _lead(one: Finalist, other: Finalist) -> float:
    return math.log(_step_s(other.trial) / _step_s(one.trial))


def _pareto_front(trials: Sequence[Trial]) -> tuple[Trial, ...]:
    """Fastest first: each is leaner than all before it."""
    front: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: (_step_s(trial), figures_of(trial).peak_bytes)):
        if not front or figures_of(trial).peak_bytes < figures_of(front[-1]).peak_bytes:
            front.append(trial)
    return tuple(front)
