"""This Optuna sampler starts from a prior and learns its errors.

docs/reference.md shows it in a study of your own.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from autotune.priors.columns import Grid
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.recipe import Choice, in_order
from autotune.search.acquisition import Aim, Outlook, outlook
from autotune.search.cost import TrialCost
from autotune.search.failed_knobs import shares_a_failed_knob
from autotune.search.observations import RUN_NOISE, Observation
from autotune.search.prior import Prior
from autotune.search.regression import Array
from autotune.search.surrogate import Forecast, Surrogate

# The user attribute that holds a report. Its keys are stored in studies, so they never change.
REPORT_KEY = "autotune"
# The lock is not the sampler's own, since the sampler could then not be pickled.
PICKING = threading.Lock()


def report(
    trial: optuna.Trial,
    *,
    peak_bytes: float | None = None,
    oom: bool = False,
    speed: float | None = None,
    noise: float = RUN_NOISE,
    timed: bool = True,
    probe: bool = False,
    fitted: bool = False,
) -> None:
    """Tell the sampler more about a trial than its value.

    `oom` says that the trial ran out of memory. `speed` stands in for the value, and `noise` is its
    standard deviation, as a share of it. The value of a trial that was not `timed` is ignored.
    A `probe` shows only whether its candidate fits. One that does is still given a trial.
    `fitted` says that a trial which failed had taken whole steps, so that its candidate fits.
    """
    figures = {"peak_bytes": peak_bytes, "speed": speed, "noise": max(noise, RUN_NOISE)}
    reported = {
        name: float(figure) for name, figure in figures.items() if figure and 0 < figure < math.inf
    }
    reported["oom"] = bool(oom)
    if not timed:
        reported["timed"] = False
    if probe:
        reported["probe"] = True
    if fitted:
        reported["fitted"] = True
    trial.set_user_attr(REPORT_KEY, reported)


@dataclass(frozen=True, kw_only=True)
class SearchState:
    """This is a study as the sampler sees it. A row is a candidate's index in the prior."""

    observations: list[Observation]
    """What each finished trial showed."""
    running: list[int]
    """The rows of the trials that have not finished."""
    answers: list[int]
    """The rows that finished with their headroom."""
    forecast: Forecast
    outlook: Outlook
    untried: Array
    """The rows that no trial has had."""
    eligible: Array
    """The untried rows that are likely enough to fit, and are not ruled out."""

    @property
    def gain_probability(self) -> float:
        """The best chance that any eligible candidate has to gain more than the tolerance."""
        return float(self.outlook.gain_probability[self.eligible].max(initial=0))

    @property
    def converged(self) -> bool:
        """Whether there is an answer, and no trial is expected to gain what it costs."""
        return bool(self.answers) and not self.outlook.pays[self.eligible].any()


# These are their released names.
Situation = SearchState
Belief = Surrogate


