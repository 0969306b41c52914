"""The figures that a trial's steps add up to."""

from dataclasses import replace

import pytest

from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.run import Started
from autotune.schema.trial import with_the_same_peak_flops
from support.outcomes import make_trial, measured
from support.problems import make_problem, make_run


def test_figures_drop_warm_up_and_resist_an_outlier():
    figures = measured(1.0, 2.0, 3.0, 4.0, 100.0).figures
    assert (figures.step_time_s, figures.step_time_spread_s) == (3.0, 2.0)
    assert figures.tokens_per_s_per_device == pytest.approx(16 * 8 / 3.0 / 2)
    # Matmul weights: 2 layers of 32 x (32 + 16 + 16 + 32 + 3 x 64), and a head of 301 x 32.
    flops_per_token = 6 * (2 * 9216 + 9632) + 12 * 2 * 32 * 16
    assert figures.mfu == pytest.approx(figures.tokens_per_s_per_device * flops_per_token / 1e9)


def test_one_timed_step_has_no_spread():
    assert measured(1.0).figures.step_time_spread_s is None


def test_a_trainer_that_stops_early_has_failed():
    events = [Started(device_name="CPU", peak_flops_per_s=1), *measured(1.0).steps]
    outcome = Outcome.from_events(make_run(), events)
    assert (outcome.status, outcome.figures) == ("failed", None)


def test_a_sweeps_mfus_share_one_peak_for_each_precision():
    first, twice_as_fast = make_trial(0, measured(2.0)), measured(1.0)
    other_worker = replace(twice_as_fast, figures=replace(twice_as_fast.figures, mfu=0.9))
    problem = make_problem()
    in_fp32 = with_the_same_peak_flops(other_worker, problem, Recipe(), [first])
    assert in_fp32.figures.mfu == pytest.approx(2 * first.outcome.figures.mfu)
    in_bf16 = with_the_same_peak_flops(other_worker, problem, Recipe(precision="bf16"), [first])
    assert in_bf16 == other_worker
