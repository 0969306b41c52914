"""Search the minor lossless choices, such as a fused loss, for the recipes that they could help.

Together they would multiply the space by ten or more. So they are tried only on promising recipes,
and a variant is kept only where it is clearly faster, or fits where its recipe does not.
"""

from collections.abc import Collection, Sequence

import numpy as np

from autotune.planning.ranking import Ranking
from autotune.planning.variants import Variants, variants_of
from autotune.priors.columns import Indices
from autotune.priors.uncertainty import SAFE
from autotune.schema.recipe import RECIPE_FIELDS, Axes

# The fields that trade time for memory come first, then those that change what is sent, and last
# those that change how state is kept.
# Choices that need another library or much care, such as DeepEP or CUDA graphs, must be asked for.
ROUNDS = (
    (
        "sync_each_batch",
        "sharded_loading",
        "recompute_modules",
        "recompute_share",
        "fused_loss",
        "optimizer_in_backward",
    ),
    ("expert_tp", "dp_overlap", "moe_overlap"),
    ("offload_share", "fp8_param_gather", "precision_aware_optimizer"),
)
KINDS_OF_RECOMPUTE = ("recompute_modules", "recompute_share")
RECIPES_OF_EACH_KIND = 200
RECIPES_OF_EACH_MICRO_BATCH = 50
# Each further setting must gain this share of the step. It keeps near copies out of a plan's list.
WORTH_A_SETTING = 0.005
WITHIN_REACH = 1.15  # a variant whose step is longer than this many of the best one's is dropped


def refined(
    ranking: Ranking, axes: Axes, min_fit_probability: float, *, for_trials: bool
) -> Ranking:
    """Return the ranking with the best variants of its promising recipes added.

    A field that the axes name is left as they have it.
    """
    closed = [] if axes["recompute"] is None else [*KINDS_OF_RECOMPUTE]
    if ranking.problem.framework.usual.get("fused_loss"):  # such a tool may have no other loss
        closed.append("fused_loss")
    unstated = [field for field in RECIPE_FIELDS if axes[field] == () and field not in closed]
    if "balanced_muon" in unstated:
        ranking = _with_other_balancing(ranking, min_fit_probability, for_trials=for_trials)
    return with_best_variants(ranking, unstated, min_fit_probability, for_trials=for_trials)


def _with_other_balancing(
    ranking: Ranking, min_fit_probability: float, *, for_trials: bool
) -> Ranking:
    """Return the ranking with the other `balanced_muon` of each of Muon's recipes that it helps.

    Unbalanced Muon can take most of a step, and the padding of Megatron's balanced layout most of
    the memory, so a recipe need not look promising before.
    """
    rows = ranking.recipes.rows_with({"optimizer": "muon"})
    if not len(rows):
        return ranking
    recipes = ranking.recipes.take(rows)
    variants = variants_of(ranking.problem, recipes, ["balanced_muon"], for_trials=for_trials)
    changed = np.flatnonzero(variants.changes)
    if not len(changed):
        return ranking
    tried = ranking.with_recipes(ranking.problem, variants.recipes.take(changed))
    before, after = ranking.take(rows[variants.origin[changed]]).estimates, tried.estimates
    is_kept = after.step_time_s * (1 + WORTH_A_SETTING) < before.step_time_s
    for bar in (min_fit_probability, SAFE):
        is_kept |= (before.fit_probability < bar) & (after.fit_probability >= bar)
    return ranking.with_rows_of(tried, np.flatnonzero(is_kept))


def with_best_variants(
    ranking: Ranking, minor_fields: Collection[str], min_fit_probability: float, *, for_trials: bool
) -> Ranking:
    """Return the ranking with the best variants along those of these fields that are in a round."""
    bars = sorted({min_fit_probability, max(min_fit_probability, SAFE)})
    for fields in ROUNDS:
        open_fields = [field for field in fields if field in minor_fields]
        promising = ranking.recipes.take(_promising_rows(ranking, bars))
        variants = variants_of(ranking.problem, promising, open_fields, for_trials=for_trials)
        if not variants.changes.any():
            continue
        tried = ranking.with_recipes(ranking.problem, variants.recipes)
        best = np.unique(np.concatenate([_best_variants(tried, variants, bar) for bar in bars]))
        slowest_s = WITHIN_REACH * min(_fastest_s(ranking, bars[-1]), _fastest_s(tried, bars[-1]))
        is_kept = (variants.changes[best] > 0) & (tried.estimates.step_time_s[best] <= slowest_s)
        kept = best[is_kept]
        # Named modules replace a recipe's own recompute, so several recipes may share a variant.
        distinct, _ = tried.recipes.take(kept).distinct(RECIPE_FIELDS)
        ranking = ranking.with_rows_of(tried, kept[distinct])
    return ranking


def _promising_rows(ranking: Ranking, bars: Sequence[float]) -> Indices:
    """Return the rows that could win with another minor choice."""
    estimates = ranking.estimates
    step_time_s, memory_use = estimates.step_time_s, estimates.memory_use
    fits = estimates.fit_probability >= bars[-1]
    is_faster = step_time_s < _fastest_s(ranking, bars[-1])
    recomputes = ~ranking.recipes.have("recompute", "none")
    kinds = [
        _least(step_time_s, fits),
        _least(step_time_s, estimates.fit_probability >= bars[0]),
        _least(step_time_s, recomputes & (memory_use < 1)),  # they may recompute fewer layers
        _least(memory_use, is_faster),  # they nearly fit
    ]
    # A fused loss saves most at a large micro-batch, where a recipe may be far from fitting.
    micro_batch = ranking.recipes.number("micro_batch")
    for size in ranking.recipes.values_of("micro_batch"):
        has_size = is_faster & (micro_batch == size)
        for is_alike in (has_size & recomputes, has_size & ~recomputes):
            kinds.append(_least(memory_use, is_alike, RECIPES_OF_EACH_MICRO_BATCH))
            kinds.append(_front(step_time_s, memory_use, is_alike))
    return np.unique(np.concatenate(kinds))


def _fastest_s(ranking: Ranking, min_fit_probability: float) -> float:
    fits = ranking.estimates.fit_probability >= min_fit_probability
    return float(ranking.estimates.step_time_s.min(where=fits, initial=np.inf))


def _least(
    figures: np.ndarray, is_eligible: np.ndarray, count: int = RECIPES_OF_EACH_KIND
) -> Indices:
    """Return the eligible rows with the least figures, in no order."""
    rows = np.flatnonzero(is_eligible)
    if len(rows) <= count:
        return rows
    return rows[np.argpartition(figures[rows], count)[:count]]


def _front(step_time_s: np.ndarray, memory_use: np.ndarray, is_eligible: np.ndarray) -> Indices:
    """Return the eligible rows that need less memory than every faster one."""
    rows = np.flatnonzero(is_eligible)
    rows = rows[np.argsort(step_time_s[rows])]
    least_so_far = np.minimum.accumulate(memory_use[rows])
    return rows[np.flatnonzero(memory_use[rows] == least_so_far)]


def _best_variants(tried: Ranking, variants: Variants, min_fit_probability: float) -> Indices:
    """Return the fastest row of each recipe and its variants that is likely enough to fit."""
    rows = np.flatnonzero(tried.estimates.fit_probability >= min_fit_probability)
    cost_s = tried.estimates.step_time_s * (1 + WORTH_A_SETTING * variants.changes)
    rows = rows[np.argsort(cost_s[rows], kind="stable")]
    _, firsts = np.unique(variants.origin[rows], return_index=True)
    return rows[firsts]
