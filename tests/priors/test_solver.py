"""The solver's stages are as good as the best of all, which the ordinary estimates find."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from autotune.frameworks.legality import check_exportable, completed
from autotune.priors.account import account_of
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.solver.solve import solve
from autotune.priors.solver.task import Freedom, Task
from autotune.priors.uncertainty import SAFE, capacity_to_fit
from autotune.schema.stages import stages_text
from autotune.schema.units import GIB
from support.requests import problem_of

JOB = "job.seq_len=4096 job.global_batch=96"
DENSE = "model=llama3-8b model.layers=7"
DENSE_FIRST = "model=deepseek-v3 model.layers=6 model.dense_layers=2 model.experts=8"
HYBRID = (
    "model=qwen3.5-35b-a3b model.layers=6 model.layer_pattern=DEDEDE*EDEDE model.experts=16 "
    "model.vocab=32000"
)


def splits(layers, chunks):
    """Return every split in which only the ends may be empty."""
    sizes = product(range(layers + 1), repeat=chunks)
    return [split for split in sizes if sum(split) == layers and all(split[1:-1])]


def every_recipe(problem, recipe, recompute):
    recipes = []
    for sizes in splits(problem.model.layers, recipe.pp * recipe.vpp):
        if recompute == "each":
            ways = product(*(range(size + 1) for size in sizes))
        else:
            ways = ([min(count, size) for size in sizes] for count in range(max(sizes) + 1))
        split = replace(recipe, stage_layers=stages_text(sizes))
        recipes += [replace(split, stage_recompute=stages_text(counts)) for counts in ways]
    return recipes


def with_memory(problem, size_bytes):
    return replace(problem, cluster=replace(problem.cluster, memory_bytes=int(size_bytes)))


def compare_with_exhaustive_search(problem, recipe, recompute):
    """Check the solver, and return its recipe."""
    recipes = every_recipe(problem, recipe, recompute)
    estimates = estimate_recipes(problem, Recipes.of(recipes))
    fitting = np.flatnonzero(estimates.fit_probability >= SAFE)
    [solved] = solve([Task(problem, recipe, Freedom(layers=True, recompute=recompute), SAFE)])
    if not len(fitting):
        assert solved is None
        return None

    best = fitting[np.argmin(estimates.step_time_s[fitting])]
    own = estimate_recipes(problem, Recipes.of([solved]))
    assert own.fit_probability[0] >= SAFE
    assert slowest_s(problem, solved) <= slowest_s(problem, recipes[best]) * (1 + 1e-9)
    # A step also has the optimizer's time and the bubble, which the solver weighs only second.
    assert own.step_time_s[0] == pytest.approx(estimates.step_time_s[best], rel=0.003)
    return solved


def slowest_s(problem, recipe):
    return max(stage.micro_batch_s for stage in account_of(problem, recipe).stages)


@pytest.mark.parametrize(
    ("words", "stated", "recompute"),
    [
        pytest.param(f"{DENSE} framework=native", {}, "each", marks=pytest.mark.heavy),
        (f"{DENSE} framework=megatron", {}, "one_count"),
        pytest.param(
            f"{DENSE} framework=megatron",
            {"precision": "fp8", "bf16_last_layers": 2},
            "each",
            marks=pytest.mark.heavy,
        ),
        (f"{DENSE_FIRST} framework=megatron", {}, "each"),
        (f"{HYBRID} framework=megatron", {}, "one_count"),
        pytest.param(
            f"{DENSE} framework=megatron cluster.devices=2",
            {"pp": 2, "vpp": 2},
            "each",
            marks=pytest.mark.heavy,
        ),
    ],
)
def test_the_solver_matches_exhaustive_search_from_too_little_memory_to_plenty(
    words, stated, recompute
):
    devices = "" if "cluster.devices" in words else "cluster.devices=3"
    problem = problem_of(f"{words} {JOB} cluster=h100 {devices}")
    recipe = completed(
        problem, {"pp": 3, "micro_batch": 4, "precision": "bf16", "recompute": "full"} | stated
    )
    roomy = with_memory(problem, 2**40)
    needs = estimate_recipes(roomy, Recipes.of(every_recipe(roomy, recipe, recompute)))
    headroom = capacity_to_fit(1, SAFE, error=1) ** needs.memory_error
    safe_bytes = headroom * needs.allocated_bytes + 3 * GIB
    short_bytes = np.linspace(safe_bytes.min(), safe_bytes[needs.step_time_s.argmin()], 5)[1:-1]
    limits_bytes = [
        needs.allocated_bytes.min(),
        *short_bytes,
        2**40,
    ]

    answers = [
        compare_with_exhaustive_search(with_memory(problem, limit_bytes), recipe, recompute)
        for limit_bytes in limits_bytes
    ]
    assert answers[0] is None
    assert answers[-1].recompute == "none"
    assert any(answer and answer.stage_recompute for answer in answers)


@pytest.mark.heavy
@pytest.mark.parametrize("order", ["h100/a100-40gb/a100-40gb", "a100-40gb/a100-40gb/h100"])
def test_the_solver_matches_exhaustive_search_on_unlike_pools(order):
    problem = problem_of(f"{DENSE} {JOB} framework=megatron cluster=1xh100+2xa100-40gb")
    stated = {"pp": 3, "micro_batch": 4, "precision": "bf16", "recompute": "full"}
    recipe = completed(problem, stated | {"stage_devices": order})
    solved = compare_with_exhaustive_search(problem, recipe, "each")
    assert max(account_of(problem, solved).stages, key=lambda stage: stage.layers).device == "h100"


@pytest.mark.parametrize("vpp", [1, 4])
def test_an_answer_for_deepseek_v3_fits_and_can_be_exported(vpp):
    problem = problem_of("model=deepseek-v3 cluster=h100 cluster.devices=1024 framework=megatron")
    stated = {"tp": 2, "pp": 8, "vpp": vpp, "ep": 64, "precision": "bf16", "recompute": "full"}
    recipe = completed(problem, stated)
    [solved] = solve([Task(problem, recipe, Freedom(layers=True, recompute="one_count"), SAFE)])
    check_exportable(problem, solved)
    estimates = estimate_recipes(problem, Recipes.of([recipe, solved]))
    assert estimates.fit_probability[1] >= SAFE
    assert estimates.step_time_s[1] < estimates.step_time_s[0]
