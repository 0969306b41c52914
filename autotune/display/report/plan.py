"""A plan's page."""

from collections.abc import Sequence

from autotune.display.report import charts
from autotune.display.report.page import Cell, Chart, Commands, HtmlRow, Lines, Page, Table, Tile
from autotune.display.report.recipe import breakdown, findings
from autotune.display.text.predictions import (
    SPEED_HEADER,
    cluster_verdict,
    doubt_lines,
    figure_cells,
    fit_cell,
    limit_lines,
    pinned,
    risk_lines,
    training_figures,
)
from autotune.display.text.problem import describe
from autotune.frameworks.targets import TARGETS
from autotune.planning.estimate import Estimate
from autotune.planning.plan import NO_EXPORT, ClusterPlan, Plan
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.units import counted, format_bytes, format_seconds, rounded


def plan_page(plan: Plan, words: Sequence[str]) -> Page:
    """`words` are the plan's own arguments, for the commands to type next."""
    best, of_one_cluster = plan.answers[0], len(plan.clusters) == 1
    problem, prediction = best.problem, best.prediction
    own = next(each for each in plan.clusters if best in each.ranked)
    close = counted(
        len(plan.fastest.too_close_to_call), "other recipe" if of_one_cluster else "other cluster"
    )
    reasons = [
        (
            "Ranked",
            f"{counted(own.recipes_scored, 'legal recipe')}, of which {own.recipes_fitting:,} should fit",
        ),
        *[("Close", f"too close to call against {close}: only trials can order them")]
        * bool(plan.fastest.too_close_to_call),
        *(
            [("Cheapest", cluster_verdict(plan.cheapest))]
            if plan.cheapest and not of_one_cluster
            else []
        ),
        *risk_lines(own),
        *limit_lines(own),
        *doubt_lines(plan.answers),
        *(
            ("No recipe", f"{each.cluster.label}: {each.problem}")
            for each in plan.clusters
            if each.problem
        ),
        *(("Note", note) for note in plan.notes),
    ]
    launch = [("write its launch", f"autotune export {pinned(words, best)}")]
    has_export = problem.framework.name in TARGETS and not any(
        note.startswith(NO_EXPORT) for note in plan.notes
    )
    low, high = map(rounded, best.speed_interval)
    return Page(
        subject=f"{describe(problem)}, in {problem.framework.name}.",
        kicker="Best by the prior: nothing was run",
        headline=best.label,
        tiles=[
            Tile(
                rounded(prediction.tokens_per_s_per_device),
                "tokens/s/device",
                f"predicted, {INTERVAL:.0%} interval {low}-{high}",
            ),
            Tile(
                format_bytes(prediction.peak_bytes),
                f"peak, of {format_bytes(problem.cluster.memory_bytes)}",
                f"predicted, {fit_cell(best)}",
            ),
            Tile(
                f"{best.mfu:.1%}",
                f"MFU, at {format_seconds(prediction.step_time_s)} a step",
                "predicted",
            ),
            *(
                [
                    Tile(
                        rounded(best.days),
                        "days",
                        f"predicted, for {problem.job.tokens:.3g} tokens",
                    )
                ]
                if best.days
                else []
            ),
        ],
        sections={
            "Why it leads": [Lines(reasons)],
            "Launch it": [Commands(launch)] if of_one_cluster and has_export else [],
            "The best recipes": [*([_chart(own)] if of_one_cluster else []), _table(plan.answers)],
            "Where time and memory go": breakdown({"best": (problem, best.recipe)}),
            "Sizing findings": findings(problem, best.recipe),
            "Not tested": [
                Lines(
                    [
                        (
                            "Anything",
                            "`autotune sweep` runs trials. Saving and evaluation are not estimated",
                        )
                    ]
                )
            ],
        },
    )


def _chart(plan: ClusterPlan) -> Chart:
    kinds = (
        dict.fromkeys(plan.front, "on the front")
        | dict.fromkeys(plan.ranked, "listed")
        | {plan.ranked[0]: "best"}
    )
    points = []
    for each, kind in kinds.items():
        peak_bytes, speed = each.prediction.peak_bytes, each.prediction.tokens_per_s_per_device
        label = f"{each.label}\n{rounded(speed)} tokens/s/device, peak {format_bytes(peak_bytes)}, {fit_cell(each)}"
        points.append(charts.Point(peak_bytes, speed, "", label, kind))
    figure = charts.speed_against_memory(
        points, points, plan.cluster.memory_bytes, plan.cluster.memory_bytes
    )
    return Chart(
        "Throughput against memory",
        "Predicted. The front is of all the recipes that should fit.",
        figure,
    )


def _table(ranked: Sequence[Estimate]) -> Table:
    rows, extras = (
        [],
        list(dict.fromkeys(name for each in ranked for name in training_figures(each))),
    )
    for place, each in enumerate(ranked, start=1):
        known = each.prediction
        orders = (
            known.tokens_per_s_per_device,
            known.step_time_s,
            each.mfu,
            known.peak_bytes,
            known.fit_probability,
        )
        names = Cell(str(place), place), Cell(each.problem.cluster.label), Cell(each.label)
        totals = rounded(each.tokens_per_s), *(training_figures(each).get(name) for name in extras)
        cells = [Cell(text, float(text.replace(",", ""))) if text else Cell("-") for text in totals]
        rows.append(
            HtmlRow(
                [*names, *map(Cell, figure_cells(each), orders), *cells], "winner" * (place == 1)
            )
        )
    headers = [
        "#",
        "cluster",
        "recipe",
        SPEED_HEADER,
        "step",
        "MFU",
        "peak",
        "fit",
        "tokens/s",
        *extras,
    ]
    return Table(headers, rows, "Every figure is predicted. Click a heading to sort.")
