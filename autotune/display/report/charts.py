"""Build figures for plotly.js. It reads HTML tags in its texts, so they are escaped here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from html import escape
from textwrap import wrap
from typing import Any

from autotune.schema.units import GIB, MIB

PlotlyJson = dict[str, Any]
"""A figure, or any part of one, as plotly.js reads it."""

GREEN, BLUE, ORANGE, GREY, RED = "#0a7d55", "#3b76c0", "#d9822b", "#8a94a3", "#b3362b"
INK = "#1c2430"
MARKERS_BY_ROLE = {
    "winner": {"color": GREEN, "size": 17, "symbol": "star"},
    "best": {"color": GREEN, "size": 17, "symbol": "star"},
    "tie": {"color": GREEN, "size": 11, "symbol": "diamond"},
    "unconfirmed": {"color": GREEN, "size": 10, "symbol": "diamond-open"},
    "baseline": {"color": ORANGE, "size": 11, "symbol": "square"},
    "yours": {"color": ORANGE, "size": 11, "symbol": "square"},
    "on the front": {"color": GREY, "size": 7},
    "pruned": {"color": GREY, "size": 9},
    "dropped": {"color": RED, "size": 9, "symbol": "circle-open"},
    "screened": {"color": BLUE, "size": 10, "symbol": "circle-open"},
}
DEFAULT_MARKER = {"color": BLUE, "size": 10}
FAILED_MARKER = {"color": RED, "size": 9, "symbol": "x"}
DEFAULT_AXIS = {
    "automargin": True,
    "gridcolor": "#eceff2",
    "zerolinecolor": "#c8ced6",
    "separatethousands": True,
    "exponentformat": "none",
}
DEFAULT_LAYOUT = {
    "height": 340,
    "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
    "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
    "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
    "hovermode": "closest",
}
# A part that is a smaller share of every whole gets no bar.
SMALLEST_SHARE = 0.002
TOOLTIP_WIDTH = 72


@dataclass(frozen=True)
class Point:
    """A point is one recipe or trial on a chart."""

    x: float
    y: float
    _: KW_ONLY
    tooltip: str
    tag: str = ""
    """The text that is written beside it."""
    role: str = ""
    """Its entry in the legend, which also chooses its marker."""
    y_interval: tuple[float, float] | None = None
    """The ends of its error bar."""


def size_unit(size_bytes: float) -> tuple[str, int]:
    """Return the name and the bytes of the unit that suits an axis of this size."""
    return ("GiB", GIB) if size_bytes >= GIB else ("MiB", MIB)


def speed_against_memory(
    points: Sequence[Point], eligible: Sequence[Point], capacity_bytes: float, most_bytes: float
) -> PlotlyJson:
    """Return a scatter plot with the Pareto front of the `eligible` points.

    A point's `x` is its peak in bytes. The band above `most_bytes`, where too little memory is
    left free, is shaded.
    """
    unit_name, unit_bytes = size_unit(capacity_bytes)
    capacity = capacity_bytes / unit_bytes
    peaks = [point.x / unit_bytes for point in points]
    low = 0.85 * min(capacity, *peaks)
    high = 1.06 * max(capacity, *peaks)
    front = [(point.x / unit_bytes, point.y) for point in _pareto_front(eligible)]
    return figure(
        [dotted_line(front, "Pareto front", shape="hv"), *_markers(points, x_unit=unit_bytes)],
        x_axis={"title": f"peak memory, {unit_name}", "range": [low - 0.03 * (high - low), high]},
        y_axis=_speed_axis(points),
        **_capacity_marks(most_bytes / unit_bytes, capacity),
    )


def _pareto_front(points: Sequence[Point]) -> list[Point]:
    """Return the points that are higher than all those to their left."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.x, -point.y)):
        if not front or point.y > front[-1].y:
            front.append(point)
    return front


