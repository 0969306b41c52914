"""What makes two sweeps the same sweep: everything that changes what a trial measures, or what is sought."""

import hashlib
import json
from dataclasses import fields
from typing import Any

from autotune.schema.lengths import Lengths
from autotune.schema.recipe import SIMPLEST
from autotune.schema.request import Request, SearchSettings

Identity = dict[str, Any]

LABELS = ("model.name", "model.approximate", "job.tokens")  # they change no trial


def identity_of(request: Request) -> Identity:
    """Dotted keys and their values. Defaults are left out, so that a new field does not orphan old sweeps."""
    problem, cluster, trainer = request.problem, request.problem.cluster, request.trainer
    identity: Identity = {
        f"{name}.{field.name}": getattr(section, field.name)
        for name, section in (
            ("model", problem.model),
            ("job", problem.job),
            ("gate", request.gate),
        )
        for field in fields(section)
        if getattr(section, field.name) != field.default and f"{name}.{field.name}" not in LABELS
    }
    if problem.job.data is not None:
        identity["job.data"] = f"text with SHA-256 {_digest(request.text)[:16]}"
    if problem.job.lengths is not None:
        identity["job.lengths"] = _of_lengths(problem.job.lengths)
    for name in request.model_axes:
        identity[f"model.{name}"] = list(
            dict.fromkeys(getattr(each.model, name) for each in request.problems)
        )
    for case in request.cases:
        own_model = {
            name: value
            for name, value in vars(case.model).items()
            if value != getattr(problem.model, name)
        }
        own_job = {
            f"job.{name}": _of_lengths(value) if isinstance(value, Lengths) else value
            for name, value in vars(case.job or problem.job).items()
            if value != getattr(problem.job, name)
        }
        identity[f"cases.{case.name}"] = own_model | own_job | case.recipe.changes_from(SIMPLEST)
    if request.baseline is not None:
        identity["baseline"] = request.baseline.changes_from(SIMPLEST)
    if not problem.framework.built_in:
        identity["framework"] = problem.framework.name
    identity |= {
        f"recipe.extra.{name}": list(values) for name, values in request.extra_axes.items()
    }
    identity |= {
        f"trainer.{key}": value
        for key in ("command", "pattern")
        if (value := getattr(trainer, key))
    }
    if request.search.objective != SearchSettings.objective:
        identity["search.objective"] = list(request.search.objective)
    return identity | {
        "cluster.device": cluster.device,
        "cluster.platform": cluster.platform,
        "cluster.devices": cluster.devices,
        "cluster.devices_per_node": cluster.devices_on_a_node,
        "cluster.memory": f"{cluster.memory_bytes}B",
        **{
            f"recipe.{field}": list(values) if values else "auto"
            for field, values in request.axes.items()
            if values != ()
        },
        **(
            {"trainer.kind": trainer.kind} if trainer.is_proxy else {}
        ),  # auto and full share their trials
        "trainer.entry": trainer.entry,
        "trainer.steps": trainer.steps,
        "trainer.warmup_steps": trainer.warmup_steps,
    }


def fingerprint(identity: Identity) -> str:
    return _digest(json.dumps(identity, sort_keys=True))[:8]


def differences(stored: Identity, asked: Identity) -> list[str]:
    def shown(identity: Identity, key: str) -> str:
        return json.dumps(identity[key]).strip('"') if key in identity else "the default"

    keys = sorted(stored.keys() | asked.keys())
    return [
        f"{key} is {shown(stored, key)} there and {shown(asked, key)} here"
        for key in keys
        if shown(stored, key) != shown(asked, key)
    ]


def _of_lengths(lengths: Lengths) -> str:
    return f"a mean of {lengths.mean:.0f} up to {lengths.max}, with SHA-256 {_digest(repr(lengths.strata))[:16]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
