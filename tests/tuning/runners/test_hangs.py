"""A run's own step times tell a stall from a slow step."""

from autotune.schema.run import Step
from autotune.tuning.runners.hangs import has_stalled


def test_a_long_compile_does_not_hide_a_hang():
    steps = [
        Step(number=number, loss=1, grad_norm=1, time_s=time_s, warmup=number == 1, peak_bytes=1)
        for number, time_s in enumerate([120, 1, 1], start=1)
    ]
    assert has_stalled(steps, silent_s=60)
    assert not has_stalled(steps, silent_s=2)
    assert not has_stalled(steps[:1], silent_s=60)
