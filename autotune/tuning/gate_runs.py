"""This module says what the quality gate trains: which model, on how many tokens, in which runs."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any

from autotune.inputs.config.models import build_model
from autotune.inputs.config.reduced import reduced
from autotune.priors.predict import predict
from autotune.rules.fields.experts import FEWEST_ROUNDED_TOKENS
from autotune.schema.cluster import Cluster
from autotune.schema.gate import GateSettings
from autotune.schema.lossy_choices import choice_of, reference_of, without_collectives
from autotune.schema.model import Model
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST, Recipe
from autotune.schema.request import Request
from autotune.schema.run import Run

MIN_STEP_TOKENS = 512
MAX_STEP_TOKENS_ON_A_GPU = 4096
MIN_STEP_SEQUENCES = 4
CHARACTERS_PER_TOKEN = 5
RUN_ON_A_CPU_S = 30  # the defaults of gate.run_time_s
RUN_ON_A_GPU_S = 120
WIDENINGS = (8, 4, 2, 1)  # factors on the width of the reduced model
MEMORY_IN_PEAKS = 2  # a probe holds an fp32 copy of the model beside the run's own
# A gate run of ZeRO++ plays at most so many nodes, and so many ranks on each. However many there
# are, a weight is rounded once and a gradient twice.
SIMULATED_NODES = 2
SIMULATED_RANKS_ON_A_NODE = 2


def gate_runs(request: Request, model: Model, recipe: Recipe) -> list[Run]:
    """Return the lossy choice's run, and then the reference's run from each seed."""
    settings = replace(request.gate, tokens=request.gate.tokens or _default_tokens(request))
    real = replace(request.problem, model=model)
    nodes, ranks_on_a_node = _simulated_ranks(real.cluster, recipe)
    ranks = nodes * ranks_on_a_node
    problem = _gate_problem(real, settings, recipe.token_rounding, ranks)
    job = problem.job
    # It is rounded down, so that a reduced model is never let off more lightly than the real one.
    bf16_last_layers = recipe.bf16_last_layers * problem.model.layers // model.layers
    choice = replace(choice_of(recipe, real), bf16_last_layers=bf16_last_layers)

    def run_of(trained: Recipe, seed: int) -> Run:
        return Run(
            problem=replace(problem, job=replace(job, seed=seed % 2**32)),
            recipe=replace(trained, micro_batch=job.global_batch),
            steps=settings.steps,
            warmup_steps=2,
            text=request.text,
        )

    lossy = run_of(choice, job.seed)
    if ranks > 1:
        lossy = _played_by_ranks(lossy, ranks, ranks_on_a_node)
    lossy = replace(lossy, recipe=_with_needs(lossy.recipe, real))
    seeds = range(job.seed, job.seed + settings.seeds)
    return [lossy, *(run_of(reference_of(recipe), seed) for seed in seeds)]


def predicted_run_s(run: Run) -> float:
    """Return the seconds that the prior expects the run's steps to take."""
    return run.steps * _prediction(run.problem, without_collectives(run.recipe)).step_time_s


def _simulated_ranks(cluster: Cluster, recipe: Recipe) -> tuple[int, int]:
    """Return the nodes that the gate's one device plays, and the ranks on each of them."""
    if recipe.collective_dtype is None:
        return 1, 1
    on_a_node = cluster.devices // cluster.nodes
    return min(SIMULATED_NODES, cluster.nodes), min(SIMULATED_RANKS_ON_A_NODE, on_a_node)


def _played_by_ranks(run: Run, ranks: int, ranks_on_a_node: int) -> Run:
    """Return the run in the form that `trainers/parallel/simulated.py` reads."""
    cluster = replace(run.problem.cluster, devices_per_node=ranks_on_a_node)
    return replace(
        run,
        problem=replace(run.problem, cluster=cluster),
        recipe=replace(run.recipe, shard_group=ranks, micro_batch=run.recipe.micro_batch // ranks),
    )


def _with_needs(recipe: Recipe, problem: Problem) -> Recipe:
    """Return the recipe with a value that its technique allows in every field."""
    if recipe.technique is None:
        return recipe
    changes: dict[str, Any] = {
        field: allowed[0]
        for field, allowed in problem.technique(recipe.technique).needs
        if getattr(recipe, field) not in allowed
    }
    return replace(recipe, **changes)


def _default_tokens(request: Request) -> int:
    """Return the tokens of a step. A GPU takes more, but only if the text lasts for one pass.

    A text that is read many times over would be learned by heart.
    """
    if request.problem.cluster.platform == "cpu":
        return MIN_STEP_TOKENS
    in_one_pass = len(request.text) // (CHARACTERS_PER_TOKEN * request.gate.steps)
    rounded = max(1, in_one_pass // MIN_STEP_TOKENS) * MIN_STEP_TOKENS
    return min(MAX_STEP_TOKENS_ON_A_GPU, rounded)


@lru_cache(maxsize=16)
def _gate_problem(
    problem: Problem, settings: GateSettings, rounds_tokens: bool, ranks: int
) -> Problem:
    """Return the problem of the largest version of the model that one device can train in time."""
    default_s = RUN_ON_A_CPU_S if problem.cluster.platform == "cpu" else RUN_ON_A_GPU_S
    run_time_s = settings.run_time_s or default_s
    for model in _largest_first(problem.model):
        alone = _on_one_device(replace(problem, model=model), settings, rounds_tokens, ranks)
        prediction = _prediction(alone, replace(SIMPLEST, micro_batch=alone.job.global_batch))
        fits = MEMORY_IN_PEAKS * prediction.peak_bytes <= problem.cluster.memory_bytes
        if fits and settings.steps * prediction.step_time_s <= run_time_s:
            break
    return alone


def _largest_first(model: Model) -> Iterator[Model]:
    """Yield the model, and then ever narrower reduced models of its architecture."""
    yield model
    for widening in WIDENINGS:
        smaller = build_model(reduced(asdict(model), widening))
        if smaller.parameters < model.parameters:
            yield smaller


def _on_one_device(
    problem: Problem, settings: GateSettings, rounds_tokens: bool, ranks: int
) -> Problem:
    """Return the problem with the gate's small job, on one device that plays so many ranks."""
    model = problem.model
    tokens = settings.tokens or MIN_STEP_TOKENS
    if rounds_tokens:
        tokens_to_round = FEWEST_ROUNDED_TOKENS * model.experts / model.experts_per_token
        tokens = max(tokens, ranks * math.ceil(tokens_to_round))
    seq_len = min(problem.job.seq_len, max(1, tokens // MIN_STEP_SEQUENCES))
    job = replace(
        problem.job,
        seq_len=seq_len,
        global_batch=ranks * math.ceil(tokens / seq_len / ranks),
        lengths=None,
        packing=False,
        # From random weights, an adapter would learn too little to judge by.
        adapter="none",
        lora_targets=(),
        # The router is left to itself, since noise that misleads it is a part of a format's cost.
        expert_imbalance=None,
    )
    return replace(problem, job=job, cluster=problem.cluster.one_device)


def _prediction(problem: Problem, recipe: Recipe) -> Prediction:
    return predict(problem, [recipe])[recipe]
