"""Solve the stages of a ranking's leading pipelines, and add those that gain by it.

Stages are solved inside a recipe, since listing their choices would multiply the space by
thousands. The recipes to solve are picked by what they could reach, whether or not they fit yet.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from autotune.planning.ranking import PARALLEL_SIZES, Ranking
from autotune.planning.refinement import WORTH_A_SETTING
from autotune.planning.stage_choices import StageChoices
from autotune.priors.columns import Indices, Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.solver.solve import solve
from autotune.priors.solver.task import Task
from autotune.priors.uncertainty import SAFE, capacity_to_fit
from autotune.schema.recipe import LEARNING_FIELDS, Recipe

LAYOUT = (*PARALLEL_SIZES, "vpp", "micro_batch", *LEARNING_FIELDS)
KIND_OF_RECOMPUTE = ("recompute", "recompute_modules")

# Recompute and an unbalanced split may each cost a recipe up to this factor in time.
WITHIN_REACH = 1.4
# Moving layers is taken to lower the fullest stage's memory by at most this factor.
MEMORY_WITHIN_REACH = 1.5
SHORTLIST = 2000
SHORTLIST_OF_A_LAYOUT = 20
# The solver's time grows with the spans, of which a model with many kinds of layer has many.
SPANS_FOR_EACH_TASK = 600
FEWEST_TASKS = 4


def with_solved_stages(
    ranking: Ranking, choices: StageChoices, min_fit_probability: float, *, borderline: bool
) -> Ranking:
    """Return the ranking with solved variants of its leading pipelines added.

    They are solved to fit safely. They are also solved for `min_fit_probability` itself if nothing
    is safe, or if `borderline` recipes are wanted.
    """
    if not choices.are_any_open or min_fit_probability > 1:
        return ranking
    safe = max(min_fit_probability, SAFE) if min_fit_probability else 0
    original = ranking
    ranking = _with_gains(ranking, _solved(original, choices, safe), safe)
    if min_fit_probability < safe and (borderline or ranking.best(safe) is None):
        solved = _solved(original, choices, min_fit_probability)
        ranking = _with_gains(ranking, solved, min_fit_probability)
    return ranking


def solved_recipe(ranking: Ranking, choices: StageChoices, min_fit_probability: float) -> Recipe:
    """Return a ranking's only recipe with its stages solved. If none fits, it stays as it is."""
    recipe = ranking.recipes[0]
    for bar in (max(min_fit_probability, SAFE), min_fit_probability):
        solved = _solve_rows(ranking, choices, np.array([0]), bar)
        best = ranking.with_recipes(ranking.problem, Recipes.of([recipe, *solved])).best(bar)
        if best:
            return best
    return recipe


def _solved(ranking: Ranking, choices: StageChoices, min_fit_probability: float) -> list[Recipe]:
    rows = _leading_rows(ranking, choices, min_fit_probability)
    return _solve_rows(ranking, choices, rows, min_fit_probability)


