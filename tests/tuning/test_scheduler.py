"""A sweep stops when its trials fail for a reason that no other recipe would escape."""

import pytest

from autotune.schema.outcome import Outcome
from autotune.tuning.scheduler import fail_alike
from support.outcomes import make_trial, measured

OUTCOMES = {
    "ok": measured(1),
    "bug": Outcome(status="failed", message="ValueError"),
    "other": Outcome(status="failed", message="KeyError"),
    "lost": Outcome(status="failed", message="Rank 1 was lost", of_machine=True),
}


@pytest.mark.parametrize(
    ("history", "resumed_at", "stops"),
    [
        ("bug bug bug", 0, True),
        ("bug other bug", 0, False),
        ("bug bug bug bug", 3, False),
        ("ok bug bug bug", 0, False),
        ("ok bug bug bug", 1, True),
        ("ok lost lost lost", 0, True),
    ],
)
def test_when_failures_stop_a_sweep(history, resumed_at, stops):
    trials = [make_trial(number, OUTCOMES[name]) for number, name in enumerate(history.split())]
    assert fail_alike(trials, resumed_at) == stops
