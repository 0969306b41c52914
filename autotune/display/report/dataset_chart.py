"""Draw how long a dataset's examples are, and where the job cuts them."""

import math
from collections import Counter

from autotune.display.report import charts
from autotune.display.report.axes import length_axis, length_mark
from autotune.display.report.charts import BLUE, ORANGE, PlotlyJson
from autotune.display.report.page import Chart
from autotune.planning.data_summary import DataSummary
from autotune.schema.dataset import ESTIMATED, precise_share

BINS_PER_DOUBLING = 6


def lengths_chart(summary: DataSummary) -> Chart:
    """Return a histogram of the lengths. Its axis is logarithmic, so one outlier does no harm."""
    dataset = summary.dataset
    cuts = {epoch.cut for epoch in summary.epochs if epoch.dataset == dataset}
    shortest_cut = min(cuts, key=lambda cut: cut.max_length)
    max_length = shortest_cut.max_length
    # One bin ends at the maximum length, so that no bar holds both whole and cut examples.
    counts = Counter(
        math.ceil(BINS_PER_DOUBLING * math.log2(max(1, length) / max_length))
        for length in dataset.example_lengths
    )

    def end_of(index: int) -> float:
        return float(max_length * 2 ** (index / BINS_PER_DOUBLING))

    def bars(name: str, colour: str, bins: list[int]) -> PlotlyJson:
        shares = [counts[index] / len(dataset.counted) for index in bins]
        starts, ends = [end_of(index - 1) for index in bins], [end_of(index) for index in bins]
        return {
            "type": "bar",
            "name": name,
            "x": starts,
            "y": shares,
            "offset": 0,
            "width": [end - start for start, end in zip(starts, ends, strict=True)],
            "marker": {"color": colour, "line": {"color": "white", "width": 0.5}},
            "hovertext": [
                f"{int(start) + 1:,}-{int(end):,} tokens: {precise_share(share)}"
                for start, end, share in zip(starts, ends, shares, strict=True)
            ],
            "hoverinfo": "text",
        }

    cut_name = f"cut at {max_length:,}: {precise_share(shortest_cut.examples_cut_share)}"
    series = [
        bars("kept whole", BLUE, [index for index in counts if index <= 0]),
        bars(cut_name, ORANGE, [index for index in counts if index > 0]),
    ]
    lengths = sorted(cut.max_length for cut in cuts)
    marks = [length_mark(length, f"{length:,}") for length in lengths]
    span = [end_of(min(counts) - 1), end_of(max(counts)), *lengths]
    figure = charts.figure(
        series,
        length_axis("tokens in an example", span),
        {"title": "share of the examples", "tickformat": ".0%"},
        height=320,
        barmode="overlay",
        shapes=[line for line, _ in marks],
        annotations=[label for _, label in marks],
    )
    caption = "Estimated from the size of the text" if dataset.tokenizer == ESTIMATED else "Counted"
    if dataset.is_sampled:
        caption += f", in a sample of {len(dataset.counted):,} of the {dataset.examples:,} examples"
    caption += f". The longest has {dataset.longest:,} tokens. A dashed line is a job's maximum."
    return Chart("The lengths of the examples", caption, figure, is_wide=True)
