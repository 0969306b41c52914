"""A space that is too large to list is pruned, and gives the answer of the whole list."""

import numpy as np
import pytest

from autotune.frameworks.legality import check_exportable
from autotune.inputs.config.request import load_request
from autotune.planning.ranker import Ranker
from autotune.priors.columns import Grid
from autotune.priors.uncertainty import SAFE
from autotune.schema.errors import BadInput
from autotune.search import space
from autotune.search.space import legal_space

MIXTRAL = (
    "model=mixtral-8x7b cluster=h100 cluster.devices=64 job.seq_len=8192 job.global_batch=64 "
    "precision=fp8 memory=all recipe.offload=none"
)


def rankings(words):
    request = load_request(words.split())
    whole, pruned = (
        Ranker(refines=False, most_listed=most).rank(request.problem, request.axes, 0.5)
        for most in (10**6, 5000)
    )
    return whole, pruned


@pytest.fixture(scope="module")
def mixtral():
    return rankings(f"{MIXTRAL} framework=megatron")


def test_the_best_of_each_leading_layout_is_found_among_far_fewer_recipes(mixtral):
    whole, pruned = mixtral
    expected_s, found_s = (
        ranking.estimates.step_time_s[ranking.varied(ranking.fastest_first(SAFE), 5)]
        for ranking in (whole, pruned)
    )
    assert found_s == pytest.approx(expected_s)
    assert len(pruned.recipes) < len(whole.recipes) / 2


def test_it_says_that_it_pruned_and_about_how_large_the_space_is(mixtral):
    whole, pruned = mixtral
    assert not any("too many to list" in note for note in whole.notes)
    count = float(pruned.notes[-1].split()[4].replace(",", ""))
    assert count == pytest.approx(len(whole.recipes), rel=0.1)


def test_every_recipe_is_legal_on_the_axes_and_listed_once(mixtral):
    whole, pruned = mixtral
    fields = whole.recipes.fields
    assert len(pruned.recipes.distinct(fields)[0]) == len(pruned.recipes)
    together = Grid.joined([whole.recipes, pruned.recipes])
    assert len(together.distinct(fields)[0]) == len(whole.recipes)
    check_exportable(pruned.problem, pruned.best(SAFE))


def test_a_job_that_fits_nowhere_is_told_the_least_that_it_needs():
    whole, pruned = rankings(f"{MIXTRAL} framework=megatron cluster.memory=4GiB")
    assert pruned.best(0.5) is None
    assert pruned.estimates.memory_use.min() == pytest.approx(whole.estimates.memory_use.min())


def test_too_many_layouts_are_refused(monkeypatch):
    monkeypatch.setattr(space, "MAX_LAYOUTS", 100)
    request = load_request(MIXTRAL.split())
    with pytest.raises(BadInput, match=r"over 100 layouts.*Pin some fields"):
        legal_space(request.problem, request.axes, most_listed=5000)


def test_rows_stay_distinct_when_their_fields_have_more_mixes_than_an_integer_holds():
    grid = Grid(2, {}, {}).with_field("first", [0, 1], np.array([0, 1]))
    for number in range(64):
        grid = grid.with_field(str(number), [0, 1], np.array([0, 0]))
    assert len(grid.distinct(grid.fields)[0]) == 2
