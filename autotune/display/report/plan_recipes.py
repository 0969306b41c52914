"""Show the ranked recipes of one job on one cluster, and how to run the best."""

from collections.abc import Iterator, Sequence

from autotune.display.report import charts
from autotune.display.report.page import Cell, Chart, Commands, Content, HtmlRow, Lines, Table
from autotune.display.report.sections import figure_cell
from autotune.display.report.tooltips import estimate_tooltip
from autotune.display.text.duration import duration_lines, format_duration
from autotune.display.text.lines import Line
from autotune.display.text.pools import pool_lines
from autotune.display.text.predictions import (
    ESTIMATE_HEADERS,
    caveat_lines,
    count_recipes,
    estimate_cells,
    evidence_sentence,
    limit_lines,
    pinned_arguments,
    risk_lines,
    training_figures,
)
from autotune.display.text.recipes import estimate_names
from autotune.display.text.tuned import edit_lines
from autotune.display.text.yours import describe_yours, sweep_arguments
from autotune.frameworks.vocabulary import uses_tool_keys
from autotune.planning.cluster_plan import NO_EXPORT, ClusterPlan
from autotune.planning.duration import DAY_S
from autotune.planning.estimate import Estimate
from autotune.planning.plan import Plan
from autotune.schema.units import counted, rounded


def summary_section(plan: Plan) -> list[Content]:
    """Return why the best recipe leads, and what it assumes."""
    return [Lines(list(_summary_lines(plan)))]


def launch_section(plan: Plan, words: Sequence[str], command: Sequence[str]) -> list[Content]:
    """Return the edits to the user's command, or else the command that exports the best recipe."""
    [entry] = plan.clusters
    best = entry.ranked[0]
    if entry.yours:
        lines = list(edit_lines(entry.edits)) or [("Edit", "nothing: your command is the best")]
        sweep = f"autotune sweep {sweep_arguments(words, command)}"
        return [Lines(lines), Commands([("measure it, and write the edited files", sweep)])]
    is_refused = any(note.startswith(NO_EXPORT) for note in plan.notes)
    if best.problem.framework.target is None or is_refused:
        return []
    export = f"autotune export {pinned_arguments(words, best)}"
    return [Commands([("write its launch script", export)])]


def recipes_section(plan: Plan) -> list[Content]:
    """Return the chart of the Pareto front, and the table of the ranked recipes."""
    return [_pareto_chart(plan.clusters[0]), _estimates_table(plan.answers)]


def _summary_lines(plan: Plan) -> Iterator[Line]:
    [entry] = plan.clusters
    best = entry.ranked[0]
    yield "Ranked", count_recipes(entry)
    if close := plan.fastest.too_close_to_call:
        others = counted(len(close), "other recipe")
        yield "Close", f"too close to call against {others}: only trials can order them"
    if entry.yours:
        yield "Yours", describe_yours(entry.yours, best)
    if best.duration:
        yield from duration_lines(best.duration)
    yield from pool_lines(entry)
    yield from risk_lines(entry)
    yield from limit_lines(entry)
    yield from caveat_lines(plan.answers, entry.yours)
    for note in plan.notes:
        yield "Note", note


def _pareto_chart(entry: ClusterPlan) -> Chart:
    roles = dict.fromkeys(entry.front, "on the front")
    roles |= dict.fromkeys(entry.ranked, "listed")
    roles[entry.ranked[0]] = "best"
    points = [_point(estimate, role) for estimate, role in roles.items()]
    yours = [_point(entry.yours, "yours")] if entry.yours else []
    capacity_bytes = entry.cluster.most_memory_bytes
    return Chart(
        "Throughput against memory",
        "Predicted. The front is of all the recipes that should fit.",
        charts.speed_against_memory([*points, *yours], points, capacity_bytes, capacity_bytes),
    )


def _point(estimate: Estimate, role: str) -> charts.Point:
    prediction = estimate.prediction
    speed, tooltip = prediction.tokens_per_s_per_device, estimate_tooltip("", estimate)
    return charts.Point(prediction.peak_bytes, speed, tooltip=tooltip, role=role)


def _estimates_table(ranked: Sequence[Estimate]) -> Table:
    all_totals = list(map(_totals, ranked))
    total_names = list(dict.fromkeys(name for totals in all_totals for name in totals))
    shared, names = estimate_names(ranked)
    rows = []
    for place, (estimate, name) in enumerate(zip(ranked, names, strict=True), start=1):
        prediction, totals = estimate.prediction, all_totals[place - 1]
        sort_keys = (
            prediction.tokens_per_s_per_device,
            prediction.step_time_s,
            estimate.mfu,
            prediction.peak_bytes,
            prediction.fit_probability,
        )
        cells = [
            Cell(str(place), place),
            *map(Cell, estimate_cells(estimate), sort_keys),
            *(figure_cell(totals.get(header, "-")) for header in total_names),
            Cell(name),
        ]
        rows.append(HtmlRow(cells, style="winner" if place == 1 else ""))
    caption = f"{shared} {evidence_sentence(ranked)} Click a heading to sort.".lstrip()
    return Table(["#", *ESTIMATE_HEADERS, *total_names, "recipe"], rows, caption)


def _totals(estimate: Estimate) -> dict[str, str]:
    """Return the figures of all the devices and of the whole job, by their headers."""
    totals = {}
    if estimate.problem.cluster.devices > 1:
        totals["tokens/s"] = rounded(estimate.tokens_per_s)
    others = training_figures(estimate)
    if estimate.duration:
        # A tile has the best one's interval. Here it would leave no room for the recipe.
        totals["time"] = format_duration(estimate.duration.days * DAY_S)
        del others["days"]
    totals |= others
    if uses_tool_keys(estimate.problem):  # Its long keys need the room.
        totals.pop("tokens/s", None)
        totals.pop("kWh", None)
    return totals
