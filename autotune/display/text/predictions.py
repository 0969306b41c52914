"""Predictions in words, for the terminal and the report alike."""

import math
import shlex
from collections.abc import Iterator, Sequence

from autotune.display.text.numerics import EMULATED
from autotune.display.text.problem import routing_of
from autotune.frameworks.legality import completed
from autotune.planning.estimate import Estimate
from autotune.planning.plan import WORTH_A_RISK, ClusterPlan, ClusterVerdict
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.recipe import LOW_PRECISIONS, Choice, as_typed
from autotune.schema.units import counted, format_bytes, format_seconds, rounded

SPEED_HEADER = f"tokens/s/device\n({INTERVAL:.0%} interval)"


def speed_cell(estimate: Estimate) -> str:
    low, high = estimate.speed_interval
    flag = "*" * bool(estimate.uncertainty.unlike)
    return f"{rounded(estimate.prediction.tokens_per_s_per_device)} ({rounded(low)}-{rounded(high)}){flag}"


def fit_cell(estimate: Estimate) -> str:
    return (
        f"{estimate.fit} {min(99, max(1, math.floor(100 * estimate.prediction.fit_probability)))}%"
    )


def figure_cells(estimate: Estimate) -> list[str]:
    prediction = estimate.prediction
    step, peak = format_seconds(prediction.step_time_s), format_bytes(prediction.peak_bytes)
    return [speed_cell(estimate), step, f"{estimate.mfu:.1%}", peak, fit_cell(estimate)]


def pinned(words: Sequence[str], estimate: Estimate) -> str:
    """A command's arguments, with the fewest overrides that give this recipe again."""
    kept = [word for word in words if not word.lstrip("+").startswith("recipe.")]
    stated: dict[str, Choice] = {"precision": estimate.problem.cluster.default_precision}
    while changes := estimate.recipe.changes_from(completed(estimate.problem, stated)):
        stated |= dict([next(iter(changes.items()))])
    return shlex.join(
        [*kept, *(f"recipe.{field}={as_typed(value)}" for field, value in stated.items())]
    )


def risk_lines(cluster: ClusterPlan) -> Iterator[tuple[str, str]]:
    best, safest = cluster.ranked[0], cluster.safest
    if safest and safest != best:
        loss = 1 - best.prediction.step_time_s / safest.prediction.step_time_s
        yield "Safer", f"{safest.label} is {loss:.1%} slower, and not borderline"
    if cluster.passed_over:
        skipped = counted(cluster.passed_over, "borderline recipe")
        yield "Skipped", f"{skipped} that would gain under {WORTH_A_RISK:.0%}"


def limit_lines(cluster: ClusterPlan) -> Iterator[tuple[str, str]]:
    if cluster.limit:
        yield "Limit", f"{cluster.limit.name}: {cluster.limit.message}"
    if cluster.lossy:
        gains = ", ".join(f"{each.setting} {each.gain:+.0%}" for each in cluster.lossy)
        yield "Lossy", f"{gains}. Each changes what is learned"


def doubt_lines(estimates: Sequence[Estimate]) -> Iterator[tuple[str, str]]:
    if routing := routing_of(estimates[0].problem):
        yield "Routing", routing
    if lossy := dict.fromkeys(
        choice for estimate in estimates for choice in estimate.recipe.lossy_choices
    ):
        low = any(
            each.recipe.precision in LOW_PRECISIONS and not each.emulated for each in estimates
        )
        peak = ". MFU is against each format's own peak" * low
        yield "Caution", f"what is learned changes with {' or '.join(lossy)}{peak}"
    if emulated := dict.fromkeys(
        estimate.recipe.format_name for estimate in estimates if estimate.emulated
    ):
        yield "Emulated", f"{', '.join(emulated)}: {EMULATED}"
    if unlike := dict.fromkeys(
        reason for estimate in estimates for reason in estimate.uncertainty.unlike
    ):
        yield (
            "* Unsure",
            f"no run that the prior was fitted to has {', or '.join(unlike)}, so the interval is wider",
        )


def training_figures(estimate: Estimate) -> dict[str, str]:
    """Those that the job's tokens and the cluster's price and power allow."""
    figures = {"days": estimate.days, "cost": estimate.cost, "kWh": estimate.energy_kwh}
    if not estimate.cost:
        figures["cost/Gtoken"] = estimate.cost_per_billion_tokens
    return {name: rounded(figure) for name, figure in figures.items() if figure}


def cluster_verdict(verdict: ClusterVerdict) -> str:
    close = ", ".join(each.problem.cluster.label for each in verdict.too_close_to_call)
    return verdict.winner.problem.cluster.label + f", but too close to call against {close}" * bool(
        close
    )
