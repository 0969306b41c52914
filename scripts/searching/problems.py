"""Draw a training job with tight memory, and the recipes that a sweep of it may try."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, TypeVar

import numpy as np
from numpy.random import Generator

from autotune.inputs.config.request import load_request
from autotune.planning.ranker import Ranker
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes
from autotune.schema.request import Request
from autotune.search.space import legal_space

SpaceKind = Literal["grid", "default"]
Option = TypeVar("Option")

# Published grids are about this large, and about this share of each runs out of memory.
GRID_SIZES = range(30, 301)
GRID_OOM_SHARES = (0.25, 0.65)
LARGEST_SPACE = 2000

PRETRAINED_MODELS = (
    *("llama3.2-1b", "gpt3-2.7b", "llama2-7b", "llama3-8b", "gpt3-13b", "qwen3-32b"),
    *("llama3-70b", "olmoe-1b-7b", "mixtral-8x7b", "qwen3-30b-a3b"),
)
TUNED_MODELS = ("qwen2.5-1.5b", "mistral-7b", "llama3-8b", "qwen3-8b", "qwen3-32b", "olmoe-1b-7b")
SERVERS = ("a100-40gb", "a100-80gb", "h100", "h100", "h200", "l40s")
WORKSTATIONS = ("a100-80gb", "h100", "a100-80gb-pcie", "l40s", "a10g", "rtx4090")

# What a grid may vary beside its layout and its micro-batch.
PRETRAINING_SWITCHES: Axes = {
    "sequence_parallel": (False, True),
    "attention_kernel": ("flash", "flash1", "math"),
    "fused_norm": (False, True),
    "fused_loss": (False, True),
    "tp_overlap": (False, True),
    "compile": (False, True),
    "vpp": (1, 2),
}
TUNING_SWITCHES: Axes = {
    "attention_kernel": ("flash", "math"),
    "fused_norm": (False, True),
    "fused_loss": (False, True),
    "compile": (False, True),
    "sync_each_batch": (False, True),
    "sharding_backend": ("fsdp1", "fsdp2", "deepspeed"),
}


@dataclass(frozen=True)
class Stack:
    """A stack is a framework and an adapter, with the models and devices that it is drawn with."""

    framework: str
    adapter: str = "none"
    models: Sequence[str] = PRETRAINED_MODELS
    clusters: Sequence[str] = SERVERS
    fewest_devices: int = 8
    most_devices: int = 256


# One that is listed twice is drawn twice as often.
STACKS = (
    *[Stack("megatron")] * 3,
    *[Stack("torchtitan")] * 2,
    Stack("transformers", "none", TUNED_MODELS, WORKSTATIONS, fewest_devices=2, most_devices=32),
    Stack("trl", "lora", TUNED_MODELS, WORKSTATIONS, fewest_devices=1, most_devices=8),
)


def pick(generator: Generator, options: Sequence[Option]) -> Option:
    """Return one of the options at random, as it is and not as a NumPy scalar."""
    return options[generator.integers(len(options))]


def draw_space(generator: Generator, kind: SpaceKind) -> tuple[Problem, Recipes]:
    """Return a problem and its recipes. Memory is tight by the prior, which knows no truth."""
    stack = pick(generator, STACKS)
    while True:
        request = _draw_request(generator, stack)
        if request.problem.cluster.devices > stack.most_devices:
            continue
        with suppress(BadInput):  # the draw has no legal recipe
            if kind == "grid":
                recipes = _draw_grid(generator, request)
            else:
                recipes = _default_space(generator, request)
            if _is_tight(request.problem, recipes, kind):
                return request.problem, recipes.without_unused_values()


@cache
def _request_with(*words: str) -> Request:
    return load_request(["model=llama3-8b", "cluster=h100", *words], reads_text=False)


def _draw_request(generator: Generator, stack: Stack) -> Request:
    # Reading a config is slow, so each section is read once, and they are put together here.
    request = _request_with(f"framework={stack.framework}", f"job.adapter={stack.adapter}")
    model = _request_with(f"model={pick(generator, stack.models)}").problem.model
    cluster = _request_with(f"cluster={pick(generator, stack.clusters)}").problem.cluster
    problem = replace(request.problem, model=model)

    state_bytes = model.parameters * (18 if stack.adapter == "none" else 2)
    devices = stack.fewest_devices
    while state_bytes / devices > 0.8 * cluster.memory_bytes:
        devices *= 2
    devices *= pick(generator, (1, 1, 2, 4))
    job = replace(
        problem.job,
        seq_len=pick(generator, (2048, 4096, 4096, 8192, 8192, 16384)),
        global_batch=devices * pick(generator, (4, 8, 16, 32)),
    )
    problem = replace(problem, job=job, cluster=replace(cluster, devices=devices))
    return replace(request, problem=problem)


def _draw_grid(generator: Generator, request: Request) -> Recipes:
    """Return a full grid over a few values of each major setting, and one to three switches."""
    problem = request.problem
    axes: Axes = dict.fromkeys(request.axes, ())
    axes["precision"] = request.axes["precision"]
    axes["micro_batch"] = (1, 2, 4, 8, 16)[: generator.integers(3, 6)]
    axes["recompute"] = pick(generator, [("none", "full"), ("none", "selective", "full")])
    if problem.framework.model_code == "transformers":
        switches = TUNING_SWITCHES
        axes["zero"] = (0, 2, 3)
    else:
        switches = PRETRAINING_SWITCHES
        axes["tp"] = (1, 2, 4, 8)[: generator.integers(2, 5)]
        axes["pp"] = (1, 2, 4, 8)[: generator.integers(1, 5)]
        axes["zero"] = pick(generator, [(), (), (0, 1, 2, 3)])
        if problem.job.seq_len >= 8192:
            axes["cp"] = pick(generator, [(), (1, 2), (1, 2, 4)])
        if problem.model.experts:
            axes["ep"] = (2, 4, 8)
    for name in generator.choice(list(switches), generator.integers(1, 4), replace=False):
        axes[str(name)] = switches[name]
    # Papers run their own releases and forks, so no release's limits apply.
    return legal_space(problem, axes, for_export=False).recipes


def _default_space(generator: Generator, request: Request) -> Recipes:
    """Return the recipes that `plan` ranks when no axis is stated, or a sample of many."""
    ranker = Ranker.for_plan(request)
    recipes = ranker.rank(request.problem, request.axes, request.search.likely_to_fit).recipes
    return recipes.take(np.sort(generator.permutation(len(recipes))[:LARGEST_SPACE]))


def _is_tight(problem: Problem, recipes: Recipes, kind: SpaceKind) -> bool:
    """Return whether the fastest recipe is predicted not to fit, and a grid is like a paper's."""
    if kind == "grid" and len(recipes) not in GRID_SIZES:
        return False
    estimates = estimate_recipes(problem, recipes)
    overflows = estimates.memory_use > 1
    if overflows.all() or not overflows[estimates.step_time_s.argmin()]:
        return False
    fewest, most = GRID_OOM_SHARES
    return kind == "default" or fewest <= overflows.mean() <= most
