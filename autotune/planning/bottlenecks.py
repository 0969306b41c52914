"""What holds the best recipe back, and what giving up some fidelity would add."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autotune.frameworks.legality import adjusted, check_recipe, may_be_advised, unlaunchable
from autotune.planning.estimate import Estimate
from autotune.planning.ranking import Ranking
from autotune.priors.account import account_of
from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.predict import estimate_recipes
from autotune.schema.errors import BadInput
from autotune.schema.recipe import as_typed
from autotune.schema.units import format_bytes

SMALLEST_LIMIT = 0.1  # of the step; under it, the arithmetic itself is the limit
MORE_MEMORY = 2  # times the device's. With no limit at all, memory would always be what binds
WAITS = {
    "network": (("tp", "cp", "ep", "pp", "dp"), "waits for collectives"),
    "pipeline": (("bubble",), "is the pipeline filling and draining"),
    "host": (("launch",), "waits for the host to issue kernels"),
    "offload": (("offload",), "waits for offloaded tensors and the host's optimizer step"),
}
LOSSY_CHOICES: tuple[dict[str, Any], ...] = (
    *({"precision": name} for name in ("fp8", "mxfp8", "mxfp4", "nvfp4")),
    {"optimizer": "adamw8bit"},
    {"master_weights": False},
)
MOST_RECIPES_RETRIED = 4000
MOST_RECIPES_CHECKED = 100
SMALLEST_GAIN = 0.01


@dataclass(frozen=True)
class Bottleneck:
    name: str  # compute, memory, or one of WAITS
    message: str


@dataclass(frozen=True)
class LossyChoice:
    setting: str
    gain: float
    estimate: Estimate


def bottleneck_of(ranking: Ranking, best: Estimate) -> Bottleneck:
    """Whichever would shorten the step most if it were lifted."""
    step_s, estimates = best.prediction.step_time_s, ranking.estimates
    time_s = account_of(best.problem, best.recipe).time_s
    total_s = sum(time_s.values())  # the step, before any history corrects it
    limits = {
        (share := sum(time_s[part] for part in parts) / total_s): Bottleneck(
            name, f"{share:.0%} of the step {words}"
        )
        for name, (parts, words) in WAITS.items()
    }
    within_reach = estimates.fullness <= max(MORE_MEMORY, estimates.fullness.min())
    fastest = np.flatnonzero(
        within_reach & (estimates.step_time_s <= 1.02 * estimates.step_time_s[within_reach].min())
    )
    roomy = Estimate.of(ranking, int(fastest[np.argmin(estimates.reserved_bytes[fastest])]))
    limits[1 - roomy.prediction.step_time_s / step_s] = Bottleneck(
        "memory",
        f"{roomy.label} would be {step_s / roomy.prediction.step_time_s - 1:.0%} faster, but peaks at "
        f"{format_bytes(roomy.prediction.peak_bytes)}",
    )
    if max(limits) >= SMALLEST_LIMIT:
        return limits[max(limits)]
    busy = 1 - sum(time_s[part] for parts, _ in WAITS.values() for part in parts) / total_s
    return Bottleneck("compute", f"the devices compute for {busy:.0%} of the step")


def lossy_gains(ranking: Ranking, best: Estimate, min_fit_probability: float) -> list[LossyChoice]:
    """Each choice is tried on the recipes near the best and on the leanest of the faster ones, which it may let fit."""
    estimates, near = (
        ranking.estimates,
        ranking.fastest_first(min_fit_probability)[: MOST_RECIPES_RETRIED // 4],
    )
    step_s = float(
        estimates.step_time_s[near[0]]
    )  # like with like: the fastest, whether or not it is borderline
    faster = np.flatnonzero(estimates.step_time_s < step_s)
    faster = faster[np.argsort(estimates.reserved_bytes[faster])[:MOST_RECIPES_RETRIED]]
    candidates, gains = ranking.recipes.take(np.concatenate([near, faster])), []
    for choice in LOSSY_CHOICES:
        try:
            changes = adjusted(best.problem, best.recipe, choice).changes_from(best.recipe)
        except BadInput:
            continue
        recipes = candidates
        for field, value in changes.items():
            recipes = recipes.with_field(field, [value], np.zeros(len(recipes), np.intp))
        retried = Ranking(best.problem, recipes, ranking.pricing(best.problem, recipes))
        for row in retried.fastest_first(min_fit_probability)[:MOST_RECIPES_CHECKED]:
            estimate = Estimate.of(retried, row)
            gain = step_s / estimate.prediction.step_time_s - 1
            if gain < SMALLEST_GAIN:
                break
            if may_be_advised(
                best.problem, estimate.recipe, instead_of=(best.problem, best.recipe)
            ):
                [(field, value)] = choice.items()
                gains.append(LossyChoice(f"recipe.{field}={as_typed(value)}", gain, estimate))
                break
    gains += _unclipped_gain(ranking, step_s, min_fit_probability)
    return sorted(gains, key=lambda each: -each.gain)


def _unclipped_gain(
    ranking: Ranking, step_s: float, min_fit_probability: float
) -> list[LossyChoice]:
    """Without clipping, the recipes of one micro-batch can update in backward. A faster one may then fit."""
    problem, layouts = ranking.problem, Layouts(ranking.problem, ranking.recipes)
    promising = (layouts.micro_batches == 1) & (
        (ranking.estimates.step_time_s < step_s) | layouts.host_optimizer
    )
    if problem.job.grad_clip is None or not len(rows := np.flatnonzero(promising)):
        return []
    unclipped = replace(problem, job=replace(problem.job, grad_clip=None))
    recipes = ranking.recipes.take(rows).with_field(
        "optimizer_in_backward", [True], np.zeros(len(rows), np.intp)
    )
    retried = Ranking(unclipped, recipes, ranking.pricing(unclipped, recipes))
    for row in retried.fastest_first(min_fit_probability)[:MOST_RECIPES_CHECKED]:
        estimate = Estimate.of(retried, row)
        if (
            gain := step_s / estimate.prediction.step_time_s - 1
        ) >= SMALLEST_GAIN and steps_in_backward(estimate):
            return [
                LossyChoice("job.grad_clip=null recipe.optimizer_in_backward=true", gain, estimate)
            ]
    return []


def steps_in_backward(estimate: Estimate) -> Estimate | None:
    """The same recipe with its update in backward and no clipping, if that is legal."""
    problem = replace(estimate.problem, job=replace(estimate.problem.job, grad_clip=None))
    recipe = replace(estimate.recipe, optimizer_in_backward=True)
    try:
        check_recipe(problem, recipe)
    except BadInput:
        return None
    recipes = Recipes.of([recipe])
    return (
        None
        if unlaunchable(problem, recipe)
        else Estimate.of(Ranking(problem, recipes, estimate_recipes(problem, recipes)), 0)
    )
