"""These helpers run an export's launch script, and give what it starts to the target's parser."""

import fcntl
import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from autotune.frameworks.legality import legal_values
from autotune.planning.export import export
from autotune.schema.recipe import RECIPE_FIELDS, Recipe
from support.requests import request_of

TARGETS = Path(sys.prefix) / "targets"
"""The folder in which the real frameworks are installed."""
SPY = f"""#!{sys.executable} -S
import json, os, sys
print(json.dumps({{'argv': sys.argv, 'env': dict(os.environ)}}))
"""
NODE = {"MASTER_ADDR": "127.0.0.1", "NODE_RANK": "0"}


def install_targets():
    """Install the targets unless they are there. A lock keeps two workers from both doing it."""
    with (Path(sys.prefix) / "targets.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run([Path(__file__).parents[2] / "scripts/setup-targets", TARGETS], check=True)


def exported(words, out, recipe=None):
    """Return the export of this recipe, or else of the one that a plan chooses."""
    request = request_of(words)
    if recipe:
        request = replace(request, axes={field: (value,) for field, value in recipe.values.items()})
    return export(replace(request, out=str(out)))


def started_by(script, *arguments, programs=None, **environment):
    """Run the script in a real shell, and return the `argv` and `env` that its launcher gets."""
    folder = script.parent / "spies"
    folder.mkdir(exist_ok=True)
    for name, text in {"torchrun": SPY, "accelerate": SPY, **(programs or {})}.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    environment["PATH"] = f"{folder}:{os.defpath}"
    done = subprocess.run(
        [script, *arguments], env=environment, capture_output=True, text=True, check=True
    )
    return json.loads(done.stdout)


def drawn(words, count):
    """Return random recipes, from all that the framework's rules and limits allow."""
    problem, generator, recipes = request_of(words).problem, random.Random(words), []
    while len(recipes) < count:
        if recipe := _draw_recipe(problem, generator):
            recipes.append(recipe)
    return recipes


def _draw_recipe(problem, generator):
    """Return a random recipe, or None if the first choices leave some field no legal value."""
    values = {}
    for field in RECIPE_FIELDS:
        legal = legal_values(problem, field, values, limited=True).values
        if not legal:
            return None
        is_degree = field in ("tp", "cp", "pp", "vpp")
        values[field] = generator.choice(legal[:4] if is_degree else legal)
    return Recipe(**values)


def targets_environment(release=None):
    """Return the variables with which a process finds the real frameworks, and stays offline.

    A `release` that has a file in scripts/targets/ goes before the others.
    """
    install_targets()
    folders = [TARGETS / "releases" / str(release), TARGETS]
    path = [*(str(folder) for folder in folders if folder.is_dir()), os.environ["PYTHONPATH"]]
    return os.environ | {
        "HF_DATASETS_OFFLINE": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "WANDB_MODE": "disabled",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(path),
    }


def run_parser(target, launches, folder):
    """Return what the target's own parser finds in each launch, and all that it printed."""
    (folder / "launches.json").write_text(json.dumps(launches))
    environment = targets_environment(target)
    command = [sys.executable, "-m", "support.parsers", target, "launches.json", "parsed.json"]
    done = subprocess.run(
        command, env=environment, cwd=folder, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "parsed.json").read_text()), done.stdout


def launch_of(result, *arguments):
    """Return what the export's launch.sh starts, with the facts that a parser needs besides."""
    problem = result.estimate.problem
    launch = started_by(result.out / "launch.sh", *arguments, **NODE, TITAN_ASSETS=str(result.out))
    is_blackwell = "mxfp8" in problem.cluster.formats
    return launch | {
        "folder": str(result.out),
        "dp": problem.dp(result.estimate.recipe),
        "capability": 10 if is_blackwell else 9,
        "device_name": f"NVIDIA {problem.cluster.device.upper()}",
    }


def exports_of(target, jobs, folder, recipes_per_job=6):
    """Export each job's planned recipe, and some random ones."""
    results = []
    for job in jobs:
        words = f"{job} framework={target}"
        for recipe in [None, *drawn(words, recipes_per_job)]:
            results.append(exported(words, folder / str(len(results)), recipe))
    return results


def read_back(parser, results, folder, *arguments):
    """Return the problem, the recipe and what the parser finds, for each export."""
    launches = [launch_of(result, *arguments) for result in results]
    findings, _ = run_parser(parser, launches, folder)
    read = [
        (result.estimate.problem, result.estimate.recipe, found)
        for result, found in zip(results, findings, strict=True)
    ]
    refusals = [
        f"{problem.model.name} {recipe.label}: {found['error']}"
        for problem, recipe, found in read
        if "error" in found
    ]
    assert not refusals, "\n".join(refusals)
    return read


def parsed(target, jobs, folder, *arguments, recipes_per_job=6):
    """Export each job's planned recipe and some random ones, and have the target parse them."""
    return read_back(target, exports_of(target, jobs, folder, recipes_per_job), folder, *arguments)
