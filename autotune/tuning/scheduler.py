"""The scheduler says which recipe a sweep tries next, or why it should stop.

The user's own recipe comes first. Without one, the sampler's favourite does, and the simplest
recipe follows as the baseline. Next is whatever the prior cannot judge, and then the sampler's.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.priors.columns import Indices
from autotune.priors.uncertainty import SAFE
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import SETTLED_BY_TRIAL, SIMPLEST
from autotune.schema.request import SearchSettings
from autotune.schema.result import StopReason
from autotune.schema.trial import Trial
from autotune.search.candidates import Candidate, Candidates
from autotune.search.sampler import BeliefSampler, SearchState
from autotune.tuning.probing import MemoryProbe

SAFE_TO_BEGIN = (
    0.98  # the probability of fitting at which a baseline runs before memory is measured
)
FAILURES_ALIKE = 3  # this many trials in a row with the same error stop a sweep


@dataclass(frozen=True)
class NextTrial:
    """This is the candidate to try next, and why it was chosen."""

    candidate: Candidate
    is_baseline: bool = False
    is_emulated: bool = False
    """Its number format is emulated, so it runs for its numerics and not for its speed."""
    probe: MemoryProbe | None = None
    """A probe of its memory that runs instead, after which the choice is made again."""


def next_trial(
    candidates: Candidates,
    sampler: BeliefSampler,
    state: SearchState,
    settings: SearchSettings,
    *,
    is_last: bool = False,
) -> NextTrial | StopReason:
    """Return the next trial, or the reason that there is none.

    `is_last` says that `search.trials` allows no trial after it.
    """

    def best_of(rows: Indices) -> Candidate:
        if is_last and not state.answers and not state.running:
            rows = _safe_if_any(rows, state)  # an OOM would leave the sweep without an answer
        return candidates.at(sampler.choose(state, rows), state.forecast)

    # The surrogate spends its trials on what can win. Any other technique gets one.
    apart_rows = None
    if settings.sampler == "belief" and candidates.set_apart:
        apart_rows = _first_untried_group(candidates.set_apart, state)
        state = replace(state, eligible=candidates.ranked(state.eligible))

    baseline_row = _baseline_due(candidates, state)
    if _opens_with_the_favourite(candidates, state, settings):
        favourite = best_of(state.eligible)
        return NextTrial(favourite, is_baseline=favourite.row == baseline_row)
    if baseline_row is not None:
        return NextTrial(candidates.at(baseline_row, state.forecast), is_baseline=True)
    if apart_rows is not None:
        return NextTrial(best_of(apart_rows))
    if not len(state.eligible):
        return "exhausted"
    if settings.sampler == "belief":
        # An emulated format was asked for because of its numerics.
        rows = _first_untried_group(candidates.emulated, state)
        if rows is not None:
            return NextTrial(best_of(rows), is_emulated=True)
        # Only a trial shows what a switch of the user's own script does.
        rows = _first_untried_group(candidates.by_unknown_switch, state)
        if rows is not None:
            return NextTrial(best_of(rows))
        # The last trials go to the leader's knobs, if the search has not come to them by itself.
        twins = _unsettled_twins(candidates, state)
        if twins and _trials_left(state, settings) <= min(len(twins), settings.trials // 2):
            return NextTrial(best_of(np.concatenate(twins)))
    if settings.stops_by_itself and state.converged:
        return "converged"
    return NextTrial(best_of(state.eligible))


def _unsettled_twins(candidates: Candidates, state: SearchState) -> list[Indices]:
    """Return the leader's twins with just one knob turned on or off, for each that needs a trial.

    A knob is left out if one of those twins has been tried, or none would pay for its trial.
    """
    grid = candidates.surrogate.prior.grid
    knobs = [field for field in SETTLED_BY_TRIAL if field in candidates.varied]
    if not (knobs and state.answers):
        return []
    leader = max(state.answers, key=lambda row: state.forecast.speed[row])
    groups = []
    for knob in knobs:
        values, off = grid.row(leader, grid.fields), getattr(SIMPLEST, knob)
        if values.pop(knob) != off:
            values[knob] = off
        twins = np.setdiff1d(grid.rows_with(values), [leader])
        worth_a_trial = twins[np.isin(twins, state.eligible) & state.outlook.pays[twins]]
        if len(worth_a_trial) and np.isin(twins, state.untried).all():
            groups.append(worth_a_trial)
    return groups


def _trials_left(state: SearchState, settings: SearchSettings) -> int:
    finished = sum(not seen.probe for seen in state.observations)
    return settings.trials - finished - len(state.running)


def fail_alike(trials: Sequence[Trial], since: int) -> bool:
    """Return whether the latest trials had one error that would befall any other recipe too.

    That is so if it is an infrastructure failure, or if nothing has worked. The trials before the
    index `since` are left out, so that a resumed sweep starts afresh.
    """
    outcomes = [trial.outcome for trial in trials[since:]]
    latest = outcomes[-FAILURES_ALIKE:]
    errors = [_error_kind(outcome) for outcome in latest if outcome.status in ("failed", "timeout")]
    if len(errors) < FAILURES_ALIKE or len(set(errors)) > 1:
        return False
    nothing_worked = not any(outcome.figures for outcome in outcomes)
    return nothing_worked or all(outcome.of_machine for outcome in latest)


def _error_kind(outcome: Outcome) -> str:
    """Return the message without its numbers, since ranks, ports and sizes differ between runs."""
    return re.sub(r"0x[\da-f]+|\d+", "", outcome.message)


def _opens_with_the_favourite(
    candidates: Candidates, state: SearchState, settings: SearchSettings
) -> bool:
    """Return whether the first trial is still to come, and is the sampler's to choose.

    The likely winner goes before the simplest recipe, so that a sweep that is cut short has it.
    """
    if settings.sampler != "belief" or candidates.users_row is not None:
        return False
    only_probed = all(seen.row in state.untried for seen in state.observations)
    return only_probed and not state.running and len(state.eligible) > 0


def _safe_if_any(rows: Indices, state: SearchState) -> Indices:
    safe: Indices = rows[state.forecast.fit_probability[rows] >= SAFE]
    return safe if len(safe) else rows


def _first_untried_group(groups: Sequence[Indices], state: SearchState) -> Indices | None:
    """Return the eligible rows of the first group that has some, and has had no trial yet."""
    for rows in groups:
        if np.isin(rows, state.untried).all():
            eligible = np.intersect1d(rows, state.eligible)
            if len(eligible):
                return eligible
    return None


def _baseline_due(candidates: Candidates, state: SearchState) -> int | None:
    """Return the baseline's row if it should run now.

    The user's own recipe comes first. Without one, the baseline is the simplest recipe that fits.
    That is due at once if it is safe, and otherwise once a trial has measured the memory.
    """
    if candidates.users_row is not None:
        return candidates.users_row if candidates.users_row in state.untried else None
    fit_probability, eligible = state.forecast.fit_probability, state.eligible
    finished = [seen.row for seen in state.observations if seen.speed or seen.untimed]
    least_probability = SAFE if finished else 0.5
    fitting = eligible[fit_probability[eligible] >= least_probability]
    row = candidates.simplest(np.array([*fitting, *finished, *state.running], np.intp))
    if row is None or row not in fitting:
        return None
    return row if finished or fit_probability[row] >= SAFE_TO_BEGIN else None
