"""An Optuna sampler that follows the prior: the baseline first, then the fastest of what should fit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

from autotune.schema.outcome import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Recipe, in_order

RECORD_KEY = "record"  # the user attribute that holds a finished trial, whole


class PriorSampler(BaseSampler):
    def __init__(self, problem: Problem, predictions: Mapping[Recipe, Prediction], min_fit_probability: float) -> None:
        self._problem, self._predictions, self._min_fit_probability = problem, predictions, min_fit_probability
        # A field that is the same in every recipe is not a parameter of the study.
        choices = {field: in_order({getattr(recipe, field) for recipe in predictions}) for field in RECIPE_FIELDS}
        self.distributions: dict[str, BaseDistribution] = {
            field: CategoricalDistribution(values) for field, values in choices.items() if len(values) > 1
        }

    def recipe_of(self, params: Mapping[str, Any]) -> Recipe:
        return replace(next(iter(self._predictions)), **params)

    def next_recipe(self, study: Study) -> Recipe | None:
        """None once every recipe that may fit has been tried or is running."""
        statuses = self._statuses(study)
        chances = self._fit_probabilities(statuses)
        untried = [r for r, chance in chances.items() if r not in statuses and chance >= self._min_fit_probability]
        if not untried:
            return None
        # The baseline is the plainest recipe that fits, so when one does not, the next plainest is due.
        contenders = [recipe for recipe in untried if chances[recipe] >= 0.5]
        contenders += [recipe for recipe, status in statuses.items() if status in ("ok", "running")]
        plainest = min(contenders, key=self._problem.intricacy, default=None)
        if plainest is not None and plainest not in statuses:
            return plainest
        return max(untried, key=lambda recipe: chances[recipe] * self._predictions[recipe].tokens_per_s_per_device)

    def _statuses(self, study: Study) -> dict[Recipe, str]:
        """A trial that was interrupted has no record, so its recipe counts as untried."""
        statuses = {}
        for trial in study.get_trials(deepcopy=False):
            if RECORD_KEY in trial.user_attrs:
                statuses[self.recipe_of(trial.params)] = trial.user_attrs[RECORD_KEY]["outcome"]["status"]
            elif trial.state == TrialState.RUNNING and trial.params.keys() == self.distributions.keys():
                statuses[self.recipe_of(trial.params)] = "running"
        return statuses

    def _fit_probabilities(self, statuses: Mapping[Recipe, str]) -> dict[Recipe, float]:
        """An OOM counts against every recipe that is predicted to need as much."""
        too_much_bytes = min(
            (self._predictions[recipe].peak_bytes for recipe, status in statuses.items() if status == "oom"),
            default=float("inf"),
        )
        return {
            recipe: prediction.fit_probability if prediction.peak_bytes < too_much_bytes else 0.0
            for recipe, prediction in self._predictions.items()
        }

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        recipe = self.next_recipe(study)
        assert recipe is not None, "ask only while next_recipe has one"
        return {field: getattr(recipe, field) for field in search_space}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise AssertionError("a recipe's fields are only ever sampled together")
