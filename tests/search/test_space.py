import itertools

from autotune.rules.recipes import check_recipe
from autotune.schema.errors import BadInput
from autotune.schema.recipe import RECIPE_FIELDS, Recipe
from autotune.search.space import legal_space
from support.problems import make_problem

EVERYTHING = dict.fromkeys(RECIPE_FIELDS)


def is_legal(problem, recipe):
    try:
        check_recipe(problem, recipe)
    except BadInput:
        return False
    return True


def test_the_space_is_the_legal_part_of_the_grid_without_twins():
    problem = make_problem(devices=4, global_batch=12)
    grid = itertools.product(
        range(1, 14), range(1, 6), (False, True), range(5), ("none", "selective", "full"), ("fp32", "bf16")
    )
    legal = {
        recipe
        for values in grid
        if is_legal(problem, recipe := Recipe(**dict(zip(RECIPE_FIELDS, values, strict=True))))
    }
    recipes = legal_space(problem, EVERYTHING).recipes
    assert len(recipes) == len(set(recipes))
    assert set(recipes) == {recipe for recipe in legal if recipe.tp < 4 or recipe.zero == 0}
    for recipe in recipes:
        assert recipe.micro_batch * problem.dp(recipe) * problem.accumulation_steps(recipe) == 12


def test_a_value_in_no_legal_recipe_is_left_out_with_its_rule():
    space = legal_space(make_problem(), EVERYTHING | {"micro_batch": (2, 3, 8)})
    assert {(recipe.tp, recipe.micro_batch) for recipe in space.recipes} == {(1, 2), (2, 2), (2, 8)}
    [note] = space.notes
    assert "recipe.micro_batch=3 is illegal" in note


def test_a_pinned_zero_stage_is_kept_on_one_device():
    assert {recipe.zero for recipe in legal_space(make_problem(devices=1), EVERYTHING | {"zero": (3,)}).recipes} == {3}
