"""Which finished trials run again: those whose outcome may not be their recipe's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from autotune.schema.outcome import Outcome, Trial, current_trials
from autotune.schema.result import Repeat
from autotune.schema.signs import is_infrastructure_fault
from autotune.tuning.confirmation.finalists import CRASHES_TO_DROP


@dataclass
class Retries:
    first: list[Trial] = field(default_factory=list)  # the cause is known to lie outside the recipe
    last: list[Trial] = field(
        default_factory=list
    )  # the cause is unknown, so untried recipes come before these


def retries_on_resume(
    trials: Sequence[Trial], repeats: Sequence[Repeat], timeout_s: float | None
) -> Retries:
    """Choose among a study's trials. `timeout_s` is the resumed sweep's `trainer.timeout_s`."""
    retries = Retries()
    for trial in current_trials(trials):
        outcome = trial.outcome
        its_repeats = [repeat.outcome for repeat in repeats if repeat.number == trial.number]
        has_more_time = outcome.status == "timeout" and _may_be_longer(timeout_s, trial.timeout_s)
        if (
            has_more_time
            or _has_outside_cause(outcome)
            or _dropped_for_an_outside_cause(its_repeats)
        ):
            retries.first.append(trial)
        elif outcome.status == "failed":
            retries.last.append(trial)
    return retries


def with_a_hidden_nan(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that logged null for a figure before another showed that the script does give that figure."""
    known = {name for trial in trials for name in trial.outcome.logged_figures}
    return [
        trial
        for trial in trials
        if trial.outcome.figures
        and trial.outcome.launched
        and known & {*trial.outcome.launched.null_figures}
    ]


def error_kind(outcome: Outcome) -> str:
    """Return the message without its numbers, since ranks, ports, sizes and process ids differ from run to run."""
    return re.sub(r"0x[\da-f]+|\d+", "", outcome.message)


def _has_outside_cause(outcome: Outcome) -> bool:
    if outcome.status not in ("failed", "timeout"):
        return False
    # The message is read too, since the release that stored the trial may have known fewer signs.
    return outcome.of_machine or is_infrastructure_fault(outcome.message)


def _dropped_for_an_outside_cause(repeats: Sequence[Outcome]) -> bool:
    failed = [outcome for outcome in repeats if outcome.status != "ok"]
    return len(failed) >= CRASHES_TO_DROP and all(map(_has_outside_cause, failed))


def _may_be_longer(timeout_s: float | None, stored_s: float | None) -> bool:
    """None stands for the default deadline, which follows from the prediction."""
    if timeout_s is None or stored_s is None:
        return timeout_s != stored_s
    return timeout_s > stored_s
