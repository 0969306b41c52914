"""The run table, and a cluster file for a GPU that the catalogue lacks."""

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

RUN_TABLE, CONFIG_DIR = "runs.csv", "conf"


def write_run_table(folder: Path, finished: Sequence[tuple[Case, Result]]) -> None:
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
        **rates,
    }
    path = folder / CONFIG_DIR / "cluster" / f"{cluster.device}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"# As scripts/check_gpu.py found it.\n{yaml.safe_dump(values, sort_keys=False)}",
        encoding="utf-8",
    )


def _settings(case: Case) -> dict[str, Any]:
    problem, job, cluster = case.run.problem, case.run.problem.job, case.run.problem.cluster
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
        **{
            name: getattr(job, name) for name in ("seq_len", "global_batch", "adapter", "lora_rank")
        },
        **{name: getattr(cluster, name) for name in ("device", "devices", "devices_per_node")},
        "device_memory_gib": cluster.memory_bytes / GIB,
        **case.run.recipe.values,
    }


def _figures(case: Case, result: Result) -> dict[str, Any]:
    step_time_s, peak_bytes = result.step_time_s, result.peak_bytes
    return {
        "status": result.status,
        "step_time_s": step_time_s,
        "tokens_per_s_per_device": step_time_s
        and case.run.problem.tokens_per_s_per_device(step_time_s),
        "peak_reserved_gib": peak_bytes and peak_bytes / GIB,
        "time_evidence": result.time_evidence if step_time_s else None,
        "memory_evidence": _memory_evidence(case, result),
    }


def _memory_evidence(case: Case, result: Result) -> str | None:
    if case.work == "slice":
        return "projected"  # it holds only a few layers, so its ending says nothing sure of whether the job fits
    return result.memory_evidence if result.peak_bytes or result.status == "oom" else None


def _predictions(case: Case) -> dict[str, float]:
    """Return the columns that `autotune predict` adds."""
    problem = case.run.problem
    estimates = estimate_recipes(problem, Recipes.of([case.run.recipe]))
    return {
        "predicted_tokens_per_s_per_device": float(
            problem.tokens_per_s_per_device(estimates.step_time_s[0])
        ),
        "predicted_allocated_gib": float(estimates.allocated_bytes[0]) / GIB,
        "predicted_reserved_gib": float(estimates.reserved_bytes[0]) / GIB,
        "fit_probability": float(estimates.fit_probability[0]),
    }
