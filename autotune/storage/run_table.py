"""A sweep as a run table: one run a row, with its model, job, cluster and recipe."""

import csv
import io
from typing import Any

from autotune.inputs.tables.csv_file import as_text
from autotune.inputs.tables.run_table import MODEL_COLUMNS
from autotune.schema.outcome import Trial
from autotune.schema.result import SweepResult
from autotune.schema.units import GIB


def run_table(result: SweepResult) -> str:
    rows = [_row(result, trial) for trial in result.trials]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return as_text(value) if isinstance(value, str) else value


def _row(result: SweepResult, trial: Trial) -> dict[str, Any]:
    problem, figures = result.problem_of(trial), trial.outcome.figures
    model, job, cluster = problem.model, problem.job, problem.cluster
    dropped = result.verdict and trial.number in result.verdict.dropped
    return {
        "source": "autotune",
        "group": result.out.resolve().name,
        "framework": problem.framework.name,
        "model": model.name,
        **{column: getattr(model, column) for column in MODEL_COLUMNS},
        "seq_len": job.seq_len,
        "global_batch": job.global_batch,
        "adapter": job.adapter,
        "lora_rank": job.lora_rank if job.adapter != "none" else None,
        "lora_targets": "+".join(job.lora_targets),
        "mean_length": job.lengths and round(job.lengths.mean, 2),
        "max_length": job.lengths and job.lengths.max,
        "packing": job.packing,
        "expert_imbalance": problem.routing_json.get("expert_imbalance"),
        "device": cluster.device,
        "devices": cluster.devices,
        "devices_per_node": cluster.devices_on_a_node,
        "device_memory_gib": cluster.memory_bytes / GIB,
        "nic_gbps_per_node": cluster.nic_gbps_per_node,
        "dp": problem.dp(trial.recipe),
        **trial.recipe.values,
        "status": "failed" if dropped or trial.outcome.of_host else trial.outcome.status,
        "step_time_s": figures and figures.step_time_s,
        "tokens_per_s_per_device": figures and figures.tokens_per_s_per_device,
        "peak_reserved_gib": figures and figures.peak_bytes / GIB,
        "memory_rank": figures and "max",
        "time_evidence": figures and figures.time_evidence,
        "memory_evidence": trial.outcome.memory_evidence,
        "emulated": problem.emulates(trial.recipe),
        "notes": f"trial={trial.number}",
    }
