"""What a trial's figures rest on, beyond the settings that identify its sweep.

A condition is recorded with the first trial that rests on it. Stored trials are reused only while all of them hold.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from autotune.inputs.config.clusters import cluster_section
from autotune.inputs.machine import host
from autotune.inputs.machine.versions import package_versions
from autotune.inputs.tables.history import read_history
from autotune.schema.environment import tuning_variables
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.template import Template

Conditions = dict[str, Any]

OFFLOAD_ROOM = ("cluster.host_memory", "cluster.host_tiers", "cluster.disk")
FORMAT_SUPPORT = ("cluster.formats", "cluster.blockwise_fp8")
# These label a problem, say what is legal in it or are part of the sweep's identity. No estimate follows from them.
NOT_ESTIMATE_INPUTS = (
    *("cluster.name", "cluster.price_per_device_hour", "cluster.power_w", "cluster.disk_path"),
    *(
        "cluster.device",
        "cluster.platform",
        "cluster.devices",
        "cluster.devices_per_node",
        "cluster.memory",
    ),
    *(
        "framework.name",
        "framework.aliases",
        "framework.choices",
        "framework.needs",
        "framework.usual",
    ),
    *(
        "framework.tied_pipelines",
        "framework.tp_across_nodes",
        "framework.time_error",
        "framework.memory_error",
    ),
    *OFFLOAD_ROOM,
    *FORMAT_SUPPORT,
)
VARIABLES, HISTORY = "the environment", "search.history"
# A variable with one of these in its name changes no speed, and may well differ from job to job.
HARMLESS_WORDS = (
    "DEBUG",
    "ERROR_HANDLING",
    "TIMEOUT",
    "TRACE",
    "DUMP",
    "CACHE_PATH",
    "CACHE_DIR",
    "JOB",
)
OTHER_VARIABLES = (
    "TORCH_COMPILE_DISABLE",
    "TORCHDYNAMO_DISABLE",
    "CUDA_LAUNCH_BLOCKING",
    "OMP_NUM_THREADS",
)


def conditions_of(request: Request) -> Conditions:
    """Return all that any trial of this request could rest on, as it is now."""
    cluster, framework = request.problem.cluster, request.problem.framework
    sections = {
        "cluster": cluster_section(cluster),
        "framework": {field.name: getattr(framework, field.name) for field in fields(framework)},
    }
    conditions = settings_in(sections)
    conditions |= {
        f"the version of {name}": version for name, version in package_versions(request).items()
    }
    if request.trainer.command:
        conditions["what ~ and $NAME give"] = " ".join(
            Template(request.trainer.command).expanded_paths
        )
    if request.trainer.kind == "trace":
        conditions[HISTORY] = _history_digest(request)
    else:
        conditions[VARIABLES] = _variables()
        if cluster.platform == "cpu" and request.ray.address is None:
            conditions["the CPU"] = host.cpu_name()
    plain: Conditions = json.loads(
        json.dumps(conditions)
    )  # as a manifest holds them, with lists for tuples
    return plain


def settings_in(config: Mapping[str, Any]) -> Conditions:
    """Return a config's cluster and framework by their dotted keys."""
    return {
        f"{name}.{key}": value
        for name in ("cluster", "framework")
        for key, value in config.get(name, {}).items()
    }


def estimate_inputs(conditions: Conditions, *sections: str) -> Conditions:
    """Return the settings of these sections that a predicted or projected figure follows from."""
    return {
        key: value
        for key, value in conditions.items()
        if key.partition(".")[0] in sections and key not in NOT_ESTIMATE_INPUTS
    }


def rested_on(
    conditions: Conditions, request: Request, recipe: Recipe, outcome: Outcome
) -> Conditions:
    """Return those of the conditions that this trial rests on. A measured time does not rest on the cluster's rates."""
    kept = {
        key: value
        for key, value in conditions.items()
        if not key.startswith(("cluster.", "framework."))
    }
    if outcome.trainer != "full" or request.stand_in:
        kept |= estimate_inputs(conditions, "cluster", "framework")
    elif outcome.memory_evidence not in (None, "measured"):
        kept |= estimate_inputs(conditions, "framework")
    if recipe.offload != "none" and not request.trainer.is_command:
        kept |= {key: conditions[key] for key in OFFLOAD_ROOM}
    if request.problem.emulates(recipe):
        kept |= {key: conditions[key] for key in FORMAT_SUPPORT}
    return kept


def changed_conditions(stored: Conditions, current: Conditions) -> list[str]:
    """Describe each stored condition that no longer holds. One that this release does not know is passed over."""
    return [
        f"{key} was {_shown(value)} and is now {_shown(current[key])}"
        for key, value in stored.items()
        if key in current and current[key] != value
    ]


def _shown(value: Any) -> str:
    return "not set" if value in (None, "", {}) else json.dumps(value).strip('"')


def _variables() -> str:
    settings = [
        f"{name}={value}"
        for name, value in tuning_variables(os.environ).items()
        if not any(word in name for word in HARMLESS_WORDS)
    ]
    settings += [f"{name}={os.environ[name]}" for name in OTHER_VARIABLES if name in os.environ]
    return " ".join(settings)


def _history_digest(request: Request) -> str:
    """A trace's time is the prior's, as the earlier measurements correct it."""
    rows, _ = read_history(request.search.history, request.problem, own=None)
    speeds = sorted(row.tokens_per_s_per_device or 0 for row in rows if row.timed)
    if not speeds:
        return ""
    return f"{len(speeds)} measured runs with SHA-256 {hashlib.sha256(repr(speeds).encode()).hexdigest()[:16]}"
