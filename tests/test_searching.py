"""The search benchmark's simulated sweeps, its published ones, and how it scores a method."""

from dataclasses import replace

import numpy as np
import pytest

from autotune.inputs.config.request import load_request
from autotune.planning.replay import picks_of
from autotune.search.observations import Observation
from autotune.search.prior import Prior
from autotune.search.space import legal_space
from fitting.runs import read_runs
from searching import output, published
from searching.causes import CAUSES
from searching.gp import GpSampler
from searching.methods import by_prior
from searching.scores import MOST_TRIALS, Score, attempt
from searching.simulation import SEEDS, simulate
from searching.sweep import TRIAL_STEPS, Sweep
from searching.truth import World

EVERY_CAUSE_APPLIES = (
    "model=olmoe-1b-7b cluster=a100-40gb cluster.devices=16 framework=megatron parallelism=none "
    "memory=none recipe.tp=1,2 recipe.pp=1,2 recipe.ep=2 recipe.micro_batch=1,2,4 "
    "recipe.recompute=none,full recipe.sequence_parallel=true,false"
)


@pytest.fixture(scope="module")
def space():
    request = load_request(EVERY_CAUSE_APPLIES.split())
    return request.problem, legal_space(request.problem, request.axes).recipes


@pytest.fixture(scope="module")
def simulated():
    return [simulate(seed) for seed in range(4)]


def test_a_world_that_nothing_has_changed_is_the_prior(space):
    problem, recipes = space
    truth, prior = World(problem=problem, recipes=recipes).truth(), Prior.of(problem, recipes)
    assert truth.speed == pytest.approx(prior.speed, rel=1e-5)
    assert truth.fits.tolist() == (prior.fullness <= 1).tolist()
    assert 0 < truth.fits.mean() < 1


@pytest.mark.parametrize("name", CAUSES)
def test_each_cause_changes_the_truth(space, name):
    problem, recipes = space
    ones = np.ones(len(recipes))
    world = World(problem=problem, recipes=recipes, time_factor=ones, memory_factor=ones.copy())
    before = world.truth()
    cause = CAUSES[name]
    assert cause.applies(world)
    cause.act(world, cause.strengths[1], np.random.default_rng(0))
    after = world.truth()
    changes = np.log([after.speed / before.speed, after.peak_bytes / before.peak_bytes])
    assert np.abs(changes).max() > 0.02


def test_a_seed_gives_the_same_sweep_again(simulated):
    again = simulate(0)
    assert again.problem == simulated[0].problem
    assert again.outcomes == simulated[0].outcomes
    assert again.outcomes != simulated[1].outcomes


def test_no_seed_is_both_tuned_on_and_reported():
    assert set(SEEDS["tuning"]).isdisjoint(SEEDS["report"])


def test_four_seeds_have_each_kind_of_space_with_peaks_and_without(simulated):
    assert len({(sweep.kind, sweep.shows_peaks) for sweep in simulated}) == 4


def test_a_trial_shows_a_noisy_speed_and_a_peak_only_if_it_fits_and_the_sweep_shows_them(simulated):
    for sweep in simulated:
        assert [outcome.fitted for outcome in sweep.outcomes] == sweep.fits.tolist()
        has_peak = [outcome.peak_bytes is not None for outcome in sweep.outcomes]
        assert has_peak == (sweep.fits & sweep.shows_peaks).tolist()
        measured = [outcome.speed for outcome in sweep.outcomes if outcome.speed]
        assert 0.005 < np.log(measured / sweep.speed[sweep.fits]).std() < 0.015


def test_an_oom_costs_one_step_and_a_finished_trial_all_of_them(simulated):
    sweep = simulated[0]
    steps_s = sweep.device_seconds / sweep.problem.cluster.devices - sweep.cost.startup_s
    steps = steps_s / sweep.problem.step_time_s(sweep.speed)
    assert steps == pytest.approx(np.where(sweep.fits, TRIAL_STEPS, 1))


def sweep_with(speeds, ooms=(), predicted=None):
    """Return a sweep of these true speeds, in which an OOM costs half of what a trial does."""
    fits = np.array([row not in ooms for row in range(len(speeds))])
    candidates = [{"size": row + 1} for row in range(len(speeds))]
    return Sweep(
        prior=Prior.from_estimates(candidates, predicted or speeds),
        outcomes=[
            Observation(row=row, speed=speed if fits[row] else None, fitted=bool(fits[row]))
            for row, speed in enumerate(speeds)
        ],
        cost=None,
        speed=np.array(speeds, float),
        fits=fits,
        device_seconds=np.where(fits, 10.0, 5.0),
    )


