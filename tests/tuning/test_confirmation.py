"""A sweep's trials and their repeats add up to a verdict."""

import csv
import math
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pytest

from autotune.display.text.speeds import is_within_noise
from autotune.inputs.config.request import load_request
from autotune.schema.gate import GateResult
from autotune.schema.result import Repeat
from autotune.storage.run_table import run_table
from autotune.tuning.confirmation.finalists import Confirmation
from autotune.tuning.time_budget import TimeBudget
from support.outcomes import SWEEP, judge, make_result, make_trial, measured, run
from support.requests import request_of


def winner(result):
    return result.verdict.kind, result.best.recipe.micro_batch


def repeats_of(rounds):
    """Return the repeats of rounds, each of which maps a trial's number to its step time."""
    return [
        Repeat(number=number, finalists=tuple(round_), outcome=run(step_s), pools_all_rounds=True)
        for round_ in rounds
        for number, step_s in round_.items()
    ]


def test_close_trials_run_again_interleaved_and_a_lucky_first_run_does_not_win():
    result, order = judge({1: [3.0], 2: [0.99, 1.1], 4: [1.0], 8: ["oom"]})
    # The first two rounds cannot tell a lead of 10% from the noise.
    assert order == [2, 4, 4, 2] * 2
    assert (*winner(result), result.speedup) == ("winner", 4, 3)
    low, high = result.verdict.best.interval
    assert low < result.best.outcome.figures.tokens_per_s_per_device < high
    assert result.to_json()["changes"] == {"recipe.micro_batch": {"from": 1, "to": 4}}
    assert result.to_json()["trials"][3]["tokens_per_s_per_device"] is None


def test_a_tie_is_called_one_and_the_lower_peak_wins_it():
    runs = {1: [3.0], 2: [1.0, 1.02, 0.99], 4: [1.01, 0.98, 1.01]}
    result, _ = judge(runs, peaks_mib={2: 40, 4: 60})
    assert (*winner(result), result.verdict.tied) == ("tie", 2, (2,))
    assert winner(judge(runs, peaks_mib={2: 60, 4: 40})[0]) == ("tie", 4)


@pytest.mark.parametrize(("words", "best"), [("", 4), ("search.tolerance=10%", 2)])
def test_a_lower_peak_does_not_win_a_tie_from_further_behind_than_the_tolerance(words, best):
    runs = {2: [1.0, 1.15, 0.97, 0.98, 1.14], 4: [1.0, 0.92, 1.08, 1.07, 0.93]}
    result, _ = judge(runs, words, peaks_mib={1: 20, 2: 40, 4: 60})
    assert winner(result) == ("tie", best)


@pytest.mark.parametrize(("rival_s", "widening"), [(1.01, 1.960 / 1.645), (2.0, 1)])
def test_the_intervals_of_a_tied_winner_reach_further_down(rival_s, widening):
    result, _ = judge({1: [3.0], 2: [1.0, 0.97, 1.03], 4: [rival_s]})
    verdict, speed = result.verdict, result.best.outcome.figures.tokens_per_s_per_device
    intervals = {speed: verdict.best.interval, result.speedup: verdict.speedup_interval}
    for figure, (low, high) in intervals.items():
        assert math.log(figure / low) == pytest.approx(widening * math.log(high / figure), rel=1e-3)
    low, high = verdict.speedup_interval
    assert verdict.baseline.ratio_interval == pytest.approx((1 / high, 1 / low))


def test_whatever_is_shown_as_within_the_noise_of_a_tied_winner_is_named_in_the_verdict():
    generator = np.random.default_rng(0)
    for _ in range(40):
        result, _ = judge({size: np.exp(generator.normal(0, 0.03, 7)) for size in (1, 2, 4, 8)})
        for trial in result.trials:
            is_rival = result.place_of(trial) in ("tie", "unconfirmed")
            assert is_within_noise(result, trial) == is_rival


