"""Choose the stored trials to retry: those whose failure may not be their recipe's fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from autotune.schema.outcome import Outcome
from autotune.schema.result import Repeat
from autotune.schema.signs import is_infrastructure_fault
from autotune.schema.trial import Trial, current_trials
from autotune.tuning.confirmation.contenders import CRASHES_TO_DROP


@dataclass
class Retries:
    """These are the trials that a resumed sweep runs again."""

    first: list[Trial] = field(default_factory=list)
    """Their cause is known to lie outside the recipe, so they run before any new recipe."""
    last: list[Trial] = field(default_factory=list)
    """Their cause is unknown, so untried recipes come before them."""


def retries_on_resume(
    trials: Sequence[Trial], repeats: Sequence[Repeat], timeout_s: float | None
) -> Retries:
    """Return the trials to run again. `timeout_s` is the resumed sweep's `trainer.timeout_s`."""
    retries = Retries()
    for trial in current_trials(trials):
        outcome = trial.outcome
        its_repeats = [repeat.outcome for repeat in repeats if repeat.number == trial.number]
        has_more_time = outcome.status == "timeout" and _may_be_longer(timeout_s, trial.timeout_s)
        if has_more_time or _is_infrastructure_failure(outcome) or _dropped_unfairly(its_repeats):
            retries.first.append(trial)
        elif outcome.status == "failed":
            retries.last.append(trial)
    return retries


def trials_with_a_hidden_nan(trials: Sequence[Trial]) -> list[Trial]:
    """Return the finished trials that logged null for a figure which the script does give.

    Such a null stands for NaN, but that shows only once another trial has logged a number.
    """
    given = {name for trial in trials for name in trial.outcome.logged_figures}
    return [
        trial
        for trial in trials
        if trial.outcome.figures
        and trial.outcome.launched
        and given.intersection(trial.outcome.launched.null_figures)
    ]


def _is_infrastructure_failure(outcome: Outcome) -> bool:
    if outcome.status not in ("failed", "timeout"):
        return False
    # The message is read too, since the release that stored the trial may have known fewer signs.
    return outcome.of_machine or is_infrastructure_fault(outcome.message)


def _dropped_unfairly(repeats: Sequence[Outcome]) -> bool:
    """Return whether infrastructure failures alone put a finalist out of the confirmation runs."""
    failed = [outcome for outcome in repeats if outcome.status != "ok"]
    return len(failed) >= CRASHES_TO_DROP and all(map(_is_infrastructure_failure, failed))


def _may_be_longer(timeout_s: float | None, stored_s: float | None) -> bool:
    """Return whether the new deadline may be later than the stored one. None is the default one."""
    if timeout_s is None or stored_s is None:
        return timeout_s != stored_s
    return timeout_s > stored_s
