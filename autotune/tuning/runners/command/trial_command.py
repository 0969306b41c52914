"""Fill in the user's template for one trial of `trainer=command`, and make the files it names."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from autotune.frameworks.launch import LAUNCH, Launch, as_json, launch_script
from autotune.frameworks.legality import check_exportable
from autotune.frameworks.targets import target_of
from autotune.schema.environment import ALLOCATOR_VARIABLE, has_allocator_settings
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Choice, Recipe
from autotune.schema.request import Request
from autotune.schema.sweep_files import SCRATCH
from autotune.schema.template import Command, Template
from autotune.tuning.runners.command.process import free_port
from autotune.tuning.runners.command.script_kind import suited_to

RECIPE = "recipe.json"


def trial_command(request: Request, recipe: Recipe, folder: Path) -> tuple[Command, dict[str, str]]:
    """Return a trial's command, and the files that it expects in the folder. Nothing is written."""
    template, folder = Template(request.trainer.command or ""), folder.absolute()
    job_values = _job_values(request, recipe)
    files = {RECIPE: as_json(recipe.to_json() | job_values)}
    values = recipe.values | job_values
    values |= {
        "recipe": str(folder / RECIPE),
        "scratch": str(folder / SCRATCH),
        "python": sys.executable,
        "port": free_port() if "port" in template.fields else None,
    }
    if not template.uses_the_export:
        return template.filled(values), files

    launch = _trial_launch(request, recipe, template)
    if launch.config:
        values["config"] = str(folder / launch.config)
    elif "config" in template.fields:
        raise BadInput(
            f"{request.problem.framework.target} has no config file. "
            "In trainer.command, use {flags}."
        )
    values["launch"] = str(folder / LAUNCH)
    command = template.filled(values, launch.arguments(folder))
    files |= launch.files
    files[LAUNCH] = launch_script(launch, "A trial's launch. Written by autotune.")
    return replace(command, environment=_environment(command, launch, folder)), files


def _job_values(request: Request, recipe: Recipe) -> dict[str, Choice]:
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


def _trial_launch(request: Request, recipe: Recipe, template: Template) -> Launch:
    """Return the recipe's export, set to log every step if the framework can."""
    target = target_of(request.problem.framework)
    assert target is not None  # the template was checked with the config
    recipe = replace(recipe, extra=())
    check_exportable(request.problem, recipe)
    launch = suited_to(template, target.export(request.run_to_export(recipe)))
    return target.logging_every_step(launch) if target.logging_every_step else launch


def _environment(command: Command, launch: Launch, folder: Path) -> dict[str, str]:
    """Return the export's variables and the command's. Where both set one, the user's wins."""
    users_own = {**os.environ, **command.environment}
    environment = dict(launch.environment)
    if has_allocator_settings(users_own):
        environment.pop(ALLOCATOR_VARIABLE, None)
    environment |= command.environment
    if launch.is_imported:
        paths = [str(folder), users_own.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment
