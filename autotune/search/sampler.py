"""An Optuna sampler that starts from a prior and learns its errors. docs/search.md shows it in a study of your own."""

import math
import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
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
from autotune.search.choice import LIKELY, Aim, Outlook, best_row, outlook
from autotune.search.prior import Prior
from autotune.search.regression import Array
from autotune.search.residuals import RUN_NOISE, Observation
from autotune.search.surrogate import Forecast, Surrogate

REPORT_KEY = "autotune"  # the user attribute that holds a report
PICKING = threading.Lock()  # not in the sampler, which could then not be pickled


def report(
    trial: optuna.Trial,
    *,
    peak_bytes: float | None = None,
    oom: bool = False,
    speed: float | None = None,
    noise: float = RUN_NOISE,
    timed: bool = True,
) -> None:
    """Tell the sampler more than a trial's value. `speed` stands in for the value, and `noise` is a share of it.

    The value of a trial that was not `timed` teaches it nothing.
    """
    figures = {"peak_bytes": peak_bytes, "speed": speed, "noise": max(noise, RUN_NOISE)}
    plain = {
        name: float(figure) for name, figure in figures.items() if figure and 0 < figure < math.inf
    }
    trial.set_user_attr(
        REPORT_KEY, {**plain, "oom": bool(oom), **({} if timed else {"timed": False})}
    )


@dataclass(frozen=True, kw_only=True)
class Situation:
    """A study as the sampler sees it."""

    observations: list[Observation]
    running: list[int]
    answers: list[int]  # the rows that finished with their headroom
    forecast: Forecast
    outlook: Outlook
    untried: Array
    eligible: Array  # those of them that are likely enough to fit, and not ruled out

    @property
    def gain_probability(self) -> float:
        """Of the untried candidate that is likeliest to gain more than the tolerance."""
        return float(self.outlook.gain_probability[self.eligible].max(initial=0))

    @property
    def converged(self) -> bool:
        return bool(self.answers) and self.gain_probability < LIKELY


