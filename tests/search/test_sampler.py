"""The sampler is tested by itself, in Optuna studies that know nothing of sweeps."""

import itertools
import pickle
from dataclasses import replace

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState

from autotune.schema.errors import BadInput
from autotune.schema.request import SearchSettings
from autotune.search.acquisition import Aim, outlook
from autotune.search.alternatives import build_sampler
from autotune.search.cost import TrialCost
from autotune.search.observations import Observation
from autotune.search.prior import Prior
from autotune.search.sampler import BeliefSampler, report
from autotune.search.surrogate import Surrogate

BATCHES = [1, 2, 4, 8, 16, 32]
KERNELS = ["a", "b", "c"]
CANDIDATES = [
    {"batch": batch, "kernel": kernel} for batch, kernel in itertools.product(BATCHES, KERNELS)
]
LIMIT = 100


def expected_speed(batch, kernel):
    return {"a": 100, "b": 97, "c": 94}[kernel] * batch / (batch + 1)


def expected_peak(batch, kernel):
    return 20 + 4 * batch + KERNELS.index(kernel)


def make_prior(**options):
    return Prior.from_estimates(
        CANDIDATES,
        [expected_speed(**params) for params in CANDIDATES],
        peaks_bytes=[expected_peak(**params) for params in CANDIDATES],
        **{"limit_bytes": LIMIT, **options},
    )


def optimize(
    speed=expected_speed,
    peak=expected_peak,
    trials=6,
    sampler=None,
    direction="maximize",
    **options,
):
    def objective(trial):
        params = trial.suggest_int("batch", 1, 32), trial.suggest_categorical("kernel", KERNELS)
        if peak(*params) > LIMIT:
            report(trial, oom=True)
            raise MemoryError
        report(trial, peak_bytes=peak(*params))
        return speed(*params)

    study = optuna.create_study(sampler=sampler or BeliefSampler(make_prior()), direction=direction)
    study.optimize(objective, n_trials=trials, catch=MemoryError, **options)
    return study


def picks(study):
    return [(trial.params["batch"], trial.params["kernel"]) for trial in study.trials]


def ooms(study):
    return sum(trial.state == TrialState.FAIL for trial in study.trials)


def row_of(batch, kernel):
    return CANDIDATES.index({"batch": batch, "kernel": kernel})


def test_the_first_trial_is_the_fastest_that_may_well_fit_unless_the_aim_is_cautious():
    assert picks(optimize(trials=1)) == [(16, "a")]
    cautious = BeliefSampler(make_prior(), Aim(caution=5))
    assert picks(optimize(trials=1, sampler=cautious)) == [(8, "a")]


def first_pick(speeds, peaks_bytes, **cost):
    candidates = [{"recipe": name} for name in ("safe", "bold")]
    sampler = BeliefSampler(
        Prior.from_estimates(candidates, speeds, peaks_bytes=peaks_bytes, limit_bytes=LIMIT)
    )
    if cost:
        sampler.cost = TrialCost(tokens_per_step_per_device=100, **cost)
    return optuna.create_study(sampler=sampler).ask(sampler.distributions).params["recipe"]


def test_a_recipe_with_an_even_chance_to_fit_goes_first_if_it_is_clearly_faster():
    assert first_pick([100, 120], [50, 101]) == "bold"
    assert first_pick([100, 103], [50, 101]) == "safe"


def test_a_risk_is_taken_sooner_where_an_oom_costs_less():
    assert first_pick([100, 107], [50, 101], startup_s=1, steps=50) == "bold"
    assert first_pick([100, 107], [50, 101], startup_s=500, steps=5) == "safe"


def test_it_learns_which_choice_the_prior_misjudged():
    def speed(batch, kernel):
        return expected_speed(batch, kernel) * (1.25 if kernel == "c" else 1)

    assert optimize(speed, trials=5).best_params == {"batch": 16, "kernel": "c"}


def test_a_larger_batch_that_fits_does_not_rule_out_a_smaller():
    def speed(batch, kernel):
        return expected_speed(batch, kernel) * (0.8 if batch > 4 else 1)

    assert optimize(speed, trials=8).best_params == {"batch": 4, "kernel": "a"}