def _solve_rows(
    ranking: Ranking, choices: StageChoices, rows: Indices, min_fit_probability: float
) -> list[Recipe]:
    """Return the legal recipes that come of solving the first of these rows."""
    tasks: list[Task] = []
    # Each order of the pools is a task, and many orders must not crowd out the layouts.
    most_tasks = choices.most_solved * max(1, len(choices.pool_orders) // 2)
    spans, most_spans = 0, SPANS_FOR_EACH_TASK * most_tasks
    for task in _tasks(ranking, choices, rows[: 2 * choices.most_solved], min_fit_probability):
        spans += len(task.spans)
        takes_too_long = len(tasks) >= FEWEST_TASKS and spans > most_spans
        if takes_too_long or len(tasks) == most_tasks:
            break
        tasks.append(task)
    solved = {
        recipe: None
        for task, recipe in zip(tasks, solve(tasks), strict=True)
        if recipe and choices.allows(task.recipe, recipe.changes_from(task.recipe))
    }
    return list(solved)


def _tasks(
    ranking: Ranking, choices: StageChoices, rows: Indices, min_fit_probability: float
) -> Iterator[Task]:
    problem, recipes = ranking.problem, ranking.recipes.take(rows)
    memory_factors = np.ones(len(rows))
    if len(rows) and ranking.estimator is not estimate_recipes:
        by_the_prior = estimate_recipes(problem, recipes).memory_use
        memory_factors = ranking.estimates.memory_use[rows] / by_the_prior
    seen = set()
    for own, memory_factor in zip(recipes, memory_factors, strict=True):
        recipe = choices.with_recompute_to_solve(own)
        if recipe in seen:
            continue
        seen.add(recipe)
        freedom = choices.freedom(recipe)
        for placed in choices.placed(recipe):
            if freedom.layers or freedom.recompute != "fixed" or placed != recipe:
                yield Task(problem, placed, freedom, min_fit_probability, memory_factor)


def _leading_rows(ranking: Ranking, choices: StageChoices, min_fit_probability: float) -> Indices:
    """Return the pipelines to solve, the most promising first.

    After the very best come other ways to divide the devices, since a plan lists those too.
    """
    rows = _shortlist(ranking, choices, min_fit_probability)
    if not len(rows):
        return rows
    reachable_s = _reachable_s(ranking.take(rows), choices, min_fit_probability)
    rows = rows[np.argsort(reachable_s, kind="stable")]
    rows = _first_of_each(ranking.recipes, rows, (*LAYOUT, *KIND_OF_RECOMPUTE), 1)
    share = choices.most_solved // 4
    unlike = _first_of_each(ranking.recipes, rows, (*PARALLEL_SIZES, *LEARNING_FIELDS), 1)
    in_turn = np.concatenate([rows[:share], unlike[:share], rows])
    return in_turn[np.sort(np.unique(in_turn, return_index=True)[1])]


def _shortlist(ranking: Ranking, choices: StageChoices, min_fit_probability: float) -> Indices:
    """Return the pipelines that are near enough to the best, in time and in memory."""
    recipes, estimates = ranking.recipes, ranking.estimates
    step_time_s = estimates.step_time_s
    fits = estimates.fit_probability >= min_fit_probability
    is_near = np.broadcast_to(recipes.number("pp") > 1, len(recipes))
    if not ranking.problem.cluster.pools:  # on unlike pools, the even split may be far off in both
        best_s = step_time_s.min(where=fits, initial=np.inf)
        reach = np.where(recipes.have("recompute", "none"), WITHIN_REACH, WITHIN_REACH**2)
        is_near = is_near & (step_time_s <= reach * best_s)
    memories = [pool.memory_bytes for pool in ranking.problem.cluster.pools] or [1]
    most_use = MEMORY_WITHIN_REACH * max(memories) / min(memories)
    is_near = is_near & (fits | (estimates.memory_use <= most_use))
    if choices.is_open("stage_recompute") and not choices.axes["recompute_share"]:
        is_near = is_near & recipes.have("recompute_share", 1)

    rows = np.flatnonzero(is_near)
    rows = rows[np.argsort(_with_excess_s(ranking, min_fit_probability, rows), kind="stable")]
    rows = _first_of_each(recipes, rows, (*LAYOUT, *KIND_OF_RECOMPUTE), SHORTLIST_OF_A_LAYOUT)
    recomputes = ~np.broadcast_to(recipes.take(rows).have("recompute", "none"), len(rows))
    return np.concatenate([rows[recomputes][:SHORTLIST], rows[~recomputes][:SHORTLIST]])


def _reachable_s(ranking: Ranking, choices: StageChoices, min_fit_probability: float) -> np.ndarray:
    """Return a rough step time for each recipe, if it recomputed only as much as it must."""
    rows = np.arange(len(ranking.recipes))
    reachable_s = _with_excess_s(ranking, min_fit_probability, rows)
    if not choices.is_open("stage_recompute"):
        return reachable_s
    own = ranking.estimates
    stored = ranking.recipes.with_values({"recompute": "none"})
    without = ranking.with_recipes(ranking.problem, stored).estimates
    spare = _most_use(own.memory_error, min_fit_probability) - own.memory_use
    stored_share = np.clip(spare / np.maximum(1e-9, without.memory_use - own.memory_use), 0, 1)
    saved_s = stored_share * (own.step_time_s - without.step_time_s)
    return np.asarray(reachable_s - saved_s * ranking.recipes.have("recompute_modules", None))


def _with_excess_s(ranking: Ranking, min_fit_probability: float, rows: Indices) -> np.ndarray:
    """Return step times, made longer where other stages must take layers off the fullest one."""
    estimates = ranking.estimates
    most_use = _most_use(estimates.memory_error[rows], min_fit_probability)
    excess = np.maximum(1, estimates.memory_use[rows] / most_use)
    return np.asarray(estimates.step_time_s[rows] * np.sqrt(excess))


def _most_use(memory_error: np.ndarray, min_fit_probability: float) -> np.ndarray:
    """Return the share of a device that a recipe may need, and still be likely enough to fit."""
    chance = np.clip(min_fit_probability, 1e-9, 1 - 1e-9)
    return np.asarray(capacity_to_fit(1, chance, error=1) ** -memory_error)


def _first_of_each(recipes: Recipes, rows: Indices, fields: Sequence[str], count: int) -> Indices:
    """Return the first so many of these rows with each mix of the fields, in their order."""
    _, mixes = recipes.take(rows).distinct(fields)
    by_mix = np.argsort(mixes, kind="stable")
    places = np.arange(len(rows)) - np.searchsorted(mixes[by_mix], mixes[by_mix])
    return rows[np.sort(by_mix[places < count])]


def _with_gains(ranking: Ranking, solved: Sequence[Recipe], min_fit_probability: float) -> Ranking:
    """Return the ranking with the solved recipes that fit, and clearly beat their layout's best."""
    if not solved:
        return ranking
    tried = ranking.with_recipes(ranking.problem, Recipes.of(solved))
    rows = _first_of_each(tried.recipes, tried.fastest_first(min_fit_probability), LAYOUT, 1)
    if not len(rows):
        return ranking
    # Only a recipe that is about as fast as one of these can take its place.
    estimates, gain = ranking.estimates, 1 + WORTH_A_SETTING
    is_rival = estimates.step_time_s <= gain * tried.estimates.step_time_s[rows].max()
    rivals = ranking.take(
        np.flatnonzero(is_rival & (estimates.fit_probability >= min_fit_probability))
    )
    kept = []
    for row in rows:
        alike = rivals.recipes.rows_with(tried.recipes.row(row, LAYOUT))
        best_s = rivals.estimates.step_time_s[alike].min(initial=np.inf)
        if gain * tried.estimates.step_time_s[row] < best_s:
            kept.append(row)
    return ranking.with_rows_of(tried, np.array(kept, np.intp))