class BeliefSampler(BaseSampler):
    """Each trial gets a candidate that no other has had. Once there is none left, `optimize` ends."""

    def __init__(
        self, prior: Prior | Surrogate, aim: Aim | None = None, *, params: Grid | None = None
    ) -> None:
        """`params` are each candidate's parameters in the study, if those are not the prior's own."""
        self.belief = prior if isinstance(prior, Surrogate) else Surrogate(prior)
        self.aim = aim or Aim()
        self._params = self.belief.prior.grid if params is None else params
        self._rows: dict[str, dict[int, int | None]] = defaultdict(
            dict
        )  # by study and trial number
        self._next_row: int | None = None
        self._is_allowed = np.ones(len(self._params), bool)
        self._stored_distributions: dict[str, BaseDistribution] = {}

    @cached_property
    def distributions(self) -> dict[str, BaseDistribution]:
        """For `study.ask`."""
        return distributions_of(self._params)

    def situation(self, study: optuna.Study) -> Situation:
        observations, running = self._read(study)
        forecast = self.belief.forecast(observations, running)
        limits_bytes = (1 - self.aim.headroom) * forecast.limit_bytes
        answers = [
            each.row
            for each in observations
            if each.speed
            and (not self.aim.headroom or forecast.peak_bytes[each.row] <= limits_bytes[each.row])
        ]
        expected = [row for row in running if forecast.fit_probability[row] >= 0.5]
        is_untried = np.ones(len(self._params), bool)
        is_untried[[*(each.row for each in observations), *running]] = False
        may_fit = forecast.fit_probability >= self.aim.min_fit_probability
        return Situation(
            observations=observations,
            running=running,
            answers=answers,
            forecast=forecast,
            outlook=outlook(forecast, [*answers, *expected], self.aim),
            untried=np.flatnonzero(is_untried),
            eligible=np.flatnonzero(is_untried & may_fit & self._is_allowed),
        )

    def rule_out(self, rows: Array) -> None:
        self._is_allowed[rows] = False

    def choose(self, situation: Situation, rows: Array) -> int:
        return best_row(situation.forecast, situation.outlook, rows)

    def ask(self, study: optuna.Study, row: int) -> optuna.Trial:
        """A trial of this candidate."""
        self._next_row = row
        trial = study.ask(self._distributions_for(row))
        self._rows[study.study_name][trial.number], self._next_row = row, None
        return trial

    def recall(
        self, study: optuna.Study, trial: FrozenTrial, values: Mapping[str, Choice] | None
    ) -> None:
        """A stored trial, with all the values of its candidate, or None if it does not count.

        There may have been fewer candidates when it ran, so its own parameters need not tell it from the others now.
        """
        self._stored_distributions |= trial.distributions
        self.forget(study, trial.number)
        if values is not None:
            for row in self._params.rows_with(
                {field: values[field] for field in self._params.fields}
            )[:1]:
                self._rows[study.study_name][trial.number] = int(row)

    def forget(self, study: optuna.Study, number: int) -> None:
        """This trial was cut off for no reason of its own, so its candidate counts as untried."""
        self._rows[study.study_name][number] = None

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}  # the objective may suggest a parameter from any distribution that holds the candidates' values

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        if param_name not in self._params.fields:
            raise BadInput(
                f"The candidates have no {param_name}, only {', '.join(self._params.fields)}."
            )
        with PICKING:
            rows = self._rows[study.study_name]
            row = self._next_row if self._next_row is not None else rows.get(trial.number)
            if row is None:
                row = rows[trial.number] = self._pick(study, trial)
        value, asked = self._params.row(row, [param_name])[param_name], param_distribution
        if (
            isinstance(asked, IntDistribution | FloatDistribution)
            and not asked.low <= value <= asked.high
        ):
            raise BadInput(
                f"A candidate has {param_name}={value}, and the trial asks for {asked.low} to {asked.high}."
            )
        return value

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Any
    ) -> None:
        if trial.number + 1 >= len(self._params):
            observations, running = self._read(study)
            if len({*(each.row for each in observations), *running}) == len(self._params):
                with suppress(RuntimeError):  # only `optimize` can be stopped
                    study.stop()

    def _distributions_for(self, row: int) -> dict[str, BaseDistribution]:
        """Optuna refuses to widen a parameter's choices, so a value beyond the stored ones goes unnamed."""
        distributions = {
            field: self._stored_distributions.get(field, new)
            for field, new in self.distributions.items()
        }
        values = self._params.row(row, list(distributions))
        return {
            field: each
            for field, each in distributions.items()
            if not isinstance(each, CategoricalDistribution) or values[field] in each.choices
        }

    def _pick(self, study: optuna.Study, trial: FrozenTrial) -> int:
        situation = self.situation(study)
        matching = self._params.rows_with(
            _fixed(trial)
        )  # an enqueued trial may fix some of its parameters
        for rows in (situation.eligible, situation.untried):
            if len(rows := rows[np.isin(rows, matching, assume_unique=True)]):
                return self.choose(situation, rows)
        if not len(situation.untried):  # other threads took the last ones
            with suppress(RuntimeError):
                study.stop()
                raise optuna.TrialPruned
        raise AutotuneError(
            f"No untried candidate is left{f' with {_fixed(trial)}' * bool(_fixed(trial))}."
        )

    def _read(self, study: optuna.Study) -> tuple[list[Observation], list[int]]:
        observations, running = [], []
        for trial in study.get_trials(deepcopy=False):
            if (row := self._row_of(trial, self._rows[study.study_name])) is None:
                continue
            if trial.state.is_finished():
                observations.append(self._observe(study, trial, row))
            else:
                running.append(row)
        return observations, running

    def _row_of(self, trial: FrozenTrial, known: dict[int, int | None]) -> int | None:
        """None for a trial that has yet to choose, or whose parameters are no single candidate's."""
        if trial.number not in known and (trial.params or trial.state.is_finished()):
            rows = self._params.rows_with(trial.params)
            if len(rows) == 1 or trial.state.is_finished():
                known[trial.number] = int(rows[0]) if len(rows) == 1 else None
        return known.get(trial.number)

    def _observe(self, study: optuna.Study, trial: FrozenTrial, row: int) -> Observation:
        reported = trial.user_attrs.get(REPORT_KEY, {})
        if reported.get("oom"):
            return Observation(row=row, peak_bytes=reported.get("peak_bytes"), fitted=False)
        if trial.state == TrialState.FAIL:
            return Observation(row=row)
        speed = reported.get("speed")
        if not reported.get("timed", True):
            peak_bytes = reported.get("peak_bytes")
            return Observation(
                row=row, peak_bytes=peak_bytes, fitted=bool(peak_bytes) or None, untimed=True
            )
        if speed is None and trial.state == TrialState.COMPLETE:
            speed = _as_speed(trial.values[0], study.directions[0])
        noise = reported.get("noise", RUN_NOISE)
        return Observation(
            row=row, speed=speed, noise=noise, peak_bytes=reported.get("peak_bytes"), fitted=True
        )


def distributions_of(grid: Grid) -> dict[str, BaseDistribution]:
    """What is the same in every row is not a parameter."""
    choices = {field: in_order(grid.values_of(field)) for field in grid.fields}
    return {
        field: CategoricalDistribution(values)
        for field, values in choices.items()
        if len(values) > 1
    }


def _as_speed(value: float, direction: StudyDirection) -> float | None:
    if not 0 < value < math.inf:
        return None
    return value if direction == StudyDirection.MAXIMIZE else 1 / value


def _fixed(trial: FrozenTrial) -> Mapping[str, Any]:
    return {**trial.system_attrs.get("fixed_params", {}), **trial.params}