def test_a_value_to_minimize_is_a_time():
    timed = optimize(lambda *params: 1 / expected_speed(*params), direction="minimize")
    assert picks(timed) == picks(optimize())


@pytest.mark.parametrize(
    ("factor", "batch", "oom_count"), [(1.5, 8, 1), (0.6, 32, 0)], ids=["too bold", "too cautious"]
)
def test_the_first_trial_corrects_a_biased_prior(factor, batch, oom_count):
    study = optimize(peak=lambda *params: factor * expected_peak(*params), trials=4)
    assert (study.best_params["batch"], ooms(study)) == (batch, oom_count)


def test_an_oom_counts_against_all_that_need_as_much_and_a_failure_against_none():
    surrogate, row = Surrogate(make_prior()), row_of(16, "b")
    before = surrogate.forecast().fit_probability
    assert surrogate.forecast([Observation(row=row)]).fit_probability.tolist() == before.tolist()
    after = surrogate.forecast([Observation(row=row, fitted=False)]).fit_probability
    assert before[row_of(16, "c")] > 0.7
    assert after[surrogate.prior.peak_bytes >= surrogate.prior.peak_bytes[row]].max() < 0.1
    assert after[row_of(16, "a")] < 0.5 < 0.9 < after[row_of(4, "a")]


def test_an_exception_that_is_not_reported_as_an_oom_teaches_nothing():
    sampler = BeliefSampler(make_prior())
    study = optuna.create_study(sampler=sampler, direction="maximize")
    study.tell(sampler.ask(study, row_of(16, "a")), state=TrialState.FAIL)
    state = sampler.search_state(study)
    before = sampler.belief.forecast()
    assert state.forecast.fit_probability.tolist() == before.fit_probability.tolist()
    assert row_of(16, "a") not in state.untried


def test_one_wild_measurement_does_not_mislead_it_about_the_rest():
    surrogate = Surrogate(make_prior())
    sound = [Observation(row=row, speed=surrogate.prior.speed[row]) for row in range(9)]
    wild = Observation(row=row_of(8, "a"), speed=expected_speed(8, "a") / 10)
    forecast = surrogate.forecast([*sound, wild])
    assert forecast.speed[row_of(16, "a")] == pytest.approx(expected_speed(16, "a"), rel=0.05)


def test_running_trials_are_all_different_and_take_a_risk_only_once():
    sampler = BeliefSampler(make_prior(limit_bytes=86))
    study = optuna.create_study(sampler=sampler, direction="maximize")
    for _ in range(6):
        study.ask(sampler.distributions)
    assert len(set(picks(study))) == 6
    assert sum(batch >= 16 for batch, _ in picks(study)) <= 1


@pytest.mark.parametrize("name", ["belief", "tpe", "random", "grid"])
def test_every_sampler_tries_each_candidate_once_and_in_the_same_order_again(name):
    def order():
        sampler = build_sampler(Surrogate(make_prior()), SearchSettings(sampler=name))
        return picks(optimize(trials=100, sampler=sampler))

    assert sorted(order()) == sorted(itertools.product(BATCHES, KERNELS))
    assert order() == order()
    assert [batch for batch, _ in order()[-3:]] == [32] * 3


def test_threads_do_not_pick_the_same_candidate():
    for _ in range(5):
        study = optimize(trials=100, n_jobs=4)
        tried = [
            tuple(trial.params.values())
            for trial in study.trials
            if trial.state != TrialState.PRUNED
        ]
        assert sorted(tried) == sorted(itertools.product(BATCHES, KERNELS))


def test_a_sampler_can_be_pickled_and_used_for_another_study():
    sampler = BeliefSampler(make_prior())
    optimize(lambda batch, kernel: 1 / batch, sampler=sampler)
    assert picks(optimize(sampler=pickle.loads(pickle.dumps(sampler)))) == picks(optimize())


def test_a_range_that_does_not_hold_the_candidate_is_refused():
    with pytest.raises(BadInput, match="batch=16, and the trial asks for 1 to 2"):
        optuna.create_study(sampler=BeliefSampler(make_prior())).ask().suggest_int("batch", 1, 2)


