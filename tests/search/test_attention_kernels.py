"""A sweep settles the attention kernel by trial, whatever the prior expects."""

from functools import cache
from itertools import islice

import pytest

from autotune.planning.replay import search
from autotune.schema.request import SearchSettings
from autotune.search.failed_knobs import shares_a_failed_knob
from autotune.search.observations import Observation
from autotune.search.prior import Prior
from autotune.search.space import legal_space
from autotune.search.surrogate import Surrogate
from support.requests import request_of

SPACE = (
    "model=llama3-8b cluster=h100 parallelism=none memory=none recipe.zero=2,3 recipe.tp=2 "
    "recipe.micro_batch=1,2 recipe.attention_kernel=auto"
)


@cache
def recipes_and_prior():
    request = request_of(SPACE)
    recipes = legal_space(request.problem, request.axes, for_trials=True).recipes
    return recipes, Prior.of(request.problem, recipes)


@pytest.mark.parametrize("fastest", ["flash3", "flash4", "cudnn"])
def test_the_kernel_that_is_really_the_fastest_wins(fastest):
    recipes, prior = recipes_and_prior()

    def trial(row):
        gain = 1.1 if recipes[row].attention_kernel == fastest else 1
        return Observation(row=row, speed=gain * prior.speed[row], fitted=True)

    picks = search(Surrogate(prior), trial, SearchSettings(headroom=0))
    best = max((trial(row) for row, _ in islice(picks, 4)), key=lambda seen: seen.speed)
    assert recipes[best.row].attention_kernel == fastest


def test_a_kernel_that_only_fails_is_given_up_after_two_trials():
    recipes, _ = recipes_and_prior()
    rows = recipes.rows_with({"attention_kernel": "flash3"})
    failures = [Observation(row=row) for row in rows[:2]]
    assert not shares_a_failed_knob(recipes, failures[:1]).any()
    assert shares_a_failed_knob(recipes, failures).nonzero()[0].tolist() == rows.tolist()
    success = Observation(row=rows[2], speed=1.0, fitted=True)
    assert not shares_a_failed_knob(recipes, [*failures, success]).any()