def _capacity_marks(band_start: float, capacity: float) -> PlotlyJson:
    """Return the layout of a labelled line at the capacity, and of a shaded band before it."""
    up_to_capacity = {"x1": capacity, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    band = {"type": "rect", "x0": band_start, "fillcolor": "#fbe9e7", "line": {"width": 0}}
    line = {"type": "line", "x0": capacity, "line": {"color": RED, "width": 1.5}}
    label = {
        "text": "limit",
        "x": capacity,
        "y": 0,
        "yref": "paper",
        "xanchor": "left",
        "yanchor": "bottom",
        "showarrow": False,
        "font": {"color": RED},
    }
    return {"shapes": [band | up_to_capacity, line | up_to_capacity], "annotations": [label]}


def best_so_far(
    points: Sequence[Point], best: Sequence[tuple[float, float]], failed: Sequence[Point]
) -> PlotlyJson:
    """Return a plot of speed by trial number, with a step line through `best`."""
    series = [dotted_line(best, "best so far", shape="hv"), *_markers(points, tagged=False)]
    if failed:
        series.append(scatter_of(failed, "no figures", FAILED_MARKER) | {"cliponaxis": False})
    last_number = max(point.x for point in (*points, *failed))
    x_axis = {
        "title": "trial",
        "dtick": 1 + last_number // 20,
        "tick0": 0,
        "range": [-0.5, last_number + 0.5],
        "zeroline": False,
    }
    return figure(series, x_axis, _speed_axis(points))


def against_the_prediction(
    points: Sequence[Point], name: str, evidence: str, unit: int = 1
) -> PlotlyJson:
    """Return a plot of the figures `y` against their predictions `x`, with the diagonal."""
    values = [point.x / unit for point in points] + [point.y / unit for point in points]
    low, high = 0.85 * min(values), 1.1 * max(values)
    diagonal = dotted_line([(low, low), (high, high)], "as predicted")
    return figure(
        [diagonal, *_markers(points, x_unit=unit, y_unit=unit)],
        x_axis={"title": f"predicted {name}", "range": [low, high]},
        y_axis={"title": f"{evidence} {name}", "range": [low, high]},
    )


def breakdown_bars(
    parts_by_role: Mapping[str, Mapping[str, float]], format_part: Callable[[float], str]
) -> PlotlyJson:
    """Return a bar for each part of each recipe. The first recipe's largest part is on top."""
    breakdowns = list(parts_by_role.values())
    largest_first = sorted(breakdowns[0], key=lambda name: -breakdowns[0][name])
    names = [
        name
        for name in largest_first
        if any(parts[name] >= SMALLEST_SHARE * sum(parts.values()) for parts in breakdowns)
    ]
    longest = max(max(parts.values()) for parts in breakdowns)
    return figure(
        [_bars(role, parts, names, format_part) for role, parts in parts_by_role.items()],
        x_axis={"visible": False, "range": [0, 1.45 * longest]},
        y_axis={"autorange": "reversed", "ticksuffix": "  ", "showgrid": False},
        height=50 + len(names) * (10 + 15 * len(breakdowns)),
        showlegend=len(breakdowns) > 1,
    )


def _bars(
    role: str, parts: Mapping[str, float], names: Sequence[str], format_part: Callable[[float], str]
) -> PlotlyJson:
    total = sum(parts.values())
    lengths = [parts[name] for name in names]
    return {
        "type": "bar",
        "orientation": "h",
        "name": role,
        "y": [as_label(name) for name in names],
        "x": lengths,
        "text": [f"{format_part(length)}, {length / total:.0%}" for length in lengths],
        "textposition": "outside",
        "constraintext": "none",
        "hoverinfo": "skip",
        "marker": {"color": MARKERS_BY_ROLE.get(role, DEFAULT_MARKER)["color"]},
    }


def _speed_axis(points: Sequence[Point]) -> PlotlyJson:
    top = max(point.y_interval[1] if point.y_interval else point.y for point in points)
    return {"title": "tokens/s/device", "range": [0, 1.18 * top]}


def dotted_line(
    corners: Sequence[tuple[float, float]], name: str, shape: str = "linear"
) -> PlotlyJson:
    """Return a grey line through the corners, to compare the other series with."""
    return {
        "x": [x for x, _ in corners],
        "y": [y for _, y in corners],
        "name": name,
        "mode": "lines",
        "line": {"color": GREY, "width": 1.5, "dash": "dot", "shape": shape},
        "hoverinfo": "skip",
    }


def _markers(
    points: Sequence[Point], *, x_unit: int = 1, y_unit: int = 1, tagged: bool = True
) -> list[PlotlyJson]:
    """Return a series for each role. The winner's comes last, so that it is drawn on top."""
    roles = dict.fromkeys(point.role for point in points)
    series = []
    for role in sorted(roles, key=lambda role: role in ("winner", "best")):
        members = [point for point in points if point.role == role]
        scatter = scatter_of(
            members, role, MARKERS_BY_ROLE.get(role, DEFAULT_MARKER), x_unit, y_unit
        )
        if tagged:
            scatter["mode"] = "markers+text"
            scatter["text"] = [as_label(point.tag) for point in members]
            scatter["textposition"] = "top right" if "error_y" in scatter else "top center"
        series.append(scatter)
    return series


def scatter_of(
    points: Sequence[Point], name: str, marker: PlotlyJson, x_unit: int = 1, y_unit: float = 1
) -> PlotlyJson:
    """Return one series of markers, with the points' tooltips and error bars."""
    scatter = {
        "x": [point.x / x_unit for point in points],
        "y": [point.y / y_unit for point in points],
        "hovertext": [as_label(point.tooltip) for point in points],
        "hoverinfo": "text",
        "mode": "markers",
        "name": name,
        "marker": marker,
    }
    if any(point.y_interval for point in points):
        scatter["error_y"] = error_bars(points, y_unit) | {"color": marker["color"]}
    return scatter


def error_bars(points: Sequence[Point], y_unit: float = 1) -> PlotlyJson:
    """Return plotly's lengths above and below each point. None leaves a point without a bar."""
    above: list[float | None] = []
    below: list[float | None] = []
    for point in points:
        if point.y_interval:
            low, high = point.y_interval
            above.append((high - point.y) / y_unit)
            below.append((point.y - low) / y_unit)
        else:
            above.append(None)
            below.append(None)
    return {"array": above, "arrayminus": below, "symmetric": False, "thickness": 1, "width": 4}


def as_label(text: str, width: int = TOOLTIP_WIDTH) -> str:
    """Return any text so that plotly shows it as it is, in lines of at most `width` characters."""
    lines = [
        part for line in text.splitlines() for part in wrap(line, width, break_on_hyphens=False)
    ]
    # Plotly would show an escaped quotation mark as `&quot;`.
    return "<br>".join(escape(line, quote=False) for line in lines)


def figure(
    series: list[PlotlyJson], x_axis: PlotlyJson, y_axis: PlotlyJson, **layout: Any
) -> PlotlyJson:
    """Return a figure of these series, in the style that all charts share."""
    axes = {"xaxis": _axis(x_axis), "yaxis": _axis(y_axis)}
    return {"data": series, "layout": DEFAULT_LAYOUT | axes | layout}


def _axis(settings: PlotlyJson) -> PlotlyJson:
    title = {"text": settings.get("title", ""), "standoff": 8}
    return DEFAULT_AXIS | settings | {"title": title}
