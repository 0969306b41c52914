"""Estimate the speed to be had from each choice that changes what is learned."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autotune.frameworks.legality import adjusted, check_recipe, may_be_advised, unlaunchable
from autotune.planning.estimate import Estimate
from autotune.planning.ranking import Estimator, Ranking, offloads_optimizer
from autotune.planning.stage_choices import FEW_SOLVED, StageChoices
from autotune.planning.stage_search import with_solved_stages
from autotune.priors.columns import Column, Recipes
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, Choice, as_typed

LOSSY_CHOICES: tuple[tuple[str, Choice], ...] = (
    *(("precision", name) for name in LOW_PRECISIONS),
    ("optimizer", "adamw8bit"),
    ("master_weights", False),
)
MOST_FITTING_RETRIED = 1000
MOST_FASTER_RETRIED = 4000
MOST_SHARDED_RETRIED = 200
MOST_RECIPES_CHECKED = 100
SMALLEST_GAIN = 0.01


@dataclass(frozen=True)
class LossyChoice:
    """A setting that changes what is learned, with the fastest recipe that has it."""

    setting: str
    gain: float  # in speed, as a share
    estimate: Estimate

    def to_json(self) -> dict[str, Any]:
        """Return the choice as --json prints it."""
        return {"setting": self.setting, "gain": self.gain, **self.estimate.to_json()}


def lossy_gains(
    ranking: Ranking, best: Estimate, min_fit_probability: float, stages: StageChoices
) -> list[LossyChoice]:
    """Return the lossy choices that would be faster, the largest gain first.

    Each is tried on the recipes near the best, and on the faster ones that need least memory,
    since it may let them fit.
    """
    estimates = ranking.estimates
    fitting = ranking.fastest_first(min_fit_probability)[:MOST_FITTING_RETRIED]
    step_s = float(estimates.step_time_s[fitting[0]])
    faster = np.flatnonzero(estimates.step_time_s < step_s)
    faster = faster[np.argsort(estimates.reserved_bytes[faster])[:MOST_FASTER_RETRIED]]
    candidates = ranking.recipes.take(np.concatenate([fitting, faster]))

    choices = []
    for field, value in LOSSY_CHOICES:
        if value in ranking.recipes.values_of(field):  # The best has been chosen from among these.
            continue
        try:
            changed = adjusted(best.problem, best.recipe, {field: value})
        except BadInput:
            continue
        recipes = candidates.with_values(changed.changes_from(best.recipe))
        retried = ranking.with_recipes(best.problem, recipes)
        if any(_gains_over(step_s, retried, min_fit_probability)):  # it may shift the best split
            few = replace(stages, most_solved=FEW_SOLVED)
            retried = with_solved_stages(retried, few, min_fit_probability, borderline=True)
        for gain, estimate in _gains_over(step_s, retried, min_fit_probability):
            if may_be_advised(
                best.problem, estimate.recipe, instead_of=(best.problem, best.recipe)
            ):
                choices.append(LossyChoice(f"recipe.{field}={as_typed(value)}", gain, estimate))
                break
    if quantised := _quantised_collectives_gain(ranking, best, step_s, min_fit_probability):
        choices.append(quantised)
    if unclipped := _unclipped_gain(ranking, step_s, min_fit_probability):
        choices.append(unclipped)
    return sorted(choices, key=lambda choice: -choice.gain)


def with_step_in_backward(estimate: Estimate, estimator: Estimator) -> Estimate | None:
    """Return the same recipe with its update in backward and no clipping, if that is legal."""
    problem = _without_clipping(estimate.problem)
    recipe = replace(estimate.recipe, optimizer_in_backward=True)
    try:
        check_recipe(problem, recipe)
    except BadInput:
        return None
    if unlaunchable(problem, recipe):
        return None
    return Estimate.of_recipe(problem, recipe, estimator)


def _quantised_collectives_gain(
    ranking: Ranking, best: Estimate, step_s: float, min_fit_probability: float
) -> LossyChoice | None:
    """Return what ZeRO++ would gain.

    It needs ZeRO-3 over all the ranks, which a slow network puts far behind the best recipe.
    """
    problem, recipes = best.problem, ranking.recipes
    if "int8" in recipes.values_of("collective_dtype"):
        return None
    layout: dict[str, Choice] = {"zero": 3, "tp": 1, "pp": 1, "ep": 1, "shard_group": None}
    has_layout = ranking.estimates.fit_probability >= min_fit_probability
    for field, value in layout.items():
        has_layout = has_layout & recipes.have(field, value)
    rows = np.flatnonzero(has_layout)
    rows = rows[np.argsort(ranking.estimates.step_time_s[rows])[:MOST_SHARDED_RETRIED]]
    if not len(rows):
        return None
    changes: dict[str, Choice] = {"collective_dtype": "int8"}
    try:
        adjusted(problem, recipes[rows[0]], changes)
    except BadInput:
        return None
    retried = ranking.with_recipes(problem, recipes.take(rows).with_values(changes))
    for gain, estimate in _gains_over(step_s, retried, min_fit_probability):
        if may_be_advised(problem, estimate.recipe, instead_of=(problem, best.recipe)):
            return LossyChoice("recipe.collective_dtype=int8", gain, estimate)
    return None


def _unclipped_gain(
    ranking: Ranking, step_s: float, min_fit_probability: float
) -> LossyChoice | None:
    """Return what giving up gradient clipping would gain.

    Without it, a recipe of one micro-batch can update in backward. A faster one may then fit.
    """
    problem, recipes = ranking.problem, ranking.recipes
    if problem.job.grad_clip is None:
        return None
    may_gain = (ranking.estimates.step_time_s < step_s) | recipes.map("offload", offloads_optimizer)
    rows = np.flatnonzero(may_gain & _has_one_micro_batch(problem, recipes))
    if not len(rows):
        return None
    in_backward = recipes.take(rows).with_values({"optimizer_in_backward": True})
    retried = ranking.with_recipes(_without_clipping(problem), in_backward)
    for gain, estimate in _gains_over(step_s, retried, min_fit_probability):
        if with_step_in_backward(estimate, ranking.estimator):
            setting = "job.grad_clip=null recipe.optimizer_in_backward=true"
            return LossyChoice(setting, gain, estimate)
    return None


def _gains_over(
    step_s: float, ranking: Ranking, min_fit_probability: float
) -> Iterator[tuple[float, Estimate]]:
    """Yield the recipes that should fit and beat this step time, with the gain, fastest first."""
    for row in ranking.fastest_first(min_fit_probability)[:MOST_RECIPES_CHECKED]:
        estimate = Estimate.of(ranking, row)
        gain = step_s / estimate.prediction.step_time_s - 1
        if gain < SMALLEST_GAIN:
            return
        yield gain, estimate


def _has_one_micro_batch(problem: Problem, recipes: Recipes) -> Column:
    replica_devices = recipes.number("tp") * recipes.number("cp") * recipes.number("pp")
    dp = problem.cluster.devices / replica_devices
    return recipes.number("micro_batch") * dp == problem.job.global_batch


def _without_clipping(problem: Problem) -> Problem:
    return replace(problem, job=replace(problem.job, grad_clip=None))
