"""The space holds every legal recipe on the axes, and says what it leaves out."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from autotune.frameworks.legality import check_recipe
from autotune.inputs.config.presets import find_presets
from autotune.schema.errors import BadInput
from autotune.schema.recipe import RECIPE_FIELDS, Recipe
from autotune.search.space import legal_space
from support.problems import LLAMA, make_problem
from support.requests import request_of

DEFAULT_AXES = dict.fromkeys(RECIPE_FIELDS, ())
GRID = {
    "tp": range(1, 6),
    "cp": range(1, 4),
    "pp": range(1, 4),
    "micro_batch": range(1, 14),
    "ep": range(1, 5),
    "sequence_parallel": (False, True),
    "zero": range(5),
}


def is_legal(problem, recipe):
    try:
        check_recipe(problem, recipe)
    except BadInput:
        return False
    return True


def test_the_space_is_the_legal_part_of_the_grid_without_duplicates():
    model = replace(LLAMA, experts=4, experts_per_token=2, expert_ffn_hidden=16)
    problem = make_problem(model, devices=4, global_batch=12)
    grid = (
        Recipe(**dict(zip(GRID, values, strict=True)))
        for values in itertools.product(*GRID.values())
    )
    legal = {recipe for recipe in grid if is_legal(problem, recipe)}
    axes = DEFAULT_AXES | {field: tuple(values) for field, values in GRID.items()}
    recipes = list(legal_space(problem, axes).recipes)
    assert len(recipes) == len(set(recipes)) > 300
    assert set(recipes) == {
        recipe for recipe in legal if recipe.tp * recipe.pp < 4 or recipe.zero == 0
    }
    for recipe in recipes:
        assert recipe.micro_batch * problem.dp(recipe) * problem.accumulation_steps(recipe) == 12


@pytest.mark.parametrize("framework", find_presets()["framework"])
def test_a_framework_is_offered_only_what_is_legal_there(framework):
    request = request_of(f"model=olmoe-1b-7b cluster=b200 precision=mx framework={framework}")
    recipes = legal_space(request.problem, request.axes).recipes
    for row in np.random.default_rng(0).integers(len(recipes), size=200):
        check_recipe(request.problem, recipes[row])


def test_trials_get_only_what_the_trainer_runs():
    request = request_of("model=llama3-8b cluster=h100 recipe.attention_kernel=flash,flash1")
    space = legal_space(request.problem, request.axes, for_trials=True)
    assert space.recipes.values_of("tp") == {1, 2, 4, 8}
    assert space.recipes.values_of("attention_kernel") == {"flash"}
    assert "recipe.attention_kernel=flash1 is illegal: trials cannot run it" in space.notes[0]


def test_a_value_in_no_legal_recipe_is_left_out_with_its_rule():
    space = legal_space(make_problem(), DEFAULT_AXES | {"tp": None, "micro_batch": (2, 3, 8)})
    assert {(recipe.tp, recipe.micro_batch) for recipe in space.recipes} == {(1, 2), (2, 2), (2, 8)}
    [note] = space.notes
    assert "recipe.micro_batch=3 is illegal" in note


def test_a_pinned_zero_stage_is_kept_on_one_device():
    space = legal_space(make_problem(devices=1), DEFAULT_AXES | {"zero": (3,)})
    assert space.recipes.values_of("zero") == {3}


@pytest.mark.parametrize("parallelism", ["default", "all"])
def test_trials_run_every_layout_that_a_native_plan_can_recommend(parallelism):
    request = request_of(
        f"model=qwen3-30b-a3b cluster=h100 cluster.devices=16 memory=none parallelism={parallelism}"
    )
    planned = legal_space(request.problem, request.axes).recipes
    tried = legal_space(request.problem, request.axes, for_trials=True).recipes
    assert list(planned) == list(tried)
    assert len(tried.values_of("pp_schedule")) == (2 if parallelism == "default" else 4)


def test_shard_groups_are_searched_where_the_links_get_slower():
    words = (
        "model=llama3-8b cluster.devices=32 recipe.tp=1 recipe.pp=1 recipe.zero=3 parallelism=all"
    )
    for device, groups in {"h100": {None, 8}, "mi250x": {None, 2, 8}}.items():
        request = request_of(f"{words} cluster={device}")
        recipes = legal_space(request.problem, request.axes).recipes
        assert recipes.values_of("shard_group") == groups
        assert recipes.values_of("secondary_shard_group") == groups