def in_listed_order(stops_before=None):
    """Return a method that tries the rows as they are listed, and would stop before this one."""
    return lambda sweep: ((row, row == stops_before) for row in range(len(sweep.fits)))


def test_an_attempt_is_scored_against_the_best_recipe_that_fits():
    sweep = sweep_with([200, 80, 99, 100, 300], ooms={0, 4})
    score = Score.of([attempt(in_listed_order(), sweep)])
    assert (score.trials, score.ooms, score.stops_after, score.shortfall) == (3, 2, 5, 0)
    assert (score.cost_to_find, score.cost_to_stop) == (2.5, 4)


def test_a_method_that_stops_early_is_short_by_its_winner_and_is_followed_further():
    sweep = sweep_with([200, 80, 300, 100], ooms={0, 2})
    tried = attempt(in_listed_order(stops_before=2), sweep)
    assert (tried.stops_after, tried.ooms, tried.trials) == (2, 1, 4)
    assert tried.shortfall == pytest.approx(0.2)


def test_the_winner_is_the_fastest_as_measured_and_is_scored_by_its_true_speed():
    lucky = Observation(row=0, speed=101, fitted=True)
    sweep = sweep_with([97, 100])
    sweep = replace(sweep, outcomes=[lucky, sweep.outcomes[1]])
    assert attempt(in_listed_order(), sweep).shortfall == pytest.approx(0.03)


def test_a_method_that_is_given_up_on_counts_all_its_trials():
    hopeless = attempt(in_listed_order(), sweep_with([1] * MOST_TRIALS + [2]))
    at_once = attempt(in_listed_order(), sweep_with([2, 1]))
    score = Score.of([hopeless, *[at_once] * 19])
    assert (score.most_trials, score.trials_p95, score.given_up_share) == (MOST_TRIALS, 1, 0.05)


def test_the_priors_order_puts_what_it_predicts_to_fit_first():
    sweep = sweep_with([1, 2, 3])
    sweep = replace(sweep, prior=replace(sweep.prior, fullness=np.array([0.5, 0.9, 1.1])))
    assert [row for row, _ in by_prior(sweep)] == [1, 0, 2]


def test_each_target_is_printed_as_met_or_missed(capsys):
    sweep = sweep_with([1, 1, 1, 2], predicted=[4, 3, 2, 1])
    output.print_targets({"tight": {"belief": [attempt(by_prior, sweep)]}}, {}, {0: 0.1})
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[3:]]
    assert [row[2:] for row in rows] == [
        ["4", "**missed**"],
        ["4", "met"],
        ["0", "met"],
        ["1", "**missed**"],
        ["0.1", "met"],
    ]


@pytest.mark.heavy
def test_the_gp_sampler_finds_the_top_of_a_smooth_hill_soon_after_its_random_trials():
    sweep = sweep_with([3000 - (row - 41) ** 2 for row in range(60)])
    picks = picks_of(GpSampler(sweep.prior), sweep.outcomes.__getitem__)
    assert 41 in [next(picks)[0] for _ in range(10)]


def test_failed_runs_make_small_groups_worth_a_replay_only_where_they_are_taken_as_ooms(tmp_path):
    lines = [
        "group,layers,hidden,ffn_hidden,heads,vocab,seq_len,global_batch,device,devices,"
        "recompute,micro_batch,status,step_time_s"
    ]
    for group in range(published.FEWEST_GROUPS):
        for micro_batch in (1, 2, 4, 8, 16, 32):
            outcome = f"ok,{1 + 1 / micro_batch}" if micro_batch < 16 else "failed,"
            lines.append(f"g{group},4,512,2048,8,1024,512,32,h100,1,none,{micro_batch},{outcome}")
    (tmp_path / "small.csv").write_text("\n".join(lines))
    runs = read_runs(tmp_path)
    assert published.groups_by_table(runs) == {}

    groups = published.groups_by_table(runs, failed_is_oom=["small"])["small"]
    sweep = published.sweep_of(groups[0], seed=0)
    assert sweep.fits.tolist() == [True] * 4 + [False] * 2
    assert sweep.regret(3) == 0
    assert sweep.device_seconds[0] == pytest.approx(published.STARTUP_S + TRIAL_STEPS * 2)