def test_a_surprise_widens_the_uncertainty_about_the_rest():
    surrogate = Surrogate(make_prior())

    def uncertainty(factor):
        speeds = surrogate.prior.speed[:6].copy()
        speeds[0] *= factor
        seen = [Observation(row=row, speed=speed) for row, speed in enumerate(speeds)]
        return surrogate.forecast(seen).speed_error[-1]

    assert uncertainty(0.5) > 1.5 * uncertainty(1)


def test_it_goes_on_from_a_stored_study_and_heeds_an_enqueued_trial(tmp_path):
    def objective(trial):
        return expected_speed(
            trial.suggest_int("batch", 1, 32), trial.suggest_categorical("kernel", KERNELS)
        )

    def resumed():
        options = {
            "storage": f"sqlite:///{tmp_path}/study.db",
            "study_name": "mine",
            "load_if_exists": True,
        }
        return optuna.create_study(
            sampler=BeliefSampler(make_prior()), direction="maximize", **options
        )

    resumed().optimize(objective, n_trials=3)
    study = resumed()
    study.enqueue_trial({"batch": 1})
    study.optimize(objective, n_trials=3)
    assert picks(study)[3][0] == 1
    assert len(set(picks(study))) == 6


def test_it_has_converged_sooner_for_a_wider_tolerance():
    def speed(batch, kernel):
        return expected_speed(batch, kernel) * (1.1 if kernel == "b" else 1)

    def trials_until_converged(tolerance):
        sampler = BeliefSampler(make_prior(), Aim(tolerance=tolerance))

        def stop_once_converged(study, trial):
            if sampler.situation(study).converged:
                study.stop()

        study = optimize(speed, trials=100, sampler=sampler, callbacks=[stop_once_converged])
        return len(study.trials), study.best_value / speed(16, "b")

    few, roughly = trials_until_converged(0.5)
    many, exactly = trials_until_converged(0.02)
    assert few == 1 < many < len(CANDIDATES) / 2
    assert 1 / 1.5 < roughly < exactly == 1


def test_a_longer_job_makes_smaller_gains_worth_a_trial_but_never_a_hopeless_one():
    speeds = np.linspace(100, 50, 200)
    prior = Prior.from_estimates([{"name": f"r{row}"} for row in range(len(speeds))], speeds)
    forecast = Surrogate(prior).forecast(
        [Observation(row=row, speed=speeds[row]) for row in (0, 9)]
    )

    def paying(job_steps):
        cost = replace(TrialCost.assumed(100), job_steps=job_steps)
        return outlook(forecast, [0], Aim(), cost).pays.sum()

    assert 0 < paying(10) == paying(None) < paying(1e9) < len(speeds)


def test_estimates_may_be_in_any_unit():
    in_other_units = optimize(lambda *params: expected_speed(*params) / 500, trials=4)
    assert in_other_units.best_params == {"batch": 16, "kernel": "a"}
    assert picks(in_other_units) == picks(optimize(trials=4))


def test_the_aim_decides_where_it_looks():
    def batches(trials, **aim):
        study = optimize(trials=trials, sampler=BeliefSampler(make_prior(), Aim(**aim)))
        return [batch for batch, _ in picks(study)]

    assert batches(1, speed=False, memory=True) == [1]
    assert len(set(batches(4, memory=True))) == 4
    assert max(batches(4, headroom=0.3)) == 8


@pytest.mark.parametrize(
    ("candidates", "speeds", "options", "message"),
    [
        ([], [], {}, "must be candidates"),
        ([{"a": 1}, {"b": 1}], [1, 1], {}, "same parameters"),
        ([{"a": 1}], [1, 2], {}, "for each of the 1"),
        ([{"a": 1}], [np.nan], {}, "greater than 0"),
        ([{"a": 1}], [1], {"limit_bytes": 5}, "go together"),
    ],
)
def test_bad_estimates_are_refused(candidates, speeds, options, message):
    with pytest.raises(BadInput, match=message):
        Prior.from_estimates(candidates, speeds, **options)
