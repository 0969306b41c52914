"""Steps on batches of different lengths give the time of a step on the mean batch."""

import statistics

import pytest

from autotune.schema.reports import StepReport
from autotune.tuning.runners.hook.step_times import times_at_mean_batch_s

PADDED = [256, 256, 256, 1280, 512, 512]  # The mean is 512, and the median 384.


def scaled(times_s, padded=PADDED, steps_per_cycle=1):
    unused = {"peak_bytes": 0, "examples": 4, "tokens": 0, "targets": 0, "checksum": 0, "loss": 1}
    steps = [
        StepReport(time_s=time_s, padded=tokens, **unused)
        for time_s, tokens in zip(times_s, padded, strict=True)
    ]
    return times_at_mean_batch_s(steps, steps_per_cycle)


@pytest.mark.parametrize(("fixed_s", "token_s"), [(0, 1e-3), (0.1, 0), (0.1, 1e-4)])
def test_steady_steps_show_no_noise_whatever_share_of_their_cost_is_fixed(fixed_s, token_s):
    times_s = [fixed_s + token_s * tokens for tokens in PADDED]
    assert scaled(times_s) == pytest.approx([fixed_s + token_s * 512] * 6)


@pytest.mark.parametrize("stalled", range(6))
def test_one_stalled_step_does_not_move_the_median(stalled):
    times_s = [0.1 + 1e-4 * tokens for tokens in PADDED]
    times_s[stalled] += 5
    assert statistics.median(scaled(times_s)) == pytest.approx(0.1 + 1e-4 * 512)


def test_noise_among_like_batches_is_kept_and_not_taken_for_their_cost():
    padded = [1000, 1001, 1002, 1003, 1004]
    assert scaled([1, 2, 3, 4, 5], padded) == pytest.approx([1, 2, 3, 4, 5], rel=3e-3)
    assert scaled([5, 4, 3, 2, 1], padded) == pytest.approx([5, 4, 3, 2, 1])


def test_a_fixed_cost_is_fitted_only_to_enough_steps_to_outvote_a_stall():
    stalled_first = scaled([3, 1.1, 2, 1.5], [1000, 1100, 2000, 1500])
    assert stalled_first == pytest.approx([4.2, 1.4, 1.4, 1.4])
    assert scaled([1] * 5, PADDED[:5]) == pytest.approx([1] * 5)


@pytest.mark.parametrize("tokens", [256, 0])
def test_times_stay_as_measured_if_batches_are_equal_or_not_counted(tokens):
    assert scaled([1, 2, 4, 8, 16], [tokens] * 5) == pytest.approx([1, 2, 4, 8, 16])


def test_a_step_that_generates_is_shared_among_its_cycle():
    times_s = [9, 1, 9, 1, 9, 1, 9]
    padded = [100, 300, 300, 100, 200, 200, 200]
    assert scaled(times_s, padded, steps_per_cycle=2) == pytest.approx([5, 5, 5])
