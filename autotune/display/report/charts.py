"""Figures for plotly.js. It reads tags in its texts, so each is escaped here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from autotune.schema.units import GIB, MIB

Figure = dict[str, Any]

GREEN, BLUE, ORANGE, GREY, RED = "#0a7d55", "#3b76c0", "#d9822b", "#8a94a3", "#b3362b"
MARKERS = {
    "winner": {"color": GREEN, "size": 17, "symbol": "star"},
    "best": {"color": GREEN, "size": 17, "symbol": "star"},
    "baseline": {"color": ORANGE, "size": 11, "symbol": "square"},
    "on the front": {"color": GREY, "size": 7},
    "pruned": {"color": GREY, "size": 9},
    "dropped": {"color": RED, "size": 9, "symbol": "circle-open"},
    "screened": {"color": BLUE, "size": 10, "symbol": "circle-open"},
}
USUAL_MARKER = {"color": BLUE, "size": 10}
HEIGHT = 340
SMALLEST_PART = 0.002  # of the whole


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    tag: str  # beside it
    label: str  # when pointed at
    kind: str  # its entry in the legend


def size_unit(size_bytes: float) -> tuple[str, int]:
    return ("GiB", GIB) if size_bytes >= GIB else ("MiB", MIB)


def speed_against_memory(
    points: Sequence[Point], rivals: Sequence[Point], limit_bytes: float, most_bytes: float
) -> Figure:
    """`x` is the peak in bytes. The Pareto front is of the `rivals`. From `most_bytes` on, too little is left free."""
    front: list[Point] = []
    for point in sorted(rivals, key=lambda point: (point.x, -point.y)):
        if not front or point.y > front[-1].y:
            front.append(point)
    name, unit = size_unit(limit_bytes)
    limit, peaks = limit_bytes / unit, [point.x / unit for point in points]
    whole_height = {"yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    low, high = 0.85 * min(limit, *peaks), 1.06 * max(limit, *peaks)
    steps = _line([(point.x / unit, point.y) for point in front], "Pareto front", shape="hv")
    return _figure(
        [steps, *_markers(points, x_unit=unit)],
        {"title": f"peak memory, {name}", "range": [low - 0.03 * (high - low), high]},
        _speed_axis(points),
        shapes=[
            {
                "type": "rect",
                "x0": most_bytes / unit,
                "x1": limit,
                "fillcolor": "#fbe9e7",
                "line": {"width": 0},
            }
            | whole_height,
            {"type": "line", "x0": limit, "x1": limit, "line": {"color": RED, "width": 1.5}}
            | whole_height,
        ],
        annotations=[
            {"x": limit, "y": 0, "yref": "paper", "text": "limit", "showarrow": False}
            | {"xanchor": "left", "yanchor": "bottom", "font": {"color": RED}}
        ],
    )


def best_so_far(
    points: Sequence[Point], best: Sequence[tuple[float, float]], failed: Sequence[Point]
) -> Figure:
    crosses = _trace(failed, "no figures", {"color": RED, "size": 9, "symbol": "x"}) | {
        "cliponaxis": False
    }
    last = max(point.x for point in (*points, *failed))
    return _figure(
        [
            _line(best, "best so far", shape="hv"),
            *_markers(points, tagged=False),
            *[crosses] * bool(failed),
        ],
        {
            "title": "trial",
            "dtick": 1 + last // 20,
            "tick0": 0,
            "range": [-0.5, last + 0.5],
            "zeroline": False,
        },
        _speed_axis(points),
    )


def against_the_prediction(
    points: Sequence[Point], name: str, evidence: str, unit: int = 1
) -> Figure:
    figures = [each / unit for point in points for each in (point.x, point.y)]
    low, high = 0.85 * min(figures), 1.1 * max(figures)
    return _figure(
        [
            _line([(low, low), (high, high)], "as predicted"),
            *_markers(points, x_unit=unit, y_unit=unit),
        ],
        {"title": f"predicted {name}", "range": [low, high]},
        {"title": f"{evidence} {name}", "range": [low, high]},
    )


def parts(
    parts_by_kind: Mapping[str, Mapping[str, float]], shown: Callable[[float], str]
) -> Figure:
    """A bar for each part of each kind of recipe, the first kind's largest part on top."""
    wholes = list(parts_by_kind.values())
    names = [
        name
        for name in sorted(wholes[0], key=lambda name: -wholes[0][name])
        if any(each[name] >= SMALLEST_PART * sum(each.values()) for each in wholes)
    ]
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": kind,
            "y": [escape(name) for name in names],
            "x": [sizes[name] for name in names],
            "text": [
                f"{shown(sizes[name])}, {sizes[name] / sum(sizes.values()):.0%}" for name in names
            ],
            "textposition": "outside",
            "constraintext": "none",
            "hoverinfo": "skip",
            "marker": {"color": MARKERS.get(kind, USUAL_MARKER)["color"]},
        }
        for kind, sizes in parts_by_kind.items()
    ]
    longest = max(max(each.values()) for each in wholes)
    return _figure(
        bars,
        {"visible": False, "range": [0, 1.45 * longest]},
        {"autorange": "reversed", "ticksuffix": "  ", "showgrid": False},
        height=50 + len(names) * (10 + 15 * len(wholes)),
        showlegend=len(wholes) > 1,
    )