def test_a_recipe_has_the_same_figure_in_every_part_of_the_result():
    runs = {1: [3.0], 2: [0.8, 1.0], 4: [0.9]}
    result, _ = judge(runs, "search.objective=throughput,memory cluster=cpu", {1: 20, 2: 30})
    assert [trial.recipe.micro_batch for trial in result.ranked] == [4, 2, 1]
    assert result.best in result.trials
    document = result.to_json()
    for entry in (document["best"], *document["finalists"], *document["pareto_front"]):
        assert entry == document["trials"][entry["number"]]
    lucky = document["trials"][1]
    assert lucky["step_time_s"] == pytest.approx(1.0)
    assert [run["step_time_s"] for run in lucky["single_runs"]][:3] == [0.8, 1.0, 1.0]
    assert document["trials"][0]["tokens_per_s_per_device_interval"] is None


def test_a_tie_names_only_trials_that_ran_again():
    runs = {size: [1 + size / 1000, 0.95, 1.05] for size in (1, 2, 4, 8)}
    result, order = judge(runs, "search.finalists=2")
    assert set(order) == {1, 2}
    assert (result.verdict.tied, result.verdict.unconfirmed) == ((1,), (2, 3))


def test_every_round_is_pooled_and_a_recipe_that_missed_the_slow_ones_gains_nothing():
    request = request_of(f"{SWEEP} search.repeats=0")
    trials = [make_trial(number, run(1.0), micro_batch=2**number) for number in range(3)]
    rounds = [{0: 2.0, 1: 2.4}, {0: 2.02, 1: 2.4}, {0: 1.0, 2: 1.1}, {0: 1.01, 2: 1.1}]
    result = make_result(request, Path("out"), trials, repeats_of(rounds))
    in_all, _, in_the_fast = (trial.outcome.figures.step_time_s for trial in result.trials)
    assert in_all == pytest.approx(geometric_mean([2.0, 2.02, 1.0, 1.01]))
    assert in_the_fast / in_all == pytest.approx(1.1, rel=0.03)


def test_an_earlier_winner_still_wins_if_a_resumed_sweep_repeats_only_slower_recipes():
    request = request_of(f"{SWEEP} search.trials=3 search.finalists=2")
    first_runs_s = [1.02, 1.01, 1.0]
    trials = [make_trial(n, run(step_s), micro_batch=2**n) for n, step_s in enumerate(first_runs_s)]
    rounds = [{0: 0.9, 1: 1.01}, {0: 0.91, 1: 1.0}, {1: 1.0, 2: 1.0}, {1: 1.01, 2: 1.02}]
    result = make_result(request, Path("out"), trials, repeats_of(rounds))
    assert (result.best.number, result.ranked[0].number) == (0, 0)


def test_a_peak_that_is_only_predicted_does_not_rule_out_a_run_that_finished():
    fast = run(1.0, peak_mib=99)
    fast = replace(fast, figures=replace(fast.figures, memory_evidence="predicted"))
    trials = [make_trial(0, run(2.0)), make_trial(1, fast, micro_batch=2)]
    result = make_result(request_of(SWEEP), Path("out"), trials)
    assert (result.best.number, result.has_headroom(result.best)) == (1, True)


def test_noise_that_is_not_drift_does_not_hide_a_fourfold_gain():
    runs = {1: [0.15, 0.239, 0.131], 8: [0.042, 0.04, 0.049]}
    assert winner(judge(runs, "baseline.micro_batch=1 search.trials=3")[0]) == ("winner", 8)


def test_drift_that_slows_a_whole_round_does_not_hide_a_steady_lead():
    result, _ = judge({2: [1.04, 1.352, 1.145], 4: [1.0, 1.3, 1.1]}, peaks_mib={2: 40, 4: 60})
    assert winner(result) == ("winner", 4)
    low, high = result.verdict.best.interval
    assert high / low > 1.2


