"""These are a trial's params, tags and metrics in MLflow. Their names are released."""

from dataclasses import replace
from typing import Any, NamedTuple

from autotune.schema.comparable import is_emulated, needs_more_steps
from autotune.schema.gate import GateResult
from autotune.schema.lossy_choices import lossy_settings
from autotune.schema.outcome import Outcome
from autotune.schema.request import Request
from autotune.schema.run import Step
from autotune.schema.trial import Trial
from autotune.schema.units import GIB

DESCRIPTION_TAG = "mlflow.note.content"
MAX_NOTE_LENGTH = 2000


class MetricPoint(NamedTuple):
    """A point is one value of a metric."""

    name: str
    value: float
    step: int


def points_at(step: int, values: dict[str, float | None]) -> list[MetricPoint]:
    """Return a point at this step for each value that is not None."""
    return [MetricPoint(name, value, step) for name, value in values.items() if value is not None]


def trial_params(request: Request, trial: Trial) -> dict[str, Any]:
    """Return the trial's recipe, what follows from it, and the model's searched fields."""
    problem = request.problem
    return {
        **trial.recipe.values,
        "dp": problem.dp(trial.recipe),
        "accumulation_steps": problem.accumulation_steps(trial.recipe),
        **replace(problem, model=trial.model).routing_json,
        **{f"model.{name}": value for name, value in request.shape_of(trial.model).items()},
    }


def trial_tags(request: Request, trial: Trial) -> dict[str, str | None]:
    """Return the tags that say how the trial ended, and what its figures' evidence is."""
    outcome = trial.outcome
    return {
        "status": outcome.status,
        "device_name": outcome.device_name,
        "time_evidence": outcome.figures.time_evidence if outcome.figures else None,
        "memory_evidence": outcome.memory_evidence,
        "trainer": outcome.trainer_name,
        "emulated": str(is_emulated(request.problem, trial.recipe)).lower(),
        "needs_more_steps": "true"
        if needs_more_steps(request.problem, trial.recipe.technique)
        else None,
        "lossy": " ".join(lossy_settings(trial.recipe, request.problem)) or None,
        "gate_by_loss_alone": "true" if trial.gate and trial.gate.by_loss_alone else None,
        "gate": trial.gate.verdict if trial.gate else None,
        DESCRIPTION_TAG: outcome.message[:MAX_NOTE_LENGTH],
    }


def trial_metrics(trial: Trial) -> list[MetricPoint]:
    """Return the trial's summary figures at step 0, and the curves of its steps and its gate."""
    prediction = trial.prediction
    summary = {
        "predicted_tokens_per_s_per_device": prediction.tokens_per_s_per_device,
        "predicted_step_time_s": prediction.step_time_s,
        "predicted_peak_gib": prediction.peak_bytes / GIB,
        "fit_probability": prediction.fit_probability,
        **measured_metrics(trial.outcome),
        **_proxy_metrics(trial.outcome),
        **_observed_metrics(trial.outcome),
        "device_s": trial.outcome.device_s,
    }
    points = points_at(0, summary)
    if trial.gate:
        points += _gate_points(trial.gate)
    for step in trial.outcome.steps:
        points += _step_points(step)
    return points


def measured_metrics(outcome: Outcome) -> dict[str, float | None]:
    """Return the outcome's speed and memory, or nothing if it has no figures."""
    figures = outcome.figures
    if figures is None:
        return {}
    return {
        "tokens_per_s_per_device": figures.tokens_per_s_per_device,
        "step_time_s": figures.step_time_s,
        "step_time_spread_s": figures.step_time_spread_s,
        "mfu": figures.mfu,
        "peak_gib": figures.peak_bytes / GIB,
    }


def _observed_metrics(outcome: Outcome) -> dict[str, float | None]:
    observed = outcome.observed
    if observed is None:
        return {}
    return {
        "tokens_per_step": observed.tokens_per_step,
        "padded_tokens_per_step": observed.padded_tokens_per_step,
        "data_wait_share": observed.data_wait_share,
        "loss_difference": observed.loss_difference,
    }


def _proxy_metrics(outcome: Outcome) -> dict[str, float]:
    """Return the memory that a proxy found the job to need, and a trace's by category."""
    sizes_bytes = {"needed": outcome.needed_bytes}
    if outcome.trace:
        for category, size_bytes in outcome.trace.fullest.memory_bytes.items():
            sizes_bytes[f"traced_{category}"] = size_bytes
    return {f"{name}_gib": size / GIB for name, size in sizes_bytes.items() if size}


def _gate_points(gate: GateResult) -> list[MetricPoint]:
    points = points_at(0, {f"gate_{name}": value for name, value in gate.numbers.items()})
    curves = {"gate_curve": gate.losses, "gate_reference_curve": gate.reference_losses[0]}
    for name, curve in curves.items():
        points += [MetricPoint(name, loss, step) for step, loss in enumerate(curve, start=1)]
    return points


def _step_points(step: Step) -> list[MetricPoint]:
    time_name = "warmup_time_s" if step.warmup else "time_s"
    values = {"loss": step.loss, "grad_norm": step.grad_norm, time_name: step.time_s}
    return points_at(step.number, values)
