"""This module writes the run table, and a cluster file for a GPU that the catalogue lacks."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.schema.cluster import Cluster
from autotune.schema.units import GIB
from gpu_check.records import Case, Result

RUN_TABLE = "runs.csv"
CONFIG_DIR = "conf"
JOB_COLUMNS = ("seq_len", "global_batch", "adapter", "lora_rank")
CLUSTER_COLUMNS = ("device", "devices", "devices_per_node")


def write_run_table(folder: Path, finished: Sequence[tuple[Case, Result]]) -> None:
    """Write a row for each case that ran its recipe, with the prior's predictions."""
    rows = [
        _settings(case) | _figures(case, result) | _predictions(case)
        for case, result in finished
        if case.has_row
    ]
    if not rows:
        return
    with (folder / RUN_TABLE).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def write_cluster_file(folder: Path, cluster: Cluster, rates: Mapping[str, float]) -> None:
    """Write the preset through which `--config-dir` lets autotune read the run table's device."""
    values = {
        "device": cluster.device,
        "platform": cluster.platform,
        "devices": 1,
        "memory": f"{cluster.memory_bytes}B",
        "formats": list(cluster.formats),
        "blockwise_fp8": cluster.blockwise_fp8,
        "compute_capability": cluster.compute_capability,
        **rates,
    }
    path = folder / CONFIG_DIR / "cluster" / f"{cluster.device}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"# As scripts/check_gpu.py found it.\n{yaml.safe_dump(values, sort_keys=False)}",
        encoding="utf-8",
    )


def _settings(case: Case) -> dict[str, Any]:
    problem = case.run.problem
    job, cluster = problem.job, problem.cluster
    shape = {
        name: value
        for name, value in asdict(problem.model).items()
        if name not in ("name", "approximate")
    }
    return {
        "source": "check_gpu",
        "notes": case.name,
        "framework": problem.framework.name,
        "model": problem.model.name,
        **shape,
        **{name: getattr(job, name) for name in JOB_COLUMNS},
        **{name: getattr(cluster, name) for name in CLUSTER_COLUMNS},
        "device_memory_gib": cluster.memory_bytes / GIB,
        **case.run.recipe.values,
    }


def _figures(case: Case, result: Result) -> dict[str, Any]:
    step_time_s = result.step_time_s
    speed = case.run.problem.tokens_per_s_per_device(step_time_s) if step_time_s else None
    return {
        "status": result.status,
        "step_time_s": step_time_s,
        "tokens_per_s_per_device": speed,
        "peak_reserved_gib": None if result.peak_bytes is None else result.peak_bytes / GIB,
        "time_evidence": result.time_evidence if step_time_s else None,
        "memory_evidence": _memory_evidence(case, result),
    }


def _memory_evidence(case: Case, result: Result) -> str | None:
    if case.work == "slice":
        # It holds only a few layers, so its status does not show whether the whole job fits.
        return "projected"
    return result.memory_evidence if result.peak_bytes or result.status == "oom" else None


def _predictions(case: Case) -> dict[str, float]:
    """Return the columns that `autotune predict` adds."""
    problem = case.run.problem
    estimates = estimate_recipes(problem, Recipes.of([case.run.recipe]))
    speed = problem.tokens_per_s_per_device(estimates.step_time_s[0])
    return {
        "predicted_tokens_per_s_per_device": float(speed),
        "predicted_allocated_gib": float(estimates.allocated_bytes[0]) / GIB,
        "predicted_reserved_gib": float(estimates.reserved_bytes[0]) / GIB,
        "fit_probability": float(estimates.fit_probability[0]),
    }