def _speed_axis(points: Sequence[Point]) -> Figure:
    return {"title": "tokens/s/device", "range": [0, 1.18 * max(point.y for point in points)]}


def _line(corners: Sequence[tuple[float, float]], name: str, shape: str = "linear") -> Figure:
    line = {"color": GREY, "width": 1.5, "dash": "dot", "shape": shape}
    xs, ys = [x for x, _ in corners], [y for _, y in corners]
    return {"x": xs, "y": ys, "name": name, "mode": "lines", "line": line, "hoverinfo": "skip"}


def _markers(
    points: Sequence[Point], *, x_unit: int = 1, y_unit: int = 1, tagged: bool = True
) -> list[Figure]:
    """The winner is drawn last, on top."""
    traces = []
    for kind in sorted(
        dict.fromkeys(point.kind for point in points), key=lambda kind: kind in ("winner", "best")
    ):
        own = [point for point in points if point.kind == kind]
        trace = _trace(own, kind, MARKERS.get(kind, USUAL_MARKER), x_unit, y_unit)
        tags = {
            "mode": "markers+text",
            "text": [escape(point.tag) for point in own],
            "textposition": "top center",
        }
        traces.append(trace | tags if tagged else trace)
    return traces


def _trace(
    points: Sequence[Point], name: str, marker: Figure, x_unit: int = 1, y_unit: int = 1
) -> Figure:
    return {
        "x": [point.x / x_unit for point in points],
        "y": [point.y / y_unit for point in points],
        "hovertext": [
            "<br>".join(escape(line, quote=False) for line in point.label.splitlines())
            for point in points
        ],
        "hoverinfo": "text",
        "mode": "markers",
        "name": name,
        "marker": marker,
    }


def _figure(data: list[Figure], x_axis: Figure, y_axis: Figure, **layout: Any) -> Figure:
    def axis(settings: Figure) -> Figure:
        title = {"text": settings.get("title", ""), "standoff": 8}
        usual = {
            "automargin": True,
            "gridcolor": "#eceff2",
            "zerolinecolor": "#c8ced6",
            "separatethousands": True,
        }
        return usual | {"exponentformat": "none"} | settings | {"title": title}

    usual = {
        "height": HEIGHT,
        "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1c2430"},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "hovermode": "closest",
    }
    return {"data": data, "layout": usual | {"xaxis": axis(x_axis), "yaxis": axis(y_axis)} | layout}
