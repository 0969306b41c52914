"""Put predictions into words, for the terminal and the report alike."""

import math
import shlex
from collections.abc import Iterator, Sequence

from autotune.display.text.collectives import quantised_collectives_lines
from autotune.display.text.duration import assumed_lines, days_range, deadline_cell
from autotune.display.text.launch_needs import launch_lines
from autotune.display.text.lines import Line
from autotune.display.text.numerics import emulated_line, set_apart_lines
from autotune.display.text.problem import describe_routing
from autotune.display.text.recipes import nested_key_lines
from autotune.frameworks.legality import completed
from autotune.frameworks.vocabulary import advice_in_words, typed_in_words, uses_tool_keys
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.estimate import Estimate
from autotune.planning.lossy import LossyChoice
from autotune.planning.plan import ClusterVerdict, Plan
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.recipe import LOW_PRECISIONS, Choice, as_typed
from autotune.schema.units import counted, format_bytes, format_seconds, rounded

SPEED_HEADER = f"tokens/s/device\n({INTERVAL:.0%} interval)"
ESTIMATE_HEADERS = SPEED_HEADER, "step", "MFU", "peak", "fit"
# The least lead in speed for which a borderline recipe is shown beside the best.
WORTH_A_RISK = 0.03


def evidence_sentence(estimates: Sequence[Estimate]) -> str:
    """Return a sentence that says what these estimates rest on."""
    counts = {estimate.correction.runs if estimate.correction else 0 for estimate in estimates}
    times = ""
    if estimates and all(estimate.emulates_technique for estimate in estimates):
        times = " The times are the emulation's, and not the technique's."
    if counts == {0}:
        return f"Every figure is predicted.{times}"
    runs = counted(max(counts), "earlier run")
    if len(counts) > 1:
        runs = f"up to {runs}"
    return f"Every figure is predicted, and corrected by {runs}.{times}"


def speed_cell(estimate: Estimate) -> str:
    """Return the speed and its interval. A star marks a run unlike those behind the prior."""
    low, high = map(rounded, estimate.speed_interval)
    star = "*" if estimate.uncertainty.unlike else ""
    return f"{rounded(estimate.prediction.tokens_per_s_per_device)} ({low}-{high}){star}"


def fit_cell(estimate: Estimate) -> str:
    """Return whether the recipe fits, with a probability that never claims to be certain."""
    percent = math.floor(100 * estimate.prediction.fit_probability)
    return f"{estimate.fit} {min(99, max(1, percent))}%"


def estimate_cells(estimate: Estimate) -> list[str]:
    """Return an estimate's figures in the order of ESTIMATE_HEADERS."""
    return [
        speed_cell(estimate),
        format_seconds(estimate.prediction.step_time_s),
        f"{estimate.mfu:.1%}",
        format_bytes(estimate.prediction.peak_bytes),
        fit_cell(estimate),
    ]


def pinned_arguments(words: Sequence[str], estimate: Estimate) -> str:
    """Return a command's arguments, with the fewest overrides that give this recipe again."""
    problem = estimate.problem
    pinned: dict[str, Choice] = {"precision": problem.cluster.default_precision}
    # One field is pinned at a time, since it may change the defaults of the later ones.
    while changes := estimate.recipe.changes_from(completed(problem, pinned)):
        field = next(iter(changes))
        pinned[field] = changes[field]
    other_words = [word for word in words if not word.lstrip("+").startswith("recipe.")]
    overrides = [f"recipe.{field}={as_typed(value)}" for field, value in pinned.items()]
    return shlex.join([*other_words, *overrides])


def count_recipes(cluster: ClusterPlan) -> str:
    """Return, in words, how many recipes are legal on a cluster and how many should fit."""
    legal = counted(cluster.recipes_scored, "legal recipe")
    return f"{legal}, of which {cluster.recipes_fitting:,} should fit"


def risk_lines(cluster: ClusterPlan) -> Iterator[Line]:
    """Yield what it costs to avoid the recipes that only just fit."""
    best, safest = cluster.ranked[0], cluster.safest
    if safest and safest != best:
        slowdown = 1 - best.prediction.step_time_s / safest.prediction.step_time_s
        yield "Safer", f"{safest.name} is {slowdown:.1%} slower, and not borderline"
    if safest is None:
        yield "Risk", "no recipe fits safely, so try the best before you rely on it"
    if borderline := riskier(cluster):
        yield "Riskier", _describe_riskier(borderline, best)
    elif cluster.passed_over:
        skipped = counted(cluster.passed_over, "borderline recipe")
        yield "Skipped", f"{skipped} that would gain under {WORTH_A_RISK:.0%}"


def riskier(cluster: ClusterPlan) -> Estimate | None:
    """Return the borderline recipe to show beside the best, if one is enough faster."""
    if cluster.borderline and _gain(cluster.borderline, cluster.ranked[0]) >= WORTH_A_RISK:
        return cluster.borderline
    return None


def riskier_on_clusters(plan: Plan) -> list[str]:
    """Return each cluster that has such a recipe, with the recipe."""
    return [
        f"{entry.cluster.label}: {_describe_riskier(borderline, entry.ranked[0])}"
        for entry in plan.clusters
        if (borderline := riskier(entry))
    ]


