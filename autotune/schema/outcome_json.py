"""Write an outcome as the JSON that `--json` prints. The keys are a released interface."""

from typing import Any

from autotune.schema.comparable import is_emulated, needs_more_steps
from autotune.schema.lossy_choices import lossy_settings
from autotune.schema.outcome import Figures, Outcome
from autotune.schema.problem import Problem
from autotune.schema.quantised import kept_in_bf16
from autotune.schema.recipe import Recipe
from autotune.schema.reports import Observed
from autotune.schema.run import Run, Step
from autotune.schema.units import GIB

FIGURE_KEYS = (
    "tokens_per_s_per_device",
    "step_time_s",
    "step_time_spread_s",
    "mfu",
    "cost_per_billion_tokens",
    "peak_gib",
    "host_gib_per_node",
    "disk_gib_per_node",
    "time_evidence",
)
"""These keys are null in the entry of a run that was neither ok nor pruned."""


def entry_json(problem: Problem, recipe: Recipe, outcome: Outcome) -> dict[str, Any]:
    """Return the `entry` document, which describes one recipe and what its run gave."""
    return {
        "recipe": recipe.to_json(),
        "dp": problem.dp(recipe),
        "accumulation_steps": problem.accumulation_steps(recipe),
        **problem.routing_json,
        "status": outcome.status,
        "message": outcome.message,
        **_figures_json(problem, outcome.figures),
        "memory_evidence": outcome.memory_evidence,
        "trainer": outcome.trainer_name,
        **_command_and_log_json(outcome),
        **_observed_json(outcome.observed),
        "device_s": outcome.device_s,
        "needed_gib": None if outcome.needed_bytes is None else outcome.needed_bytes / GIB,
        "trace": outcome.trace.to_json() if outcome.trace else None,
        "lossy_choices": lossy_settings(recipe, problem),
        "emulated": is_emulated(problem, recipe),
        "needs_more_steps": needs_more_steps(problem, recipe.technique),
        "kept_in_bf16": kept_in_bf16(problem, recipe),
        "device_name": outcome.device_name,
    }


def run_json(run: Run, outcome: Outcome) -> dict[str, Any]:
    """Return what training one recipe prints: its entry, and every step."""
    return {
        **entry_json(run.problem, run.recipe, outcome),
        "steps": [_step_json(step) for step in outcome.steps],
    }


def _step_json(step: Step) -> dict[str, Any]:
    return {
        "number": step.number,
        "loss": step.loss,
        "grad_norm": step.grad_norm,
        "time_s": step.time_s,
        "warmup": step.warmup,
        "peak_bytes": step.peak_bytes,
        "host_bytes": step.host_bytes,
        "disk_bytes": step.disk_bytes,
    }


def _figures_json(problem: Problem, figures: Figures | None) -> dict[str, Any]:
    if figures is None:
        return dict.fromkeys(FIGURE_KEYS)
    speed = figures.tokens_per_s_per_device
    return {
        "tokens_per_s_per_device": speed,
        "step_time_s": figures.step_time_s,
        "step_time_spread_s": figures.step_time_spread_s,
        "mfu": figures.mfu,
        "cost_per_billion_tokens": problem.cluster.cost_per_billion_tokens(speed),
        "peak_gib": figures.peak_bytes / GIB,
        "host_gib_per_node": figures.host_bytes / GIB,
        "disk_gib_per_node": figures.disk_bytes / GIB,
        "time_evidence": figures.time_evidence,
    }


def _command_and_log_json(outcome: Outcome) -> dict[str, str]:
    document = {}
    if outcome.launched:
        document["command"] = outcome.launched.command
    if outcome.log:
        document["log"] = outcome.log
    return document


def _observed_json(observed: Observed | None) -> dict[str, Any]:
    if observed is None:
        return {}
    return {
        "tokens_per_step": observed.tokens_per_step,
        "padded_tokens_per_step": observed.padded_tokens_per_step,
        "data_wait_share": observed.data_wait_share,
        "memory_measured_on": observed.memory_caveat or "the worst batch",
        "loss_difference": observed.loss_difference,
        "reweights_tokens": observed.reweights_tokens,
    }
