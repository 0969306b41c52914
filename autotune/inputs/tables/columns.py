"""The columns of a run table, and the values that they hold.

The model's and the recipe's columns are derived from their fields, so a new field needs no edit.
"""

from dataclasses import fields
from typing import Any, get_args, get_type_hints

from autotune.schema.cluster import POOL_FIELDS, Cluster
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.outcome import Evidence, Status
from autotune.schema.recipe import RECIPE_FIELDS, Recipe
from autotune.schema.tasks import TASKS

MODEL_COLUMNS = tuple(
    field.name
    for field in fields(Model)
    if field.name not in ("name", "approximate", "trust_remote_code")
)
TASK_COLUMNS = (
    "task",
    *(setting for task in TASKS.values() for setting in task.settings),
    *("image_tokens", "freeze_vision", "source_len"),
)
JOB_COLUMNS = (
    "seq_len",
    "global_batch",
    "adapter",
    "lora_rank",
    "lora_targets",
    "expert_imbalance",
    "mean_length",
    "max_length",
    "packing",
    "group_by_length",
    "kbit_upcast",
    "fp32_frozen_weights",
    "tf32",
    *TASK_COLUMNS,
)
LINK_COLUMNS = (
    "link_gb_per_s",
    "link_busbw_gb_per_s",
    "link_busbw_devices",
    "nic_busbw_gb_per_s",
    "fabric",
    "peer_to_peer",
    "bridged",
)
CLUSTER_COLUMNS = (
    "device",
    "devices",
    "devices_per_node",
    "device_memory_gib",
    "nic_gbps_per_node",
    *LINK_COLUMNS,
    "host_memory_gib",
)
# Only a mixed cluster has these. `pools` holds each pool's own cluster columns, as JSON.
POOL_COLUMNS = POOL_FIELDS
# These columns are in GiB, where the cluster's settings carry their unit.
SETTINGS_BY_GIB_COLUMN = {"device_memory_gib": "memory", "host_memory_gib": "host_memory"}
MEASUREMENT_COLUMNS = (
    "step_time_s",
    "tokens_per_s_per_device",
    "peak_allocated_gib",
    "peak_reserved_gib",
    "peak_device_gib",
)
EVIDENCE_COLUMNS = ("memory_rank", "time_evidence", "memory_evidence")
# These say what a run showed, and change no prediction.
RESULT_COLUMNS = ("status", *MEASUREMENT_COLUMNS, *EVIDENCE_COLUMNS)
COLUMNS = (
    "framework",
    *MODEL_COLUMNS,
    *JOB_COLUMNS,
    *CLUSTER_COLUMNS,
    *POOL_COLUMNS,
    "dp",
    *RECIPE_FIELDS,
    "status",
    *MEASUREMENT_COLUMNS,
    "emulated",
    *EVIDENCE_COLUMNS,
)

CASE_SENSITIVE_COLUMNS = ("architecture", "profile", "pools", "stage_devices", "technique")
# A cell with one of these, in any case, counts as empty.
EMPTY_CELLS = ("", "na", "n/a", "#n/a", "nan", "null", "-")
# Each of these result columns holds one of a few words.
RESULT_WORDS = {
    "status": get_args(Status),
    "time_evidence": get_args(Evidence),
    "memory_evidence": get_args(Evidence),
    "memory_rank": ("0", "last", "max"),
}
VALUE_SYNONYMS = {
    "status": {
        **dict.fromkeys(("success", "succeeded", "finished", "completed", "done"), "ok"),
        **dict.fromkeys(("out of memory", "out_of_memory", "out-of-memory", "cuda oom"), "oom"),
        **dict.fromkeys(("fail", "failure", "error", "crashed"), "failed"),
    },
    "memory_rank": {"0.0": "0", "first": "0"},
    # Hugging Face's gradient_checkpointing is a switch.
    "recompute": {"true": "full", "yes": "full", "false": "none", "no": "none"},
}

_FIELD_TYPES = {
    name: hint
    for section in (Model, Job, Cluster, Recipe)
    for name, hint in get_type_hints(section).items()
}


def words_of(column: str) -> set[str]:
    """Return the words that a column's field is limited to, or none if it is not a `Literal`."""
    return {word for word in _type_and_arguments(column) if isinstance(word, str)}


def _type_and_arguments(column: str) -> set[Any]:
    """Return the type of the column's field, with the members of a union or a `Literal`."""
    hint = _FIELD_TYPES.get(column)
    return {hint, *get_args(hint)}


def _columns_of_type(kind: type) -> set[str]:
    return {column for column in COLUMNS if kind in _type_and_arguments(column)}


FLOAT_COLUMNS = frozenset(
    {*_columns_of_type(float), *MEASUREMENT_COLUMNS, "mean_length", *SETTINGS_BY_GIB_COLUMN}
)
# A table may write a truth value as 0 or 1, so those columns count as numeric too.
NUMERIC_COLUMNS = FLOAT_COLUMNS.union(
    _columns_of_type(int), _columns_of_type(bool), ("dp", "max_length", "memory_rank")
)
