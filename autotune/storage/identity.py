"""A sweep's identity is all that changes what its trials measure, or what it looks for."""

import hashlib
import json
from dataclasses import fields
from typing import Any

from autotune.schema.cluster import Cluster
from autotune.schema.framework import Framework
from autotune.schema.job import DATASET_SETTINGS, STATED_DROPOUT
from autotune.schema.lengths import Lengths
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST
from autotune.schema.request import Case, Request, SearchSettings
from autotune.schema.template import Template
from autotune.schema.trainer import TrainerSettings

Identity = dict[str, Any]
"""A sweep's settings, by their dotted config keys."""

# These change nothing that a trial measures.
LABELS = ("model.name", "model.approximate", "job.tokens", "job.days", "job.stated")
# The lengths stand for these, so a dataset may move but not change.
OF_THE_DATASET = tuple(f"job.{name}" for name in DATASET_SETTINGS)
# The config inside the profile stands for these.
OF_THE_CONFIG = ("model.profile", "model.trust_remote_code")


def identity_of(request: Request) -> Identity:
    """Return the sweep's identity.

    Defaults are left out, so that a new setting does not orphan the sweeps that are stored.
    """
    return {
        **_workload_identity(request),
        **_framework_identity(request.problem.framework),
        **_export_identity(request),
        **_cluster_identity(request.problem.cluster),
        **_search_identity(request),
        **_trainer_identity(request.trainer),
    }


def fingerprint(identity: Identity) -> str:
    """Return the eight hex digits that stand for an identity in a folder's name."""
    return _digest(json.dumps(identity, sort_keys=True))[:8]


def differences(stored: Identity, asked: Identity) -> list[str]:
    """Describe each setting in which the two differ."""

    def shown(identity: Identity, key: str) -> str:
        return json.dumps(identity[key]).strip('"') if key in identity else "the default"

    return [
        f"{key} is {shown(stored, key)} there and {shown(asked, key)} here"
        for key in sorted(stored.keys() | asked.keys())
        if shown(stored, key) != shown(asked, key)
    ]


def _workload_identity(request: Request) -> Identity:
    job = request.problem.job
    sections: dict[str, Any] = {"model": request.problem.model, "job": job, "gate": request.gate}
    identity = {}
    for section, settings in sections.items():
        for field in fields(settings):
            key = f"{section}.{field.name}"
            value = getattr(settings, field.name)
            if value != field.default and key not in (*LABELS, *OF_THE_DATASET, *OF_THE_CONFIG):
                identity[key] = value
    model = request.problem.model
    if model.profiled and STATED_DROPOUT not in job.stated:
        identity.pop("model.dropout", None)  # It is the config's, which earlier releases ignored.
    builds_config = model.architecture or request.problem.trials_in_transformers
    if model.profiled and builds_config:
        config = json.dumps(model.profiled.config, sort_keys=True)
        identity["model.profile"] = f"of a config.json with SHA-256 {_digest(config)[:16]}"
    if job.data is not None:
        identity["job.data"] = f"text with SHA-256 {_digest(request.text)[:16]}"
    if job.lengths is not None:
        identity["job.lengths"] = _lengths_summary(job.lengths)
    for name in request.model_axes:
        values = [getattr(problem.model, name) for problem in request.problems]
        identity[f"model.{name}"] = list(dict.fromkeys(values))
    return identity


def _framework_identity(framework: Framework) -> Identity:
    """Identify a profile by its name. The built-in trainer's own profile is the default.

    A profile derived from that one is marked, because its trials are measured directly, while
    those of another framework under the same name would be projected.
    """
    if not framework.built_in:
        return {"framework": framework.name}
    if framework.name == "native":
        return {}
    return {"framework": framework.name, "framework.target": framework.target}


def _export_identity(request: Request) -> Identity:
    """Return what else decides the command's {flags} or {config}."""
    framework, command = request.problem.framework, request.trainer.command
    if not (command and Template(command).uses_the_export):
        return {}
    identity: Identity = {}
    if framework.target != framework.name:
        identity["framework.target"] = framework.target
    if request.kept and request.kept.target == framework.target:
        identity["baseline.kept"] = request.kept.arguments
    return identity


def _cluster_identity(cluster: Cluster, prefix: str = "cluster") -> Identity:
    identity = {
        f"{prefix}.device": cluster.device,
        f"{prefix}.platform": cluster.platform,
        f"{prefix}.devices": cluster.devices,
        f"{prefix}.devices_per_node": cluster.devices_on_a_node,
        f"{prefix}.memory": f"{cluster.memory_bytes}B",
    }
    if cluster.pools:  # Their order places the stages of a recipe that does not say.
        identity["cluster.pools"] = list(cluster.pool_names)
    for pool in cluster.pools:
        identity |= _cluster_identity(pool, f"cluster.pools.{pool.name}")
    return identity


def _search_identity(request: Request) -> Identity:
    identity: Identity = {}
    for field, values in request.axes.items():
        if values is None:
            identity[f"recipe.{field}"] = "auto"
        elif values:
            identity[f"recipe.{field}"] = list(values)
    for name, values in request.extra_axes.items():
        identity[f"recipe.extra.{name}"] = list(values)
    for case in request.cases:
        identity[f"cases.{case.name}"] = _case_identity(case, request.problem)
    if request.baseline is not None:
        identity["baseline"] = request.baseline.changes_from(SIMPLEST)
    if request.search.objective != SearchSettings.objective:
        identity["search.objective"] = list(request.search.objective)
    return identity


def _case_identity(case: Case, problem: Problem) -> Identity:
    """Return what a case changes in the model and the job, and its recipe."""
    identity = _changed_fields(case.model, problem.model)
    for name, value in _changed_fields(case.job or problem.job, problem.job).items():
        identity[f"job.{name}"] = _lengths_summary(value) if isinstance(value, Lengths) else value
    return identity | case.recipe.changes_from(SIMPLEST)


def _changed_fields(settings: Any, original: Any) -> dict[str, Any]:
    values = {
        field.name: getattr(settings, field.name) for field in fields(settings) if field.compare
    }
    return {name: value for name, value in values.items() if value != getattr(original, name)}


def _trainer_identity(trainer: TrainerSettings) -> Identity:
    identity: Identity = {
        "trainer.entry": trainer.entry,
        "trainer.steps": trainer.steps,
        "trainer.warmup_steps": trainer.warmup_steps,
    }
    # The kind is left out otherwise, so that auto and full share their trials.
    if not trainer.capabilities.runs_whole_job:
        identity["trainer.kind"] = trainer.kind
    if trainer.command:
        identity["trainer.command"] = trainer.command
    if trainer.batch_flags:
        identity["trainer.batch_flags"] = list(trainer.batch_flags)
    if trainer.pattern:
        identity["trainer.pattern"] = trainer.pattern
    return identity


def _lengths_summary(lengths: Lengths) -> str:
    digest = _digest(repr(lengths.strata))
    return f"a mean of {lengths.mean:.0f} up to {lengths.max}, with SHA-256 {digest[:16]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
