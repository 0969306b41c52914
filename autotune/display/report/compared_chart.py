"""Draw the speeds of compared jobs or clusters, and the speed against a figure that is varied."""

from autotune.display.report import charts
from autotune.display.report.axes import LEGEND_WIDTH, SIDE_LEGEND, colour_of, log_axis
from autotune.display.report.charts import BLUE, GREEN, INK, PlotlyJson, Point, as_label
from autotune.display.report.page import Chart
from autotune.display.report.tooltips import estimate_tooltip
from autotune.display.text.row_names import row_name
from autotune.inputs.config.comparisons import typed_settings, typed_value
from autotune.inputs.config.keys import is_figure
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.figures import figure_of
from autotune.planning.plan import Plan
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.units import rounded

SPEED_TITLE = "tokens/s, on all devices"
EVIDENCE = f"Predicted, with {INTERVAL:.0%} intervals. Each has its own best recipe."


def what_if_chart(plan: Plan) -> Chart | None:
    """Return the speed against a figure of the cluster, or None if no figure is varied."""
    key = next(filter(is_figure, plan.compared_keys), None)
    if key is None:
        return None
    points_by_name: dict[str, list[Point]] = {}
    failed = []
    ticks = {}
    for planned in plan.clusters:
        place = None if planned.is_refused else figure_of(planned.cluster, key)
        if not place:
            continue
        ticks[place] = as_label(typed_value(key, planned.compared[key]))
        point = _point(plan, planned, place)
        if planned.ranked:
            points_by_name.setdefault(_line_name(plan, planned, key), []).append(point)
        else:
            failed.append(point)
    if len(ticks) < 2:
        return None

    series = []
    for index, (name, points) in enumerate(points_by_name.items()):
        points.sort(key=lambda point: point.x)
        marker = {"color": colour_of(index), "size": 9}
        line = charts.scatter_of(points, as_label(name, LEGEND_WIDTH), marker)
        series.append(line | {"mode": "lines+markers"})
    if failed:
        crosses = charts.scatter_of(failed, "no recipe", charts.FAILED_MARKER)
        series.append(crosses | {"cliponaxis": False})
    x_axis = log_axis(as_label(key), list(ticks), list(ticks)) | {"ticktext": list(ticks.values())}
    y_axis = {"title": SPEED_TITLE, "rangemode": "tozero"}
    figure = charts.figure(series, x_axis, y_axis, legend=SIDE_LEGEND, showlegend=True)
    caption = f"{EVIDENCE} Hover to see it."
    if any(planned.is_hypothetical for planned in plan.clusters):
        caption += " Hardware with a figure other than its own is hypothetical."
    return Chart(f"Speed against {key}", caption, figure, is_wide=True)


def speed_bars(plan: Plan) -> Chart:
    """Return a bar for each job or cluster that is compared, the fastest on top."""
    entries = sorted(plan.clusters, key=lambda entry: -_point(plan, entry, 0).y)
    points = [_point(plan, entry, 0) for entry in entries]
    chosen = plan.recommended if plan.compared_keys else entries[0]
    colours = [GREEN if entry is chosen else BLUE for entry in entries]
    intervals = [point.y_interval or (0, 0) for point in points]
    rows = list(range(len(points)))
    bars = {
        "type": "bar",
        "orientation": "h",
        "name": "speed",
        "x": [point.y for point in points],
        "y": rows,
        "hovertext": [as_label(point.tooltip) for point in points],
        "hoverinfo": "text",
        "marker": {"color": colours, "opacity": 0.8},
        "error_x": charts.error_bars(points) | {"color": INK},
    }
    figures: PlotlyJson = {
        "name": "figures",
        "x": [high for _, high in intervals],
        "y": rows,
        "mode": "text",
        "text": [f"  {rounded(point.y) if point.y else 'no recipe'}" for point in points],
        "textposition": "middle right",
        "hoverinfo": "skip",
    }
    names = [as_label(point.tag, LEGEND_WIDTH) for point in points]
    row_height = 18 + 14 * max(name.count("<br>") + 1 for name in names)
    figure = charts.figure(
        [bars, figures],
        {"title": SPEED_TITLE, "range": [0, 1.12 * max(high for _, high in intervals)]},
        {
            "range": [len(rows) - 0.5, -0.5],
            "tickvals": rows,
            "ticktext": [f"{name}  " for name in names],
            "showgrid": False,
            "zeroline": False,
        },
        height=80 + row_height * len(rows),
        showlegend=False,
    )
    return Chart("Speed, side by side", EVIDENCE, figure, is_wide=True)


def _point(plan: Plan, planned: ClusterPlan, place: float) -> Point:
    name = row_name(plan, planned)
    if not planned.ranked:
        return Point(place, 0, tooltip=f"{name}\n{planned.problem}", tag=name)
    best = planned.ranked[0]
    low, high = best.uncertainty.interval(best.tokens_per_s)
    heading = f"{name}\n{rounded(best.tokens_per_s)} tokens/s ({rounded(low)}-{rounded(high)})"
    tooltip = estimate_tooltip(heading, best)
    return Point(place, best.tokens_per_s, tooltip=tooltip, tag=name, y_interval=(low, high))


def _line_name(plan: Plan, planned: ClusterPlan, key: str) -> str:
    """Return the name of a plan's cluster and compared settings, but for the figure on the axis."""
    others = {name: value for name, value in planned.compared.items() if name != key}
    return " ".join([planned.cluster.label, *typed_settings(others)])
