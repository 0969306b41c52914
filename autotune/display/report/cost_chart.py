"""Draw the cost of each priced cluster against its hours."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from autotune.display.report import charts
from autotune.display.report.axes import log_axis, note_at
from autotune.display.report.charts import GREEN, GREY, INK, PlotlyJson, Point, as_label
from autotune.display.report.page import Chart
from autotune.display.report.tooltips import estimate_tooltip
from autotune.display.text.row_names import row_name
from autotune.planning.cluster_quotes import quotes_by_job
from autotune.planning.offers import Quote
from autotune.planning.plan import Plan
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.units import counted, rounded

UNBEATEN, BEATEN = "nothing beats it on both", "beaten on both"
MARKERS = {UNBEATEN: {"color": GREEN, "size": 12}, BEATEN: {"color": GREY, "size": 9}}
# Labels are placed by these sizes in pixels, which are about those of a page at its full width.
PLOT_WIDTH, PLOT_HEIGHT, LETTER_WIDTH, LINE_HEIGHT, GAP = 1000, 370, 7, 15, 5
LONGEST_LABEL = 40
# The intervals rise to the right, so the other two corners of a point are tried first.
CORNERS = (("left", "top"), ("right", "bottom"), ("left", "bottom"), ("right", "top"))


class Box(NamedTuple):
    """A box is the room that a label or a marker takes, in pixels from the lower left corner."""

    left: float
    bottom: float
    width: float
    height: float

    def overlaps(self, other: "Box") -> bool:
        """Return whether the two boxes share any room."""
        across = -other.width < other.left - self.left < self.width
        return across and -other.height < other.bottom - self.bottom < self.height


def cost_chart(plan: Plan) -> Chart | None:
    """Return the chart, or None unless two clusters have a price and a recipe."""
    jobs = quotes_by_job(plan)
    priced = [quote for job in jobs for quote in job.quotes]
    if len({quote.entry.cluster.label for quote in priced}) < 2:
        return None
    front = [quote for job in jobs for quote in job.worth_considering]
    points = [_point(plan, quote, quote in front) for quote in priced]
    intervals = [_interval(quote, quote in front) for quote in priced]
    series = [*intervals]
    for role in (BEATEN, UNBEATEN):
        if members := [point for point in points if point.role == role]:
            series.append(charts.scatter_of(members, role, MARKERS[role]))

    tokens = priced[0].estimate.problem.job.tokens
    amount = "the whole job" if tokens else "a billion tokens"
    currency = (
        f", {plan.offers.prices.currency}" if plan.offers and plan.offers.prices.currency else ""
    )
    x_axis = log_axis(f"hours for {amount}", [x for line in intervals for x in line["x"]])
    y_axis = log_axis(
        as_label(f"cost of {amount}{currency}"), [y for line in intervals for y in line["y"]]
    )
    labels = _labels(points, x_axis["range"], y_axis["range"])

    caption = (
        f"Predicted, at your prices. Each stroke is the {INTERVAL:.0%} interval: a run that takes "
        "longer also costs more."
    )
    if len(jobs) > 1:
        caption += " An offer is compared only with those for the same job."
    if not tokens:
        caption += " Add job.tokens for the whole job."
    if unlabelled := len(points) - len(labels):
        caption += f" Hover for the names of {counted(unlabelled, 'more point')}."
    if left_out := len(plan.clusters) - len(priced):
        caption += f" Not drawn: {left_out} with no price or no recipe."
    figure = charts.figure(series, x_axis, y_axis, height=460, annotations=labels)
    return Chart("Cost against hours", caption, figure, is_wide=True)


def _point(plan: Plan, quote: Quote, is_unbeaten: bool) -> Point:
    name = row_name(plan, quote.entry)
    low, high = quote.hours_interval
    price = quote.price_per_hour
    heading = (
        f"{name}\n{rounded(quote.hours)} hours ({rounded(low)}-{rounded(high)}), "
        f"cost {rounded(quote.cost)} ({rounded(price * low)}-{rounded(price * high)})"
    )
    return Point(
        quote.hours,
        quote.cost,
        tooltip=estimate_tooltip(heading, quote.estimate),
        tag=name if len(name) <= LONGEST_LABEL else f"{name[: LONGEST_LABEL - 1]}…",
        role=UNBEATEN if is_unbeaten else BEATEN,
    )


def _interval(quote: Quote, is_unbeaten: bool) -> PlotlyJson:
    return {
        "x": list(quote.hours_interval),
        "y": [quote.price_per_hour * hours for hours in quote.hours_interval],
        "name": "interval",
        "mode": "lines",
        "line": {"color": GREEN if is_unbeaten else GREY, "width": 1.5},
        "opacity": 0.45,
        "showlegend": False,
        "hoverinfo": "skip",
    }


def _labels(
    points: Sequence[Point], x_range: Sequence[float], y_range: Sequence[float]
) -> list[PlotlyJson]:
    """Return a label for each point that has a free corner. The unbeaten ones choose first."""
    places = {
        point: (PLOT_WIDTH * _share(point.x, x_range), PLOT_HEIGHT * _share(point.y, y_range))
        for point in sorted(points, key=lambda point: point.role != UNBEATEN)
    }
    taken = [Box(x - GAP + 1, y - GAP + 1, 2 * GAP - 2, 2 * GAP - 2) for x, y in places.values()]
    labels = []
    for point, (x, y) in places.items():
        width = LETTER_WIDTH * len(point.tag)
        for x_anchor, y_anchor in CORNERS:
            x_shift = GAP if x_anchor == "left" else -GAP
            y_shift = GAP if y_anchor == "bottom" else -GAP
            left = x + GAP if x_anchor == "left" else x - GAP - width
            bottom = y + GAP if y_anchor == "bottom" else y - GAP - LINE_HEIGHT
            box = Box(left, bottom, width, LINE_HEIGHT)
            if not 0 <= left <= PLOT_WIDTH - width or any(map(box.overlaps, taken)):
                continue
            taken.append(box)
            colour = GREEN if point.role == UNBEATEN else INK
            label = note_at(math.log10(point.x), math.log10(point.y), point.tag, colour)
            anchors = {"xanchor": x_anchor, "yanchor": y_anchor, "borderpad": 0}
            labels.append(label | anchors | {"xshift": x_shift, "yshift": y_shift})
            break
    return labels


def _share(value: float, log_range: Sequence[float]) -> float:
    low, high = log_range
    return (math.log10(value) - low) / (high - low)
