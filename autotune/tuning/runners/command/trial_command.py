"""One trial of `trainer=command`: the user's template filled in, and the files that it names."""

import os
import socket
import sys
from dataclasses import replace
from pathlib import Path

from autotune.frameworks.launch import LAUNCH, Launch, as_json, launch_script
from autotune.frameworks.legality import check_exportable
from autotune.frameworks.targets import TARGETS
from autotune.schema.environment import ALLOCATOR_VARIABLE, has_allocator_settings
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Choice, Recipe
from autotune.schema.request import Request
from autotune.schema.template import Command, Template

RECIPE, SCRATCH = "recipe.json", "scratch"


def trial_command(request: Request, recipe: Recipe, folder: Path) -> tuple[Command, dict[str, str]]:
    """With the files that it expects in that folder. Nothing is written."""
    template, folder, of_the_job = (
        Template(request.trainer.command or ""),
        folder.absolute(),
        _of_the_job(request, recipe),
    )
    files = {RECIPE: as_json(recipe.to_json() | of_the_job)}
    values = (
        recipe.values
        | of_the_job
        | {"recipe": str(folder / RECIPE), "scratch": str(folder / SCRATCH)}
    )
    values |= {
        "python": sys.executable,
        "port": _free_port() if "port" in template.fields else None,
    }
    if not template.uses_the_export:
        return template.filled(values), files

    launch = _launch(request, recipe)
    if "config" in template.fields and launch.config is None:
        raise BadInput(
            f"{request.problem.framework.name} has no config file. In trainer.command, use {{flags}}."
        )
    values |= {
        "config": launch.config and str(folder / launch.config),
        "launch": str(folder / LAUNCH),
    }
    command, environment = (
        template.filled(values, launch.arguments(folder)),
        dict(launch.environment),
    )
    if has_allocator_settings({**os.environ, **command.environment}):
        environment.pop(ALLOCATOR_VARIABLE, None)
    if launch.is_imported:
        theirs = command.environment.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        path = {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), theirs]))}
        command = replace(command, environment={**command.environment, **path})
    files |= launch.files | {
        LAUNCH: launch_script(launch, "A trial's launch. Written by autotune.")
    }
    return replace(command, environment={**environment, **command.environment}), files


def _of_the_job(request: Request, recipe: Recipe) -> dict[str, Choice]:
    problem = request.problem
    return {
        "dp": problem.dp(recipe),
        "accumulation_steps": problem.accumulation_steps(recipe),
        "global_batch": problem.job.global_batch,
        "seq_len": problem.job.seq_len,
        "devices": problem.cluster.devices,
        "devices_per_node": problem.cluster.devices_on_a_node,
        "nodes": problem.cluster.nodes,
        "steps": request.trainer.steps,
    }


def _launch(request: Request, recipe: Recipe) -> Launch:
    target, recipe = TARGETS[request.problem.framework.name], replace(recipe, extra=())
    check_exportable(request.problem, recipe)
    launch = target.export(request.run(recipe))
    return target.logging_every_step(launch) if target.logging_every_step else launch


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
