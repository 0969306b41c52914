"""A sweep's trials as charts and tables."""

import statistics
from collections.abc import Sequence

from autotune.display.report import charts
from autotune.display.report.charts import Point
from autotune.display.report.page import Block, Cell, Chart, HtmlRow, Table
from autotune.display.text.trials import TRIAL_HEADERS, remarks_on, trial_cells
from autotune.display.text.verdict import INTERVAL, interval_of
from autotune.schema.result import SweepResult, Verdict, figures_of
from autotune.schema.trial import Trial, current_trials
from autotune.schema.units import format_bytes, format_seconds, format_share

LONGEST_NOTE = 400


def search_charts(result: SweepResult) -> list[Block]:
    if not (trials := sorted(result.ranked, key=lambda trial: trial.number)):
        return []
    request, sound = (
        result.request,
        [trial for trial in trials if _kind(result, trial) not in ("dropped", "screened")],
    )
    by_peak = {
        each.number: _point(result, each, figures_of(each).peak_bytes, _speed(each))
        for each in trials
    }
    rivals = [by_peak[each.number] for each in sound]
    clear = [trial for trial in sound if result.has_headroom(trial)]
    last = max(trial.number for trial in result.trials)
    best = [
        (each.number, max(_speed(one) for one in clear[: place + 1]))
        for place, each in enumerate(clear)
    ]
    failed = [
        Point(each.number, 0, "", f"{result.label(each)}\n{each.outcome.status}", "")
        for each in result.failed
    ]
    ooms = sum(each.outcome.status == "oom" for each in result.failed)
    evidence = " or ".join(dict.fromkeys(figures_of(trial).evidence for trial in trials))
    return [
        Chart(
            "Throughput against memory",
            f"Each trial's first run, {evidence}. The winner must leave the shaded "
            f"{format_share(request.search.headroom)} free."
            + f" {ooms} more ran out of memory."
            * bool(ooms),
            charts.speed_against_memory(
                list(by_peak.values()),
                rivals,
                result.problem.cluster.memory_bytes,
                request.most_peak_bytes,
            ),
        ),
        Chart(
            "Best so far",
            "The line follows the fastest first run that leaves that much free."
            + " Confirmation runs settle close ones." * bool(result.repeats)
            + " The winner is chosen by memory, and not by speed." * request.search.seeks_memory,
            charts.best_so_far(
                [_point(result, each, each.number, _speed(each)) for each in trials],
                [*best, *((last, speed) for _, speed in best[-1:])],
                failed,
            ),
        ),
    ]


def prediction_charts(result: SweepResult) -> list[Block]:
    """A figure that is itself predicted would agree with itself."""
    timed = [trial for trial in result.ranked if figures_of(trial).time_evidence != "predicted"]
    sized = [trial for trial in result.ranked if figures_of(trial).memory_evidence != "predicted"]
    blocks: list[Block] = []
    if speeds := [
        _point(result, each, each.prediction.tokens_per_s_per_device, _speed(each))
        for each in timed
    ]:
        evidence = " or ".join(dict.fromkeys(figures_of(trial).time_evidence for trial in timed))
        blocks.append(
            Chart(
                "Throughput",
                _errors(speeds),
                charts.against_the_prediction(speeds, "tokens/s/device", evidence),
            )
        )
    if peaks := [
        _point(result, each, each.prediction.peak_bytes, figures_of(each).peak_bytes)
        for each in sized
    ]:
        evidence = " or ".join(dict.fromkeys(figures_of(trial).memory_evidence for trial in sized))
        name, unit = charts.size_unit(max(point.y for point in peaks))
        blocks.append(
            Chart(
                "Peak memory",
                _errors(peaks),
                charts.against_the_prediction(peaks, f"peak, {name}", evidence, unit),
            )
        )
    return blocks


