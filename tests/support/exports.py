"""What an export's launch script starts, and what the target's own parser makes of that."""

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
SPY = f"#!{sys.executable} -S\nimport json, os, sys\nprint(json.dumps({{'argv': sys.argv, 'env': dict(os.environ)}}))\n"
NODE = {"MASTER_ADDR": "127.0.0.1", "NODE_RANK": "0"}


def install_targets():
    """Install the targets unless they are there. The lock keeps two of pytest's workers from doing it at once."""
    with (Path(sys.prefix) / "targets.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run([Path(__file__).parents[2] / "scripts/setup-targets", TARGETS], check=True)


def exported(words, out, recipe=None):
    request = request_of(words)
    if recipe:
        request = replace(request, axes={field: (value,) for field, value in recipe.values.items()})
    return export(replace(request, out=str(out)))


def started_by(script, *arguments, programs=None, **environment):
    """The arguments and the environment that the launcher gets, once a real shell has run the script."""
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
    """Recipes of all that the framework's rules allow, with every field open."""
    problem, generator, found = request_of(words).problem, random.Random(words), []
    while len(found) < count:
        values = {}
        for field in RECIPE_FIELDS:
            if not (legal := legal_values(problem, field, values, limited=True).values):
                break
            values[field] = generator.choice(
                legal[:4] if field in ("tp", "cp", "pp", "vpp") else legal
            )
        else:
            found.append(Recipe(**values))
    return found


def parsed(target, jobs, folder, *arguments, each=6):
    """For each job its plan's choice and some recipes at random: the problem, the recipe, and what was parsed."""
    cases, launches = [], []
    for words in (f"{job} framework={target}" for job in jobs):
        for recipe in [None, *drawn(words, each)]:
            result = exported(words, folder / str(len(cases)), recipe)
            problem = result.estimate.problem
            cases.append((problem, result.estimate.recipe))
            launch = started_by(result.out / "launch.sh", *arguments, **NODE)
            launches.append(
                launch | {"folder": str(result.out), "dp": problem.dp(result.estimate.recipe)}
            )
    (folder / "launches.json").write_text(json.dumps(launches))
    install_targets()
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    environment["PYTHONPATH"] = f"{TARGETS}:{environment['PYTHONPATH']}"
    command = [
        sys.executable,
        "-m",
        "support.parsers",
        target,
        folder / "launches.json",
        folder / "parsed.json",
    ]
    done = subprocess.run(
        command, env=environment, cwd=folder, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-3000:]
    results = [
        (*case, found)
        for case, found in zip(cases, json.loads((folder / "parsed.json").read_text()), strict=True)
    ]
    refused = [
        f"{problem.model.name} {recipe.label}: {found['error']}"
        for problem, recipe, found in results
        if "error" in found
    ]
    assert not refused, "\n".join(refused)
    return results
