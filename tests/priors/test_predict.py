"""Both models together: against the real trainer, and over whole spaces."""

from dataclasses import replace

import numpy as np
import pytest

from autotune.frameworks.legality import legal_values
from autotune.inputs.config.presets import find_presets
from autotune.priors.account import account_of
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes, predict
from autotune.schema.recipe import RECIPE_FIELDS, Recipe
from autotune.search.space import legal_space
from support.problems import MODELS, make_problem, make_run
from support.requests import problem_of, request_of

heavy = pytest.mark.heavy


@pytest.mark.parametrize(
    "model", ["llama", pytest.param("qwen", marks=heavy), pytest.param("gpt2", marks=heavy)]
)
@pytest.mark.parametrize(
    "recipe",
    [
        {"micro_batch": 4},
        {"micro_batch": 1, "zero": 1, "precision": "bf16"},
        {"micro_batch": 4, "zero": 2, "recompute": "selective"},
        {"micro_batch": 2, "zero": 3, "recompute": "full"},
        {"micro_batch": 8, "tp": 2, "sequence_parallel": True},
    ],
    ids=str,
)
def test_predicted_memory_is_within_a_tenth_of_the_real_peak(ranks, model, recipe):
    shape = replace(MODELS[model], layers=4, hidden=128, head_dim=16, ffn_hidden=384, vocab=3001)
    problem = make_problem(
        replace(shape, learned_positions=shape.learned_positions and 64), seq_len=64
    )
    run = make_run(replace(problem, framework=problem_of("").framework), steps=3, **recipe)
    prediction = predict(run.problem, [run.recipe])[run.recipe]
    assert prediction.peak_bytes == pytest.approx(ranks.last_warm_up_step(run).peak_bytes, rel=0.1)


def random_recipe(problem, random):
    """Any legal value of every field."""
    values = {}
    for field in RECIPE_FIELDS:
        if not (legal := legal_values(problem, field, values).values):
            return random_recipe(problem, random)
        values[field] = legal[random.integers(len(legal))]
    return Recipe(**values)


@pytest.mark.parametrize(
    "words",
    [
        "model=deepseek-v3 cluster=gb200 cluster.devices=256 cluster.disk=8TB job.grad_clip=null",
        "model=gpt-oss-20b cluster=mi355x cluster.devices=16 job.adapter=qlora framework=generic",
        "model=gpt3-2.7b cluster=l40s cluster.devices=24 framework=megatron",
        "model=llama3-8b cluster=h100 cluster.devices=32 framework=nanotron",
        "model=tiny cluster=cpu cluster.devices=4 job.adapter=dora",
        "model=qwen3-30b-a3b cluster=h100 cluster.devices=32 framework=megatron-bridge",
        "model=qwen3-30b-a3b cluster=h100 job.adapter=lora framework=trl",
    ],
)
def test_a_recipe_costs_the_same_alone_as_among_others_and_its_account_adds_up(words):
    problem, random = problem_of(words), np.random.default_rng(0)
    recipes = [random_recipe(problem, random) for _ in range(25)]
    # These are near twins, since recipes share the work that their differences do not affect.
    for field in RECIPE_FIELDS:
        legal = legal_values(problem, field, vars(recipes[0])).values
        recipes += [
            replace(recipes[0], **{field: value})
            for value in legal[:2]
            if field not in ("tp", "cp", "pp")
        ]
    with np.errstate(all="raise", under="ignore"):
        together = estimate_recipes(problem, Recipes.of(recipes))
    for row, recipe in enumerate(recipes):
        account = account_of(problem, recipe)
        assert sum(account.time_s.values()) == pytest.approx(together.step_time_s[row], rel=1e-9), (
            recipe
        )
        assert account.fullest.peak_bytes == pytest.approx(
            together.reserved_bytes[row], rel=1e-6
        ), recipe
        assert sum(stage.layers for stage in account.stages) == problem.model.layers


@pytest.mark.parametrize("device", find_presets()["cluster"])
@pytest.mark.heavy
def test_every_device_gives_finite_positive_figures(device):
    request = request_of(f"model=llama3.2-1b cluster={device} precision=all parallelism=data")
    estimates = estimate_recipes(
        request.problem, legal_space(request.problem, request.axes).recipes
    )
    assert np.all(np.isfinite(estimates.step_time_s) & (estimates.step_time_s > 0))
    assert np.all(
        (estimates.allocated_bytes > 0) & (estimates.allocated_bytes <= estimates.reserved_bytes)
    )
    assert np.all((estimates.fit_probability >= 0) & (estimates.fit_probability <= 1))


def test_a_first_stage_gains_no_head_from_being_estimated_beside_a_whole_model():
    problem = problem_of("model=llama3-8b cluster=h100 cluster.devices=16 framework=torchtitan")
    pipelined = Recipe(tp=4, cp=2, pp=2, zero=3, offload="optimizer+parameters")
    alone = estimate_recipes(problem, Recipes.of([pipelined]))
    together = estimate_recipes(problem, Recipes.of([pipelined, replace(pipelined, pp=1)]))
    assert together.first_stage_allocated_bytes[0] == alone.first_stage_allocated_bytes[0]