def test_the_intervals_hold_the_truth_nine_times_in_ten():
    generator, words = np.random.default_rng(0), "baseline.micro_batch=1"
    speed_held = speedup_held = 0
    for _ in range(400):
        noise = np.exp(generator.normal(0, 0.03, (2, 3)))
        result, _ = judge({1: 2 * noise[0], 2: noise[1]}, words)
        low, high = result.verdict.best.interval
        speed_held += low < measured(1.0).figures.tokens_per_s_per_device < high
        low, high = result.verdict.speedup_interval
        speedup_held += low < 2 < high
    assert (speed_held / 400, speedup_held / 400) == pytest.approx((0.9, 0.9), abs=0.04)


def test_a_trial_that_repeats_show_to_be_within_the_noise_gets_a_second_series():
    result, order = judge({1: [1.06], 2: [1.0, 1.2, 1.21]})
    assert (order, *winner(result), result.speedup) == ([2, 2, 1, 2, 2, 1], "winner", 1, 1)


@pytest.mark.parametrize(("cluster", "finalists"), [("h100", {2}), ("cpu", {1, 2})])
def test_on_a_cpu_a_trial_further_behind_is_still_a_finalist(cluster, finalists):
    assert set(judge({1: [1.2], 2: [1.0]}, f"cluster={cluster}")[1]) == finalists


def test_equal_recipes_seldom_have_a_winner():
    generator = np.random.default_rng(0)
    kinds = [
        judge({size: np.exp(generator.normal(0, 0.08, 5)) for size in (1, 2, 4, 8)})[0].verdict.kind
        for _ in range(300)
    ]
    assert kinds.count("winner") < 0.1 * len(kinds)


def test_a_small_budget_gets_no_second_series():
    result, order = judge({2: [0.99, 1.1], 4: [1.0]}, "search.trials=3")
    assert (len(order), result.verdict.kind) == (4, "tie")


def test_one_slow_first_run_does_not_hide_a_clear_gain():
    assert winner(judge({4: [2.1, 1.4], 2: [1.0]}, "baseline.micro_batch=4")[0]) == ("winner", 2)


def test_a_pruned_trial_wins_once_the_faster_one_is_out():
    request = request_of(SWEEP)
    outcomes = {1: run(3.0), 4: run(1.0), 2: replace(run(1.5), status="pruned")}
    trials = [make_trial(size, outcome, micro_batch=size) for size, outcome in outcomes.items()]
    repeats = [Repeat(number=4, finalists=(4,), outcome=run("oom"))]
    repeats += [Repeat(number=2, finalists=(2,), outcome=run(1.5))] * 2
    result = make_result(request, Path("out"), trials, repeats)
    assert (result.best.number, result.best.outcome.status) == (2, "ok")
    rows = csv.DictReader(run_table(result).splitlines())
    assert [row["status"] for row in rows] == ["ok", "failed", "ok"]


@pytest.mark.parametrize(
    ("objective", "other", "peak_mib", "verdict"),
    [
        ("memory", 3.0, 89, "keep_yours"),
        ("memory", 3.0, 80, "winner"),
        ("throughput,memory", 0.99, 30, "winner"),
    ],
)
def test_the_tolerance_holds_for_memory_too(objective, other, peak_mib, verdict):
    words = f"baseline.micro_batch=4 search.objective={objective}"
    result, _ = judge({4: [1.0], 2: [other]}, words, peaks_mib={4: 90, 2: peak_mib})
    assert result.verdict.kind == verdict


def test_the_users_recipe_is_a_finalist_however_slow():
    result, order = judge({1: [3.0] * 3, 2: [1.0] * 3}, "baseline.micro_batch=1")
    assert (sorted(order), *winner(result)) == ([1, 1, 2, 2], "winner", 2)


