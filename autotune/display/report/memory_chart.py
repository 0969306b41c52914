"""Draw peak memory against the context length, with the devices' limit."""

from collections.abc import Sequence
from itertools import pairwise

from autotune.display.report import charts
from autotune.display.report.axes import (
    LEGEND_WIDTH,
    SIDE_LEGEND,
    colour_of,
    length_axis,
    length_mark,
    note_at,
)
from autotune.display.report.charts import RED, PlotlyJson, Point, as_label
from autotune.display.report.page import Cell, Chart, Content, HtmlRow, Table
from autotune.display.report.sections import figure_cell
from autotune.display.report.tooltips import estimate_tooltip
from autotune.display.text.largest import STEP_LABELS
from autotune.display.text.row_names import row_name
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.estimate import Estimate
from autotune.planning.memory_curves import (
    MemoryCurve,
    length_of,
    memory_curves,
    required_fit_probability,
)
from autotune.planning.plan import Plan
from autotune.schema.units import format_bytes, rounded

TITLE = "Memory against context length"
ROOM_ABOVE = 1.15
LABEL_ROOM = 1.6  # The labels of lengths that are closer than this factor would collide.


def memory_blocks(plan: Plan) -> list[Content]:
    """Return the chart, and a table of its recipes unless the plan shows them elsewhere."""
    curves = memory_curves(plan, _entries_by_rank(plan))
    if not curves:
        return []
    names = [_name(plan, curve) for curve in curves]
    chart = Chart(TITLE, _caption(plan, curves), _figure(curves, names), is_wide=True)
    has_steps = any(curve.step for curve in curves)
    if has_steps and not any(answer.is_length for answer in plan.largest):
        return [chart, _table(curves, names)]
    return [chart]


def _entries_by_rank(plan: Plan) -> list[ClusterPlan]:
    if plan.offers:
        # Offers of the same devices have the same curve, so only the cheapest gets one.
        entries: dict[tuple[object, ...], ClusterPlan] = {}
        for quote in plan.offers.quotes:
            cluster = quote.entry.cluster
            kind = cluster.device, cluster.devices, quote.entry.request.compared
            entries.setdefault(kind, quote.entry)
        return list(entries.values())
    if len(plan.clusters) == 1:
        return plan.clusters
    return [plan.entry_of(answer) for answer in plan.answers]


def _name(plan: Plan, curve: MemoryCurve) -> str:
    if len(plan.clusters) > 1:
        return row_name(plan, curve.entry)
    step = curve.step
    if step is None:
        return "your command" if curve.origin is curve.entry.yours else "best recipe"
    if step.name == "more_devices":
        return f"on {curve.origin.problem.cluster.devices:,} devices"
    if step.name == "plain":
        is_asked = any(answer.is_length for answer in plan.largest)
        return STEP_LABELS[step.name] if is_asked else "lower-memory recipe"
    return f"with {STEP_LABELS[step.name]}"


def _figure(curves: Sequence[MemoryCurve], names: Sequence[str]) -> PlotlyJson:
    capacities = [curve.entry.cluster.most_memory_bytes for curve in curves]
    if len(set(capacities)) == 1:
        unit_name, unit_bytes = charts.size_unit(capacities[0])
        units_bytes = [float(unit_bytes)] * len(curves)
        limit_text = f"limit: {format_bytes(capacities[0])}"
    else:  # As shares of their own devices, all the curves have one limit.
        unit_name, limit_text = "% of the device's", "limit"
        units_bytes = [capacity / 100 for capacity in capacities]
    limit = capacities[0] / units_bytes[0]
    series = []
    for index, curve in enumerate(curves):
        series += _series(curve, names[index], index, units_bytes[index])

    planned = sorted({curve.entry.request.problem.job.seq_len for curve in curves})
    lengths = [length_of(point) for curve in curves for point in curve.points]
    marks = [_limit_mark(limit, limit_text)]
    if len(planned) == 1:
        marks.append(length_mark(planned[0], f"planned: {planned[0]:,}"))
    elif all(longer >= LABEL_ROOM * shorter for shorter, longer in pairwise(planned)):
        marks += [length_mark(length, f"{length:,}") for length in planned]
    return charts.figure(
        series,
        length_axis("context length, tokens", [*lengths, *planned]),
        {"title": f"peak memory, {unit_name}", "range": [0, ROOM_ABOVE * limit]},
        height=420,
        legend=SIDE_LEGEND,
        showlegend=True,
        shapes=[line for line, _ in marks],
        annotations=[label for _, label in marks],
    )


