"""Build a plan's page."""

import re
from collections.abc import Iterator, Sequence

from autotune.display.report import charts
from autotune.display.report.page import (
    Cell,
    Chart,
    Commands,
    Content,
    HtmlRow,
    Lines,
    Page,
    Table,
    Tile,
)
from autotune.display.report.recipe import breakdown_section, findings_section
from autotune.display.text.duration import days_range, duration_lines
from autotune.display.text.lines import Line
from autotune.display.text.pools import pool_lines
from autotune.display.text.predictions import (
    ESTIMATE_HEADERS,
    caveat_lines,
    clusters_without_recipe,
    count_recipes,
    describe_cluster_verdict,
    estimate_cells,
    evidence_sentence,
    fit_cell,
    limit_lines,
    pinned_arguments,
    risk_lines,
    training_figures,
    training_headers,
)
from autotune.display.text.problem import problem_sentence
from autotune.planning.cluster_plan import NO_EXPORT, ClusterPlan
from autotune.planning.estimate import Estimate
from autotune.planning.plan import Plan
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.units import counted, format_bytes, format_seconds, rounded

UNTESTED = "Everything", "`autotune sweep` runs trials. Saving and evaluation are not estimated"


def plan_page(plan: Plan, words: Sequence[str]) -> Page:
    """Return the page of a plan. The command to type next repeats the plan's `words`."""
    best = plan.answers[0]
    return Page(
        subject=problem_sentence(best.problem),
        kicker="Best by the prior: nothing was run",
        headline=best.label,
        tiles=list(_tiles(best)),
        sections={
            "Why it leads": [Lines(list(_summary_lines(plan)))],
            "Launch it": _launch_section(plan, words),
            "The best recipes": _recipes_section(plan),
            "Where time and memory go": breakdown_section({"best": (best.problem, best.recipe)}),
            "Sizing findings": findings_section(best.problem, best.recipe),
            "Not tested": [Lines([UNTESTED])],
        },
    )


def _tiles(best: Estimate) -> Iterator[Tile]:
    problem, prediction = best.problem, best.prediction
    low, high = map(rounded, best.speed_interval)
    yield Tile(
        rounded(prediction.tokens_per_s_per_device),
        "tokens/s/device",
        f"predicted, {INTERVAL:.0%} interval {low}-{high}",
    )
    yield Tile(
        format_bytes(prediction.peak_bytes),
        f"peak, of {problem.cluster.memory_in_words}",
        f"predicted, {fit_cell(best)}",
    )
    step = format_seconds(prediction.step_time_s)
    yield Tile(f"{best.mfu:.1%}", f"MFU, at {step} a step", "predicted")
    if duration := best.duration:
        yield Tile(
            rounded(duration.days),
            f"days, for {problem.job.tokens:.3g} tokens",
            f"predicted, {INTERVAL:.0%} interval {days_range(duration)}",
        )


def _summary_lines(plan: Plan) -> Iterator[Line]:
    best = plan.answers[0]
    best_cluster = next(cluster for cluster in plan.clusters if best in cluster.ranked)
    compares_clusters = len(plan.clusters) > 1
    yield "Ranked", count_recipes(best_cluster)
    if close := plan.fastest.too_close_to_call:
        others = counted(len(close), "other cluster" if compares_clusters else "other recipe")
        yield "Close", f"too close to call against {others}: only trials can order them"
    if best.duration:
        yield from duration_lines(best.duration)
    if compares_clusters and plan.cheapest:
        yield "Cheapest", describe_cluster_verdict(plan.cheapest)
    yield from pool_lines(best_cluster)
    yield from risk_lines(best_cluster)
    yield from limit_lines(best_cluster)
    yield from caveat_lines(plan.answers)
    for text in clusters_without_recipe(plan):
        yield "No recipe", text
    for note in plan.notes:
        yield "Note", note


def _launch_section(plan: Plan, words: Sequence[str]) -> list[Content]:
    best = plan.answers[0]
    is_refused = any(note.startswith(NO_EXPORT) for note in plan.notes)
    if len(plan.clusters) > 1 or best.problem.framework.target is None or is_refused:
        return []
    command = f"autotune export {pinned_arguments(words, best)}"
    return [Commands([("write its launch script", command)])]


def _recipes_section(plan: Plan) -> list[Content]:
    table = _estimates_table(plan.answers)
    if len(plan.clusters) > 1:
        return [table]
    return [_pareto_chart(plan.clusters[0]), table]


def _pareto_chart(plan: ClusterPlan) -> Chart:
    roles = dict.fromkeys(plan.front, "on the front")
    roles |= dict.fromkeys(plan.ranked, "listed")
    roles[plan.ranked[0]] = "best"
    points = [_point(estimate, role) for estimate, role in roles.items()]
    capacity_bytes = plan.cluster.most_memory_bytes
    return Chart(
        "Throughput against memory",
        "Predicted. The front is of all the recipes that should fit.",
        charts.speed_against_memory(points, points, capacity_bytes, capacity_bytes),
    )


def _point(estimate: Estimate, role: str) -> charts.Point:
    peak_bytes = estimate.prediction.peak_bytes
    speed = estimate.prediction.tokens_per_s_per_device
    tooltip = (
        f"{estimate.label}\n"
        f"{rounded(speed)} tokens/s/device, peak {format_bytes(peak_bytes)}, {fit_cell(estimate)}"
    )
    return charts.Point(peak_bytes, speed, tooltip=tooltip, role=role)


def _estimates_table(ranked: Sequence[Estimate]) -> Table:
    training_names = training_headers(ranked)
    headers = ["#", "cluster", "recipe", *ESTIMATE_HEADERS, "tokens/s", *training_names]
    rows = [_row(place, estimate, training_names) for place, estimate in enumerate(ranked, start=1)]
    return Table(headers, rows, f"{evidence_sentence(ranked)} Click a heading to sort.")


def _row(place: int, estimate: Estimate, training_names: Sequence[str]) -> HtmlRow:
    prediction = estimate.prediction
    sort_keys = (
        prediction.tokens_per_s_per_device,
        prediction.step_time_s,
        estimate.mfu,
        prediction.peak_bytes,
        prediction.fit_probability,
    )
    training = training_figures(estimate)
    cells = [
        Cell(str(place), place),
        Cell(estimate.problem.cluster.label),
        Cell(estimate.label),
        *map(Cell, estimate_cells(estimate), sort_keys),
        _number_cell(rounded(estimate.tokens_per_s)),
        *(_number_cell(training.get(name)) for name in training_names),
    ]
    return HtmlRow(cells, style="winner" if place == 1 else "")


def _number_cell(text: str | None) -> Cell:
    """Return a cell that sorts by the first number in its text, such as days before their range."""
    number = re.search(r"\d[\d.]*(e[+-]\d+)?", (text or "").replace(",", ""))
    return Cell(text, float(number[0])) if text and number else Cell("-")
