"""Give the columns that several DataFrames share. A setting's column is named by its key."""

import math
from collections.abc import Mapping
from typing import Any

from autotune.planning.estimate import Estimate
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.tabular import Row

JOB_FIELDS = "seq_len", "global_batch", "adapter", "task", "packing"


def figures(entry: Mapping[str, Any], *keys: str) -> Row:
    """Return figures of a JSON entry. An unknown one is NaN, so that its column stays numeric."""
    return {key: math.nan if entry.get(key) is None else entry[key] for key in keys}


def speed_columns(entry: Mapping[str, Any]) -> Row:
    """Return the speed of a JSON entry, with the ends of its interval."""
    low, high = entry["tokens_per_s_per_device_interval"] or (math.nan, math.nan)
    return {
        **figures(entry, "tokens_per_s_per_device"),
        "low_tokens_per_s_per_device": low,
        "high_tokens_per_s_per_device": high,
        **figures(entry, "step_time_s", "mfu"),
    }


def problem_columns(problem: Problem) -> Row:
    """Return what is trained, and where."""
    cluster = problem.cluster
    return {
        "model": problem.model.name,
        "framework": problem.framework.name,
        "cluster": cluster.label,
        "cluster.device": cluster.device,
        "cluster.devices": cluster.devices,
        **{f"job.{name}": getattr(problem.job, name) for name in JOB_FIELDS},
    }


def setting_columns(problem: Problem, recipe: Recipe) -> Row:
    """Return what is trained, where and how."""
    return {
        **problem_columns(problem),
        "dp": problem.dp(recipe),
        "accumulation_steps": problem.accumulation_steps(recipe),
        **{f"recipe.{name}": value for name, value in recipe.values.items()},
    }


def technique_columns(problem: Problem, entry: Row) -> Row:
    """Return the marks of a speed that does not compare, if the problem has a plug-in."""
    marks = ("emulated", "needs_more_steps") if problem.plugins else ()
    return {name: entry[name] for name in marks}


def estimate_row(estimate: Estimate) -> Row:
    """Return a predicted recipe's name, its figures and its settings."""
    entry = estimate.to_json()
    return {
        "recipe": estimate.name,
        **speed_columns(entry),
        "tokens_per_s": estimate.tokens_per_s,
        **figures(entry, "peak_gib", "host_gib_per_node", "disk_gib_per_node", "fit_probability"),
        "fit": estimate.fit,
        "hours": math.nan if estimate.days is None else 24 * estimate.days,
        **figures(entry, "days", "cost", "cost_per_billion_tokens", "energy_kwh"),
        "time_evidence": entry["time_evidence"],
        "memory_evidence": entry["memory_evidence"],
        "corrected_by_runs": entry["corrected_by_runs"],
        **setting_columns(estimate.problem, estimate.recipe),
        **technique_columns(estimate.problem, entry),
    }
