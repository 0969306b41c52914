"""The best of the screened recipes get full trials, in an order that finds a winner early."""

from dataclasses import replace

from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.tuning.confirmation.finalists import Confirmation
from autotune.tuning.promotion import next_promotion
from support.outcomes import make_trial, measured
from support.requests import request_of

REQUEST = request_of("model=tiny cluster=cpu cluster.memory=1GiB cluster.formats=fp32")
OOM = Outcome(status="oom")


def projected(step_s, **options):
    outcome = measured(step_s, **options)
    return replace(
        outcome, trainer="slice", figures=replace(outcome.figures, time_evidence="projected")
    )


def trials_of(*outcomes):
    """Return a trial for each pair of a micro-batch and its outcome."""
    return [
        make_trial(number, outcome, REQUEST.problem.model, micro_batch=size)
        for number, (size, outcome) in enumerate(outcomes)
    ]


def promoted(screened, in_full, request=REQUEST):
    """Return the micro-batches in the order that they get their full trials."""
    outcomes = list(screened.items())
    while trial := next_promotion(request, trials_of(*outcomes)):
        outcomes.append((trial.recipe.micro_batch, in_full[trial.recipe.micro_batch]))
    return [size for size, _ in outcomes[len(screened) :]]


def test_the_fastest_goes_first_then_the_baseline_and_none_that_is_far_behind():
    times_s = {1: 3.0, 2: 2.0, 4: 1.1, 8: 1.0}
    screened = {size: projected(time_s) for size, time_s in times_s.items()}
    in_full = {size: measured(1.5 * time_s) for size, time_s in times_s.items()}
    assert promoted(screened, in_full) == [8, 1, 4]


def test_beyond_the_finalists_only_one_that_should_win_is_promoted():
    screened = {
        1: projected(3.0),
        2: projected(1.03),
        4: projected(1.02),
        8: projected(1.0),
        16: projected(1.01),
    }
    as_projected = {
        size: measured(outcome.figures.step_time_s) for size, outcome in screened.items()
    }
    assert promoted(screened, as_projected) == [8, 1, 16, 4]
    one = replace(REQUEST, search=replace(REQUEST.search, finalists=1))
    assert promoted(screened, as_projected, one) == [8, 1]
    assert promoted(screened, as_projected | {8: measured(2.0)}, one) == [8, 1, 16]


def test_with_memory_as_an_objective_the_lowest_peak_or_the_front_is_promoted():
    points = {1: (3.0, 90), 2: (2.5, 60), 4: (2.0, 70), 8: (2.2, 80), 16: (1.0, 99)}
    screened = {size: projected(step_s, peak_bytes=peak) for size, (step_s, peak) in points.items()}
    in_full = {size: measured(step_s, peak_bytes=peak) for size, (step_s, peak) in points.items()}

    def promoted_for(*objective):
        request = replace(REQUEST, search=replace(REQUEST.search, objective=objective))
        return promoted(screened, in_full, request)

    assert promoted_for("memory") == [2, 1]
    assert promoted_for("throughput", "memory") == [2, 1, 4, 16]


def test_the_users_baseline_is_run_though_a_proxy_says_that_it_overflows():
    request = replace(REQUEST, baseline=Recipe(micro_batch=8))
    screened = {8: replace(OOM, trainer="slice"), 4: projected(1.0)}
    assert promoted(screened, {8: measured(0.9), 4: measured(1.0)}, request) == [4, 8]


def test_there_is_no_speed_up_until_the_baseline_is_measured_too():
    trials = trials_of(
        (1, projected(2.0)), (4, projected(1.0)), (4, measured(1.0)), (1, measured(2.0))
    )
    assert Confirmation(REQUEST, trials[:3], []).verdict().baseline is None
    assert Confirmation(REQUEST, trials, []).verdict().baseline.trial.number == 3


def test_the_next_takes_the_place_of_one_that_runs_out_of_memory():
    screened = {
        1: projected(3.0),
        4: projected(2.0),
        8: projected(1.0),
        16: replace(OOM, trainer="slice"),
    }
    assert promoted(screened, {8: OOM, 4: measured(2.0), 1: measured(3.0)}) == [8, 4, 1]


def test_a_recipe_whose_slice_broke_is_not_lost():
    screened = {1: projected(1.0), 2: Outcome(status="failed", trainer="slice")}
    assert promoted(screened, {1: measured(1.0), 2: measured(0.5)}) == [1, 2]


def test_a_tight_recipe_is_promoted_only_for_want_of_another():
    tight = projected(0.5, peak_bytes=2**30 - 1)
    assert promoted({1: projected(1.0), 2: tight}, {1: measured(1.0)}) == [1]
    assert promoted({1: projected(1.0), 2: tight}, {1: OOM, 2: measured(0.5)}) == [1, 2]


def test_a_projection_never_beats_a_measurement_or_outlives_its_own():
    trials = trials_of(
        (1, projected(0.5)), (2, projected(0.6)), (4, projected(0.7)), (1, OOM), (4, measured(1.0))
    )
    assert Confirmation(REQUEST, trials, []).verdict().best.trial.number == 4
    assert Confirmation(REQUEST, trials[:4], []).verdict().best.trial.number == 1
