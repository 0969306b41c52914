"""Draw a job's throughput against its number of devices."""

from collections.abc import Sequence

from autotune.display.report import charts
from autotune.display.report.axes import COLOURS, LEGEND_WIDTH, SIDE_LEGEND, colour_of, log_axis
from autotune.display.report.charts import PlotlyJson, Point, as_label
from autotune.display.report.page import Chart
from autotune.display.report.tooltips import estimate_tooltip
from autotune.inputs.config.comparisons import typed_settings
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.estimate import Estimate
from autotune.planning.plan import Plan
from autotune.planning.scaling import scaling_efficiency, scaling_series, with_neighbours
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.units import counted, rounded

MOST_LINES = len(COLOURS)


def scaling_chart(plan: Plan) -> Chart | None:
    """Return the chart of the counts that were asked about, or of one cluster's neighbours."""
    is_alone = len(plan.clusters) == 1 and not (plan.largest or plan.offers)
    clusters = with_neighbours(plan.clusters[0]) if is_alone else plan.clusters
    all_groups = scaling_series(clusters)
    if plan.offers:  # Offers of one size are already in the chart of costs.
        all_groups = [group for group in all_groups if len(group) > 1]
    groups = all_groups[:MOST_LINES]
    if not groups:
        return None
    series = []
    speeds = []
    for index, group in enumerate(groups):
        bests = [planned.ranked[0] for planned in group]
        points = [_point(best, bests[0]) for best in bests]
        name = _name(group[0])
        if len(groups) > 1 and len(group) > 1:  # Tags on several lines would collide.
            name += f": {points[-1].tag} at {points[-1].x:,}"
        linear = [(point.x, points[0].y * point.x / points[0].x) for point in points]
        series.append(charts.dotted_line(linear, "linear scaling") | {"showlegend": index == 0})
        series.append(_line(points, name, colour_of(index), len(groups) == 1))
        speeds += [speed for point in points for speed in point.y_interval or ()]
        speeds.append(linear[-1][1])

    counts = sorted({planned.cluster.devices for group in groups for planned in group})
    figure = charts.figure(
        series,
        log_axis("devices", counts, ticks=counts),
        log_axis("tokens/s, on all devices", speeds),
        height=380,
        legend=SIDE_LEGEND,
    )
    caption = (
        f"Predicted, with {INTERVAL:.0%} intervals. Each count has its own best recipe for the "
        "same global batch. The dotted line and the percentages are of linear scaling from the "
        "fewest devices."
    )
    if len(all_groups) > len(groups):
        caption += f" These are the {len(groups)} fastest of {len(all_groups)} kinds."
    if is_alone:
        caption += f" The plan is for {counted(plan.clusters[0].cluster.devices, 'device')}."
        caption += "".join(_why_missing(planned) for planned in clusters if not planned.ranked)
    return Chart("Scaling against devices", caption, figure, is_wide=True)


def _name(planned: ClusterPlan) -> str:
    cluster = planned.cluster
    name = f"{cluster.device} ({cluster.name})" if cluster.name else cluster.device
    return " ".join([name, *typed_settings(planned.compared)])


def _point(best: Estimate, fewest: Estimate) -> Point:
    cluster = best.problem.cluster
    low, high = best.uncertainty.interval(best.tokens_per_s)
    efficiency = f"{scaling_efficiency(best, fewest):.0%}"
    heading = (
        f"{cluster.label}\n{rounded(best.tokens_per_s)} tokens/s ({rounded(low)}-{rounded(high)}), "
        f"{efficiency} of linear scaling"
    )
    return Point(
        cluster.devices,
        best.tokens_per_s,
        tooltip=estimate_tooltip(heading, best),
        tag="" if best is fewest else efficiency,
        y_interval=(low, high),
    )


def _line(points: Sequence[Point], name: str, colour: str, is_tagged: bool) -> PlotlyJson:
    line = charts.scatter_of(points, as_label(name, LEGEND_WIDTH), {"color": colour, "size": 9})
    return line | {
        "mode": "lines+markers+text" if is_tagged else "lines+markers",
        "line": {"color": colour},
        "text": [f" {point.tag}" for point in points],
        "textposition": "bottom right",
        "textfont": {"color": colour},
        "cliponaxis": False,
    }


def _why_missing(planned: ClusterPlan) -> str:
    return f" On {counted(planned.cluster.devices, 'device')}, {planned.problem}."