def finalists_table(result: SweepResult, verdict: Verdict) -> Table:
    rows = [
        HtmlRow(
            [
                Cell(str(each.trial.number), each.trial.number),
                Cell(result.label(each.trial)),
                Cell(f"{_speed(each.trial):,.0f}", _speed(each.trial)),
                Cell(interval_of(each), each.interval[0] if each.interval else None),
                Cell("  ".join(f"{speed:,.0f}" for speed in each.repeats), len(each.repeats)),
                Cell(format_bytes(peak_bytes := figures_of(each.trial).peak_bytes), peak_bytes),
            ],
            style="winner" * (each.trial.number == verdict.best.trial.number),
        )
        for each in verdict.finalists
    ]
    caption = "The finalists ran again in turn, and these figures are of those repeats alone."
    return Table(
        ["trial", "finalist", "tokens/s\n/device", INTERVAL, "repeats", "peak"], rows, caption
    )


def trials_table(result: SweepResult) -> Table:
    superseded = [trial for trial in result.trials if trial not in current_trials(result.trials)]
    rows = [_row(result, trial) for trial in (*result.ranked, *result.failed, *superseded)]
    headers = [
        "trial",
        "recipe",
        "status",
        *TRIAL_HEADERS,
        "predicted\ntokens/s",
        "predicted\npeak",
    ]
    return Table(headers, rows, "Each trial's first run. Click a heading to sort.", name_column=1)


def _row(result: SweepResult, trial: Trial) -> HtmlRow:
    outcome, figures, prediction = trial.outcome, trial.outcome.figures, trial.prediction
    texts = trial_cells(trial)
    orders: list[float | None] = [None, None, None, None, outcome.needed_bytes, None]
    if figures:
        spread = figures.step_time_spread_s and figures.step_time_spread_s / figures.step_time_s
        orders = [
            figures.tokens_per_s_per_device,
            figures.step_time_s,
            spread,
            figures.mfu,
            figures.peak_bytes,
            None,
        ]
    else:
        texts[0] = ""  # its status, which has a column of its own here
    is_winner = result.best is not None and result.best.number == trial.number
    cases = (
        each.name
        for each in result.request.cases
        if (each.model, each.recipe) == (trial.model, trial.recipe)
    )
    remarks = ", ".join(filter(None, [*cases, "winner" * is_winner, remarks_on(result, trial)]))
    log = f"Log: {outcome.log}" if outcome.log and not figures else ""
    cells = [
        Cell(str(trial.number), trial.number),
        Cell(result.label(trial)),
        Cell(outcome.status),
        *map(Cell, texts, orders),
        Cell(f"{prediction.tokens_per_s_per_device:,.0f}", prediction.tokens_per_s_per_device),
        Cell(format_bytes(prediction.peak_bytes), prediction.peak_bytes),
    ]
    note = " ".join(filter(None, [remarks if figures else outcome.message[:LONGEST_NOTE], log]))
    return HtmlRow(cells, "winner" if is_winner else "" if figures else "failed", note)


def _speed(trial: Trial) -> float:
    return figures_of(trial).tokens_per_s_per_device


def _kind(result: SweepResult, trial: Trial) -> str:
    best, baseline = result.best, result.baseline
    kinds = {
        "winner": best and best.number == trial.number,
        "dropped": result.verdict and trial.number in result.verdict.dropped,
        "screened": best and figures_of(best).time_evidence != figures_of(trial).time_evidence,
        "baseline": baseline and baseline.number == trial.number,
        "pruned": trial.outcome.status == "pruned",
    }
    return next((kind for kind, holds in kinds.items() if holds), "trial")


def _point(result: SweepResult, trial: Trial, x: float, y: float) -> Point:
    figures = figures_of(trial)
    label = (
        f"trial {trial.number}: {result.label(trial)}\n{_speed(trial):,.0f} tokens/s/device, step "
        f"{format_seconds(figures.step_time_s)}, peak {format_bytes(figures.peak_bytes)}, {figures.evidence}"
    )
    return Point(x, y, str(trial.number), label, _kind(result, trial))


def _errors(points: Sequence[Point]) -> str:
    errors = [abs(point.x / point.y - 1) for point in points if point.y] or [0]
    return (
        f"Median error {statistics.median(errors):.1%}, worst {max(errors):.1%}. "
        "Each was predicted before its trial, from the prior and the trials before it."
    )
