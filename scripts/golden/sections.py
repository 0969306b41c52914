"""What the golden master records. Each section yields named cases, whose values are plain JSON."""

import contextlib
import csv
import hashlib
import io
import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from autotune.cli.main import main
from autotune.frameworks.launch import launch_script
from autotune.frameworks.legality import check_exportable
from autotune.frameworks.targets import target_of
from autotune.inputs.config.request import load_request
from autotune.priors.account import account_of
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.schema.errors import BadInput
from autotune.schema.recipe import RECIPE_FIELDS
from autotune.search.space import legal_space
from autotune.storage.identity import fingerprint, identity_of
from golden.problems import FRAMEWORKS, drawn_recipes, requests

Cases = Iterator[tuple[str, Any]]

LLAMA = "model=llama3-8b cluster=h100 cluster.devices=16 job.seq_len=4096 job.global_batch=64"
MIXTRAL = "model=mixtral-8x7b cluster=h100 cluster.devices=32 job.seq_len=4096 job.global_batch=128"
COMMANDS = (
    *(f"plan {LLAMA} framework={framework}" for framework in FRAMEWORKS),
    *(f"explain {MIXTRAL} framework={framework}" for framework in FRAMEWORKS),
    *(f"export {LLAMA} framework={framework} out=export" for framework in FRAMEWORKS),
    (
        "plan model=llama3-8b cluster=rtx4090,a100-80gb cluster.devices=1 "
        "job.adapter=qlora job.tokens=1e9"
    ),
    "plan model=llama3-70b cluster=rtx4090 cluster.devices=1",
    "plan model=gpt-oss-20b cluster=b200 cluster.devices=8 precision=all framework=megatron",
    f"plan {LLAMA} framework=megatron recipe.fused_norm=false",
    f"explain {LLAMA} recipe.tp=16 recipe.recompute=full framework=generic",
    "shape model=gpt3-2.7b cluster=a100-80gb cluster.devices=8",
    "sweep --dry-run model=tiny cluster=cpu cluster.memory=1GiB job.global_batch=8",
    f"sweep --dry-run {LLAMA} trainer=trace",
    f"sweep --dry-run {LLAMA} trainer=slice framework=megatron",
)
SWEEPS = (
    f"{LLAMA} trainer=trace baseline.zero=3 search.objective=throughput,memory",
    f"{LLAMA} trainer=slice model.layers=16,32 gate.steps=50",
    f"{LLAMA} trainer.command=./train.sh+{{micro_batch}}+{{extra.x}} recipe.extra.x=1,2",
    "experiment=smoke cluster.memory=1GiB",
)


def predictions(_: list[Path]) -> Cases:
    """Yield every figure of the prior, for many recipes at once and for single ones."""
    for name, request in requests():
        problem = request.problem
        recipes = drawn_recipes(problem, 120)
        if problem.framework.built_in:
            recipes += drawn_recipes(problem, 120, for_trials=True)
        if not recipes:
            continue
        columns = astuple(estimate_recipes(problem, Recipes.of(recipes), itemised=True))
        accounts = [astuple(account_of(problem, recipe)) for recipe in recipes[::40]]
        counts = [problem.model.parameters, problem.flops_per_token]
        yield (
            name,
            {
                "columns": [np.asarray(c).tolist() for c in columns],
                "accounts": accounts,
                "counts": counts,
            },
        )


def legal_sets(_: list[Path]) -> Cases:
    """Yield a digest of the legal recipes, in their order, with the labels of a few."""
    for name, request in requests():
        axes = request.axes | {"offload": ("none", "optimizer"), "fused_loss": None, "cp": (1, 2)}
        for use, options in {
            "plan": {},
            "trials": {"for_trials": True},
            "any": {"for_export": False},
        }.items():
            try:
                space = legal_space(request.problem, axes, **options)
            except BadInput as error:
                yield f"{name} for {use}", str(error)
                continue
            digest = hashlib.sha256()
            for field in RECIPE_FIELDS:
                digest.update(
                    np.broadcast_to(space.recipes.map(field, str), len(space.recipes))
                    .astype("S24")
                    .tobytes()
                )
            yield f"{name} for {use}", [len(space.recipes), digest.hexdigest(), space.notes]
        described = [
            [
                request.problem.label(recipe).split(),
                recipe.label.split(),
                recipe.lossy_choices,
                request.complexity(recipe),
            ]
            for recipe in drawn_recipes(request.problem, 10)
        ]
        yield f"{name} labels", described


def exports(_: list[Path]) -> Cases:
    """Yield the files of each recipe's export, or the reason why it has none."""
    for name, request in requests():
        target = target_of(request.problem.framework)
        if target is None:
            continue
        for number, recipe in enumerate(drawn_recipes(request.problem, 40)):
            try:
                check_exportable(request.problem, recipe)
                launch = target.export(request.run_to_export(recipe))
            except BadInput as error:
                yield f"{name} #{number}", str(error)
                continue
            files = launch.files | {"launch.sh": launch_script(launch, "Exported.")}
            yield f"{name} #{number}", {file: _words_by_line(text) for file, text in files.items()}


def commands(_: list[Path]) -> Cases:
    """Yield what each command prints, as JSON and as text."""
    for command in COMMANDS:
        status, output, errors = _run(*command.split(), "--json")
        yield f"{command} --json", [status, json.loads(output or "null"), errors.splitlines()]
        status, output, errors = _run(*command.split())
        yield command, [status, output.splitlines(), errors.splitlines()]


def fingerprints(_: list[Path]) -> Cases:
    """Yield the identity by which a sweep finds its stored trials."""
    sweeps = [
        (words, load_request([w.replace("+", " ") for w in words.split()])) for words in SWEEPS
    ]
    for name, request in [*requests(), *sweeps]:
        identity = identity_of(request)
        yield name, [fingerprint(identity), identity]


def tables(paths: list[Path]) -> Cases:
    """Yield the predictions for each run table, and the order in which a search replays it."""
    for path in paths:
        _, output, _ = _run("predict", str(path))
        rows = csv.DictReader(io.StringIO(output))
        yield (
            f"predict {path.name}",
            [[v for k, v in row.items() if k.startswith("predicted")] for row in rows],
        )
        for sampler in ("belief", "tpe"):
            status, output, _ = _run("replay", str(path), f"search.sampler={sampler}", "--json")
            yield f"replay {path.name} {sampler}", [status, json.loads(output or "null")]


def losses(_: list[Path]) -> Cases:
    """Yield the built-in trainer's losses and gradient norms. It needs PYTHONPATH=tests."""
    from golden.training import loss_curves

    yield from loss_curves()


SECTIONS: dict[str, Callable[[list[Path]], Cases]] = {
    section.__name__: section
    for section in (predictions, legal_sets, exports, commands, fingerprints, tables, losses)
}


def _words_by_line(text: str) -> list[str | list[str]]:
    """Split each line into words, so that it must match exactly. A comment stays prose."""
    return [
        line if line.lstrip().startswith(("#", '"""')) else line.split()
        for line in text.splitlines()
    ]


def _run(*words: str) -> tuple[int, str, str]:
    output, errors = io.StringIO(), io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
    ):
        status = main(list(words))
    return status, output.getvalue().replace(folder, "."), errors.getvalue().replace(folder, ".")