def _series(curve: MemoryCurve, name: str, index: int, unit_bytes: float) -> list[PlotlyJson]:
    """Return the line while it fits safely, the dotted rest of it, and a dot between them."""
    colour = colour_of(index)
    safe = [point for point in curve.points if length_of(point) <= curve.longest]
    rest = [point for point in curve.points if length_of(point) >= curve.longest]
    reach = f"up to {curve.longest:,}" if safe else "never safe"
    legend = as_label(f"{name}: {reach}", LEGEND_WIDTH)

    def part(estimates: Sequence[Estimate], **style: object) -> PlotlyJson:
        points = [_point(name, estimate) for estimate in estimates]
        scatter = charts.scatter_of(points, legend, {"color": colour, "size": 10}, 1, unit_bytes)
        return scatter | {"legendgroup": str(index), "showlegend": False} | style

    return [
        part(safe, mode="lines", line={"color": colour, "width": 2.5}, showlegend=True),
        part(rest, mode="lines", line={"color": colour, "dash": "dot"}, showlegend=not safe),
        part(safe[-1:]),
    ]


def _point(name: str, estimate: Estimate) -> Point:
    length = length_of(estimate)
    tooltip = estimate_tooltip(f"{name}, at {length:,} tokens", estimate)
    return Point(length, estimate.prediction.peak_bytes, tooltip=tooltip)


def _limit_mark(height: float, text: str) -> tuple[PlotlyJson, PlotlyJson]:
    line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": height, "y1": height}
    label = note_at(0.005, height, text, RED, xref="paper", xanchor="left", yanchor="bottom")
    return line | {"line": {"color": RED, "width": 1.2}}, label


def _caption(plan: Plan, curves: Sequence[MemoryCurve]) -> str:
    chance = required_fit_probability(curves[0].entry)
    text = (
        "Predicted. Each curve keeps one recipe and one global batch, and its dot is the longest "
        f"length with a chance of {chance:.0%} to fit. That lies below the limit, by the runtime's "
        "share and the prediction's error."
    )
    if any(curve.last_safe and curve.last_safe.host_bytes for curve in curves):
        text += " With offload, the host's memory may run out first."
    model = curves[0].origin.problem.model
    if model.learned_positions:
        text += f" {model.name} has {model.learned_positions:,} positions."
    elif not plan.largest:
        text += " Only memory is judged, and not the context that the model was trained on."
    if len(plan.clusters) > 1 and not (plan.largest or plan.offers):
        text += " Slower recipes may reach further, and job.seq_len=max finds them."
    with_a_recipe = sum(bool(entry.ranked) for entry in plan.clusters)
    if with_a_recipe > len(curves):
        text += f" Only the {'cheapest kinds of device' if plan.offers else 'fastest'} are drawn."
    if without := len(plan.clusters) - with_a_recipe:
        text += f" Not drawn: {without} with no recipe."
    return text


def _table(curves: Sequence[MemoryCurve], names: Sequence[str]) -> Table:
    rows = []
    for curve, name in zip(curves, names, strict=True):
        speed = curve.last_safe.prediction.tokens_per_s_per_device if curve.last_safe else None
        cells = [
            Cell(name),
            figure_cell(f"{curve.longest:,}" if curve.longest else "-"),
            figure_cell(rounded(speed) if speed else "-"),
            Cell(curve.origin.name),
        ]
        rows.append(HtmlRow(cells))
    caption = ""
    if curves[0].entry.cluster.devices > 1:
        caption = "The steps keep the best recipe's tp, cp and ep. Others may reach further."
    return Table(["curve", "fits safely up to", "tokens/s/device there", "recipe"], rows, caption)
