"""The covering sets that CI runs leave out no pair of the full grids."""

import pytest

from support.grids import FORMAT_CHOICES, FORMAT_LAYOUTS, FORMATS, GRIDS, PARITY
from support.pairwise import Case

every_grid = pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: grid.name)


@every_grid
def test_every_pair_of_the_full_grid_is_in_a_case_that_ci_runs(grid):
    in_ci = [
        param.values[0] for param in grid.params() if pytest.mark.exhaustive not in param.marks
    ]
    missing = grid.pairs_in(grid.full) - grid.pairs_in(in_ci)
    assert not missing, f"Run scripts/cover_grids.py {grid.name}"
    assert all(grid.pairs_of(case) for case in in_ci)


@every_grid
def test_the_full_grid_has_every_setting_and_model_and_exhaustive_runs_all_of_it(grid):
    assert {name for case in grid.full for name in case.settings} == set(grid.settings)
    assert {case.model for case in grid.full} == set(grid.models)
    assert {param.values[0] for param in grid.params()} >= set(grid.full)


@every_grid
def test_every_field_that_a_grid_sets_belongs_to_a_factor(grid):
    known = {field for fields in grid.factors.values() for field in fields}
    assert {field for fields in grid.settings.values() for field in fields} <= known


def test_no_format_is_refused_in_any_layout():
    assert len(FORMATS.full) == len(FORMAT_CHOICES) * len(FORMAT_LAYOUTS)


@pytest.mark.parametrize(
    ("pair", "checks_it", "only_names_it"),
    [
        (("deepseek", "tp=2"), Case("deepseek", 2, ("tp",)), Case("deepseek", 2, ("tp", "ep"))),
        (
            ("tp=2", "zero=3 with dp"),
            Case("olmo", 4, ("tp", "zero3")),
            Case("olmo", 2, ("tp", "zero3")),
        ),
        (("cp=2", "olmo"), Case("olmo", 2, ("cp",)), Case("olmo", 2, ("cp", "bf16"))),
    ],
    ids=[
        "ep turns on sequence parallelism",
        "one rank shards nothing",
        "BF16 has a wide tolerance",
    ],
)
def test_a_pair_counts_only_where_it_is_really_checked(pair, checks_it, only_names_it):
    assert pair in PARITY.pairs_of(checks_it)
    assert PARITY.pairs_of(only_names_it)
    assert pair not in PARITY.pairs_of(only_names_it)
