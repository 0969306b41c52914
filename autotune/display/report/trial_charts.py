"""Chart a sweep's trials: how the search went, and how well each was predicted."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from autotune.display.report import charts
from autotune.display.report.charts import Point
from autotune.display.report.page import Chart, Content
from autotune.display.text.recipes import trial_name
from autotune.display.text.speeds import INTERVAL_HEADER, describe_speed
from autotune.schema.result import SweepResult
from autotune.schema.trial import Trial, figures_of
from autotune.schema.units import counted, format_bytes, format_seconds, format_share


def search_section(result: SweepResult) -> list[Content]:
    """Return the charts of speed against memory and against time, if any trial finished."""
    trials = sorted(result.rivals, key=lambda trial: trial.number)
    if not trials:
        return []
    # A trial that failed its repeat, or was only screened, is drawn but not compared.
    eligible = [trial for trial in trials if _role(result, trial) not in ("dropped", "screened")]
    return [_pareto_chart(result, trials, eligible), _progress_chart(result, trials, eligible)]


def _pareto_chart(result: SweepResult, trials: Sequence[Trial], eligible: Sequence[Trial]) -> Chart:
    points = {
        trial.number: _speed_point(result, trial, figures_of(trial).peak_bytes) for trial in trials
    }
    evidence = _either(figures_of(trial).evidence for trial in trials)
    caption = (
        f"Each recipe, {evidence}. {_bars_caption(result)}"
        f"The winner must leave the shaded {format_share(result.request.search.headroom)} free."
    )
    ooms = [trial for trial in result.failed if trial.outcome.status == "oom"]
    if ooms:
        caption += f" {len(ooms)} more ran out of memory."
    if result.set_apart:
        caption += f" Not ranked, and so not drawn: {counted(len(result.set_apart), 'trial')}."
    figure = charts.speed_against_memory(
        list(points.values()),
        [points[trial.number] for trial in eligible],
        result.problem.cluster.most_memory_bytes,
        result.request.most_peak_bytes,
    )
    return Chart("Throughput against memory", caption, figure)


def _progress_chart(
    result: SweepResult, trials: Sequence[Trial], eligible: Sequence[Trial]
) -> Chart:
    caption = "The line follows the fastest recipe that leaves that much free."
    if result.request.search.seeks_memory:
        caption += " The winner is chosen by memory, and not by speed."
    points = [_speed_point(result, trial, trial.number) for trial in trials]
    failed = [
        Point(trial.number, 0, tooltip=f"{trial_name(result, trial)}\n{trial.outcome.status}")
        for trial in result.failed
    ]
    figure = charts.best_so_far(points, _best_speeds(result, eligible), failed)
    return Chart("Best so far", caption, figure)


def _best_speeds(result: SweepResult, eligible: Sequence[Trial]) -> list[tuple[float, float]]:
    """Return trial numbers with the best speed up to each, carried on to the sweep's last trial."""
    trials = [trial for trial in eligible if result.has_headroom(trial)]
    if not trials:
        return []
    numbers = [trial.number for trial in trials]
    speeds = list(accumulate(map(_speed, trials), max))
    last_number = max(trial.number for trial in result.trials)
    return [*zip(numbers, speeds, strict=True), (last_number, speeds[-1])]


def prediction_section(result: SweepResult) -> list[Content]:
    """Return the charts of the trials' figures against their predictions.

    A figure that is itself predicted is left out, since it would only agree with itself.
    """
    timed = [trial for trial in result.rivals if figures_of(trial).time_evidence != "predicted"]
    sized = [trial for trial in result.ranked if figures_of(trial).memory_evidence != "predicted"]
    blocks: list[Content] = []
    if timed:
        blocks.append(_speed_prediction_chart(result, timed))
    if sized:
        blocks.append(_peak_prediction_chart(result, sized))
    return blocks


def _speed_prediction_chart(result: SweepResult, trials: Sequence[Trial]) -> Chart:
    points = [
        _speed_point(result, trial, trial.prediction.tokens_per_s_per_device) for trial in trials
    ]
    evidence = _either(figures_of(trial).time_evidence for trial in trials)
    figure = charts.against_the_prediction(points, "tokens/s/device", evidence)
    return Chart("Throughput", _error_caption(points), figure)


def _peak_prediction_chart(result: SweepResult, trials: Sequence[Trial]) -> Chart:
    points = [
        _point(result, trial, trial.prediction.peak_bytes, figures_of(trial).peak_bytes)
        for trial in trials
    ]
    evidence = _either(figures_of(trial).memory_evidence for trial in trials)
    unit_name, unit_bytes = charts.size_unit(max(point.y for point in points))
    figure = charts.against_the_prediction(points, f"peak, {unit_name}", evidence, unit_bytes)
    return Chart("Peak memory", _error_caption(points), figure)


def _error_caption(points: Sequence[Point]) -> str:
    errors = [abs(point.x / point.y - 1) for point in points if point.y] or [0]
    return (
        f"Median error {statistics.median(errors):.1%}, worst {max(errors):.1%}. "
        "Each was predicted before its trial, from the prior and the trials before it."
    )


def _bars_caption(result: SweepResult) -> str:
    if any(result.standing_of(trial).interval for trial in result.trials):
        return f"A bar is the {INTERVAL_HEADER} of its repeats, and a point with none is one run. "
    return "None was repeated. "


def _speed_point(result: SweepResult, trial: Trial, x: float) -> Point:
    point = _point(result, trial, x, _speed(trial))
    return replace(point, y_interval=result.standing_of(trial).interval)


def _point(result: SweepResult, trial: Trial, x: float, y: float) -> Point:
    figures = figures_of(trial)
    tooltip = (
        f"trial {trial.number}: {trial_name(result, trial)}\n"
        f"{describe_speed(result, trial)}, step {format_seconds(figures.step_time_s)}, "
        f"peak {format_bytes(figures.peak_bytes)}, {figures.evidence}"
    )
    return Point(x, y, tooltip=tooltip, tag=str(trial.number), role=_role(result, trial))


def _role(result: SweepResult, trial: Trial) -> str:
    """Return the trial's entry in a chart's legend."""
    if place := result.place_of(trial):
        return place
    if result.best:
        if figures_of(trial).time_evidence != figures_of(result.best).time_evidence:
            return "screened"
        if result.baseline and trial.number == result.baseline.number:
            return "baseline"
    return "pruned" if trial.outcome.status == "pruned" else "trial"


def _speed(trial: Trial) -> float:
    return figures_of(trial).tokens_per_s_per_device


def _either(words: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(words))
