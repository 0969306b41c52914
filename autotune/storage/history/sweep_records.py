"""Read the trials that a sweep wrote to MLflow. Their parent run has the problem."""

import statistics
from collections.abc import Mapping

from autotune.inputs.history.records import Columns, RunRecord, Subject
from autotune.inputs.sizes import parse_bytes
from autotune.inputs.tables.columns import (
    CLUSTER_COLUMNS,
    JOB_COLUMNS,
    MODEL_COLUMNS,
    SETTINGS_BY_GIB_COLUMN,
)
from autotune.schema import signs
from autotune.schema.errors import BadInput
from autotune.schema.recipe import EXTRA_PREFIX, RECIPE_FIELDS
from autotune.schema.units import GIB
from autotune.storage.history.mlflow_store import StoredRun, param_value

RESULT_TAGS = ("status", "time_evidence", "memory_evidence", "emulated")


def trial_record(trial: StoredRun, parent: StoredRun | None, subject: Subject) -> RunRecord:
    """Return what a trial's run and its sweep's state, or raise BadInput."""
    if parent is None or "model.hidden" not in parent.params:
        raise BadInput("Its sweep has not ended, and so has not logged its settings.")
    if "model.name" in trial.params:
        raise BadInput("It is a case with a model of its own. Name its sweep's folder.")
    if "cluster.pools" in parent.params:
        raise BadInput("MLflow does not hold its mixed cluster whole. Name its sweep's folder.")
    settings = {**parent.params, **trial.params}
    columns = {
        "framework": settings.get("framework.name"),
        **_model(_section(settings, "model"), subject),
        **_job(_section(settings, "job")),
        **_cluster(_section(settings, "cluster")),
        **_recipe(trial.params),
        **{name: trial.tags.get(name) for name in RESULT_TAGS},
        "tokens_per_s_per_device": trial.metrics.get("tokens_per_s_per_device"),
        "peak_reserved_gib": trial.metrics.get("peak_gib"),
    }
    message = trial.tags.get("mlflow.note.content", "")
    is_on_gpus = settings.get("cluster.platform") != "cpu"
    if is_on_gpus and signs.HOST_OUT_OF_MEMORY.search(message):
        columns["status"] = "failed"  # which says nothing of the device's memory
    return RunRecord(columns=columns, has_recipe=True)


def _section(params: Mapping[str, str], name: str) -> Columns:
    prefix = f"{name}."
    return {
        key.removeprefix(prefix): param_value(text)
        for key, text in params.items()
        if key.startswith(prefix)
    }


def _model(section: Columns, subject: Subject) -> Columns:
    model = {name: section.get(name) for name in MODEL_COLUMNS}
    if not model["architecture"]:
        return model
    # Such a model is its profile, which is too long for a param.
    own = subject.common(MODEL_COLUMNS)
    if all(own.get(name) == model[name] for name in ("architecture", "layers", "hidden", "vocab")):
        return own
    raise BadInput(f"MLflow does not hold its {model['architecture']}. Name its sweep's folder.")


def _job(section: Columns) -> Columns:
    job = {name: section.get(name) for name in JOB_COLUMNS}
    if lengths := section.get("lengths"):
        job["mean_length"] = round(statistics.fmean(lengths["strata"]), 2)
        job["max_length"] = lengths["max"]
    if job["adapter"] == "none":
        del job["lora_rank"]
    return job


def _cluster(section: Columns) -> Columns:
    cluster = {name: section.get(name) for name in CLUSTER_COLUMNS}
    cluster["devices_per_node"] = min(section["devices"], section["devices_per_node"])
    for column, setting in SETTINGS_BY_GIB_COLUMN.items():
        if section.get(setting):
            cluster[column] = parse_bytes(f"cluster.{setting}", section[setting]) / GIB
    return cluster


def _recipe(params: Mapping[str, str]) -> Columns:
    return {
        name: None if text == "None" else text
        for name, text in params.items()
        if name in RECIPE_FIELDS or name.startswith(EXTRA_PREFIX)
    }
