"""What a sweep does next: its baseline, a choice that the prior cannot judge, the sampler's choice, or nothing more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.schema.outcome import Trial
from autotune.schema.request import SearchSettings
from autotune.schema.result import StopReason
from autotune.search.candidates import Candidate, Candidates
from autotune.search.sampler import BeliefSampler, Situation
from autotune.search.surrogate import SAFE
from autotune.tuning.resume import error_kind

SAFE_TO_BEGIN = 0.98
FAILURES_ALIKE = 3


@dataclass(frozen=True)
class Next:
    candidate: Candidate
    is_baseline: bool
    for_its_numerics: bool = False


def next_up(
    candidates: Candidates, sampler: BeliefSampler, situation: Situation, settings: SearchSettings
) -> Next | StopReason:
    if (row := _baseline_due(candidates, situation)) is not None:
        return Next(candidates.at(row, situation.forecast), is_baseline=True)
    if not len(situation.eligible):
        return "exhausted"
    # An emulated format was asked for because of its numerics, and only a trial shows what a switch of the user's does.
    for choices in (
        (candidates.emulated, candidates.unpriced) if settings.sampler == "belief" else ()
    ):
        for rows in choices:
            if np.isin(rows, situation.untried).all() and len(
                rows := np.intersect1d(rows, situation.eligible)
            ):
                candidate = candidates.at(sampler.choose(situation, rows), situation.forecast)
                return Next(
                    candidate, is_baseline=False, for_its_numerics=choices is candidates.emulated
                )
    if settings.stops_by_itself and situation.converged:
        return "converged"
    row = sampler.choose(situation, situation.eligible)
    return Next(candidates.at(row, situation.forecast), is_baseline=False)


def fail_alike(trials: Sequence[Trial], since: int) -> bool:
    """The latest trials had one error, and it is the machines' or nothing has worked. A resume starts afresh."""
    latest = [trial.outcome for trial in trials[since:][-FAILURES_ALIKE:]]
    errors = [error_kind(outcome) for outcome in latest if outcome.status in ("failed", "timeout")]
    spares_none = all(each.of_machine for each in latest) or not any(
        each.outcome.figures for each in trials[since:]
    )
    return len(errors) == FAILURES_ALIKE and len({*errors}) == 1 and spares_none


def _baseline_due(candidates: Candidates, situation: Situation) -> int | None:
    """The user's own comes first. The plainest that fits comes first if it is safe, and else once memory is known."""
    if candidates.users_row is not None:
        return candidates.users_row if candidates.users_row in situation.untried else None
    chances, eligible = situation.forecast.fit_probability, situation.eligible
    finished = [each.row for each in situation.observations if each.speed or each.untimed]
    fitting = eligible[chances[eligible] >= (SAFE if finished else 0.5)]
    row = candidates.plainest(np.array([*fitting, *finished, *situation.running], np.intp))
    return (
        row
        if row is not None and row in fitting and (finished or chances[row] >= SAFE_TO_BEGIN)
        else None
    )