@pytest.mark.parametrize(
    "theirs",
    [[0.9] * 3, [1.015] * 3, [1.0, 1.2, 0.95, 1.15, 0.97]],
    ids=["faster", "near", "in the noise"],
)
def test_keep_yours(theirs):
    result, _ = judge({4: theirs, 2: [1.0] * 3}, "baseline.micro_batch=4", peaks_mib={4: 80})
    assert (*winner(result), result.changes, result.speedup) == ("keep_yours", 4, {}, 1)


def test_a_baseline_that_overflows_still_says_what_to_change():
    result, _ = judge({8: ["oom"], 2: [1.0] * 3}, "baseline.micro_batch=8")
    assert (result.speedup, result.changes) == (None, {"recipe.micro_batch": (8, 2)})


@pytest.mark.parametrize(
    ("words", "best"), [("", 2), ("search.headroom=0", 4), ("search.headroom=60%", 1)]
)
def test_the_winner_leaves_the_headroom_or_comes_nearest(words, best):
    result, _ = judge(
        {1: [3.0] * 3, 2: [2.0] * 3, 4: [1.0] * 3}, words, peaks_mib={1: 50, 2: 94, 4: 96}
    )
    assert result.best.recipe.micro_batch == best


@pytest.mark.parametrize("again", [["oom"], ["failed", "timeout"]])
def test_a_finalist_that_fails_when_run_again_is_dropped(again):
    result, _ = judge({1: [3.0] * 3, 2: [1.0, *again]})
    assert (result.best.recipe.micro_batch, result.verdict.dropped) == (1, (1,))


def test_one_crash_does_not_drop_a_finalist():
    result, _ = judge({1: [1.04] * 3, 2: [1.0, "failed", 1.0]})
    assert (*winner(result), len(result.verdict.best.repeats)) == ("winner", 2, 1)


def test_objectives():
    runs = {1: [4.0] * 3, 2: [2.0] * 3, 4: [3.0] * 3, 8: [1.0] * 3}
    peaks_mib = {1: 20, 2: 30, 4: 40, 8: 50}

    def result(words):
        return judge(runs, words, peaks_mib)[0]

    assert result("search.objective=memory").best.recipe.micro_batch == 1
    front = result("search.objective=throughput,memory").verdict.front
    assert [trial.recipe.micro_batch for trial in front] == [8, 2, 1]
    best = result("search.objective=cost cluster.price_per_device_hour=3.6").to_json()["best"]
    assert best["recipe"]["micro_batch"] == 8
    assert best["cost_per_billion_tokens"] == pytest.approx(1e6 / best["tokens_per_s_per_device"])


@pytest.mark.parametrize(
    ("time_s", "repeats", "has_time"), [(1000, 0, True), (1000, 2, False), (6000, 2, True)]
)
def test_a_time_budget_keeps_time_for_the_confirmation_runs(time_s, repeats, has_time):
    words = f"{SWEEP} trainer.steps=8 search.time_s={time_s} search.repeats={repeats}"
    budget = TimeBudget(load_request(words.split()))
    trials = [make_trial(0, run(100.0))]
    assert budget.has_time_for_trial(100.0, trials, trials) == has_time
    assert budget.has_time_for_trial(math.inf, [], [])


def test_a_stored_trial_without_a_verdict_cannot_win_once_its_choice_is_rejected():
    request = request_of(SWEEP)
    rejected = GateResult(
        settings=request.gate,
        stand_in=None,
        tokens_per_step=8,
        losses=(),
        reference_losses=(),
        probes=(),
    )
    model = request.problem.model
    lossless = make_trial(0, run(2), model, micro_batch=1)
    stored = make_trial(1, run(1), model, micro_batch=2, token_rounding=True)
    later = make_trial(2, run("rejected"), model, micro_batch=4, token_rounding=True)

    def best_of(*trials):
        return Confirmation(request, trials, []).verdict().best.trial

    assert best_of(lossless, stored) == stored
    assert best_of(lossless, stored, replace(later, gate=rejected)) == lossless
