"""Build the axes, colours and labels that the charts of a plan's questions share."""

import math
from collections.abc import Sequence

from autotune.display.report.charts import BLUE, GREEN, INK, ORANGE, PlotlyJson, as_label

COLOURS = (GREEN, ORANGE, BLUE, "#8456b8", "#1596a8", "#c2508f", "#7d6a3c", "#4a5565")
# Long names need a line each, so this legend stands beside the plot.
SIDE_LEGEND = {"x": 1.02, "y": 1, "yanchor": "top", "tracegroupgap": 6}
LEGEND_WIDTH = 44
MOST_TICKS = 9


def colour_of(index: int) -> str:
    """Return the colour of a chart's series."""
    return COLOURS[index % len(COLOURS)]


def log_axis(
    title: str, values: Sequence[float], ticks: Sequence[float] = (), padding: float = 0.06
) -> PlotlyJson:
    """Return a logarithmic axis that holds the values. By default its ticks are round numbers."""
    low, high = math.log10(min(values)), math.log10(max(values))
    margin = max(padding * (high - low), 0.02)
    low, high = low - margin, high + margin
    ticks = ticks or _round_ticks(low, high)
    return {
        "title": title,
        "type": "log",
        "range": [low, high],
        "tickvals": list(ticks),
        "ticktext": [f"{tick:,.10g}" for tick in ticks],
    }


def length_axis(title: str, lengths: Sequence[float]) -> PlotlyJson:
    """Return a logarithmic axis of sequence lengths, with ticks at powers of two."""
    first, last = math.floor(math.log2(min(lengths))), math.ceil(math.log2(max(lengths)))
    stride = 1 + (last - first) // 11
    return log_axis(title, lengths, [2**power for power in range(first, last + 1, stride)], 0.02)


def length_mark(length: int, text: str) -> tuple[PlotlyJson, PlotlyJson]:
    """Return a dashed line at a length on that axis, and its label above the plot."""
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "x0": length, "x1": length}
    label = note_at(math.log10(length), 1, text, INK, yref="paper", yanchor="bottom")
    return line | {"line": {"color": INK, "width": 1, "dash": "dash"}}, label


def note_at(x: float, y: float, text: str, colour: str, **placement: object) -> PlotlyJson:
    """Return a text on the plot. On a logarithmic axis, plotly takes its place as a logarithm."""
    note = {"x": x, "y": y, "text": as_label(text), "showarrow": False, "font": {"color": colour}}
    return note | placement


def _round_ticks(low: float, high: float) -> list[float]:
    """Return the most round numbers that have room between two powers of ten."""
    ticks: list[float] = []
    for leads in ((1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8), (1, 2, 3, 5), (1, 3), (1,)):
        powers = range(math.floor(low), math.ceil(high) + 1)
        ticks = [lead * 10.0**power for power in powers for lead in leads]
        ticks = [tick for tick in ticks if low <= math.log10(tick) <= high]
        if len(ticks) <= MOST_TICKS:
            break
    return ticks