class BeliefSampler(BaseSampler):
    """This sampler gives each trial the untried candidate that should gain most for its cost.

    Once no candidate is left, `study.optimize` ends. `params` are each candidate's parameters in
    the study, if those are not the prior's own. The attribute `belief` is the surrogate model,
    and `cost` says how long trials take.
    """

    def __init__(
        self, prior: Prior | Surrogate, aim: Aim | None = None, *, params: Grid | None = None
    ) -> None:
        self.belief = prior if isinstance(prior, Surrogate) else Surrogate(prior)
        self.aim = aim or Aim()
        self.cost = TrialCost.assumed(typical_speed=float(self.belief.prior.speed.max()))
        self._params = self.belief.prior.grid if params is None else params
        # Each trial's row, by study name and trial number. None means that it does not count.
        self._rows: dict[str, dict[int, int | None]] = defaultdict(dict)
        self._next_row: int | None = None
        self._is_allowed = np.ones(len(self._params), bool)
        self._stored_distributions: dict[str, BaseDistribution] = {}

    @cached_property
    def distributions(self) -> dict[str, BaseDistribution]:
        """The distribution of each parameter, to pass to `study.ask`."""
        return distributions_of(self._params)

    def search_state(self, study: optuna.Study) -> SearchState:
        """Return what the study's trials have shown, and what is left to try."""
        observations, running = self._read(study)
        forecast = self.belief.forecast(observations, running)
        answers = [trial.row for trial in observations if trial.speed and self._has_headroom(trial)]
        expected = [row for row in running if forecast.fit_probability[row] >= 0.5]
        # Where trials report no peak, nothing shows whether one has left its headroom.
        ran = [trial for trial in observations if trial.fitted]
        aim = self.aim
        if ran and not any(trial.peak_bytes for trial in ran):
            aim = replace(aim, headroom=0)
        is_untried = np.ones(len(self._params), bool)
        is_untried[_tried_rows(observations, running)] = False
        may_fit = forecast.fit_probability >= self.aim.min_fit_probability
        is_allowed = self._is_allowed & ~shares_a_failed_knob(self._params, observations)
        return SearchState(
            observations=observations,
            running=running,
            answers=answers,
            forecast=forecast,
            outlook=outlook(forecast, [*answers, *expected], aim, self.cost),
            untried=np.flatnonzero(is_untried),
            eligible=np.flatnonzero(is_untried & may_fit & is_allowed),
        )

    situation = search_state  # its released name

    def rule_out(self, rows: Array) -> None:
        """Make these rows ineligible for a trial."""
        self._is_allowed[rows] = False

    def choose(self, situation: SearchState, rows: Array) -> int:
        """Return the one of the rows to try next. Override this to choose in another way."""
        return int(rows[np.argmax(situation.outlook.worth[rows])])

    def ask(self, study: optuna.Study, row: int) -> optuna.Trial:
        """Start a trial of the candidate in this row, and return it."""
        self._next_row = row
        trial = study.ask(self._distributions_for(row))
        self._rows[study.study_name][trial.number] = row
        self._next_row = None
        return trial

    def recall(
        self, study: optuna.Study, trial: FrozenTrial, values: Mapping[str, Choice] | None
    ) -> None:
        """Match a stored trial to the candidate with these values. With None, it does not count.

        There may have been fewer candidates when it ran, so its own parameters need not be enough
        to tell it from the others.
        """
        self._stored_distributions |= trial.distributions
        self.forget(study, trial.number)
        if values is None:
            return
        rows = self._params.rows_with({field: values[field] for field in self._params.fields})
        if len(rows):
            self._rows[study.study_name][trial.number] = int(rows[0])

    def forget(self, study: optuna.Study, number: int) -> None:
        """Ignore this trial, such as one that was interrupted, so that its candidate is untried."""
        self._rows[study.study_name][number] = None

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """Return no space, so that the objective may use any distribution that holds the values."""
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Return nothing, since `sample_independent` gives every parameter."""
        return {}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """Return the parameter's value in the trial's candidate, which the first call picks."""
        if param_name not in self._params.fields:
            raise BadInput(
                f"The candidates have no {param_name}, only {', '.join(self._params.fields)}."
            )
        with PICKING:
            rows = self._rows[study.study_name]
            row = self._next_row if self._next_row is not None else rows.get(trial.number)
            if row is None:
                row = rows[trial.number] = self._pick(study, trial)
        value = self._params.row(row, [param_name])[param_name]
        _check_range(param_name, value, param_distribution)
        return value

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Any
    ) -> None:
        """Stop the study once every candidate has had a trial."""
        if trial.number + 1 < len(self._params):
            return
        if len(set(_tried_rows(*self._read(study)))) == len(self._params):
            with suppress(RuntimeError):  # only `optimize` can be stopped
                study.stop()

    def _has_headroom(self, trial: Observation) -> bool:
        if not self.aim.headroom or not trial.peak_bytes:
            return True
        limit_bytes = self.belief.prior.limit_bytes[trial.row]
        return bool(trial.peak_bytes <= (1 - self.aim.headroom) * limit_bytes)

    def _distributions_for(self, row: int) -> dict[str, BaseDistribution]:
        """Return the distributions for a trial of this row.

        Optuna refuses to widen a parameter's choices, so a value beyond the stored ones is left
        out of the trial's parameters.
        """
        distributions = {}
        for field, value in self._params.row(row, list(self.distributions)).items():
            known = self._stored_distributions.get(field, self.distributions[field])
            if not isinstance(known, CategoricalDistribution) or value in known.choices:
                distributions[field] = known
        return distributions

    def _pick(self, study: optuna.Study, trial: FrozenTrial) -> int:
        """Return a row for the trial: an eligible one if possible, and else any untried one."""
        state = self.search_state(study)
        fixed = _fixed_params(trial)
        matching = self._params.rows_with(fixed)
        for open_rows in (state.eligible, state.untried):
            rows = open_rows[np.isin(open_rows, matching, assume_unique=True)]
            if len(rows):
                return self.choose(state, rows)
        if not len(state.untried):  # other threads took the last ones
            with suppress(RuntimeError):
                study.stop()
                raise optuna.TrialPruned
        if fixed:
            raise AutotuneError(f"No untried candidate is left with {fixed}.")
        raise AutotuneError("No untried candidate is left.")

    def _read(self, study: optuna.Study) -> tuple[list[Observation], list[int]]:
        """Return what the finished trials showed, and the rows of the running ones."""
        observations = []
        running = []
        for trial in study.get_trials(deepcopy=False):
            row = self._row_of(trial, self._rows[study.study_name])
            if row is None:
                continue
            if trial.state.is_finished():
                observations.append(_observation_of(study, trial, row))
            else:
                running.append(row)
        return observations, running

    def _row_of(self, trial: FrozenTrial, known: dict[int, int | None]) -> int | None:
        """Return the trial's row, or None while its parameters name no single candidate."""
        if trial.number not in known and (trial.params or trial.state.is_finished()):
            rows = self._params.rows_with(trial.params)
            if len(rows) == 1 or trial.state.is_finished():
                known[trial.number] = int(rows[0]) if len(rows) == 1 else None
        return known.get(trial.number)


