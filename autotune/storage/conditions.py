"""Conditions are what a trial's figures depend on, beyond the settings that identify its sweep.

A condition is recorded with the first trial that depends on it. Stored trials are reused only
while all the recorded conditions hold.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from autotune.inputs.config.cluster_pools import split_pool_key
from autotune.inputs.config.clusters import cluster_section
from autotune.inputs.config.keys import POOL_PREFIX
from autotune.inputs.history.records import Subject
from autotune.inputs.machine import host
from autotune.inputs.machine.versions import package_versions
from autotune.schema.environment import tuning_variables
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.template import Template
from autotune.storage.history.read import read_history

Conditions = dict[str, Any]
"""Each condition's value, under a config key or a phrase.

The phrases are shown in messages, but they are also stored, so they must not be reworded.
"""

SECTIONS = ("cluster", "framework")
OFFLOAD_CAPACITY = ("cluster.host_memory", "cluster.host_tiers", "cluster.disk")
FORMAT_SUPPORT = ("cluster.formats", "cluster.blockwise_fp8")
NOT_ESTIMATE_INPUTS = (
    # Labels, and facts that are only passed on to the user.
    "cluster.name",
    "cluster.price_per_device_hour",
    "cluster.power_w",
    "cluster.device_hours_per_failure",
    "cluster.restart_s",
    "cluster.checkpoint_gb_per_s_per_node",
    "cluster.checkpoint_s",
    "cluster.disk_path",
    "framework.name",
    "framework.aliases",
    "framework.version",
    "framework.tool",
    "framework.command_keys",
    "framework.target",
    "framework.time_error",
    "framework.memory_error",
    # Parts of the sweep's identity.
    "cluster.device",
    "cluster.platform",
    "cluster.devices",
    "cluster.devices_per_node",
    "cluster.memory",
    # What is legal, and what is the default.
    "cluster.compute_capability",
    "cluster.attention_packages",
    "framework.choices",
    "framework.needs",
    "framework.usual",
    "framework.tied_pipelines",
    "framework.tp_across_nodes",
    # What matters to some recipes only.
    *OFFLOAD_CAPACITY,
    *FORMAT_SUPPORT,
)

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
# These change the speed, though they are not among the tuning variables.
OTHER_VARIABLES = (
    "TORCH_COMPILE_DISABLE",
    "TORCHDYNAMO_DISABLE",
    "CUDA_LAUNCH_BLOCKING",
    "OMP_NUM_THREADS",
)


def conditions_of(request: Request) -> Conditions:
    """Return the current value of all that any trial of this request could depend on."""
    cluster = request.problem.cluster
    conditions = settings_in(
        {"cluster": cluster_section(cluster), "framework": asdict(request.problem.framework)}
    )
    for name, version in package_versions(request).items():
        conditions[f"the version of {name}"] = version
    for plugin in request.problem.plugins:
        conditions[f"the plug-in {plugin.name}"] = f"a file with SHA-256 {plugin.sha256[:16]}"
        if plugin.release:
            conditions[f"the package of the plug-in {plugin.name}"] = plugin.release
    if request.trainer.command:
        paths = Template(request.trainer.command).expanded_paths
        conditions["what ~ and $NAME give"] = " ".join(paths)
    if request.trainer.capabilities.times_steps:
        conditions["the environment"] = _variables()
        if cluster.platform == "cpu" and request.runs_here:
            conditions["the CPU"] = host.cpu_name()
        if request.launcher.is_queued:
            conditions["launcher.container_image"] = request.launcher.container_image
    else:
        # The times are then the prior's, as the earlier measurements correct it.
        conditions["search.history"] = _history_digest(request)
    # A manifest holds lists in place of tuples.
    as_stored: Conditions = json.loads(json.dumps(conditions))
    return as_stored


def settings_in(config: Mapping[str, Any]) -> Conditions:
    """Return a config's cluster and framework by their dotted keys, and each pool's likewise."""
    settings = {
        f"{section}.{key}": value
        for section in SECTIONS
        for key, value in config.get(section, {}).items()
    }
    for name, pool in (settings.pop("cluster.pools", None) or {}).items():
        settings |= {f"{POOL_PREFIX}{name}.{key}": value for key, value in pool.items()}
    return settings


def estimate_inputs(conditions: Conditions, *sections: str) -> Conditions:
    """Return the settings of these sections that a predicted or projected figure follows from."""
    return {
        key: value
        for key, value in conditions.items()
        if _section_of(key) in sections and _without_pool(key) not in NOT_ESTIMATE_INPUTS
    }


def relevant_conditions(
    conditions: Conditions, request: Request, recipe: Recipe, outcome: Outcome
) -> Conditions:
    """Return those of the conditions that one trial depends on.

    A measured time, for example, does not depend on the cluster's rates.
    """
    relevant = {key: value for key, value in conditions.items() if _section_of(key) not in SECTIONS}
    if not outcome.is_full or request.stand_in:
        relevant |= estimate_inputs(conditions, "cluster", "framework")
    elif outcome.memory_evidence not in (None, "measured"):
        relevant |= estimate_inputs(conditions, "framework")
    if recipe.offload != "none" and not request.trainer.capabilities.runs_own_command:
        relevant |= _only(conditions, OFFLOAD_CAPACITY)
    if request.problem.emulates(recipe):
        relevant |= _only(conditions, FORMAT_SUPPORT)
    return relevant


def changed_conditions(stored: Conditions, current: Conditions) -> list[str]:
    """Describe each stored condition that does not hold. One that is unknown here is skipped."""
    return [
        f"{key} was {_shown(value)} and is now {_shown(current[key])}"
        for key, value in stored.items()
        if key in current and current[key] != value
    ]


def _only(conditions: Conditions, keys: tuple[str, ...]) -> Conditions:
    return {key: value for key, value in conditions.items() if _without_pool(key) in keys}


def _without_pool(key: str) -> str:
    """Return a pool's key as the same key of a cluster of one kind, and any other as it is."""
    return f"cluster.{split_pool_key(key)[1]}" if key.startswith(POOL_PREFIX) else key


def _section_of(key: str) -> str:
    return key.partition(".")[0]


def _shown(value: Any) -> str:
    return "not set" if value in (None, "", {}) else json.dumps(value).strip('"')


def _variables() -> str:
    """Return the environment variables that may change a trial's speed, as NAME=value words."""
    settings = [
        f"{name}={value}"
        for name, value in tuning_variables(os.environ).items()
        if not any(word in name for word in HARMLESS_WORDS)
    ]
    settings += [f"{name}={os.environ[name]}" for name in OTHER_VARIABLES if name in os.environ]
    return " ".join(settings)


def _history_digest(request: Request) -> str:
    """Return a phrase that changes whenever the measured speeds in `search.history` do."""
    rows = read_history(request.search.history, Subject.of(request.problem, request.baseline))
    speeds = sorted(row.tokens_per_s_per_device or 0 for row in rows if row.timed)
    if not speeds:
        return ""
    digest = hashlib.sha256(repr(speeds).encode()).hexdigest()
    return f"{len(speeds)} measured runs with SHA-256 {digest[:16]}"