def _describe_riskier(borderline: Estimate, best: Estimate) -> str:
    peak = format_bytes(borderline.prediction.peak_bytes)
    text = (
        f"{borderline.name} is {_gain(borderline, best):.0%} faster, but peaks at {peak}: "
        f"{fit_cell(borderline)} to fit"
    )
    unseen = [name for name in _unseen_features(borderline) if name not in _unseen_features(best)]
    if unseen:
        text += f". Its speed is unsure, since no published run has {', or '.join(unseen)}"
    return text


def _unseen_features(estimate: Estimate) -> list[str]:
    """Return what no published run has. Some of these are phrases, and some are settings."""
    return [
        name
        if " " in name or "=" not in name
        else typed_in_words(estimate.problem, name, estimate.recipe)
        for name in estimate.uncertainty.unlike
    ]


def _gain(estimate: Estimate, over: Estimate) -> float:
    return over.prediction.step_time_s / estimate.prediction.step_time_s - 1


def limit_lines(cluster: ClusterPlan) -> Iterator[Line]:
    """Yield the best recipe's bottleneck, and the lossy choices that would be faster."""
    if cluster.limit:
        yield "Limit", f"{cluster.limit.name}: {cluster.limit.message}"
    if cluster.lossy:
        # One choice may take several of a fine-tuning tool's keys.
        separator = "; " if uses_tool_keys(cluster.request.problem) else ", "
        gains = separator.join(map(_describe_lossy, cluster.lossy))
        yield "Lossy", f"{gains}. Each changes what is learned"


def _describe_lossy(choice: LossyChoice) -> str:
    advice = advice_in_words(choice.estimate.problem, choice.setting, choice.estimate.recipe)
    return f"{advice} {choice.gain:+.0%}"


def caveat_lines(estimates: Sequence[Estimate], yours: Estimate | None = None) -> Iterator[Line]:
    """Yield what these estimates assume, and where they are less certain."""
    yield from nested_key_lines(estimates)
    if routing := describe_routing(estimates[0].problem):
        yield "Routing", routing
    yield from launch_lines(estimates[0])
    durations = [estimate.duration for estimate in estimates if estimate.duration]
    yield from assumed_lines(durations)
    yield from _lossy_lines(estimates, yours.lossy_choices if yours else [])
    yield from quantised_collectives_lines(
        (estimate.problem, estimate.recipe) for estimate in estimates
    )
    emulated = [estimate.recipe.format_name for estimate in estimates if estimate.emulates_format]
    if emulated:
        yield emulated_line(emulated)
    yield from set_apart_lines((estimate.problem, estimate.recipe) for estimate in estimates)
    unseen = dict.fromkeys(name for estimate in estimates for name in _unseen_features(estimate))
    if unseen:
        features = ", or ".join(unseen)
        text = f"no run that the prior was fitted to has {features}, so the interval is wider"
        yield "* Unsure", text


def _lossy_lines(estimates: Sequence[Estimate], users_own: list[str]) -> Iterator[Line]:
    lossy = [choice for estimate in estimates for choice in estimate.lossy_choices]
    problem = estimates[0].problem
    lossy = [typed_in_words(problem, choice) for choice in lossy if choice not in users_own]
    if not lossy:
        return
    text = f"what is learned changes with {' or '.join(dict.fromkeys(lossy))}"
    precisions = {
        estimate.recipe.precision for estimate in estimates if not estimate.emulates_format
    }
    if not precisions.isdisjoint(LOW_PRECISIONS):
        text += ". MFU is against each format's own peak"
    yield "Caution", text


def training_figures(estimate: Estimate) -> dict[str, str]:
    """Return the days, cost and energy of the whole training run, as far as they are known."""
    figures = {"days": estimate.days, "cost": estimate.cost, "kWh": estimate.energy_kwh}
    if not estimate.cost:
        figures["cost/Gtoken"] = estimate.cost_per_billion_tokens
    texts = {name: rounded(figure) for name, figure in figures.items() if figure}
    if duration := estimate.duration:
        texts["days"] += f" ({days_range(duration)})"
        if duration.deadline_days:
            texts["deadline"] = deadline_cell(duration)
    return texts


def training_headers(estimates: Sequence[Estimate]) -> list[str]:
    """Return the names of the training figures that any of these estimates has."""
    names = [name for estimate in estimates for name in training_figures(estimate)]
    return list(dict.fromkeys(names))


def describe_cluster_verdict(verdict: ClusterVerdict) -> str:
    """Return the winning cluster's label, with those that are too close to call against it."""
    winner = verdict.winner.problem.cluster.label
    if not verdict.too_close_to_call:
        return winner
    close = ", ".join(estimate.problem.cluster.label for estimate in verdict.too_close_to_call)
    return f"{winner}, but too close to call against {close}"


def clusters_without_recipe(plan: Plan) -> list[str]:
    """Return each cluster that has no recipe, with the reason."""
    failed = [cluster_plan for cluster_plan in plan.clusters if cluster_plan.problem]
    return [f"{cluster_plan.cluster.label}: {cluster_plan.problem}" for cluster_plan in failed]