def distributions_of(grid: Grid) -> dict[str, BaseDistribution]:
    """Return a categorical distribution for each field in which the grid's rows differ."""
    choices = {field: in_order(grid.values_of(field)) for field in grid.fields}
    return {
        field: CategoricalDistribution(values)
        for field, values in choices.items()
        if len(values) > 1
    }


def _tried_rows(observations: list[Observation], running: list[int]) -> list[int]:
    return [trial.row for trial in observations if not trial.probe] + running


def _observation_of(study: optuna.Study, trial: FrozenTrial, row: int) -> Observation:
    """Return what a finished trial showed, by its report and its value."""
    reported = trial.user_attrs.get(REPORT_KEY, {})
    peak_bytes = reported.get("peak_bytes")
    if reported.get("oom"):
        return Observation(row=row, peak_bytes=peak_bytes, fitted=False)
    if reported.get("probe"):
        return Observation(row=row, peak_bytes=peak_bytes, fitted=True, probe=True)
    if trial.state == TrialState.FAIL:
        return Observation(row=row, fitted=reported.get("fitted"))
    if not reported.get("timed", True):
        fitted = True if peak_bytes else None
        return Observation(row=row, peak_bytes=peak_bytes, fitted=fitted, untimed=True)
    speed = reported.get("speed")
    if speed is None and trial.state == TrialState.COMPLETE:
        speed = _as_speed(trial.values[0], study.directions[0])
    noise = reported.get("noise", RUN_NOISE)
    return Observation(row=row, speed=speed, noise=noise, peak_bytes=peak_bytes, fitted=True)


def _as_speed(value: float, direction: StudyDirection) -> float | None:
    """Return a trial's value as a speed. A value to minimize is taken as a time."""
    if not 0 < value < math.inf:
        return None
    return value if direction == StudyDirection.MAXIMIZE else 1 / value


def _fixed_params(trial: FrozenTrial) -> Mapping[str, Any]:
    """Return the parameters that the trial has already, or was enqueued with."""
    return {**trial.system_attrs.get("fixed_params", {}), **trial.params}


def _check_range(name: str, value: Any, asked: BaseDistribution) -> None:
    """Raise BadInput if the trial asks for a range that lacks the candidate's value."""
    if not isinstance(asked, IntDistribution | FloatDistribution):
        return
    if not asked.low <= value <= asked.high:
        raise BadInput(
            f"A candidate has {name}={value}, and the trial asks for {asked.low} to {asked.high}."
        )
