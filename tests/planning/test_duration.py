"""Days include failures, restarts and checkpoints, and have an interval of their own."""

import random

import pytest

import autotune
from autotune.planning.duration import Duration
from autotune.planning.goodput import Interruptions

HOUR_S = 3600
LLAMA = ("model=llama3-8b", "cluster=h100", "parallelism=data", "job.tokens=1e11")


def simulated_goodput(stops: Interruptions, interval_s: float, intervals: int = 20_000) -> float:
    """Train for so many intervals, with failures at random times, and return the useful share."""
    draw = random.Random(0)
    now_s, failure_s = 0.0, draw.expovariate(1 / stops.between_failures_s)
    saved, is_restarting = 0, False
    while saved < intervals:
        end_s = now_s + (stops.restart_s if is_restarting else interval_s + stops.checkpoint_s)
        if failure_s < end_s:
            now_s, is_restarting = failure_s, True
            failure_s += draw.expovariate(1 / stops.between_failures_s)
        else:
            saved += not is_restarting
            now_s, is_restarting = end_s, False
    return intervals * interval_s / now_s


@pytest.mark.parametrize(
    ("between_failures_s", "checkpoint_s", "restart_s"),
    [(30 * HOUR_S, 60, 600), (HOUR_S, 300, 900), (500, 700, 400)],
    ids=["1,000 GPUs", "30,000 GPUs", "failures come faster than checkpoints"],
)
def test_goodput_agrees_with_a_simulation(between_failures_s, checkpoint_s, restart_s):
    stops = Interruptions(
        between_failures_s=between_failures_s, checkpoint_s=checkpoint_s, restart_s=restart_s
    )
    best_s = stops.best_interval_s(step_s=1, training_s=1e9)
    goodput = stops.goodput(best_s)
    assert 1 - goodput == pytest.approx(1 - simulated_goodput(stops, best_s), rel=0.04)
    others = [stops.goodput(best_s * 1.1**power) for power in range(-20, 21)]
    assert goodput >= 0.998 * max(others)


def test_a_cluster_that_never_gets_to_save_still_has_finite_days():
    stops = Interruptions(between_failures_s=0.01, checkpoint_s=600, restart_s=600)
    duration = Duration(training_s=1e6, step_s=5, time_error=0.1, interruptions=stops)
    assert 1e9 < duration.days_interval[0] < duration.days < duration.days_interval[1] < 1e300
    assert duration.chance_within(1000) == 0


def best(*settings):
    return autotune.plan(*LLAMA, *settings).answers[0]


def test_the_interval_of_the_days_includes_the_spread_of_failure_rates():
    large = ("cluster.devices=8192", "job.global_batch=8192", "cluster.checkpoint_s=300")
    assumed, stated = best(*large), best(*large, "cluster.device_hours_per_failure=30000")
    assert assumed.days == pytest.approx(stated.days)
    slowest, fastest = stated.speed_interval
    low, high = stated.days_interval
    assert high / low == pytest.approx(fastest / slowest)
    assert assumed.days_interval[1] > 1.02 * high
    assert assumed.duration.chance_within(assumed.days_interval[1]) == pytest.approx(0.9)
    assert stated.to_json()["training"]["assumed"] == ["cluster.restart_s"]


def test_a_checkpoint_holds_the_trained_weights_and_the_optimizers_state():
    def bytes_per_parameter(*settings):
        estimate = best(*settings)
        return estimate.duration.interruptions.checkpoint_bytes / estimate.problem.model.parameters

    assert bytes_per_parameter() == pytest.approx(4 + 8, rel=0.01)
    assert bytes_per_parameter("framework=megatron") == pytest.approx(2 + 4 + 8, rel=0.01)
    assert bytes_per_parameter("recipe.optimizer=adamw8bit") == pytest.approx(4 + 2, rel=0.02)
    assert 0 < bytes_per_parameter("job.adapter=lora") < 0.1


def test_one_desktop_gpu_loses_next_to_nothing():
    desktop = ("model=gpt2", "cluster=rtx4090", "cluster.devices=1", "job.tokens=1e9")
    assert 0.999 < autotune.plan(*desktop).answers[0].duration.goodput < 1


def test_a_fixed_count_says_whether_it_meets_the_deadline():
    days = best().days
    missed, met = (
        best(f"job.days={factor * days}").to_json()["training"]["deadline"] for factor in (0.9, 2)
    )
    assert (missed["met"], met["met"]) == (False, True)
    assert missed["probability"] < 0.5 < 0.99 < met["probability"]


def test_a_deadline_needs_tokens():
    with pytest.raises(autotune.BadInput, match=r"job\.days=30 needs .* job\.tokens"):
        autotune.plan("model=gpt2", "cluster=h100", "job.days=30")
