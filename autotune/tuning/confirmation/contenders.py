"""This module says which of a sweep's trials compare with each other, and which of them may win."""

from collections.abc import Sequence

from autotune.schema.comparable import rivals
from autotune.schema.lossy_choices import choice_of
from autotune.schema.problem import Problem
from autotune.schema.request import Request
from autotune.schema.result import Repeat, figures_of
from autotune.schema.trial import Trial, current_trials

CRASHES_TO_DROP = 2  # among a finalist's repeats


class Contenders:
    """These are the trials that may win, with the wider sets that they are chosen from."""

    comparable: list[Trial]
    """The reliable trials whose times were obtained in the same way, fastest first."""
    fitting: list[Trial]
    """Those of them that leave the headroom, or else the one that comes nearest."""
    by_number: dict[int, Trial]
    """Those of them that may win by the objective, fastest first."""
    baseline: Trial | None
    """The trial to give the speed-up over, if its time compares with the winner's."""
    dropped: tuple[int, ...]
    """The numbers of the trials that finished, but not when they were run again."""

    def __init__(
        self, request: Request, trials: Sequence[Trial], repeats: Sequence[Repeat]
    ) -> None:
        self._request = request
        self._repeats = repeats
        finished = _finished_and_not_rejected(request.problem, trials)
        self.dropped = tuple(trial.number for trial in finished if self._is_unreliable(trial))
        reliable = [trial for trial in finished if trial.number not in self.dropped]
        reliable = rivals(request.problem, reliable)
        self.comparable = sorted(_with_the_best_evidence(reliable), key=step_s)
        self.fitting = self._find_fitting()
        self.by_number = {trial.number: trial for trial in self._find_possible_winners()}
        self.baseline = self._find_baseline(reliable)

    def _is_unreliable(self, trial: Trial) -> bool:
        statuses = [repeat.outcome.status for repeat in self._repeats_of(trial)]
        failures = len(statuses) - statuses.count("ok")
        return "oom" in statuses or "rejected" in statuses or failures >= CRASHES_TO_DROP

    def _find_fitting(self) -> list[Trial]:
        fitting = [trial for trial in self.comparable if self._leaves_headroom(trial)]
        return fitting or sorted(self.comparable, key=self._peak_bytes)[:1]

    def _leaves_headroom(self, trial: Trial) -> bool:
        runs = [trial.outcome, *(repeat.outcome for repeat in self._repeats_of(trial))]
        return all(self._request.leaves_headroom(run) for run in runs if run.figures)

    def _find_possible_winners(self) -> list[Trial]:
        settings = self._request.search
        if settings.seeks_speed or not self.fitting:
            return self.fitting
        limit_bytes = (1 + settings.tolerance) * min(map(self._peak_bytes, self.fitting))
        return [trial for trial in self.fitting if self._peak_bytes(trial) <= limit_bytes]

    def _find_baseline(self, reliable: Sequence[Trial]) -> Trial | None:
        """Return the trial of the user's own recipe, or else the simplest that ran to its end."""
        request = self._request
        eligible = [
            trial
            for trial in sorted(reliable, key=step_s)
            if trial.outcome.status == "ok"
            and trial.model == request.problem.model
            and request.baseline in (None, trial.recipe)
        ]
        simplest = min(eligible, key=lambda trial: request.complexity(trial.recipe), default=None)
        return simplest if simplest in self.comparable else None

    def _peak_bytes(self, trial: Trial) -> int:
        """Return the highest peak of any of the trial's runs."""
        runs = [figures_of(trial), *(repeat.outcome.figures for repeat in self._repeats_of(trial))]
        return max(figures.peak_bytes for figures in runs if figures)

    def _repeats_of(self, trial: Trial) -> list[Repeat]:
        return [repeat for repeat in self._repeats if repeat.number == trial.number]


def step_s(trial: Trial) -> float:
    """Return the time that a trial with figures takes for the job's tokens a step."""
    return figures_of(trial).time_per_batch_s


def _finished_and_not_rejected(problem: Problem, trials: Sequence[Trial]) -> list[Trial]:
    # Pruned trials count, since one of them leads if the faster ones are out.
    finished = [trial for trial in current_trials(trials) if trial.outcome.figures]
    # A trial that was stored without the gate's verdict is still bound by its choice's.
    rejected = {
        (trial.model, choice_of(trial.recipe, problem)) for trial in trials if trial.is_rejected
    }
    if not rejected:
        return finished
    return [
        trial
        for trial in finished
        if (trial.model, choice_of(trial.recipe, problem)) not in rejected
    ]


def _with_the_best_evidence(trials: Sequence[Trial]) -> list[Trial]:
    """Return the full trials, or else the projected ones, or else all. Only like times compare."""
    full = [trial for trial in trials if trial.outcome.is_full]
    projected = [trial for trial in trials if figures_of(trial).time_evidence == "projected"]
    return full or projected or list(trials)
