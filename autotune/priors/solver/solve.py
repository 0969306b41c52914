"""Make each recipe's slowest stage as fast as memory allows, with the least work in all."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autotune.priors.columns import Indices, Recipes
from autotune.priors.predict import batches
from autotune.priors.solver.costs import SpanCosts
from autotune.priors.solver.task import Task
from autotune.schema.recipe import Recipe
from autotune.schema.stages import stages_text

SAME_TIME = 1 + 1e-9
# Among splits that take equally long, this weight picks the one that spreads memory most evenly.
MEMORY_WEIGHT = 1e-5
# Recompute adds a forward pass to a forward and a backward one, so at most about a third.
RECOMPUTE_SLOWDOWN = 1.35


def solve(tasks: Sequence[Task]) -> list[Recipe | None]:
    """Return each task's recipe with its stages solved, or None if no choice fits.

    Without interleaving the answer is exact. With it, the solver finds how many layers each stage
    holds and deals them evenly to its chunks. That may change their kinds, so it then solves the
    recompute again.
    """
    solved = _solve_once(tasks)
    again = {
        place: replace(task, recipe=recipe, freedom=replace(task.freedom, layers=False))
        for place, (task, recipe) in enumerate(zip(tasks, solved, strict=True))
        if recipe and _deals_layers(task) and task.freedom.recompute != "fixed"
    }
    if tasks and tasks[0].problem.workload.stack.mtp_layers:
        # Only a recipe that recomputes every layer recomputes multi-token prediction too.
        for place, task in enumerate(tasks):
            if solved[place] is None and task.freedom.recompute != "fixed":
                again[place] = replace(task, freedom=replace(task.freedom, recompute="fixed"))
    for place, recipe in zip(again, _solve_once(list(again.values())), strict=True):
        solved[place] = recipe
    return solved


def _deals_layers(task: Task) -> bool:
    return task.moves_layers and task.recipe.vpp > 1


def _solve_once(tasks: Sequence[Task]) -> list[Recipe | None]:
    solved: list[Recipe | None] = [None] * len(tasks)
    if not tasks:
        return solved
    for places in batches(Recipes.of([task.recipe for task in tasks])):
        batch = [tasks[place] for place in places]
        for place, recipe in zip(places, _solve_batch(batch), strict=True):
            solved[place] = recipe
    return solved


def _solve_batch(tasks: Sequence[Task]) -> list[Recipe | None]:
    costs = SpanCosts(tasks)
    fewest, memory_use = costs.fewest_recomputed()
    spans = [costs.spans_of(place) for place in range(len(tasks))]
    ways = [_ways_to_recompute(task, fewest[own]) for task, own in zip(tasks, spans, strict=True)]

    all_spans = np.concatenate(
        [np.tile(own, len(its_ways)) for own, its_ways in zip(spans, ways, strict=True)]
    )
    all_counts = np.concatenate([its_ways.ravel() for its_ways in ways])
    fits = all_counts >= fewest[all_spans]
    # Several ways recompute the whole of a short span, which is then estimated once.
    base = all_counts.max() + 1
    distinct, places = np.unique((all_spans * base + all_counts)[fits], return_inverse=True)
    all_times_s = np.full(len(all_spans), np.inf)
    all_times_s[fits] = costs.times_s(*np.divmod(distinct, base))[places]
    times_s = np.split(all_times_s, np.cumsum([its_ways.size for its_ways in ways]))
    return [
        _best(
            task, ways[place], times_s[place].reshape(ways[place].shape), memory_use[spans[place]]
        )
        for place, task in enumerate(tasks)
    ]


def _ways_to_recompute(task: Task, fewest: Indices) -> Indices:
    """Return how many layers each span recomputes, with a row for each way that is worth trying."""
    sizes, vpp = task.spans.size, task.recipe.vpp
    if task.freedom.recompute != "one_count":
        return np.minimum(fewest, sizes)[None]
    least = 0 if task.freedom.recompute_none else 1
    if task.moves_layers:
        most_needed = fewest.max(where=fewest <= sizes, initial=least)
        counts = np.arange(least, -(-most_needed // vpp) + 1)
        return np.asarray(np.minimum(vpp * counts[:, None], sizes))
    chunk_sizes = np.array([list(map(len, chunks)) for chunks in task.chunks_of_stages])
    counts = np.arange(least, chunk_sizes.max() + 1)
    return np.asarray(np.minimum(counts[:, None, None], chunk_sizes).sum(axis=2))


def _best(task: Task, ways: Indices, times_s: np.ndarray, memory_use: np.ndarray) -> Recipe | None:
    """Return the recipe of the best way and the best spans, given their times."""
    slowest_s = task.spans.least_slowest(times_s)
    limit_s = SAME_TIME * slowest_s.min()
    if np.isinf(limit_s):
        return None
    way = np.argmax(slowest_s <= limit_s)  # the first recomputes the least
    costs = times_s[way] / limit_s + MEMORY_WEIGHT * memory_use**2
    chosen = task.spans.cheapest(np.where(times_s[way] <= limit_s, costs, np.inf))

    recipe = task.recipe
    if task.moves_layers:
        recipe = _with_layers(task, task.spans.size[chosen].tolist())
    if task.freedom.recompute == "fixed" or _deals_layers(task):
        return recipe
    has_mtp = bool(task.problem.workload.stack.mtp_layers)
    spares_mtp = has_mtp and RECOMPUTE_SLOWDOWN * times_s[way, chosen[-1]] > limit_s
    return _with_recompute(task, recipe, ways[way, chosen].tolist(), spares_mtp=spares_mtp)


def _with_layers(task: Task, totals: Sequence[int]) -> Recipe:
    """Return the recipe whose stages hold so many layers, dealt evenly to their chunks."""
    problem, pp, vpp = task.problem, task.recipe.pp, task.recipe.vpp
    by_stage = [_dealt(total, vpp) for total in totals[:-1]]
    by_stage.append(_dealt_beside_head(task, totals[-1]))
    sizes = np.transpose(by_stage).ravel().tolist()
    is_default = sizes == [len(chunk) for chunk in problem.split_layers(pp * vpp, None)]
    return replace(task.recipe, stage_layers=None if is_default else stages_text(sizes))


def _dealt(layers: int, chunks: int) -> list[int]:
    """Return even sizes. Later chunks hold fewer micro-batches, so they take what is left over."""
    size, left_over = divmod(layers, chunks)
    return [size] * (chunks - left_over) + [size + 1] * left_over


def _dealt_beside_head(task: Task, layers: int) -> list[int]:
    """Return the last stage's sizes, with the head counted as so many layers of its last chunk."""
    stack = task.problem.workload.stack
    mean_layer_weights = (stack.active_weights - stack.head_weights) / len(stack.layers)
    fewest_in_last = 0 if task.freedom.empty_last else 1
    for head_layers in range(max(1, round(stack.head_weights / mean_layer_weights)), 0, -1):
        sizes = _dealt(layers + head_layers, task.recipe.vpp)
        sizes[-1] -= head_layers
        if sizes[-1] >= fewest_in_last:
            break
    return sizes


def _with_recompute(
    task: Task, recipe: Recipe, totals: Sequence[int], *, spares_mtp: bool
) -> Recipe:
    """Return the recipe whose stages recompute so many layers, which their chunks take in turn."""
    sizes = [len(chunk) for chunk in task.problem.chunks(recipe)]
    counts = [0] * len(sizes)
    for stage, total in enumerate(totals):
        chunks = range(stage, len(sizes), recipe.pp)
        in_turn = sorted((place, chunk) for chunk in chunks for place in range(sizes[chunk]))
        for _, chunk in in_turn[:total]:
            counts[chunk] += 1
    if not any(counts) and task.freedom.recompute_none:
        return replace(recipe, recompute="none")
    # Under a count, multi-token prediction is not recomputed. That helps only a slow last stage.
    if counts == sizes and not spares_mtp:
        return recipe
    return replace(recipe, stage_recompute=stages_text(counts))
