"""These are the names, tags and metrics that the verdict gives to a sweep's runs in MLflow."""

from autotune.schema.request import Request
from autotune.schema.result import CONFIDENCE, SweepResult
from autotune.schema.trial import Trial, figures_of
from autotune.schema.units import counted, format_bytes
from autotune.storage.mlflow.trial_values import (
    DESCRIPTION_TAG,
    MAX_NOTE_LENGTH,
    MetricPoint,
    measured_metrics,
)

ROLE_TAG = "role"
PLACE_TAG = "place"
RANK_METRIC = "rank"
SINGLE_RUN_METRIC = "single_run_tokens_per_s_per_device"
FINAL_METRICS = "final_tokens_per_s_per_device", "final_interval_low", "final_interval_high"
COLOUR_TAG = "mlflow.runColor"  # the UI's dot beside a run's name, and its colour in charts
NAME_ENDINGS = {"winner": " ★ winner", "tie": " ☆ tie"}
COLOURS = {"winner": "#0a7d55", "tie": "#7cc4a4"}
PLACE_SENTENCES = {
    "winner": "The winner",
    "tie": "Tied with the winner, within the noise",
    "unconfirmed": "It may be as fast as the winner, but no repeats confirm that",
    "dropped": "Dropped, since it failed when run again",
}


def run_name(request: Request, trial: Trial, place: str | None = None) -> str:
    """Return the name of a trial's run, such as "03 mb4 zero1 bf16 ★ winner"."""
    ending = NAME_ENDINGS.get(place or "", "")
    return f"{trial.number:02} {request.label(trial.model, trial.recipe)}{ending}"


def in_rank_order(result: SweepResult) -> list[Trial]:
    """Return every trial: the winner, its ties, the rest by their figures, then those with none."""
    leaders = [
        trial
        for place in ("winner", "tie")
        for trial in result.ranked
        if result.place_of(trial) == place
    ]
    trials = [*leaders, *result.ranked, *result.failed, *result.trials, *result.retried]
    return list({trial.number: trial for trial in trials}.values())


def verdict_tags(result: SweepResult, trial: Trial) -> dict[str, str | None]:
    """Return the tags that the verdict decides for a trial. None means that it has no such tag."""
    place = result.place_of(trial)
    return {
        ROLE_TAG: _role(result, trial),
        PLACE_TAG: place,
        COLOUR_TAG: COLOURS.get(place or ""),
        "status": trial.outcome.status,
        DESCRIPTION_TAG: _trial_description(result, trial)[:MAX_NOTE_LENGTH] or None,
    }


def verdict_metrics(result: SweepResult, trial: Trial) -> dict[str, float | None]:
    """Return a trial's pooled figures, which take the place of its first run's."""
    standing = result.standing_of(trial)
    metrics = measured_metrics(trial.outcome)
    if trial.outcome.figures:
        metrics["repeats"] = len(standing.repeats)
    if standing.interval:
        values = figures_of(trial).tokens_per_s_per_device, *standing.interval
        metrics.update(zip(FINAL_METRICS, values, strict=True))
    return metrics


def single_run_points(result: SweepResult, trial: Trial) -> list[MetricPoint]:
    """Return the speed of each run of a trial that ran again. Step 0 is its first run."""
    runs = result.runs_of(trial)
    if len(runs) == 1:
        return []
    return [
        MetricPoint(SINGLE_RUN_METRIC, run.figures.tokens_per_s_per_device, step)
        for step, run in enumerate(runs)
        if run.figures
    ]


def sweep_description(result: SweepResult) -> str:
    """Return the parent run's description in Markdown: the winner, its rivals and the lessons."""
    lines = [
        f"- **Trial {trial.number}, `{result.label(trial)}`.** {_trial_description(result, trial)}"
        for trial in in_rank_order(result)
        if result.place_of(trial)
    ]
    if result.lessons:
        lines += ["", "Inferred from the trials, and not measured:", ""]
        lines += [f"- {lesson.sentence}" for lesson in result.lessons]
    return "\n".join(lines)


def _role(result: SweepResult, trial: Trial) -> str | None:
    if result.verdict is None:
        return None
    if trial.number == result.verdict.best.trial.number:
        return "winner"
    finalists = [finalist.trial.number for finalist in result.verdict.finalists]
    return "finalist" if trial.number in finalists else None


def _trial_description(result: SweepResult, trial: Trial) -> str:
    place = result.place_of(trial)
    if place is None:
        return trial.outcome.message
    figures, standing = figures_of(trial), result.standing_of(trial)
    speed = f"{figures.tokens_per_s_per_device:,.0f} tokens/s/device, {figures.time_evidence}"
    if standing.interval:
        low, high = standing.interval
        repeats = counted(len(standing.repeats), "repeat")
        speed += f" in {repeats} ({low:,.0f}-{high:,.0f} at {CONFIDENCE:.0%})"
    elif figures.time_evidence != "predicted":
        speed += " in a single run"
    text = f"{PLACE_SENTENCES[place]}: {speed}, peak {format_bytes(figures.peak_bytes)}."
    return f"{text} {trial.outcome.message}".rstrip()
